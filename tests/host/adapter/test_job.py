"""Several prompts in one job, on a full card, move no more than with Load CLIP."""

import pytest

from glyph_encoder.devtools.graphs import node
from glyph_encoder.devtools.local_queue import local_queue
from glyph_encoder.text_encoders.gpu.runner import GpuRunner
from glyph_encoder.text_encoders.placement import Vram


class Lines:
    RETURN_TYPES, FUNCTION, OUTPUT_IS_LIST = ("STRING",), "split", (True,)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"text": ("STRING",)}}

    def split(self, text):
        return (text.split(),)


@pytest.fixture
def run(ours, card, monkeypatch):
    """Gives for each pass whether it made room for the weights."""
    placed, seen = GpuRunner.placed, []

    def watched(self, placement, *others):
        seen.append(placement.makes_room)
        return placed(self, placement, *others)

    monkeypatch.setattr(GpuRunner, "placed", watched)
    monkeypatch.setattr(GpuRunner, "vram", lambda *_: Vram(0, 2, 1))
    with local_queue({"Lines": Lines}) as queue:
        for cache in (True, False):
            queue.given[str(cache)] = ours("bf16", byt5=None, device="auto", cache=cache)

        def run(*texts, cache=False, **more):
            graph = {"clip": node("Given", name=str(cache)), **more}
            for number, text in enumerate(texts):
                graph[f"text {number}"] = node("CLIPTextEncode", clip=["clip", 0], text=text)
                graph[f"keep {number}"] = node("Keep", value=[f"text {number}", 0])
            seen.clear()
            assert queue.run(graph)[0].error is None
            return seen

        yield run


def test_two_prompts_stream_and_three_make_room_at_once(run):
    assert run("a", "b") == [False, False]
    assert run("c", "d", "e")[0]


def test_prompts_that_have_not_changed_do_not_count(run):
    run("a", "b", "c", "d")
    assert run("a", "b", "c", "new") == [False]


def test_with_the_cache_they_share_one_pass(run):
    assert run("a", "b", "c", "d", cache=True) == [False]


@pytest.mark.parametrize("cache", [True, False])
def test_a_list_makes_room_at_its_first_prompt(run, cache):
    assert run(["lines", 0], cache=cache, lines=node("Lines", text="a b c d"))[0]
