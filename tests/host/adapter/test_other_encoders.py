"""T5, UMT5, Gemma, Mistral and Llama behind the twin loaders.

The files are written from `transformers`' models, and the GGUF files as llama.cpp converts them.
"""

import base64
import functools
import json
import re

import comfy.clip_model
import comfy.sd
import comfy.sd1_clip
import gguf
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from comfy.text_encoders import llama, lt, t5
from comfy_extras.nodes_lt_audio import LTXAVTextEncoderLoader
from comfy_extras.nodes_model_merging import CLIPMergeSimple
from sentencepiece import sentencepiece_model_pb2

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.devtools.quantised_standins import quantised_layer
from glyph_encoder.devtools.resizing import resized
from glyph_encoder.nodes.adapter.clip import GlyphCLIP
from glyph_encoder.nodes.adapter.loading.loaders import check_choice, load_type
from glyph_encoder.nodes.encode import GlyphTextEncode, GlyphTextEncodeBatch
from glyph_encoder.nodes.self_check import GlyphSelfCheck
from glyph_encoder.nodes.twin_loaders import (
    GlyphDualLoadCLIP,
    GlyphLoadCLIP,
    GlyphLTXTextEncoderLoader,
)
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.engine.engine import Engine
from glyph_encoder.text_encoders.models.runner import Overlay
from glyph_encoder.text_encoders.options import Options

PROMPT = "<start_of_turn>a (red:1.3) fox  runs\nover ﬁne snow, 夜"
EXACT = {"precision": "exact", "cache": False, "device": "cpu"}
T5 = {"d_model": 64, "d_ff": 64, "num_heads": 2, "d_kv": 64, "num_layers": 3}
DECODER = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
DECODER |= {"num_key_value_heads": 2, "num_hidden_layers": 6, "vocab_size": 512}
GEMMA = DECODER | {"head_dim": 256, "query_pre_attn_scalar": 256}
LLAMA = DECODER | {"head_dim": 128, "rms_norm_eps": 1e-5}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
# Each one's class, its published settings at a small size, and ComfyUI's name for it.
MODELS = {
    "t5": ("T5EncoderModel", T5 | {"feed_forward_proj": "gated-gelu"}, "T5_XXL"),
    "umt5": ("UMT5EncoderModel", T5 | {"vocab_size": 512, "num_layers": 24}, "T5_XXL"),
    # Without its cap on the scores, which ComfyUI leaves out.
    "gemma2": ("Gemma2Model", GEMMA | {"attn_logit_softcapping": None}, "GEMMA_2_2B"),
    "gemma3": (
        "Gemma3TextModel",
        GEMMA | {"sliding_window": 1024, "rope_parameters": GEMMA3_ROPE},
        "GEMMA_3_4B",
    ),
    "mistral": (
        "MistralModel",
        LLAMA | {"rope_theta": 1e9, "num_hidden_layers": 30},
        "MISTRAL3_24B_PRUNED_FLUX2",
    ),
    "llama": ("LlamaModel", LLAMA | {"rope_theta": 5e5, "vocab_size": 128320}, "LLAMA3_8"),
}
MISTRAL_SPECIAL = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
]
MISTRAL_WORDS = [*(bytes([byte]) for byte in range(256)), b" r", b" re", b"ox", "夜".encode()[:2]]


@functools.cache
def reference(name):
    kind, settings, _ = MODELS[name]
    model_class = getattr(transformers, kind)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings)).eval().requires_grad_(False)
    for key, each in model.named_parameters():
        if each.ndim == 1:
            each += torch.randn_like(each) / 5
        elif "t5" not in name or "relative" in key:
            each.normal_(std=1 if "relative" in key else each.shape[1] ** -0.5)
        each.copy_(each.half())  # to which ComfyUI rounds some of them
    return model


@functools.cache
def state_of(name):
    start = "" if "t5" in name else "model."
    state = {start + key: each.clone() for key, each in reference(name).state_dict().items()}
    if name == "mistral":
        vocab = [
            {"rank": n, "token_bytes": base64.b64encode(w).decode()}
            for n, w in enumerate(MISTRAL_WORDS)
        ]
        special = [{"rank": n, "token_str": each} for n, each in enumerate(MISTRAL_SPECIAL)]
        config = {"default_vocab_size": 512, "default_num_special_tokens": len(special)}
        text = json.dumps({"config": config, "vocab": vocab, "special_tokens": special})
        state["tekken_model"] = torch.tensor(list(text.encode()), dtype=torch.uint8)
    elif name not in ("t5", "llama"):
        state["spiece_model"] = standins.spiece_model(
            families.UMT5 if name == "umt5" else families.GEMMA3
        )
    return state


def write_gguf(path, name, **split):
    kind = "t5encoder" if "t5" in name else name.replace("mistral", "llama")
    writer, state = gguf.GGUFWriter(path, kind, **split), dict(state_of(name))
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    if state.pop("tekken_model", None) is not None:
        alphabet = gguf.vocab.bytes_to_unicode()
        writer.add_tokenizer_pre("tekken")
        writer.add_token_list(
            MISTRAL_SPECIAL + ["".join(map(alphabet.get, w)) for w in MISTRAL_WORDS]
        )
        writer.add_token_types([3] * len(MISTRAL_SPECIAL) + [1] * len(MISTRAL_WORDS))
    if (packed := state.pop("spiece_model", None)) is not None:
        model = sentencepiece_model_pb2.ModelProto.FromString(packed.numpy().tobytes())
        tokens, types = [p.piece for p in model.pieces], [p.type for p in model.pieces]
        if "gemma" in name:
            types[tokens.index("<start_of_turn>")] = types[tokens.index("<unk>")] = 3
            tokens[tokens.index("▁▁")] = "  "
        else:
            writer.add_precompiled_charsmap(model.normalizer_spec.precompiled_charsmap)
            writer.add_remove_extra_whitespaces(True)
        writer.add_tokenizer_model("llama" if "gemma" in name else "t5")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_token_scores([each.score for each in model.pieces])
        writer.add_pad_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_bos_token_id(2)
    state.pop("encoder.embed_tokens.weight", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], 30)
    for key, each in state.items():
        if "gemma" in name and key.endswith("norm.weight"):
            each = each + 1
        if kind == "llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            each = each.view(-1, 2, 64, 64).transpose(1, 2).reshape(each.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), each.numpy())
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def random_like(module):
    random = torch.Generator().manual_seed(0)
    return {k: torch.randn(v.shape, generator=random) / 7 for k, v in module.state_dict().items()}


class MistralConverter:
    """ComfyUI 0.30 calls one that `transformers` no longer has. This one merges nothing."""

    def __init__(self, vocab, additional_special_tokens):
        self.vocab, self.special = vocab, additional_special_tokens

    def converted(self):
        alphabet = gguf.vocab.bytes_to_unicode()
        names = [w if isinstance(w, str) else "".join(map(alphabet.get, w)) for w in self.vocab]
        made = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(names)}, []))
        made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        made.add_special_tokens(self.special)
        return made


@pytest.fixture
def file_of(text_encoders_dir, monkeypatch):
    """Gives a file's name, and a ComfyUI that builds its model."""
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 224}
    for key, value in tower.items():
        monkeypatch.setitem(llama.GEMMA3_VISION_CONFIG, key, value)
    monkeypatch.setattr("transformers.integrations.mistral.MistralConverter", MistralConverter)
    sizes = {}, {}

    def file_of(name, suffix="safetensors", change=None):
        _, settings, kind = MODELS[name]
        monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel[kind])
        sizes["t5" in name].update({k: v for k, v in settings.items() if k in T5 | DECODER})
        path = text_encoders_dir / f"other_{name}_{change and change.__name__}.{suffix}"
        if suffix == "gguf":
            write_gguf(path, name)
        elif not path.exists():
            safetensors.torch.save_file((change or dict)(state_of(name)), path)
        return path.name

    with resized(*sizes, projection=(32, 16)):
        yield file_of


@pytest.fixture
def ltx(file_of, base_dir):
    """The CLIPs of both loaders for LTX."""

    def ltx(suffix="safetensors", change=None, is_dual=True, **options):
        shapes = {"aggregate_embed.weight": (32, 64 * 7)}
        if is_dual:
            shapes = {
                f"{kind}_aggregate_embed.{name}": shape
                for kind, width in (("video", 32), ("audio", 16))
                for name, shape in (("weight", (width, 64 * 7)), ("bias", (width,)))
            }
        state = {
            f"text_embedding_projection.{k}": torch.randn(s).bfloat16() for k, s in shapes.items()
        }
        path = base_dir / "models" / "checkpoints" / f"ltx_{is_dual}.safetensors"
        path.parent.mkdir(exist_ok=True)
        if not path.exists():
            safetensors.torch.save_file(state | {"model.diffusion_model.x": torch.ones(1)}, path)
        options, name = EXACT | options, file_of("gemma3", suffix, change)
        [ours] = GlyphLTXTextEncoderLoader.execute(name, path.name, **options).result
        name = file_of("gemma3", change=change)
        return ours, LTXAVTextEncoderLoader.execute(name, path.name, options["device"]).result[0]

    return ltx


@pytest.fixture
def rows(monkeypatch):
    """How many each call asks an engine for."""
    seen, encode = [], Engine.encode_with

    def counting(self, inputs, *others):
        if self.weights.identity:  # one of our own models
            seen.append(sum(each.length for each in inputs))
        return encode(self, inputs, *others)

    monkeypatch.setattr(Engine, "encode_with", counting)
    return seen


def both(name, type, **options):
    [ours] = GlyphLoadCLIP.execute(name, type=type, **EXACT | options).result
    return ours, nodes.CLIPLoader().load_clip(name, type, "cpu")[0]


def conditioning(clip, prompt=PROMPT, **options):
    return clip.encode_from_tokens_scheduled(clip.tokenize(prompt, **options))


def tokens_in(clip, prompt):
    [[section]] = clip.tokenize(prompt).values()
    return sum(token != 0 for token, _ in section)


@pytest.mark.parametrize(
    ("name", "type"),
    [
        ("umt5", "wan"),
        ("t5", "chroma"),
        ("gemma2", "lumina2"),
        ("gemma3", "lumina2"),
        ("mistral", "flux2"),
        ("llama", "hidream"),
    ],
)
def test_each_equals_load_clip_and_transformers_also_from_gguf(file_of, assert_same, name, type):
    ours, theirs = both(file_of(name), type)
    clips = [ours]
    if name != "llama":  # whose GGUF files are like Mistral's
        clips += GlyphLoadCLIP.execute(file_of(name, "gguf"), type=type, **EXACT).result
    for clip in clips:
        assert isinstance(clip, GlyphCLIP) and clip.tokenize(PROMPT) == theirs.tokenize(PROMPT)
    for prompt in (PROMPT, ""):
        expected = conditioning(theirs, prompt)
        for clip in clips:
            [[found, extras]] = conditioning(clip, prompt)
            if name == "llama":  # HiDream has it among its extras, beside zeros
                key = "conditioning_llama3"
                assert relative_error(extras[key], expected[0][1][key]) < 1e-4
            else:
                assert_same([[found, extras]], expected)
    ids = torch.randint(512, (1, 1100 if name == "gemma3" else 150))  # past the window or buckets
    [prefix], _ = ours.encoder.prefixes.values(), ours.load_model()
    inner = ours.cond_stage_model.get_submodule(prefix[:-1])
    found, before_last = inner(
        ids, None, intermediate_output=-2, final_layer_norm_intermediate=False
    )
    expected = reference(name)(ids, output_hidden_states=True)
    assert relative_error(before_last, expected.hidden_states[-2]) < 1e-4
    assert (
        name == "mistral" or relative_error(found, expected.last_hidden_state) < 1e-4
    )  # it is cut


@pytest.mark.parametrize(
    ("name", "type"),
    [("umt5", "wan"), ("gemma3", "lumina2"), ("mistral", "flux2"), ("llama", "hidream")],
)
def test_a_split_gguf_equals_the_whole_one(file_of, text_encoders_dir, name, type):
    """Only the first shard has the settings, and it may have no tensor."""
    whole = file_of(name, "gguf")
    write_gguf(
        text_encoders_dir / f"split_{name}.gguf", name, split_max_tensors=30, small_first_shard=True
    )
    shard = max(text_encoders_dir.glob(f"split_{name}-*")).name
    found, expected = (
        conditioning(GlyphLoadCLIP.execute(each, type=type, **EXACT).result[0])
        for each in (shard, whole)
    )
    key = "conditioning_llama3"
    assert torch.equal(*(extras.get(key, rows) for [(rows, extras)] in (found, expected)))


@pytest.mark.parametrize(("name", "type"), [("t5", "ltxv"), ("gemma2", "pixeldit")])
def test_padding_that_is_masked_but_read_is_computed(file_of, assert_same, name, type):
    assert_same(*map(conditioning, both(file_of(name), type)))


def test_wan_computes_no_padding_and_our_nodes_work_behind_it(file_of, assert_same, rows):
    ours, theirs = both(file_of("umt5"), "wan", cache=True)
    prompts = ["a fox", "rain falls on a quiet road"]
    found, *_ = GlyphTextEncodeBatch.execute([ours], prompts).result
    assert rows == [sum(tokens_in(theirs, each) for each in prompts)]
    for prompt, each in zip(prompts, found, strict=True):
        assert_same(each, conditioning(theirs, prompt))
    reports = [GlyphTextEncode.execute(ours, "a road").result[1] for _ in range(2)]
    assert "Cache: miss" in reports[0] and "Cache: hit, in" in reports[1]
    assert GlyphSelfCheck.execute(ours).result[0].startswith("Verdict: PASSED")


def as_scaled_fp8(state):
    scaled = {**state, "scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for key, each in state.items():
        if ".block." in key and each.ndim == 2 and "relative" not in key:
            scale = scaled[key.replace(".weight", ".scale_weight")] = each.abs().max() / 448
            scaled[key] = (each / scale).to(torch.float8_e4m3fn)
    return scaled


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_wans_fp8_file_runs_on_a_card(file_of, assert_same, card, reports):
    ours, theirs = both(file_of("umt5", change=as_scaled_fp8), "wan", device="default")
    assert_same(conditioning(ours), conditioning(theirs))
    assert reports[0].status.placement.mode == "gpu"


@pytest.fixture
def clip_l(monkeypatch):
    build = comfy.clip_model.CLIPTextModel.__init__
    small = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 3}
    monkeypatch.setattr(
        comfy.clip_model.CLIPTextModel, "__init__", lambda s, c, *a: build(s, c | small, *a)
    )
    state = random_like(comfy.sd1_clip.SDClipModel().transformer)
    del state["text_projection.weight"]  # as in the published file
    return state


def test_flux_takes_loras_for_both_encoders_and_clip_skip(
    file_of, text_encoders_dir, assert_same, write_lora, with_lora, clip_l, set_flag
):
    set_flag("fp32_text_enc")  # or ComfyUI rounds the LoRA into fp16
    safetensors.torch.save_file(clip_l, text_encoders_dir / "flux_clip_l.safetensors")
    names = "flux_clip_l.safetensors", file_of("t5")
    lora = write_lora(
        {
            "lora_te1_text_model_encoder_layers_0_mlp_fc1": (48, 48),
            "text_encoders.t5xxl.transformer.encoder.block.1.layer.1.DenseReluDense.wo": (64, 64),
        }
    )
    [ours] = GlyphDualLoadCLIP.execute(*names, type="flux", **EXACT).result
    clips = [
        with_lora(each, lora)
        for each in (ours, nodes.DualCLIPLoader().load_clip(*names, "flux")[0])
    ]
    assert len(clips[0].patcher.patches) == 2
    assert_same(*(conditioning(nodes.CLIPSetLastLayer().set_last_layer(c, -2)[0]) for c in clips))


def as_bf16_with_a_tower(state):
    whole = random_like(llama.Gemma3_12B({}, torch.float32, "cpu", comfy.ops.manual_cast)) | state
    return {
        key: each.bfloat16() if each.is_floating_point() else each for key, each in whole.items()
    }


def test_ltx_equals_its_loader_without_computing_the_padding(ltx, assert_same, rows):
    ours, theirs = ltx(change=as_bf16_with_a_tower)
    picture = {"image": torch.rand(1, 40, 60, 3), "skip_template": False}
    for prompt, options in ((PROMPT, {}), ("夜 " * 270, {}), ("a fox", picture)):
        assert_same(*(conditioning(clip, prompt, **options) for clip in (ours, theirs)))
    assert rows[:2] == [tokens_in(theirs, PROMPT), 1081] and rows[2] < 512


def test_gemma_writes_about_a_picture_with_and_without_ltx(ltx, file_of, monkeypatch):
    pairs, name = [ltx(change=as_bf16_with_a_tower)], file_of("gemma3", change=as_bf16_with_a_tower)
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel.GEMMA_3_12B)
    options = {"image": torch.rand(1, 40, 60, 3), "skip_template": False}
    for clips in (*pairs, both(name, "ltxv")):
        for clip in clips:
            getattr(clip.tokenizer, "gemma3_12b", clip.tokenizer).min_length = 1
        found, expected = (c.generate(c.tokenize("a fox", **options), False, 4) for c in clips)
        assert found == expected and clips[0].encoder.builtin is None


def test_ltxs_mixed_file_in_bf16_on_a_card(ltx, card, reports):
    def as_fp4_mixed(state):
        state = as_bf16_with_a_tower(state)
        for key in [key for key in state if key.startswith("model.") and "mlp." in key]:
            layer = quantised_layer(state[key], "nvfp4")
            state |= {key.removesuffix("weight") + name: each for name, each in layer.items()}
        return state

    ours, _ = ltx(change=as_fp4_mixed, device="default", precision="balanced")
    exact, theirs = ltx(change=as_fp4_mixed)
    found, near, expected = (conditioning(each)[0][0] for each in (ours, exact, theirs))
    assert "bf16" in reports[0].status.arithmetic
    assert relative_error(found, expected) < 0.03 and relative_error(near, expected) < 1e-4


def test_the_first_ltx_from_gguf_which_has_no_tower(ltx, assert_same):
    ours, theirs = ltx("gguf", is_dual=False)
    assert_same(conditioning(ours), conditioning(theirs))
    with pytest.raises(ge.GlyphEncoderError, match=r"gguf has no vision tower"):
        conditioning(ours, "a fox", image=torch.rand(1, 8, 8, 3), skip_template=False)


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_ltx_and_its_projection_run_on_a_card(ltx, driver, reports, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *_, **__: False)
    ours, theirs = ltx(change=as_bf16_with_a_tower, device="default")
    prompt = PROMPT if comfy.memory_management.aimdo_enabled else "夜 " * 270  # past the window
    found, expected = conditioning(ours, prompt), conditioning(theirs, prompt)
    assert len(ours.encoder.gpu_runners) == 2
    assert reports[0].status.placement.mode == "gpu"
    assert relative_error(found[0][0], expected[0][0]) < 1e-4


def test_a_merge_patches_gemmas_norms_before_one_is_added(file_of, assert_same):
    def doubled(state):
        return {key: each * 2 if "norm" in key else each for key, each in state.items()}

    pairs = zip(
        both(file_of("gemma2"), "lumina2"),
        both(file_of("gemma2", change=doubled), "lumina2"),
        strict=True,
    )
    assert_same(*(conditioning(CLIPMergeSimple().merge(*pair, 0.3)[0]) for pair in pairs))


def test_what_clip_save_wrote_loads_with_its_tokenizer(file_of, text_encoders_dir, assert_same):
    ours, theirs = both(file_of("gemma2"), "lumina2")
    state = {key: each.clone() for key, each in ours.state_dict_for_saving().items()}
    safetensors.torch.save_file(state, text_encoders_dir / "saved_gemma.safetensors")
    [saved] = GlyphLoadCLIP.execute("saved_gemma.safetensors", type="lumina2", **EXACT).result
    assert_same(conditioning(saved), conditioning(theirs))


def test_a_file_without_its_tokenizer_is_told_so(file_of):
    def bare(state):
        return {key: each for key, each in state.items() if key != "spiece_model"}

    with pytest.raises(ge.GlyphEncoderError, match=r"holds no tokenizer.*none for Gemma 2"):
        both(file_of("gemma2", change=bare), "lumina2")


def test_a_quantised_projection_is_read_with_its_scale(base_dir, file_of, assert_same):
    layer = quantised_layer(torch.randn(32, 64 * 7), "fp8_by_row")
    plain = {"weight": layer["weight"].float() * layer["weight_scale"]}
    (folder := base_dir / "models" / "checkpoints").mkdir(exist_ok=True)
    clips = []
    for name, own in (("ltx_fp8.safetensors", layer), ("ltx_widened.safetensors", plain)):
        state = {f"text_embedding_projection.{k}": v for k, v in own.items()}
        safetensors.torch.save_file(state, folder / name)
        clips += GlyphLTXTextEncoderLoader.execute(file_of("gemma3"), name, **EXACT).result
    assert_same(*map(conditioning, clips))


def test_ltxs_projection_stays_in_its_file_beside_a_gguf(ltx):
    matrices = ltx("gguf")[0].encoder.matrices
    projection = matrices["text_embedding_projection.video_aggregate_embed"].data
    assert projection.dtype == torch.bfloat16 and not projection.untyped_storage().resizable()


def test_ltx_from_gguf_takes_two_padded_sections(ltx, assert_same):
    def in_two_sections(clip):
        [(key, first)], [second] = clip.tokenize("a fox").items(), clip.tokenize("snow").values()
        return clip.encode_from_tokens_scheduled({key: first + second})

    assert_same(*map(in_two_sections, ltx("gguf")))


def test_a_t5_that_has_changed_runs_comfyuis_forward(file_of, assert_same, monkeypatch, reports):
    monkeypatch.setitem(t5.activations, "gelu_pytorch_tanh", torch.relu)
    assert_same(*map(conditioning, both(file_of("umt5"), "wan")))
    assert "its T5 computes something else" in reports[0].notices[0]


def test_an_ltx_that_reads_its_padding_gets_it(ltx, assert_same, monkeypatch):
    def reading_all(self, pairs):
        return self.gemma3_12b.encode_token_weights(pairs["gemma3_12b"])

    monkeypatch.setattr(lt.LTXAVTEModel, "encode_token_weights", reading_all)
    assert_same(*map(conditioning, ltx()))


def test_a_merged_clip_whose_file_is_overwritten_is_refused(file_of, text_encoders_dir):
    def second(state):
        return dict(state)

    first, other = both(file_of("gemma2"), "lumina2")[0], file_of("gemma2", change=second)
    [merged] = CLIPMergeSimple().merge(first, both(other, "lumina2")[0], 0.5)
    conditioning(merged)
    (text_encoders_dir / other).write_bytes(b"a smaller file")
    with pytest.raises(ge.GlyphEncoderError, match=f"{other} changed on disk"):
        conditioning(merged, "a fox")


def test_gemma_writes_as_the_built_in_one_does(ltx, monkeypatch):
    """LTX pads to 1,024 tokens, so the steps after the prompt reach past the sliding window."""
    sample, seen = llama.BaseGenerate.sample_token, []

    def watched(self, logits, *arguments, **options):
        seen.append(logits.clone())
        return sample(self, logits, *arguments, **options)

    monkeypatch.setattr(llama.BaseGenerate, "sample_token", watched)
    ours, theirs = ltx()
    texts = [clip.generate(clip.tokenize("a fox"), False, 4) for clip in (ours, theirs)]
    assert texts[0] == texts[1] and ours.encoder.builtin is None
    assert relative_error(torch.cat(seen[:4]), torch.cat(seen[4:])) < 1e-4


WAN_NAMES = {
    "shared.": "token_embedding.",
    "encoder.final_layer_norm": "norm",
    "encoder.block.": "blocks.",
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.SelfAttention": "attn",
    "layer.0.layer_norm": "norm1",
    "layer.1.layer_norm": "norm2",
    "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
    "layer.1.DenseReluDense.wi_1": "ffn.fc1",
    "layer.1.DenseReluDense.wo": "ffn.fc2",
}


@pytest.fixture
def folder(text_encoders_dir, request):
    path = text_encoders_dir / re.sub(r"\W", "_", request.node.name) / "text_encoder"
    path.mkdir(parents=True)
    return path


def ours_from(path, type):
    return GlyphLoadCLIP.execute("/".join(path.parts[-3:]), type=type, **EXACT).result[0]


def write_plain_gguf(path, architecture, state):
    """With the names of the safetensors file, and a tokenizer's bytes as floats."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, each in state.items():
        writer.add_tensor(key, (each.half() if each.dtype == torch.uint8 else each.float()).numpy())
    finish(writer)
    return path


@pytest.mark.parametrize(
    ("name", "place"), [("enc.safetensors", "."), ("enc.pth", "google/umt5-xxl")]
)
def test_wans_own_file(file_of, folder, assert_same, name, place):
    expected, state = conditioning(both(file_of("umt5"), "wan")[1]), dict(state_of("umt5"))
    tokenizer, _ = state.pop("spiece_model"), state.pop("encoder.embed_tokens.weight")
    for old, new in WAN_NAMES.items():
        state = {key.replace(old, new): each for key, each in state.items()}
    (torch.save if name.endswith("pth") else safetensors.torch.save_file)(state, folder / name)
    with pytest.raises(ge.GlyphEncoderError, match=r"spiece\.model from https.*google/umt5-xxl"):
        ours_from(folder / name, "wan")
    (folder / place).mkdir(parents=True, exist_ok=True)
    (folder / place / "spiece.model").write_text("<!DOCTYPE html>")
    with pytest.raises(ge.GlyphEncoderError, match=r"spiece\.model is damaged"):
        ours_from(folder / name, "wan")
    (folder / place / "spiece.model").write_bytes(tokenizer.numpy())
    assert_same(conditioning(ours_from(folder / name, "wan")), expected)


@pytest.mark.parametrize("place", [".", "../tokenizer"])
def test_shards_with_their_tokenizer_beside_them(file_of, folder, assert_same, place):
    expected, state = conditioning(both(file_of("gemma3"), "lumina2")[1]), dict(state_of("gemma3"))
    (folder / place).mkdir(exist_ok=True)
    (folder / place / "tokenizer.model").write_bytes(state.pop("spiece_model").numpy())
    for number in (1, 2):
        part = {f"language_model.{key}": state[key] for key in list(state)[number - 1 :: 2]}
        path = folder / f"model-0000{number}-of-00002.safetensors"
        safetensors.torch.save_file(part, path)
    assert_same(conditioning(ours_from(path, "lumina2")), expected)


@pytest.mark.parametrize(("name", "type"), [("gemma2", "lumina2"), ("mistral", "flux2")])
def test_a_cow_gguf(file_of, folder, assert_same, name, type):
    expected = conditioning(both(file_of(name), type)[1])
    path = write_plain_gguf(folder / "cow.gguf", "cow", state_of(name))
    assert_same(conditioning(ours_from(path, type)), expected)


def test_a_token_table_without_its_spare_rows(file_of, folder, assert_same):
    expected, state = conditioning(both(file_of("t5"), "chroma")[1]), dict(state_of("t5"))
    state["shared.weight"] = state.pop("encoder.embed_tokens.weight")[:32100].clone()
    safetensors.torch.save_file(state, folder / "cut.safetensors")
    assert_same(conditioning(ours_from(folder / "cut.safetensors", "chroma")), expected)


def test_ltxs_projection_and_clip_l_as_gguf(file_of, text_encoders_dir, clip_l, assert_same):
    projection = {"text_embedding_projection.aggregate_embed.weight": torch.randn(32, 64 * 7)}
    for first, type, state in (("gemma3", "ltxv", projection), ("t5", "flux", clip_l)):
        state = {key: each.half().float() for key, each in state.items()}
        safetensors.torch.save_file(state, text_encoders_dir / f"second_{type}.safetensors")
        write_plain_gguf(text_encoders_dir / f"second_{type}.gguf", type, state)
        name = file_of(first)
        [ours] = GlyphDualLoadCLIP.execute(name, f"second_{type}.gguf", type=type, **EXACT).result
        [theirs] = nodes.DualCLIPLoader().load_clip(name, f"second_{type}.safetensors", type)
        assert_same(conditioning(ours), conditioning(theirs))


def test_chromas_t5_takes_a_lora_named_for_a_lone_encoder(file_of, write_lora, with_lora):
    ours, theirs = both(file_of("t5"), "chroma")
    layer = "encoder_block_1_layer_1_DenseReluDense_wo"
    [[found, _]], [[expected, _]] = (
        conditioning(with_lora(clip, write_lora({start + layer: (64, 64)})))
        for clip, start in ((ours, "lora_te_"), (theirs, "lora_te1_"))
    )
    assert relative_error(found, expected) < 1e-3 < relative_error(found, conditioning(ours)[0][0])


def test_too_many_tokens_are_refused_before_a_row_is_made(file_of, monkeypatch):
    ours, _ = both(file_of("t5"), "chroma")
    monkeypatch.setattr(Overlay, "look_up", lambda *_: pytest.fail("A row was made."))
    with pytest.raises(ge.GlyphEncoderError, match="limit"):
        ours.encode_from_tokens_scheduled({"t5xxl": [[(20, 1.0)] * 270_000 + [(1, 1.0)]]})


STRANGERS = {
    "diffusion": {"double_blocks.0.img_attn.qkv.weight": torch.ones(4, 4)},
    "vae": {"decoder.conv_in.weight": torch.ones(4, 4)},
    "bare_ltx": {"model.diffusion_model.x": torch.ones(1)},
    "projection": {"text_embedding_projection.aggregate_embed.weight": torch.ones(32, 64 * 7)},
}


@pytest.mark.parametrize(
    ("names", "type", "advice"),
    [
        (["byt5"], "wan", "Glyph-ByT5.*beside Qwen2.5-VL-7B"),
        (["diffusion"], "wan", "a diffusion model, which belongs in"),
        (["t5", "vae"], "flux", "a VAE, which belongs in"),
        (["gemma3", "bare_ltx"], "ltxv", "must be a checkpoint of LTX that has the text proj"),
        (["projection", "gemma3"], "ltxv", "choose it as the first file"),
        (["umt5"], "stable_diffusion", "This is Wan's encoder: choose the type wan"),
        (["umt5", "clip_l"], "flux", "This is Wan's encoder: choose the type wan"),
        (["t5"], "wan", "such as chroma"),
    ],
    ids=str,
)
def test_a_wrong_choice_is_named_before_the_run_and_in_it(
    file_of, text_encoders_dir, byt5_file, clip_l, monkeypatch, names, type, advice
):
    detect, paths = comfy.sd.detect_te_model, []
    for name in names:
        if name == "umt5":  # ComfyUI builds a T5, with the published vocabulary as this has
            file_of("t5")
            sizes = {"width": 64, "feed_forward": 64, "heads": 2, "attention_width": 128}
            recipes = standins.recipes_of(families.UMT5, **sizes, blocks=3)
            state = {each.key: each.make(0).half() for each in recipes}
            paths.append(text_encoders_dir / "wrong_umt5.safetensors")
            state["spiece_model"] = standins.spiece_model(families.UMT5)
            safetensors.torch.save_file(state, paths[-1])
        elif name in MODELS:
            paths.append(text_encoders_dir / file_of(name))
        elif name == "byt5":
            paths.append(byt5_file)
        else:
            paths.append(text_encoders_dir / f"wrong_{name}.safetensors")
            safetensors.torch.save_file(STRANGERS.get(name, clip_l), paths[-1])
    told, keys = comfy.sd.detect_te_model, {"shared.weight", "model.embed_tokens.weight"}
    monkeypatch.setattr(
        comfy.sd, "detect_te_model", lambda it: (told if keys & it.keys() else detect)(it)
    )
    with pytest.raises(ge.GlyphEncoderError, match=f"(?s){paths[0].name}.*{advice}") as early:
        check_choice(paths, type)
    with pytest.raises(ge.GlyphEncoderError) as late:
        load_type(paths, Options(type, "comfyui", "exact", "cpu"), False)
    assert str(late.value) == str(early.value)


def test_a_right_choice_passes_the_early_check(file_of, text_encoders_dir, monkeypatch):
    monkeypatch.setattr(Overlay, "look_up", lambda *_: pytest.fail("It computed."))
    check_choice([text_encoders_dir / file_of("umt5")], "wan")
