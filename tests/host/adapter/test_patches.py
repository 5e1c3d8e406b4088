"""LoRAs and hooks."""

import shutil

import pytest
import torch
from comfy.lora import model_lora_keys_clip
from comfy_extras import nodes_hooks
from comfy_extras.nodes_lora_debug import LoraLoaderBypass
from safetensors.torch import save_file

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.encode import GlyphTextEncode

QWEN = {
    "text_encoders.qwen25_7b.transformer.model.layers.0.self_attn.k_proj": (512, 512),
    "text_encoders.qwen25_7b.transformer.model.layers.1.mlp.down_proj": (512, 256),
}
BYT5 = {
    "text_encoders.byt5_small.transformer.encoder.block.1.layer.0.SelfAttention.v": (384, 1472),
    "text_encoders.byt5_small.transformer.shared": (1510, 1472),
}


@pytest.mark.parametrize("kind", ["lora", "loha"])
@pytest.mark.parametrize("layers", [QWEN, BYT5], ids=["qwen", "byt5"])
def test_a_lora_on_either_encoder_equals_core(
    ours, core, encode, write_lora, with_lora, layers, kind
):
    name, clip = write_lora(layers, kind=kind), ours()
    found, expected = (encode(with_lora(each, name, 0.8)) for each in (clip, core()))
    changed = [relative_error(*pair) > 0.01 for pair in zip(found, encode(clip), strict=True)]
    assert changed == [layers is QWEN, layers is BYT5]
    assert all(relative_error(*pair) < 1e-4 for pair in zip(found, expected, strict=True))


def test_a_patch_on_a_heads_norm_counts_in_bf16_on_a_card(
    twins, narrow_file, encode, card, reports
):
    name = narrow_file("QWEN3_4B", "bf16").name
    clips = twins(name=name, device="gpu", precision="balanced")[0], twins(name=name)[0]
    plain = encode(clips[1])[0]
    for clip in clips:
        keys = [key for key in clip.patcher.model_state_dict() if key.endswith("q_norm.weight")]
        clip.add_patches({key: ("diff", (torch.full((128,), -1.0),)) for key in keys})
    found, expected = (encode(clip)[0] for clip in clips)
    assert reports[1].status.placement.mode == "gpu" and not reports[1].status.is_exact
    assert relative_error(found, expected) < 0.02 < 0.1 < relative_error(plain, expected)


def test_kohya_keys_map_wherever_they_do_for_core(ours, core, encode, write_lora, with_lora):
    name = write_lora({"lora_te_layers_1_mlp_down_proj": (512, 256)})
    clip, stock = ours(target="qwen_image", byt5=None), core(byt5=None, kind="QWEN_IMAGE")
    found, expected = (encode(with_lora(each, name))[0] for each in (clip, stock))
    assert relative_error(found, expected) < 1e-4
    maps = "lora_te_layers_1_mlp_down_proj" in model_lora_keys_clip(stock.cond_stage_model, {})
    assert (relative_error(found, encode(clip)[0]) > 0.01) == maps


@pytest.mark.parametrize("precision", ["balanced", "fast"])
@pytest.mark.parametrize("storage", ["fp8_scaled", "Q8_0"])
def test_a_lora_on_the_tuned_path(ours, encode, write_lora, with_lora, storage, precision):
    name, clip = write_lora(QWEN), ours(storage, precision=precision)
    plain, found = encode(clip)[0], encode(with_lora(clip, name))[0]
    expected = encode(with_lora(ours(), name))[0]
    assert relative_error(found, expected) < 0.04 < 0.1 < relative_error(plain, expected)


@pytest.mark.parametrize("precision", ["balanced", "fast"])
@pytest.mark.parametrize("cache", [False, True])
def test_clones_never_see_each_others_weights_or_template(
    ours, encode, write_lora, with_lora, cache, precision
):
    first, second = write_lora(QWEN | BYT5, seed=1), write_lora(QWEN | BYT5, seed=2)
    choices = [(first, 1.0), (second, 1.0), (first, 0.5), (first, 0)]
    shared = ours(cache=cache, precision=precision)
    clones = [with_lora(shared, *choice) for choice in choices]
    alone = [encode(with_lora(ours(precision=precision), *choice)) for choice in choices]
    assert len({float(text.sum()) for text, _ in alone}) == len(choices)
    for clone, expected in [*zip(clones, alone, strict=True)] * 2:
        assert all(map(torch.equal, encode(clone), expected))


def test_the_same_lora_hits_after_a_restart_and_leaves_the_other_encoder_cached(
    ours, write_lora, with_lora
):
    def report(clip):
        return GlyphTextEncode.execute(clip, 'a sign "OPEN"').result[1]

    name = write_lora(QWEN)
    assert "Cache: miss" in report(ours(cache=True))
    assert "Cache: hit for ByT5 only" in report(with_lora(ours(cache=True), name))
    assert "Cache: hit, in" in report(with_lora(ours(cache=True), name))


def test_a_bypass_lora_applies_to_its_clone_alone(ours, encode, write_lora, with_lora):
    name, clip = write_lora(QWEN), ours(cache=True)
    plain, _ = encode(clip)
    found, _ = encode(LoraLoaderBypass().load_lora(None, clip, name, 0, 0.8)[1])
    assert relative_error(found, encode(with_lora(ours(), name, 0.8))[0]) < 1e-4
    assert torch.equal(encode(clip, "a cat")[0], encode(ours(), "a cat")[0])
    assert relative_error(found, plain) > 0.01


@pytest.mark.parametrize("loader", [nodes.LoraLoader, LoraLoaderBypass])
def test_a_lora_inside_comfyuis_classes(ours, core, encode, write_lora, with_lora, loader):
    name = write_lora(
        {"text_encoders.qwen25_7b.transformer.model.layers.3.mlp.up_proj": (256, 512)}
    )
    clip, stock = ours(target="qwen_image", byt5=None), core(byt5=None, kind="QWEN_IMAGE")
    found, _ = encode(loader().load_lora(None, clip, name, 0, 0.8)[1])
    expected, plain = encode(with_lora(stock, name, 0.8))[0], encode(clip)[0]
    assert relative_error(found, expected) < 1e-4 < 0.01 < relative_error(plain, expected)


def test_a_lora_of_another_size_is_refused(ours, encode, write_lora, with_lora):
    name = write_lora(dict.fromkeys(QWEN, (64, 64)))
    with pytest.raises(ge.GlyphEncoderError, match="for another encoder"):
        encode(with_lora(ours(), name))


def hooked(clip, name, schedule):
    hooks = nodes_hooks.CreateHookLora().create_hook(name, 0, 1.0)[0]
    keyframes = None
    for strength, start in ((1.0, 0.0), (0.25, 0.5)):
        [keyframes] = nodes_hooks.CreateHookKeyframe().create_hook_keyframe(
            strength, start, keyframes
        )
    [hooks] = nodes_hooks.SetHookKeyframes().set_hook_keyframes(hooks, keyframes)
    return nodes_hooks.SetClipHooks().apply_hooks(clip, schedule, True, hooks)[0]


@pytest.mark.parametrize("node", ["stock", "ours"])
def test_scheduled_hooks_keep_the_lettering(ours, core, encode, write_lora, with_lora, node):
    name, clip, prompt = write_lora(QWEN | BYT5), ours(cache=True), 'a sign "OPEN"'
    plain = encode(clip, prompt)
    scheduled, stock = hooked(clip, name, True), hooked(core(), name, True)
    if node == "stock":
        found = scheduled.encode_from_tokens_scheduled(scheduled.tokenize(prompt))
    else:
        found = GlyphTextEncode.execute(scheduled, prompt).result[0]
    expected = stock.encode_from_tokens_scheduled(stock.tokenize(prompt))
    for (text, extras), (core_text, core_extras), strength in zip(
        found, expected, (1.0, 0.25), strict=True
    ):
        assert relative_error(text, core_text) < 1e-4
        assert extras["clip_start_percent"] == core_extras["clip_start_percent"]
        _, glyphs = encode(with_lora(ours(), name, strength), prompt)
        assert relative_error(extras["conditioning_byt5small"], glyphs) < 1e-4
    assert all(map(torch.equal, encode(clip, prompt), plain))


def test_unscheduled_hooks_apply_and_bypass_the_cache(
    ours, encode, write_lora, with_lora, tmp_path
):
    name = write_lora(QWEN)
    found, _ = encode(hooked(ours(cache=True), name, False))
    assert relative_error(found, encode(with_lora(ours(), name))[0]) < 1e-4
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("kind", ["lora", "loha", "hook"])
@pytest.mark.parametrize("successor", [QWEN, {"unused": (1, 1)}], ids=["same size", "smaller"])
def test_a_lora_that_is_overwritten_changes_neither_its_clip_nor_the_cache(
    ours, encode, write_lora, with_lora, base_dir, kind, successor
):
    def patched(clip, name):
        return hooked(clip, name, False) if kind == "hook" else with_lora(clip, name)

    first, latest = (write_lora(QWEN, kind=kind.replace("hook", "lora")) for _ in range(2))
    clip, loras = patched(ours(cache=True), latest), base_dir / "models" / "loras"
    encode(clip, "rain")
    newer = write_lora(successor, seed=1, kind=kind.replace("hook", "lora"))
    shutil.copyfile(loras / newer, loras / latest)
    expected, _ = encode(patched(ours(), first), "a fox")
    assert torch.equal(encode(clip, "a fox")[0], expected)
    assert torch.equal(encode(patched(ours(cache=True), first), "a fox")[0], expected)


def test_an_embedding_that_is_overwritten_is_cached_under_what_was_read(twins, encode, base_dir):
    (folder := base_dir / "models" / "embeddings").mkdir(exist_ok=True)
    for name in ("first", "second"):
        save_file({"qwen3_4b": torch.randn(3, 64)}, folder / f"{name}.safetensors")
    shutil.copyfile(folder / "first.safetensors", folder / "latest.safetensors")
    clip, built_in = twins(cache=True)
    tokens = clip.tokenize("A embedding:latest")
    shutil.copyfile(folder / "second.safetensors", folder / "latest.safetensors")
    clip.encode_from_tokens(tokens)
    for prompt in ("A embedding:first", "A embedding:second"):
        assert relative_error(encode(clip, prompt)[0], encode(built_in, prompt)[0]) < 1e-4
