"""The encoders of which we have no model of our own, over ComfyUI's list, against Load CLIP."""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import comfy.clip_model
import comfy.model_management as management
import comfy.quant_ops
import comfy.sd
import comfy.sd1_clip
import pytest
import torch
from comfy.text_encoders import bert, gemma4, gpt_oss, jina_clip_2, llama, qwen35, sa3, t5, z_image
from safetensors.torch import load_file, save_file

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import comfy_standins
from glyph_encoder.devtools.comfy_standins import configured, told
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.quantised_standins import quantised_layer
from glyph_encoder.nodes.adapter.clip import GlyphCLIP
from glyph_encoder.nodes.adapter.forward import comfyui
from glyph_encoder.nodes.encode import GlyphTextEncode, GlyphTextEncodeBatch
from glyph_encoder.nodes.self_check import GlyphSelfCheck
from glyph_encoder.nodes.twin_loaders import GlyphDualLoadCLIP, GlyphLoadCLIP
from glyph_encoder.text_encoders.weights import StoredTensor

PROMPT = "a (red:1.3) fox runs over the snow"
PICTURE = torch.rand(1, 64, 96, 3, generator=torch.Generator().manual_seed(0))
EXACT = {"precision": "exact", "cache": False, "device": "cpu"}
# Other files compare these with Load CLIP and with `transformers`.
OURS = ("QWEN25", "QWEN3_", "QWEN3VL", "GEMMA_2", "GEMMA_3", "MIS", "MINIS", "LLAMA", "BYT5")
KINDS = [name for name in comfy.sd.TEModel.__members__ if not name.startswith(OURS)]
WRITERS = [name for name in KINDS if name.startswith(("QWEN35", "GEMMA_4"))]
# Alone, Gemma 4 only writes, and Load CLIP finds no tokenizer for Jina.
READERS = [name for name in KINDS if not name.startswith(("GEMMA_4", "JINA"))]

BLOCKS = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
DECODER = BLOCKS | {"num_key_value_heads": 1, "num_hidden_layers": 4}
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "depth": 1}
TOWER |= {"num_heads": 2, "num_attention_heads": 2, "head_dim": 16}
SMALL = {
    comfy.clip_model.CLIPTextModel: BLOCKS | {"num_hidden_layers": 3, "projection_dim": 64},
    t5.T5: {"d_model": 64, "d_ff": 64, "num_heads": 2, "num_layers": 3},
    bert.BertModel: BLOCKS | {"num_hidden_layers": 2},
    jina_clip_2.XLMRobertaModel_: BLOCKS | {"num_hidden_layers": 2, "vocab_size": 512},
    sa3.T5GemmaEncoder: DECODER | {"num_key_value_heads": 2, "vocab_size": 512},
    gpt_oss.GptOssModel: DECODER
    | {"num_hidden_layers": 24, "num_local_experts": 5, "vocab_size": 512},
    llama.Llama2_: DECODER,
    qwen35.Qwen35Transformer: DECODER | {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    qwen35.Qwen35VisionModel: TOWER,
    gemma4.Gemma4Transformer: DECODER | {"num_hidden_layers": 8, "hidden_size_per_layer_input": 4},
}


@pytest.fixture(autouse=True)
def small_comfyui(monkeypatch):
    for tower in (gemma4.GEMMA4_VISION_CONFIG, gemma4.GEMMA4_VISION_31B_CONFIG):
        for name, value in (TOWER | {"position_embedding_size": 128}).items():
            monkeypatch.setitem(tower, name, value)
    monkeypatch.setitem(gemma4.GEMMA4_AUDIO_CONFIG, "num_hidden_layers", 1)
    for name in ("hidden_size", "intermediate_size", "output_proj_dims"):
        monkeypatch.setitem(gemma4.GEMMA4_AUDIO_CONFIG, name, 32)
    for name in ("mm_embed_dim", "output_proj_dims"):
        monkeypatch.setitem(gemma4.GEMMA4_UNIFIED_VISION_CONFIG, name, 32)
    build = gemma4.Gemma4Transformer.__init__

    def sharing_less(self, config, **others):
        config.num_kv_shared_layers = min(config.num_kv_shared_layers, 2)
        build(self, config, **others)

    monkeypatch.setattr(gemma4.Gemma4Transformer, "__init__", sharing_less)
    with contextlib.ExitStack() as stack:
        for kind, settings in SMALL.items():
            stack.enter_context(configured(kind, settings))
        yield stack


@functools.cache
def tokenizers():
    return comfy_standins.tokenizer_tensors()


@pytest.fixture
def files(text_encoders_dir):
    """The names of the files for some kinds and a type. ComfyUI is then told what they are."""

    def files(*kinds, type="stable_diffusion", storage="fp16"):
        stack.enter_context(told(*kinds))
        names = [f"any_{type}_{kind}_{storage}.safetensors" for kind in kinds]
        if not (text_encoders_dir / names[0]).exists():
            model = comfy_standins.empty_model(type, len(kinds), tokenizers())
            for name, each in zip(names, comfy_standins.transformers_of(model), strict=True):
                comfy_standins.write(text_encoders_dir / name, each, storage, tokenizers())
        return names

    with contextlib.ExitStack() as stack:
        yield files


def ours(*names, type="stable_diffusion", **options):
    loader = GlyphLoadCLIP if len(names) == 1 else GlyphDualLoadCLIP
    [clip] = loader.execute(*names, type=type, **EXACT | options).result
    assert isinstance(clip, GlyphCLIP)
    return clip


def builtin(*names, type="stable_diffusion"):
    loader = nodes.CLIPLoader() if len(names) == 1 else nodes.DualCLIPLoader()
    return loader.load_clip(*names, type, "cpu")[0]


def conditioning(clip, prompt=PROMPT, **options):
    return clip.encode_from_tokens_scheduled(clip.tokenize(prompt, **options))


def assert_writes_alike(found, expected):
    assert found[0] == expected[0] and relative_error(found[1], expected[1]) < 1e-4


def without_suppressed(written):
    """Gemma 4 gives some tokens the lowest number that there is, which would hide any error."""
    return written[0], written[1].clamp_min(-100)


@pytest.mark.parametrize("kind", READERS)
def test_each_encodes_as_load_clip_does(files, assert_same, set_flag, kind):
    if kind == "GPT_OSS_20B":
        set_flag("fp32_text_enc")  # or ComfyUI computes it in fp16
    names = files(kind)
    clips = ours(*names), builtin(*names)
    for options in [{}, *[{"image": PICTURE}] * kind.startswith("QWEN35")]:
        assert_same(*(conditioning(clip, **options) for clip in clips))
    assert clips[0].encoder.builtin is None


@pytest.mark.parametrize("kind", WRITERS)
def test_each_writes_as_load_clip_does(files, write, kind):
    names = files(kind, storage="fp32")
    clips = ours(*names), builtin(*names)
    sound = {"waveform": torch.linspace(-1, 1, 4000).sin()[None, None], "sample_rate": 16000}
    media = [{"image": PICTURE}] * (kind in ("QWEN35_9B", "GEMMA_4_E2B", "GEMMA_4_12B"))
    for options in [{}, *media, *[{"audio": sound}] * (kind == "GEMMA_4_E2B")]:
        assert_writes_alike(*(without_suppressed(write(clip, **options)) for clip in clips))
    assert clips[0].encoder.builtin is None


def test_newbies_pair_equals_the_dual_loader(files, assert_same):
    names = files("GEMMA_3_4B", "JINA_CLIP_2", type="newbie")
    assert_same(*(conditioning(load(*names, type="newbie")) for load in (ours, builtin)))


@pytest.mark.parametrize("device", ["cpu", "default"])
def test_ace_steps_pair_writes_its_audio_codes(files, small_comfyui, monkeypatch, device, request):
    build = llama.Llama2_.__init__

    def widened(self, config, **others):
        if isinstance(config, llama.Qwen3_06B_ACE15_Config):  # ComfyUI tells it by its width
            vars(config).update(DECODER | {"hidden_size": 1024, "num_hidden_layers": 1})
            return build.__wrapped__(self, config, **others)
        return build(self, config, **others)

    small_comfyui.enter_context(mock.patch.object(llama.Llama2_, "__init__", widened))
    names = files("QWEN3_06B", "QWEN3_2B", type="ace")
    options = {"lyrics": "la la", "duration": 1, "bpm": 90, "temperature": 0.0}
    [[expected, extras]] = conditioning(builtin(*names, type="ace"), **options)
    if device != "cpu":
        request.getfixturevalue("card")
        on_cpu = torch.Generator  # a simulated card has none
        monkeypatch.setattr(torch, "Generator", lambda **_: on_cpu())
        kernel = "comfy_kitchen.flash_attention_decode_is_available"  # nor this kernel
        monkeypatch.setattr(kernel, lambda _: False, raising=False)
        monkeypatch.setattr(management, "should_use_bf16", lambda *_, **__: False)
    [[found, own]] = conditioning(ours(*names, type="ace", device=device), **options)
    assert relative_error(found, expected) < 1e-4
    assert own["audio_codes"] == extras["audio_codes"] and len(own["audio_codes"][0]) == 5


def in_bf16(clip):
    """ComfyUI's model with its weights and all that passes between its layers in bf16."""
    for layer in clip.cond_stage_model.modules():
        if not [*layer.children()] and layer.state_dict():
            layer.to(torch.bfloat16).register_forward_hook(lambda _, __, out: rounded(out))
            layer.register_forward_pre_hook(lambda _, given: rounded(given))
    return clip


def rounded(values):
    narrow = lambda each: each.bfloat16().to(each.dtype) if each.is_floating_point() else each  # noqa: E731
    return torch.utils._pytree.tree_map_only(torch.Tensor, narrow, values)


@pytest.mark.parametrize(
    "kind", ["CLIP_G", "T5_GEMMA", "T5_XXL_OLD", "GPT_OSS_20B", "QWEN35_2B", "GEMMA_4_E4B"]
)
def test_balanced_is_no_further_from_fp32_than_bf16_is(files, write, monkeypatch, reports, kind):
    monkeypatch.setattr(comfyui, "SMALL_MODEL", 0)
    names = files(kind, storage="bf16")
    clips = ours(*names, precision="balanced"), in_bf16(builtin(*names)), builtin(*names)
    found, narrow, expected = (
        conditioning(clip)[0][0] if kind in READERS else write(clip, length=1)[1] for clip in clips
    )
    assert relative_error(found, expected) <= relative_error(narrow, expected)
    assert all("balanced" in each.status.arithmetic for each in reports)


def test_a_small_model_stays_in_fp32(files, assert_same):
    names = files("CLIP_L")
    assert_same(conditioning(ours(*names, precision="balanced")), conditioning(builtin(*names)))


@pytest.mark.parametrize("kind", ["lora", "loha"])
def test_loras_the_status_and_self_check(files, assert_same, write_lora, with_lora, write, kind):
    names, start = files("QWEN35_2B", storage="fp32"), "text_encoders.qwen35_2b.transformer"
    layers = {f"{start}.model.layers.0.linear_attn.out_proj": (64, 256)}
    layers |= {
        f"{start}.model.embed_tokens": (248320, 64),
        f"{start}.visual.blocks.0.attn.proj": (32, 32),
    }
    lora, plain = write_lora(layers, kind=kind), ours(*names)
    clips = [with_lora(each, lora) for each in (plain, builtin(*names))]
    assert_same(*(conditioning(clip, image=PICTURE) for clip in clips))
    assert_writes_alike(*map(write, clips))
    assert relative_error(conditioning(clips[0])[0][0], conditioning(plain)[0][0]) > 0.01
    assert "Device: cpu" in GlyphTextEncode.execute(clips[0], PROMPT).result[1]
    report = GlyphSelfCheck.execute(clips[0]).result[0]
    assert report.startswith("Verdict: PASSED") and "Qwen35TEModel" in report


def test_a_batch_is_in_order(files, assert_same):
    names, prompts = files("T5_GEMMA"), ["a fox", "rain falls", "a fox"]
    found, *_ = GlyphTextEncodeBatch.execute([ours(*names)], prompts).result
    for each, prompt in zip(found, prompts, strict=True):
        assert_same(each, conditioning(builtin(*names), prompt))


@pytest.mark.parametrize("storage", ["int8_convrot", "nvfp4"])
def test_quantised_shards_are_never_widened_whole(
    files, text_encoders_dir, write, monkeypatch, storage
):
    monkeypatch.setitem(SMALL[qwen35.Qwen35Transformer], "intermediate_size", 256)
    [name] = files("QWEN35_4B", storage="bf16")
    state = load_file(text_encoders_dir / name)
    for key in [key for key in state if key.endswith("mlp.down_proj.weight")]:
        layer = quantised_layer(state[key].float(), storage)
        state |= {key.removesuffix("weight") + part: each for part, each in layer.items()}
    save_file(state, whole := text_encoders_dir / f"any_{storage}.safetensors")
    for first in (0, 1):
        part = {key: state[key] for key in sorted(state)[first::2]}
        save_file(part, shard := whole.with_stem(f"any_{storage}-0000{first + 1}-of-00002"))
    expected, widened, dequantize = write(builtin(whole.name)), [0], StoredTensor.dequantize

    def counted(self, *given, **named):
        widened.append((values := dequantize(self, *given, **named)).numel())
        return values

    monkeypatch.setattr(StoredTensor, "dequantize", counted)
    found = write(ours(shard.name))
    # ComfyUI rounds such weights to bf16.
    assert found[0] == expected[0] and relative_error(found[1], expected[1]) < 5e-3
    assert max(widened) < 248320 * 64 / 100


def test_gpt_oss_multiplies_its_experts_as_they_are_stored(
    files, text_encoders_dir, assert_same, set_flag
):
    set_flag("fp32_text_enc")
    [name] = files("GPT_OSS_20B")
    state = load_file(text_encoders_dir / name)
    for key in [key for key in state if ".experts." in key and key.endswith("weight")]:
        layers = [quantised_layer(each.float(), "nvfp4") for each in state[key]]
        start = key.removesuffix("weight")
        state |= {start + part: torch.stack([it[part] for it in layers]) for part in layers[0]}
        state[f"{start}comfy_quant"] = layers[0]["comfy_quant"]
    save_file(state, text_encoders_dir / "any_experts.safetensors")
    clip = ours("any_experts.safetensors")
    assert_same(conditioning(clip), conditioning(builtin("any_experts.safetensors")))
    assert sum(each.storage == "nvfp4" for each in clip.encoder.matrices.values()) == 24 * 2 * 5


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_on_a_card_and_on_one_that_is_too_small(files, assert_same, card, reports):
    names = files("QWEN35_2B")
    expected, clip = conditioning(builtin(*names), image=PICTURE), ours(*names, device="default")
    assert_same(conditioning(clip, image=PICTURE), expected)
    assert reports[-1].status.placement.mode == "gpu" and card.used
    management.unload_all_models()
    card.size = card.used + 20_000
    assert_same(conditioning(clip, image=PICTURE), expected)
    assert reports[-1].status.placement.mode == "cpu"


def test_shards_write_on_a_card_and_send_their_head_once(
    files, text_encoders_dir, write, card, monkeypatch
):
    monkeypatch.setattr(management, "should_use_bf16", lambda *_, **__: False)
    [name] = files("GEMMA_4_E2B", storage="fp32")
    state = load_file(text_encoders_dir / name)
    for first in (0, 1):
        part = {key: state[key] for key in sorted(state)[first::2]}
        save_file(
            part, shard := text_encoders_dir / f"any_gemma-0000{first + 1}-of-00002.safetensors"
        )
    expected, clip = write(builtin(name), length=4), ours(shard.name, device="default")
    card.uploaded = 0
    assert_writes_alike(write(clip, length=4), expected)
    assert 1 < card.uploaded / state["model.embed_tokens.weight"].nbytes < 1.5
    assert clip.encoder.builtin is None


def test_an_architecture_that_comfyui_adds_next_month(
    text_encoders_dir, assert_same, write_lora, with_lora, monkeypatch, card
):
    class Mixer(torch.nn.Module):
        """It reads some weights directly, and has a buffer that it computes itself."""

        def __init__(self, config, dtype, device, ops):
            super().__init__()
            made = {"dtype": dtype, "device": device}
            self.num_layers, self.words = 1, ops.Embedding(151936, 32, **made)
            self.mix, self.out = (
                ops.Conv1d(32, 32, 3, padding=1, **made),
                ops.Linear(32, 48, **made),
            )
            self.gain = torch.nn.Parameter(torch.empty(32, **made))
            self.register_buffer("waves", torch.arange(48.0, device=device).cos(), persistent=False)

        def get_input_embeddings(self):
            return self.words

        def forward(self, ids, mask, embeds, **_):
            x = self.mix(embeds.mT).mT * self.gain.to(embeds).exp()
            x = self.out(x) @ self.out.weight.to(x) @ self.out.weight.to(x).T
            return x + self.waves.to(x), None

    def model(**given):
        settings = {"textmodel_json_config": {}, "special_tokens": {"pad": 151643}}
        wrapper = functools.partial(comfy.sd1_clip.SDClipModel, model_class=Mixer, **settings)
        return comfy.sd1_clip.SD1ClipModel(
            name="qwen3_4b", clip_model=wrapper, **given | {"dtype": torch.float32}
        )

    monkeypatch.setattr(z_image, "te", lambda **_: model)
    path = text_encoders_dir / "any_next_month.safetensors"
    comfy_standins.write(path, Mixer({}, None, "meta", comfy.ops.manual_cast), "fp32", {})
    lora = write_lora({"text_encoders.transformer.out": (48, 32)})
    with told("QWEN3_4B"):
        clips = ours(path.name), ours(path.name, device="gpu"), builtin(path.name)
    *found, expected = (conditioning(with_lora(clip, lora)) for clip in clips)
    for each in found:
        assert_same(each, expected)


def test_a_weight_that_no_file_set_is_an_error_only_if_it_counts(
    files, text_encoders_dir, assert_same, write
):
    def without(kind, lacking):
        [name] = files(kind)
        state = {k: v for k, v in load_file(text_encoders_dir / name).items() if lacking not in k}
        save_file(state, path := text_encoders_dir / f"any_without_{lacking}.safetensors")
        return ours(path.name), name

    clip, whole = without("CLIP_L", "text_projection")
    assert_same(conditioning(clip), conditioning(builtin(whole)))
    with pytest.raises(ge.GlyphEncoderError, match=r"is incomplete: it has no text_projection"):
        conditioning(without("CLIP_H", "text_projection")[0])
    clip, _ = without("QWEN35_2B", "layers.1.linear_attn.A_log")
    for use in (conditioning, write):
        with pytest.raises(ge.GlyphEncoderError, match=r"A_log.safetensors is incomplete.*A_log,"):
            use(clip)
    clip, whole = without("QWEN35_2B", "visual")
    assert_same(conditioning(clip), conditioning(builtin(whole)))
    with pytest.raises(ge.GlyphEncoderError, match="has no vision tower"):
        conditioning(clip, image=PICTURE)


def test_dropping_it_lets_go_of_the_file_without_a_search_for_cycles(files, write):
    names = files("QWEN35_2B")
    gc.disable()
    try:
        clip = ours(*names)
        conditioning(clip, image=PICTURE), write(clip)
        weights = list(map(weakref.ref, clip.encoder.stored.values()))
        del clip
        assert not any(each() for each in weights)
    finally:
        gc.enable()
