"""`placement.choose`, from facts alone."""

import math

import pytest

from glyph_encoder.text_encoders.placement import Facts, Failure, Generation, Vram, choose

GB = 10**9


def facts(option, free, **others):
    vram = None if free is None else lambda: Vram(int(free * GB), to_hold=9 * GB, to_stream=GB)
    return Facts(option, vram, **others)


@pytest.mark.parametrize(
    ("option", "free", "mode", "keeps", "borrows"),
    [
        ("auto", 9, "gpu", math.inf, 0),
        ("auto", 8, "gpu_streamed", 7, 0),
        ("auto", 1, "gpu_streamed", 0, 0),
        ("auto", 0.25, "gpu_streamed", 0, 0.75),
        ("gpu", 0, "gpu", math.inf, 0),
        ("gpu_streamed", 24, "gpu_streamed", 0, 0),
        ("gpu_streamed", 0, "gpu_streamed", 0, 1),
        ("cpu", 24, "cpu", 0, 0),
        *((option, None, "cpu", 0, 0) for option in ("auto", "gpu", "gpu_streamed", "cpu")),
    ],
)
def test_the_first_place(option, free, mode, keeps, borrows):
    found = choose(facts(option, free))
    assert (found.mode, found.keeps / GB, found.borrows / GB) == (mode, keeps, borrows)
    assert found.makes_room == (option == mode == "gpu")


def test_only_a_job_of_three_passes_makes_other_models_leave():
    found = [choose(facts("auto", 2, passes=passes)).makes_room for passes in (1, 2, 3)]
    assert found == [False, False, True] and not choose(facts("auto", 9, passes=3)).makes_room


@pytest.mark.parametrize(
    ("cause", "expected"),
    [
        (None, [("gpu_streamed", 0, False), ("gpu_streamed", math.inf, False)]),
        ("no kernel", [("gpu", 0, True)]),
    ],
)
def test_what_follows_a_failure(cause, expected):
    failures, steps = [], []
    while (found := choose(facts("auto", 9, failures=failures))).mode != "cpu":
        failures.append(Failure(found, cause))
        steps.append((found.mode, found.borrows, found.is_plain))
    assert steps[1:] == expected and (cause or "ran out of VRAM") in found.reason


@pytest.mark.parametrize(
    ("option", "size", "file", "mode"),
    [
        ("auto", 9, "int8", "comfyui"),
        ("auto", 11, "int8", "comfyui"),  # a GB over the bus is quicker than eleven from RAM
        ("auto", 18, "int8", "cpu"),
        ("auto", 5, "GGUF", "cpu"),
        ("auto", 9, "bf16 shards", "gpu"),
        ("auto", 11, "bf16 shards", "cpu"),
        ("gpu", 18, "int8", "comfyui"),
        ("gpu", 5, "GGUF", "gpu"),
        ("cpu", 5, "int8", "cpu"),
    ],
)
def test_where_text_is_generated(option, size, file, mode):
    text = Generation(size * GB, 10 * GB, file == "int8", "bf16" not in file)
    assert choose(facts(option, 0, generation=text)).mode == mode
