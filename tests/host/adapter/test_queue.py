"""Encoding ahead, with ComfyUI's own queue and executor."""

import os
import shutil

import comfy.model_management as management
import pytest
import safetensors.torch
import torch

from glyph_encoder.devtools.eviction import evict
from glyph_encoder.devtools.graphs import node
from glyph_encoder.devtools.local_queue import local_queue
from glyph_encoder.nodes.adapter.ahead import guessing
from glyph_encoder.nodes.adapter.forward.vision import TowerEngine
from glyph_encoder.text_encoders.cache.results import finish_writing
from glyph_encoder.text_encoders.cpu import compiled
from glyph_encoder.text_encoders.cpu.compiled.availability import SWITCH
from glyph_encoder.text_encoders.engine.decoder import DecoderEngine
from glyph_encoder.text_encoders.engine.engine import Engine

CLIP = ["clip", 0]
PROMPTS = ["a red fox", 'a sign that says "OPEN"', "rain " * 40, "夜の街", "a red fox at night"]
STREAMED = {"cache": True, "device": "gpu_streamed", "precision": "balanced"}


class Wildcard:
    """Another pack's node."""

    RETURN_TYPES, FUNCTION, runs = ("STRING",), "pick", 0

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"seed": ("INT",)}}

    def pick(self, seed):
        Wildcard.runs += 1
        return (f"a fox number {seed}",)


@pytest.fixture
def queue():
    with local_queue({"Wildcard": Wildcard}) as queue:
        yield queue


@pytest.fixture
def passes(monkeypatch):
    """How many sequences each pass of a decoder has had."""
    seen, run = [], DecoderEngine.run

    def counting(self, inputs, *others):
        seen.extend([len(inputs)] * bool(self.weights.identity))  # not the trial at loading
        return run(self, inputs, *others)

    monkeypatch.setattr(DecoderEngine, "run", counting)
    return seen


@pytest.fixture
def evicted(monkeypatch):
    monkeypatch.setattr(Engine, "is_at_hand", lambda *_: False)


@pytest.fixture
def on_cpu(queue, streamed, evicted):
    queue.given["clip"] = streamed(device="cpu")
    return queue.given["clip"]


@pytest.fixture
def streamed(ours, qwen_file):
    options = {"qwen": qwen_file, "byt5": None, "target": "qwen_image"} | STREAMED
    return lambda **others: ours(**options | others)


def job(text, kind="CLIPTextEncode", name="text", more=(), **inputs):
    return {
        "clip": node("Given", name="clip"),
        "encode": node(kind, clip=CLIP, **{name: text}, **inputs),
        "kept": node("Keep", value=["encode", 0]),
        **dict(more),
    }


def assert_equal(outcomes, expected):
    for found, alone in zip(outcomes, expected, strict=True):
        assert found.error is None is alone.error
        torch.testing.assert_close(found.kept, alone.kept, rtol=0, atol=0)


def each_alone(queue, load, graphs):
    """Without the cache, on a loader of its own."""
    queue.given["alone"] = load()
    return [queue.run({**each, "clip": node("Given", name="alone")})[0] for each in graphs]


@pytest.mark.parametrize(
    ("driver", "kind"),
    [("classic", "CLIPTextEncode"), ("dynamic", "GlyphTextEncode")],
    indirect=["driver"],
)
def test_a_queue_takes_one_pass_on_a_gpu_and_each_job_gets_its_own_bits(
    queue, streamed, driver, passes, reports, kind
):
    queue.given["clip"], graphs = streamed(), [job(each, kind) for each in PROMPTS]
    found = queue.run(*graphs)
    assert passes == [5]
    assert "Queued prompts encoded with it: 4" in reports[0].status_lines()
    assert [each.status.cached for each in reports] == [False, True, True, True, True]
    assert_equal(found, each_alone(queue, lambda: streamed(cache=False), graphs))


def test_so_it_does_in_plain_torch_and_for_both_of_hunyuans_encoders(
    queue, ours, evicted, passes, reports, monkeypatch, request
):
    monkeypatch.setenv(SWITCH, "torch")
    compiled.why_not.cache_clear()
    request.addfinalizer(compiled.why_not.cache_clear)
    graphs = [job(each) for each in [*PROMPTS, 'two signs, "UP" and "DOWN"']]
    queue.given["clip"] = ours(cache=True)
    found = queue.run(*graphs)
    assert passes == [6] and all(each.status.cached for each in reports[1:])
    assert_equal(found, each_alone(queue, ours, graphs))


@pytest.mark.parametrize("model", ["edit", "h3"])
def test_a_picture_that_stays_is_read_once_for_the_whole_queue(
    queue, ours, twins, card, evicted, passes, monkeypatch, model
):
    def load(cache):
        if model == "edit":
            return ours(target="qwen_image", byt5=None, **STREAMED | {"cache": cache})
        return twins("QWEN3VL_32B", "minimax", cache=cache)[0]

    def graph(prompt, picture):
        more = {"picture": node("Given", name=picture), "vae": node("Given", name="vae")}
        if model == "edit":
            return job(prompt, "TextEncodeQwenImageEdit", "prompt", more, image=["picture", 0])
        inputs = {"vae": ["vae", 0], "first_frame": ["picture", 0], "width": 96, "height": 64}
        return job(prompt, "MiniMaxH3ImageToVideo", "prompt", more, length=5, **inputs)

    monkeypatch.setattr("comfy.utils.common_upscale", lambda samples, *_: samples)  # to 1 MP
    towers, run = [], TowerEngine.run
    monkeypatch.setattr(TowerEngine, "run", lambda *given: towers.append(1) or run(*given))
    queue.given |= {
        "clip": load(True),
        "a": torch.rand(1, 64, 96, 3),
        "b": torch.rand(1, 64, 96, 3),
    }
    graphs = [graph("snow", "a"), graph("fog", "b"), graph("", "a"), graph("a red sky", "a")]
    found = queue.run(*graphs)
    assert (passes, len(towers)) == ([3, 1], 2)
    assert_equal(found, each_alone(queue, lambda: load(False), graphs))


def test_it_finds_the_prompt_behind_the_labels_of_edit_plus(
    queue, ours, evicted, passes, monkeypatch
):
    monkeypatch.setattr("comfy.utils.common_upscale", lambda samples, *_: samples)
    queue.given["clip"] = ours(target="qwen_image", byt5=None, cache=True)
    queue.given["a"], more = torch.rand(1, 56, 56, 3), {"picture": node("Given", name="a")}
    kind = "TextEncodeQwenImageEditPlus"
    queue.run(*(job(it, kind, "prompt", more, image1=["picture", 0]) for it in ("", "1", "snow")))
    assert passes == [3]


def test_it_follows_text_through_comfyuis_own_nodes_and_runs_no_others(queue, on_cpu, passes):
    def graph(subject, is_wild):
        more = {
            "7:1": node("PrimitiveStringMultiline", value=subject),
            "7:2": node("StringConcatenate", string_a=["7:1", 0], string_b="X", delimiter=", "),
            "7:3": node("StringFormat", f_string="a photo of {a}", **{"values.a": ["7:2", 0]}),
            "7:4": node("RegexReplace", string=["7:3", 0], regex_pattern="X$", replace="at dusk"),
            "wild": node("Wildcard", seed=len(subject)),
            "on": node("PrimitiveBoolean", value=is_wild),
            "if": node(
                "ComfySwitchNode", switch=["on", 0], on_false=["7:4", 0], on_true=["wild", 0]
            ),
            "shown": node("PreviewAny", source=["if", 0]),
        }
        return job(["shown", 0], more=more)

    Wildcard.runs = 0
    queue.put(graph("a fox", False), graph("an owl", True), graph("a hare", False), job("a cat"))
    assert queue.run_next().error is None and (passes, Wildcard.runs) == ([3], 0)
    assert [queue.run_next().error for _ in range(3)] == [None] * 3
    assert (passes, Wildcard.runs) == ([3, 1], 1)


def test_the_negative_shares_the_pass_but_no_node_that_will_not_run(queue, on_cpu, passes):
    more = {
        "negative": node("CLIPTextEncode", clip=CLIP, text="blurry"),
        "also kept": node("Keep", value=["negative", 0]),
        "unconnected": node("CLIPTextEncode", clip=CLIP, text="an old idea"),
    }
    queue.run(job("a fox", more=more))
    assert passes == [2]


def test_a_job_with_another_clip_is_left_alone(queue, on_cpu, passes):
    layer = {"last": node("CLIPSetLastLayer", clip=CLIP, stop_at_clip_layer=-3)}
    other = job("an owl", more=layer) | {
        "encode": node("CLIPTextEncode", clip=["last", 0], text="x")
    }
    queue.run(job("a fox"), other, job("a hare"))
    assert passes == [2, 1]


def test_a_wrong_guess_changes_no_result(queue, on_cpu, streamed, monkeypatch):
    wrong = [guessing.Guess("job 1", "encode", "an owl ")]
    graphs = [job("a fox"), job("an owl")]
    with monkeypatch.context() as patch:
        patch.setattr("glyph_encoder.nodes.adapter.ahead.choice.guesses", lambda *_: wrong)
        found = queue.run(*graphs)
    assert_equal(found, each_alone(queue, lambda: streamed(device="cpu", cache=False), graphs))


def test_a_bad_prompt_fails_only_its_own_job(queue, ours, evicted, passes, qwen_in, tmp_path):
    """One that is refused, one whose text cannot be made, and one that spoils the whole pass."""
    state = safetensors.torch.load_file(qwen_in("fp32"))
    state["model.embed_tokens.weight"][ours(byt5=None).tokenize("§")["qwen25_7b"][0][-2][0]] = (
        torch.nan
    )
    safetensors.torch.save_file(state, damaged := qwen_in("fp32").with_name("damaged.safetensors"))
    queue.given["clip"] = ours(qwen=damaged, cache=True)
    regex = {"bad": node("RegexReplace", string="a", regex_pattern="(", replace="")}
    graphs = [job("a fox"), job(["bad", 0], more=regex), job('"' + "x" * 19_000 + '"'), job("§")]
    errors = [each.error for each in queue.run(*graphs, job("an owl"), job("a hare"))]
    assert [each is None for each in errors] == [True, False, False, False, True, True]
    assert "NaN" in errors[3]
    assert sum(count > 1 for count in passes) == 1  # it is not tried again by every job


def test_a_gpu_too_full_for_the_queue_still_runs_the_job_as_it_would_alone(
    queue, streamed, card, reports, monkeypatch
):
    queue.given["clip"], graphs = streamed(), [job(each) for each in PROMPTS[:3]]
    run = DecoderEngine.run

    def cramped(self, inputs, *others):
        if len(inputs) > 1:
            raise torch.cuda.OutOfMemoryError
        return run(self, inputs, *others)

    monkeypatch.setattr(DecoderEngine, "run", cramped)
    found = queue.run(*graphs)
    assert {each.status.placement.mode for each in reports} == {"gpu_streamed"}
    assert not any("Fell back" in each.text() for each in reports)
    assert_equal(found, each_alone(queue, lambda: streamed(cache=False), graphs))


def test_a_thousand_waiting_jobs_make_one_bounded_pass_at_a_time(queue, on_cpu, passes):
    queue.put(*(job(f"{n} " + "fox " * 60) for n in range(1000)))
    for _ in range(40):
        queue.run_next()
    assert len(passes) == 3 and max(passes) <= 1024 // 60 + 1
    assert len(on_cpu.encoder.guessed) <= 65


def test_nothing_is_encoded_ahead_without_need_or_without_a_cache(queue, streamed, card, passes):
    queue.given["clip"] = streamed(device="gpu")
    queue.run(job("it is now in VRAM"))
    queue.run(job("a fox"), job("an owl"))
    queue.given["alone"] = streamed(cache=False)
    queue.run(*({**job(it), "clip": node("Given", name="alone")} for it in ("a cat", "a hare")))
    assert passes == [1] * 5


def test_a_cancel_stops_the_pass_and_only_the_running_job(
    queue, on_cpu, passes, tmp_path, monkeypatch
):
    run = DecoderEngine.run

    def cancelled(*given):
        management.interrupt_current_processing(not passes)
        return run(*given)

    monkeypatch.setattr(DecoderEngine, "run", cancelled)
    queue.put(*map(job, PROMPTS))
    assert queue.run_next().error == "interrupted"
    finish_writing()
    assert not list(tmp_path.rglob("*.safetensors"))
    assert [queue.run_next().error for _ in range(4)] == [None] * 4
    assert passes == [5, 4]


def test_on_a_cpu_it_starts_when_the_file_has_left_memory(queue, streamed, qwen_file, passes):
    if not hasattr(os, "posix_fadvise"):
        pytest.skip("only Linux lets a test evict a file")
    copy = shutil.copy(qwen_file, qwen_file.with_name("evicted.safetensors"))
    queue.given["clip"] = streamed(qwen=copy, device="cpu")
    queue.run(job("now it is in memory"))
    queue.run(job("a fox"), job("an owl"))
    if not evict(copy):
        pytest.skip("this file system keeps its files in memory")
    queue.run(job("a cat"), job("a hare"))
    assert passes == [1, 1, 1, 2]
