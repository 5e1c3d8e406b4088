"""Qwen3.5 and Gemma 4: from llama.cpp's files, with a kept system prompt, and with merged LoRAs."""

import contextlib
import functools
import shutil
from collections import Counter

import comfy.lora
import gguf
import pytest
import torch
import transformers
from comfy.text_encoders import gemma4, llama, lt, qwen35
from safetensors.torch import load_file, save_file

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import comfy_standins, gguf_standins, standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter.forward import continuing, prefill
from glyph_encoder.nodes.adapter.reporting import status
from glyph_encoder.nodes.loader import GlyphCLIPLoader
from glyph_encoder.nodes.twin_loaders import GlyphDualLoadCLIP, GlyphLoadCLIP
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.cpu import merged
from glyph_encoder.text_encoders.weights import describe, open_for_host

PROMPT = "the cat\n\nin the hat 猫"
IMAGE = torch.rand(1, 64, 96, 3, generator=torch.Generator().manual_seed(0))
SOUND = {"waveform": torch.linspace(-99, 99, 4000).sin()[None, None], "sample_rate": 16000}
QWEN, GEMMA, UNIFIED = "QWEN35_9B", "GEMMA_4_E2B", "GEMMA_4_12B"
DECODER = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
DECODER |= {"num_key_value_heads": 1}
TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "depth": 1}
TOWER |= {"num_heads": 2, "num_attention_heads": 2, "head_dim": 16}
HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
HEADS |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
WINDOWS = {"sliding_attention": [45, False], "head_dim": 16, "global_head_dim": 32}
SMALL = {
    QWEN: (qwen35.Qwen35Transformer, {"num_hidden_layers": 4, "head_dim": 32} | HEADS),
    GEMMA: (
        gemma4.Gemma4Transformer,
        {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 2}
        | WINDOWS,
    ),
    UNIFIED: (gemma4.Gemma4Transformer, {"num_hidden_layers": 2} | WINDOWS),
    "GEMMA_3_12B": (llama.Llama2_, {"num_hidden_layers": 1}),
}


@functools.cache
def gemma4_tokenizer():
    """The one that `transformers` makes of the same vocabulary."""
    tokens = gguf_standins.gemma4_tokens()
    vocabulary = {token: number for number, token in enumerate(tokens)}
    made = transformers.GemmaTokenizer(vocabulary, gguf_standins.GEMMA4_MERGES).backend_tokenizer
    made.add_special_tokens(["<|turn>", "<turn|>", "<|image|>", "<|audio|>"])
    return torch.frombuffer(bytearray(made.to_str().encode()), dtype=torch.uint8)


class Model:
    """One of ComfyUI's models at a small size, in a folder of its own."""

    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self.tokens = comfy_standins.tokenizer_tensors()
        model = comfy_standins.empty_model("stable_diffusion", 1, self.tokens)
        [self.transformer] = comfy_standins.transformers_of(model)

    def safetensors(self, towers=True, tokenizer=None):
        recipes = gguf_standins.recipes_for(self.transformer)
        shapes = {key: each.shape for key, each in self.transformer.state_dict().items()}
        state = {each.key: each.make(0).reshape(shapes[each.key]) for each in recipes}
        state = {key: each for key, each in state.items() if towers or key.startswith("model.")}
        tokens = self.tokens | ({} if tokenizer is None else {"tokenizer_json": tokenizer})
        save_file(state | tokens, path := self.folder / f"model{int(towers)}.safetensors")
        return path

    def gguf(self, storage="F32", **options):
        path = self.folder / f"model-{storage}.gguf"
        return gguf_standins.write_decoder(path, self.transformer, storage, **options)

    def projector(self):
        return gguf_standins.write_projector(self.folder / "mmproj-F32.gguf", self.transformer)


@pytest.fixture
def model(text_encoders_dir, tmp_path, monkeypatch):
    for tower in (gemma4.GEMMA4_VISION_CONFIG, gemma4.GEMMA4_AUDIO_CONFIG):
        for name, value in (TOWER | {"position_embedding_size": 128}).items():
            monkeypatch.setitem(tower, name, value)
    monkeypatch.setitem(gemma4.GEMMA4_AUDIO_CONFIG, "output_proj_dims", 32)
    for name in ("mm_embed_dim", "output_proj_dims"):
        monkeypatch.setitem(gemma4.GEMMA4_UNIFIED_VISION_CONFIG, name, 32)
    for name, value in (TOWER | {"image_size": 224}).items():
        monkeypatch.setitem(llama.GEMMA3_VISION_CONFIG, name, value)
    (folder := text_encoders_dir / tmp_path.name).mkdir()

    def model(kind):
        stack.enter_context(comfy_standins.told(kind))
        stack.enter_context(comfy_standins.configured(SMALL[kind][0], DECODER | SMALL[kind][1]))
        stack.enter_context(comfy_standins.configured(qwen35.Qwen35VisionModel, TOWER))
        return Model(kind, folder)

    with contextlib.ExitStack() as stack:
        yield model
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def told(monkeypatch):
    """The status line of each text."""
    lines = []
    monkeypatch.setattr(status, "record", lambda made, _: lines.append(made[0].status.generation))
    return lines


def ours(path, **options):
    options = {"precision": "exact", "cache": False, "device": "cpu"} | options
    name = f"{path.parent.name}/{path.name}"
    return GlyphLoadCLIP.execute(name, type="stable_diffusion", **options)[0]


def builtin(path):
    return nodes.CLIPLoader().load_clip(f"{path.parent.name}/{path.name}", device="cpu")[0]


def distance(found, expected):
    """Gemma 4 gives some tokens the lowest number that there is, which would hide any error."""
    return relative_error(found[1].clamp_min(-100), expected[1].clamp_min(-100))


@pytest.mark.parametrize("kind", [QWEN, GEMMA, UNIFIED])
def test_a_gguf_and_its_projector_generate_as_the_safetensors_file(model, write, kind):
    made = model(kind)
    reference = builtin(made.safetensors(tokenizer=None if kind == QWEN else gemma4_tokenizer()))
    clip, plain = ours(made.gguf()), write(reference, PROMPT, 2)
    found = write(clip, PROMPT, 2)
    assert found[0] == plain[0] and distance(found, plain) < 1e-4
    with pytest.raises(ge.GlyphEncoderError, match=r"has no vision tower.*mmproj GGUF"):
        write(clip, image=IMAGE)
    made.projector()  # without loading again
    for media in [{"image": IMAGE}, *[{"audio": SOUND}] * (kind != QWEN)]:
        expected = write(reference, PROMPT, 2, **media)
        assert (
            distance(write(clip, PROMPT, 2, **media), expected) < 1e-4 < distance(plain, expected)
        )


@pytest.mark.parametrize("is_swapped", [False, True])
def test_gemma_3_reads_an_image_through_its_projector(model, write, monkeypatch, is_swapped):
    made, name = model("GEMMA_3_12B"), gguf_standins._name
    if is_swapped:  # as in the files that were published with the model
        swap = lambda key: key.replace("fc1", "fc0").replace("fc2", "fc1").replace("fc0", "fc2")  # noqa: E731
        monkeypatch.setattr(gguf_standins, "_name", lambda it, key, *a: name(it, swap(key), *a))
    made.projector()
    clip, reference = ours(made.safetensors(towers=False)), builtin(made.safetensors())

    def looking(clip, image):
        tokens = [[(2, 1.0), ({"type": "image", "data": image}, 1.0), (300, 1.0)]]
        monkeypatch.setattr(clip, "tokenize", lambda *_, **__: tokens)
        monkeypatch.setattr(clip, "decode", str)  # its tokenizer is too small
        return write(clip, length=1)

    expected = looking(reference, IMAGE)
    assert distance(looking(clip, IMAGE), expected) < 1e-4
    assert distance(looking(clip, 1 - IMAGE), expected) > 1e-3


def test_reordered_heads_stay_mapped_and_take_a_lora(model, write_lora, with_lora):
    made = model(QWEN)
    clip, reference = ours(made.gguf("Q8_0", is_joined=True)), builtin(made.safetensors())
    layers = {"in_proj_qkv": (256, 32), "in_proj_z": (192, 32), "out_proj": (32, 192)}
    stem = "qwen35_9b.transformer.model.layers.0.linear_attn"
    for layer in layers:
        stored = clip.encoder.stored[f"{stem}.{layer}.weight"]
        assert stored.ggml_type == "Q8_0" and stored.order
    encode = lambda clip: clip.encode_from_tokens(clip.tokenize(PROMPT))  # noqa: E731
    plain = encode(reference)
    assert relative_error(encode(clip), plain) < 0.02
    for kind in ("lora", "loha"):
        name = write_lora({f"text_encoders.{stem}.{k}": it for k, it in layers.items()}, kind=kind)
        expected = encode(with_lora(builtin(made.safetensors()), name, 3))
        assert relative_error(encode(with_lora(clip, name, 3)), expected) < 0.02
        assert relative_error(plain, expected) > 0.06
    saved, key = clip.state_dict_for_saving(), f"{stem}.out_proj.weight"
    original = load_file(made.safetensors())[key.partition("transformer.")[2]]
    assert relative_error(saved[key], original) < 0.02


@pytest.mark.skipif(not hasattr(lt, "ltxav_gemma4_tokenizer"), reason="this ComfyUI lacks LTX-2.5")
def test_gemma_4_from_gguf_encodes_for_ltx(model):
    made = model(UNIFIED)
    generator, shapes = torch.Generator().manual_seed(0), {"weight": (16, 96), "bias": (16,)}
    projection = {
        f"text_embedding_projection.{kind}_aggregate_embed.{name}": torch.randn(
            shape, generator=generator
        )
        for kind in ("video", "audio")
        for name, shape in shapes.items()
    }
    save_file(projection, made.folder / "projection.safetensors")
    paths = made.gguf(), made.safetensors(tokenizer=gemma4_tokenizer())
    first, whole, second = (
        f"{made.folder.name}/{name}"
        for name in (*(it.name for it in paths), "projection.safetensors")
    )
    with comfy_standins.told(UNIFIED, "CLIP_L"):  # any that is no Gemma
        options = {"type": "ltxv", "precision": "exact", "cache": False, "device": "cpu"}
        clip = GlyphDualLoadCLIP.execute(first, second, **options)[0]
        reference = nodes.DualCLIPLoader().load_clip(whole, second, "ltxv", "cpu")[0]
    found, expected = (it.encode_from_tokens(it.tokenize(PROMPT)) for it in (clip, reference))
    assert found.shape[-1] == 32 and relative_error(found, expected) < 1e-4


def test_only_its_own_projector_is_taken(model, write):
    made = model(QWEN)
    clip = ours(made.gguf())
    other = standins.write_projector(made.folder / "mmproj-other.gguf")
    with pytest.raises(ge.GlyphEncoderError, match=r"other\.gguf is the projector of another"):
        write(clip, image=IMAGE)
    own, expected = made.projector(), write(clip, length=1, image=IMAGE)
    assert "is a vision projector (mmproj) for Qwen3.5" in describe(own)
    with pytest.raises(ge.GlyphEncoderError, match="Choose the encoder's own file"):
        ours(own)
    own.replace(other)  # a text does not need it, and an image finds it again
    write(clip, length=1)
    assert torch.equal(write(clip, length=1, image=IMAGE)[1], expected[1])


@pytest.mark.parametrize(
    ("architecture", "tensor", "setting", "words"),
    [
        ("qwen35moe", "blk.0.ffn_gate_exps.weight", "", "architecture qwen35moe"),
        ("gemma4", "blk.0.ffn_gate_exps.weight", "", "architecture gemma4.*ffn_gate_exps"),
        ("gemma4", "blk.0.ffn_gate.weight", "", "holds no tokenizer"),
        ("qwen35", "blk.0.ssm_a", "", "is damaged: its header does not fit"),
        ("qwen3", "blk.0.attn_q.weight", "prism.hadamard.version", "rotated for llama.cpp"),
    ],
)
def test_a_gguf_that_cannot_be_read_is_refused(tmp_path, architecture, tensor, setting, words):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", architecture)
    writer.add_uint32(setting or "general.other", 1)
    for name in (tensor, "blk.0.attn_norm.weight"):
        writer.add_tensor(name, torch.ones(4, 4).numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    with pytest.raises(ge.GlyphEncoderError, match=words):
        open_for_host(path)


@pytest.fixture
def system(monkeypatch):
    """A system prompt of several pieces, and longer than Gemma's window here."""
    monkeypatch.setattr(prefill, "PIECE_ROWS", 32)
    return lambda kind: "a red fox " * (34 if kind == QWEN else 12)


@pytest.mark.parametrize("kind", [QWEN, GEMMA, UNIFIED])
def test_a_system_prompt_is_read_once_and_changes_no_bit(model, write, system, told, kind):
    path, system = model(kind).safetensors(), system(kind)
    used, fresh = ours(path), ours(path)
    write(used, f"{system}A dog that runs on a very long leash")
    found, expected = (write(clip, f"{system}A cat", length=4) for clip in (used, fresh))
    assert torch.equal(found[1], expected[1])
    assert distance(found, write(builtin(path), f"{system}A cat", length=4)) < 1e-4
    assert [line.values["reused"] for line in told] == [0, 96 if kind == QWEN else 128, 0]
    assert "4 tokens" in told[1] and float(told[1].values["rate"]) > 0
    assert distance(write(used, f"B{system}A cat", length=4), found) > 1e-4


def test_a_gguf_generates_on_a_card_from_a_kept_state(model, write, system, told, card):
    path, system = model(QWEN).gguf("Q8_0"), system(QWEN)
    expected, clip = write(ours(path), system), ours(path, device="gpu")
    first, second = write(clip, system), write(clip, system)
    assert torch.equal(first[1], second[1]) and distance(second, expected) < 1e-3
    assert [line.values["reused"] for line in told] == [0, 0, 96] and card.used


def test_a_lora_gets_no_state_of_another_clone(model, write, system, told, write_lora, with_lora):
    path, system = model(QWEN).safetensors(), system(QWEN)
    name = write_lora({"text_encoders.qwen35_9b.transformer.model.layers.0.mlp.up_proj": (64, 32)})
    write(clip := ours(path), system)
    found = [write(with_lora(clip, name), system) for _ in range(2)]
    assert [line.values["reused"] for line in told] == [0, 0, 96]
    assert distance(found[1], write(with_lora(builtin(path), name), system)) < 1e-4


@pytest.mark.parametrize("fault", ["forgets", "raises"])
def test_a_decoder_that_cannot_go_on_reads_the_whole_prompt(
    model, write, system, told, monkeypatch, fault
):
    path, system = model(QWEN).safetensors(), system(QWEN)
    if fault == "forgets":
        monkeypatch.setattr(continuing, "_resuming", lambda mixer, *_: mixer.forward)
    else:  # later than the trial can see
        mask = continuing._with_mask
        monkeypatch.setattr(continuing, "_with_mask", lambda n, *a: mask(n - (n > 40), *a))
    clip, expected = ours(path), write(builtin(path), system)
    assert all(distance(write(clip, system), expected) < 1e-4 for _ in range(2))
    assert [line.values["reused"] for line in told] == [0, 0]


def patch_file(base_dir, kind, layers):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, (rows, columns) in layers.items():
        low_rank = {"lora_up.weight": (rows, 4), "lora_down.weight": (4, columns)}
        shapes = {
            "dora": low_rank | {"dora_scale": (rows, 1)},
            "loha": {
                f"hada_w{n}_{k}": it
                for n in "12"
                for k, it in zip("ab", low_rank.values(), strict=True)
            },
            "lokr": {"lokr_w1": (4, 4), "lokr_w2": (rows // 4, columns // 4)},
        }[kind]
        tensors |= {
            f"{name}.{k}": torch.randn(it, generator=generator) / 3 for k, it in shapes.items()
        }
    (folder := base_dir / "models" / "loras").mkdir(exist_ok=True)
    save_file(tensors, folder / (name := f"{kind}-{len(layers)}.safetensors"))
    return name


@pytest.fixture
def merges(monkeypatch):
    counts, merge = Counter(), comfy.lora.calculate_weight

    def counting(patches, weight, key, **others):
        counts[key] += 1
        return merge(patches, weight, key, **others)

    monkeypatch.setattr(comfy.lora, "calculate_weight", counting)
    return counts


@pytest.mark.parametrize("kind", ["dora", "loha", "lokr"])
def test_a_patch_is_merged_once_for_a_text(model, write, with_lora, base_dir, merges, kind):
    path, stem = model(QWEN).safetensors(), "text_encoders.qwen35_9b.transformer.model"
    layers = {f"{stem}.layers.{n}.mlp.up_proj": (64, 32) for n in range(2)}
    name = patch_file(base_dir, kind, layers | {f"{stem}.embed_tokens": (248320, 32)})
    found = write(with_lora(ours(path), name), length=4)
    # The prompt's rows of the table are looked up before the text begins.
    assert sorted(merges.values()) == [1, 1, 2]
    assert distance(found, write(with_lora(builtin(path), name), length=4)) < 1e-4


@pytest.mark.parametrize("storage", ["bf16", "Q8_0"])
def test_merged_weights_past_the_limit_are_mapped_from_a_file(
    text_encoders_dir, write, with_lora, base_dir, merges, monkeypatch, told, storage
):
    size = standins.QwenSize(64, 2, 2, 1, 64, 151936, family=families.QWEN3_4B)
    path = text_encoders_dir / f"merging_{storage}.{'gguf' if storage.isupper() else 'safetensors'}"
    standins.write_qwen(path, size, storage)
    name = patch_file(base_dir, "loha", {f"lora_te_layers_{n}_mlp_up_proj": (64, 64) for n in "01"})
    files, temporary = [], merged.tempfile.TemporaryFile
    monkeypatch.setattr(
        merged.tempfile, "TemporaryFile", lambda **k: files.append(k) or temporary(**k)
    )

    def patched(precision):
        options = {"cache": False, "device": "cpu"}
        [clip] = GlyphCLIPLoader.execute(
            path.name, "none", "z_image", precision=precision, **options
        ).result
        return write(with_lora(clip, name))

    in_memory = patched("balanced")
    assert sorted(merges.values()) == [1, 1] and not files and "3 tokens" in told[0]
    monkeypatch.setattr(merged, "MOST_BYTES", 5000)
    assert torch.equal(patched("balanced")[1], in_memory[1]) and len(files) == 1
    assert 0 < distance(in_memory, patched("exact")) < 0.01
