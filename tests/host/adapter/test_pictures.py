"""A picture goes through the tower and the blocks once, and bad pictures are named."""

import comfy.model_management as management
import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter.forward import vision
from glyph_encoder.nodes.adapter.forward.pictures import with_checked_pictures
from glyph_encoder.nodes.adapter.forward.vision import TowerEngine
from glyph_encoder.text_encoders.cache import prefixes
from glyph_encoder.text_encoders.cpu import compiled
from glyph_encoder.text_encoders.cpu.compiled.availability import SWITCH
from glyph_encoder.text_encoders.models.decoder import Decoder
from glyph_encoder.text_encoders.prompt.qwen import IMAGE_PLACEHOLDER

EDIT = {"target": "qwen_image", "byt5": None}


def picture(seed, side=112):
    return torch.rand(1, side, side, 3, generator=torch.Generator().manual_seed(seed))


def edit(clip, prompt, *images):
    """Several pictures need a placeholder each, as Edit Plus writes them."""
    placed = IMAGE_PLACEHOLDER * (len(images) - 1)
    return clip.encode_from_tokens(clip.tokenize(placed + prompt, images=images))


@pytest.fixture(params=["auto", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setenv(SWITCH, request.param)
    compiled.why_not.cache_clear()
    yield
    compiled.why_not.cache_clear()


@pytest.fixture
def work(monkeypatch):
    """Gives the tower's runs and Qwen's rows since it was last called."""
    counts, embed, forward = [0, 0], TowerEngine.run, Decoder.forward

    def counted_tower(*arguments):
        counts[0] += 1
        return embed(*arguments)

    def counted_rows(self, spans, *arguments):
        if self.weights.identity:  # not the trial at loading
            counts[1] += sum(len(span.embeddings) for span in spans)
        return forward(self, spans, *arguments)

    def since():
        found, counts[:] = tuple(counts), [0, 0]
        return found

    monkeypatch.setattr(TowerEngine, "run", counted_tower)
    monkeypatch.setattr(Decoder, "forward", counted_rows)
    return since


def test_a_new_instruction_costs_its_own_tokens_and_has_the_bits_of_a_first(ours, work, kernels):
    clip = ours(**EDIT)
    edit(clip, "Make it snow", picture(1))
    assert work() == (1, 64 + 18 + 3 + 5)
    management.unload_all_models()  # as when the diffusion model needs the room
    for prompt, tokens in (("Turn the sky red", 4), ("", 0)):
        again = edit(clip, prompt, picture(1))
        towers, rows = work()
        assert towers == 0 and rows <= 1 + tokens + 5
        assert torch.equal(again, edit(ours(**EDIT), prompt, picture(1)))
        work()


def test_changing_one_picture_of_three_runs_the_tower_once(ours, work, kernels):
    clip = ours(**EDIT)
    edit(clip, "Join them", *map(picture, (1, 2, 3)))
    work()
    changed = edit(clip, "Join them", *map(picture, (1, 4, 3)))
    assert work()[0] == 1
    assert torch.equal(changed, edit(ours(**EDIT), "Join them", *map(picture, (1, 4, 3))))


def test_one_pixel_or_a_lora_is_another_beginning(ours, write_lora, with_lora):
    clip, touched = ours(**EDIT), picture(1)
    touched[0, -1, -1, 2] += 0.01
    name = write_lora({"text_encoders.transformer.model.layers.0.self_attn.v_proj": (512, 512)})
    first = edit(clip, "Make it snow", picture(1))
    assert not torch.equal(edit(clip, "Make it snow", touched), first)
    found = edit(with_lora(clip, name), "Make it rain", picture(1))
    assert torch.equal(found, edit(with_lora(ours(**EDIT), name), "Make it rain", picture(1)))
    assert torch.equal(edit(clip, "Make it snow", picture(1)), first)


def test_pictures_past_the_byte_limit_give_the_same_bits_without_being_kept(
    ours, work, kernels, monkeypatch
):
    expected = edit(ours(**EDIT), "Make it snow", picture(1))
    for limit in ("_PICTURE_BYTES", "_RECENT_BYTES"):
        monkeypatch.setattr(prefixes, limit, 10_000)
    monkeypatch.setattr(vision, "_KEPT_BYTES", 10_000)
    clip = ours(**EDIT)
    edit(clip, "Make it rain", picture(1))
    work()
    assert torch.equal(edit(clip, "Make it snow", picture(1)), expected)
    assert work() == (1, 64 + 18 + 3 + 5)


def test_grey_and_alpha_pictures_are_read_as_colour(ours):
    clip, grey = ours(**EDIT), picture(1)[..., :1]
    expected = edit(ours(**EDIT), "Colour it", grey.repeat(1, 1, 1, 3))
    for image in (grey, grey.repeat(1, 1, 1, 4), grey.repeat(3, 1, 1, 2)):
        assert torch.equal(edit(clip, "Colour it", image), expected)


HUGE = torch.zeros(1, 1, 1, 3).expand(1, 4096, 4096, 3)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([HUGE] * 17, "too many or too large: 17 images of 278,528 Qwen tokens"),
        ([torch.zeros(1, 64, 64)], r"Image 1 has the shape \[1, 64, 64\]"),
        ([picture(1) * torch.nan], "Image 1 has NaN"),
    ],
)
def test_bad_pictures_get_an_error_about_the_pictures(ours, work, images, cause):
    with pytest.raises(ge.GlyphEncoderError, match=cause):
        edit(ours(**EDIT), "Join them", *images)
    assert work() == (0, 0)


def test_the_most_that_a_stock_node_passes_is_not_refused(monkeypatch):
    """Qwen-Image 2.1's takes 16 pictures of 4,096 pixels."""
    image = {"type": "image", "data": HUGE}
    monkeypatch.setattr(torch.Tensor, "sum", lambda *_, **__: torch.ones(()))  # 800 M numbers
    assert len(with_checked_pictures([image] * 16 + [0] * 8192, token_pixels=32)) == 16 + 8192


def test_after_a_restart_a_picture_comes_from_the_cache(ours, work, reports):
    edit(ours(cache=True, **EDIT), "Make it snow", picture(1))
    work()
    edit(ours(cache=True, **EDIT), "Make it snow", picture(1))
    assert work() == (0, 0) and reports[-1].status.cached
    edit(ours(cache=True, **EDIT), "Make it rain", picture(1))
    assert work()[0] == 0 and "Cache: hit for the vision tower only" in reports[-1].text()


def test_a_picture_without_a_placeholder_gets_a_notice(ours, caplog):
    clip = ours(**EDIT)
    clip.encode_from_tokens(clip.tokenize("Join them", images=[picture(1), picture(2)]))
    assert "1 placeholder for 2 images" in caplog.text


def test_a_lora_on_the_tower_equals_core(ours, core, write_lora, with_lora):
    name = write_lora({"text_encoders.transformer.visual.blocks.1.attn.proj": (128, 128)})
    clips = ours(**EDIT), core(byt5=None, kind="QWEN_IMAGE")
    found, expected = (edit(with_lora(each, name), "Make it snow", picture(1)) for each in clips)
    plain = edit(clips[0], "Make it snow", picture(1))
    assert relative_error(found, expected) < 1e-4 < 0.01 < relative_error(plain, expected)
