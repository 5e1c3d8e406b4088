"""A picture goes through the tower and the blocks once, and bad pictures are named."""

import comfy.model_management as management
import pytest
import torch
from comfy.text_encoders.qwen_vl import process_qwen2vl_images
from hypothesis import given
from hypothesis import strategies as st

import glyph_encoder as ge
from glyph_encoder.nodes.adapter import vision
from glyph_encoder.text_encoders.engine import kept
from glyph_encoder.text_encoders.kernels import compiled
from glyph_encoder.text_encoders.kernels.compiled.availability import SWITCH
from glyph_encoder.text_encoders.models.qwen import Qwen
from glyph_encoder.text_encoders.prompt.pictures import grid_of

EDIT = {"target": "qwen_image", "byt5": None}


def picture(seed, side=112):
    return torch.rand(1, side, side, 3, generator=torch.Generator().manual_seed(seed))


def edit(clip, prompt, *images):
    return clip.encode_from_tokens(clip.tokenize(prompt, images=images))


@pytest.fixture(params=["auto", "torch"])
def kernels(request, monkeypatch):
    monkeypatch.setenv(SWITCH, request.param)
    compiled.why_not.cache_clear()
    yield
    compiled.why_not.cache_clear()


@pytest.fixture
def work(monkeypatch):
    """Gives the tower's runs and Qwen's rows since it was last called."""
    counts, embed, forward = [0, 0], vision.embed_image, Qwen.forward

    def counted_tower(*arguments):
        counts[0] += 1
        return embed(*arguments)

    def counted_rows(self, spans, *arguments):
        counts[1] += sum(len(span.embeddings) for span in spans)
        return forward(self, spans, *arguments)

    def since():
        found, counts[:] = tuple(counts), [0, 0]
        return found

    monkeypatch.setattr(vision, "embed_image", counted_tower)
    monkeypatch.setattr(Qwen, "forward", counted_rows)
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
    for limit in ("_PICTURE_BYTES", "_RECENT_BYTES", "_TOWER_BYTES"):
        monkeypatch.setattr(kept, limit, 10_000)
    clip = ours(**EDIT)
    edit(clip, "Make it rain", picture(1))
    work()
    assert torch.equal(edit(clip, "Make it snow", picture(1)), expected)
    assert work() == (1, 18 + 3 + 5)


def test_grey_and_alpha_pictures_are_read_as_colour(ours):
    clip, grey = ours(**EDIT), picture(1)[..., :1]
    expected = edit(ours(**EDIT), "Colour it", grey.repeat(1, 1, 1, 3))
    for image in (grey, grey.repeat(1, 1, 1, 4), grey.repeat(3, 1, 1, 2)):
        assert torch.equal(edit(clip, "Colour it", image), expected)


HUGE = torch.zeros(1, 1, 1, 3).expand(1, 3000, 3000, 3)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ([picture(1), HUGE], "Picture 2 is too large: it makes 11,449 Qwen tokens"),
        ([HUGE[:, :1024, :1024]] * 6, "too many or too large: 6 pictures of 8,214 Qwen tokens"),
        ([torch.zeros(1, 64, 64)], r"Picture 1 has the shape \[1, 64, 64\]"),
        ([picture(1) * torch.nan], "Picture 1 has NaN"),
    ],
)
def test_bad_pictures_get_an_error_about_the_pictures(ours, work, images, cause):
    with pytest.raises(ge.GlyphEncoderError, match=cause):
        edit(ours(**EDIT), "Join them", *images)
    assert work() == (0, 0)


@given(
    st.integers(1, 300) | st.integers(3000, 9000), st.integers(1, 9000), st.sampled_from([14, 16])
)
def test_the_grid_is_known_before_the_tower_runs(height, width, patch):
    sizes = []

    class Measured(Exception):
        pass

    def measure(image, size, **_):
        sizes.extend(side // patch // 2 for side in size)
        raise Measured

    with pytest.MonkeyPatch.context() as patching, pytest.raises(Measured):
        patching.setattr(torch.nn.functional, "interpolate", measure)
        process_qwen2vl_images(torch.empty(1, height, width, 3, device="meta"), patch_size=patch)
    assert list(grid_of(height, width, 2 * patch)) == sizes
