"""The calls that other packs make into a CLIP, on ours and on the built-in one."""

import copy
import functools
import types

import comfy.model_management as management
import comfy.sd1_clip
import pytest
import torch

from glyph_encoder.devtools.oracles import relative_error

PROMPT = "A red kite"


def conditioning(clip, **options):
    return clip.encode_from_tokens_scheduled(clip.tokenize(PROMPT, **options))


def copied(clip):
    clip = clip.clone()
    clip.tokenizer, clip.cond_stage_model = map(copy.copy, (clip.tokenizer, clip.cond_stage_model))
    return clip


@pytest.fixture(params=["Load CLIP (Glyph)", "Glyph CLIP Loader"])
def pair(request, twins, ours, narrow_file):
    def pair(kind, type, target):
        if request.param == "Load CLIP (Glyph)":
            return twins(kind, type, cache=True)
        clip = ours(qwen=narrow_file(kind), byt5=None, target=target, cache=True)
        return clip, twins(kind, type)[1]

    return pair


def test_krea2_negpip_encodes_rows_of_its_own_on_a_copy_of_the_model(pair, assert_same):
    def patched(clip):
        clip, inner = copied(clip), clip.cond_stage_model.qwen3vl_4b

        def encode_token_weights(pairs, template_end=-1):
            ids = [token for token, _ in pairs["qwen3vl_4b"][0]]
            empty = comfy.sd1_clip.gen_empty_tokens(inner.special_tokens, len(ids))
            rows, pooled, _ = inner.encode([ids, empty, ids[:-4] + empty[:4]])
            return rows.movedim(1, 2).flatten(2), pooled, {"negative_positions": [2, 3]}

        clip.cond_stage_model.encode_token_weights = encode_token_weights
        return conditioning(clip.clone())

    clip, stock = pair("QWEN3VL_4B", "krea2", "krea2")
    assert_same(patched(clip), patched(stock))
    assert_same(conditioning(clip), conditioning(stock))


def test_negpip_zimage_patches_the_wrapper_and_its_extras_survive(pair, assert_same, reports):
    def encode_token_weights(inner, tokenizer, sections):
        rows = inner.encode([[token for token, _ in sections[0]]])[0]
        negative = inner.encode([tokenizer.encode("blurry", add_special_tokens=False)])[0]
        return rows, None, {"negative_rows": negative.norm(dim=2).round()}

    def patched(clip):
        clip = clip.clone()
        patch = functools.partial(
            encode_token_weights, clip.patcher.model.qwen3_4b, clip.tokenizer.qwen3_4b.tokenizer
        )
        clip.patcher.add_object_patch("qwen3_4b.encode_token_weights", patch)
        return conditioning(clip)

    clip, stock = pair("QWEN3_4B", "lumina2", "z_image")
    assert_same(patched(clip), patched(stock))
    assert "negative_rows" in patched(clip)[0][1] and not reports[-1].status.cached
    assert_same(conditioning(clip), conditioning(stock))


def test_minimax_negpip_watches_process_tokens(pair, assert_same):
    def patched(clip):
        clip, inner, seen = copied(clip), clip.cond_stage_model.qwen3vl_32b, []
        process, tokenize = inner.process_tokens, type(clip.tokenizer).tokenize_with_weights
        clip.tokenizer.tokenize_with_weights = types.MethodType(tokenize, clip.tokenizer)
        inner.process_tokens = lambda *given: (
            seen.append(process(*given)) or copy.deepcopy(seen[-1])
        )
        found = conditioning(clip, images=[torch.linspace(0, 1, 64 * 64 * 3).view(1, 64, 64, 3)])
        del inner.process_tokens
        [(embeds, _, _, [place])] = seen
        return found, embeds, (place["index"], place["size"])

    ours, theirs = map(patched, pair("QWEN3VL_32B", "minimax", "minimax_h3"))
    assert_same(ours[0], theirs[0])
    assert relative_error(ours[1], theirs[1]) < 1e-4 and ours[2] == theirs[2]


@pytest.mark.parametrize("layer", [[24], "last"], ids=str)
def test_clipproj_loads_the_patcher_and_calls_the_wrapper_itself(
    twins, write_lora, with_lora, card, layer
):
    name = write_lora({"lora_te_layers_1_mlp_down_proj": (64, 64)})

    def tapped(clip):
        clip, image = with_lora(clip, name), torch.linspace(0, 1, 64 * 64 * 3).view(1, 64, 64, 3)
        inner = getattr(clip.cond_stage_model, clip.cond_stage_model.clip)
        pairs = clip.tokenize(PROMPT, images=[image])["qwen3vl_4b"]
        management.load_models_gpu([clip.patcher])
        inner.layer, inner.layer_idx, inner.layer_norm_hidden_state = layer, None, False
        inner.execution_device = clip.patcher.load_device
        return inner.encode_token_weights(pairs)[0]

    assert relative_error(*map(tapped, twins("QWEN3VL_4B", "krea2", device="default"))) < 1e-4
    assert card.peak > 0


def test_ppm_finds_an_sd_tokenizer(pair):
    clip, _ = pair("QWEN3_4B", "lumina2", "z_image")
    [found] = [
        each
        for each in vars(clip.tokenizer).values()
        if isinstance(each, comfy.sd1_clip.SDTokenizer)
    ]
    assert (found.embedding_key, found.inv_vocab[found.pad_token]) == ("qwen3_4b", "<|endoftext|>")
