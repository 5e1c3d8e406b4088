"""The stock Generate Text node on our CLIP, against the built-in encoder."""

import dataclasses
import functools

import comfy.model_management as management
import comfy.sd
import comfy.utils
import pytest
import torch
from comfy.text_encoders import llama, qwen3vl
from comfy_extras import nodes_hooks
from safetensors.torch import save_file

import glyph_encoder as ge
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.twin_loaders import GlyphLoadCLIP
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.engine import writing
from glyph_encoder.text_encoders.models.decoder import Decoder

SAMPLED = {"sampling_mode": "on", "temperature": 30.0, "seed": 7, "repetition_penalty": 1.2}
PICTURE = torch.rand(1, 64, 96, 3, generator=torch.Generator().manual_seed(0))
SHALLOW = standins.QwenSize(256, 2, 2, 1, 256, 151936, family=families.QWEN3_4B)


@pytest.fixture
def shallow(ours, text_encoders_dir):
    def shallow(storage="bf16", **options):
        path = text_encoders_dir / f"two_{storage}.{'gguf' if storage.isupper() else 'safetensors'}"
        if not path.exists():
            standins.write_qwen(path, SHALLOW, storage)
        return ours(qwen=path, byt5=None, target="z_image", **options)

    return shallow


def assert_alike(found, expected, tolerance=1e-4):
    assert found[0] == expected[0]
    assert relative_error(found[1], expected[1]) < tolerance


def test_text_equals_the_built_in_encoders(twins, write, write_lora, with_lora, monkeypatch):
    monkeypatch.setattr(writing, "_SPARE_ROWS", 1)  # so that the KV cache has to grow
    clip, built_in = twins("QWEN3VL_4B", "krea2")
    for options in ({}, {"thinking": True, "image": PICTURE}, {"sampling": SAMPLED}):
        assert_alike(write(clip, **options), write(built_in, **options))
    name = write_lora({f"lora_te_layers_{n}_mlp_down_proj": (64, 64) for n in range(36)})
    patched = write(with_lora(clip, name))
    assert_alike(patched, write(with_lora(built_in, name)))
    assert relative_error(patched[1], write(clip)[1]) > 0.01
    assert clip.encoder.builtin is None


def test_shards_with_a_head_of_their_own(
    write, text_encoders_dir, write_lora, with_lora, monkeypatch
):
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel.QWEN3_8B)
    narrow = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    narrow |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setattr(llama, "Qwen3_8BConfig", functools.partial(llama.Qwen3_8BConfig, **narrow))
    size = dataclasses.replace(SHALLOW, width=64, family=families.QWEN3_8B)
    state = standins.qwen_state(size)
    save_file(state, text_encoders_dir / "headless.safetensors")
    state["lm_head.weight"] = torch.zeros(size.vocabulary, 64) + torch.linspace(-1, 1, 64)
    state["lm_head.weight"] *= torch.linspace(1, 2, size.vocabulary)[:, None]
    paths = [text_encoders_dir / f"head-0000{n}-of-00002.safetensors" for n in (1, 2)]
    for first, path in enumerate(paths):
        save_file({key: state[key] for key in sorted(state)[first::2]}, path)

    def load(path):
        return GlyphLoadCLIP.execute(path.name, type="flux2", precision="exact", device="cpu")[0]

    logits = write(clip := load(paths[0]))[1]
    assert relative_error(logits / logits[:, :1], torch.linspace(1, 2, 151936).expand(3, -1)) < 1e-3
    name = write_lora({"text_encoders.qwen3_8b.transformer.model.lm_head": (151936, 64)})
    assert relative_error(write(with_lora(clip, name))[1], logits) > 0.01
    with pytest.raises(ge.GlyphEncoderError, match=r"headless\.safetensors has no output head"):
        write(load(text_encoders_dir / "headless.safetensors"))


def test_a_gguf_file_writes_as_fast_too(shallow, write):
    assert_alike(write(shallow("Q8_0", precision="fast")), write(shallow()), 0.03)


@pytest.mark.parametrize("is_patched", [False, True])
def test_a_system_prompt_is_kept_and_changes_no_bit(
    shallow, write, write_lora, with_lora, monkeypatch, is_patched
):
    system, name = "word " * 300, write_lora({"lora_te_layers_0_mlp_up_proj": (256, 256)})
    used, fresh = (with_lora(shallow(precision="balanced"), name, is_patched) for _ in range(2))
    write(used, f"{system}A dog on a long leash")
    rows, forward = [], Decoder.forward

    def counting(self, spans, *arguments):
        rows.append(sum(len(span.embeddings) for span in spans))
        return forward(self, spans, *arguments)

    monkeypatch.setattr(Decoder, "forward", counting)
    found = [write(clip, f"{system}A cat")[1] for clip in (used, used, fresh)]
    assert torch.equal(found[0], found[2]) and torch.equal(found[1], found[2])
    assert rows[6] - rows[0] >= 256 and rows[1:3] == [1, 1]


def test_progress_counts_tokens_and_a_cancel_stops_at_the_next(shallow, write, monkeypatch):
    clip, shown = shallow(), []
    expected = write(clip)

    def show(value, total, *_, **__):
        shown.append((value, total))
        management.interrupt_current_processing(value == 2)

    with monkeypatch.context() as patch, pytest.raises(management.InterruptProcessingException):
        patch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", show)
        patch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0)
        write(clip, length=9)
    assert shown == [(1, 9), (2, 9)]
    assert torch.equal(write(clip)[1], expected[1])


def test_what_cannot_be_written_is_refused_at_once(ours, twins, shallow, write, monkeypatch):
    refusals = [
        (shallow(), {"length": 40960}, "limit of 40,960"),
        (ours(), {}, r"Qwen2\.5-VL-7B, whichever loader"),
        (ours(target="qwen_image"), {}, r"Qwen2\.5-VL-7B, whichever loader"),
        (twins("QWEN3VL_32B", "minimax")[0], {}, "has no output head"),
    ]
    monkeypatch.delattr(Decoder, "forward")
    for clip, options, words in refusals:
        with pytest.raises(ge.GlyphEncoderError, match=words):
            write(clip, **options)


def test_an_unknown_head_is_left_to_comfyui(twins, write, monkeypatch, caplog):
    clip, built_in = twins()
    plain = llama.BaseQwen3.logits
    monkeypatch.setattr(llama.BaseQwen3, "logits", lambda self, x: plain(self, x).tanh())
    assert_alike(write(clip), write(built_in))
    assert "head is of an unknown kind" in caplog.text and clip.encoder.builtin is None


def test_tokens_may_hold_a_value_that_is_no_section(twins, write, monkeypatch):
    """Qwen-Image 2.1's do."""
    tokenize = qwen3vl.Qwen3VLTokenizer.tokenize_with_weights
    with_flag = lambda *given, **named: tokenize(*given, **named) | {"keep_vision": False}  # noqa: E731
    monkeypatch.setattr(qwen3vl.Qwen3VLTokenizer, "tokenize_with_weights", with_flag)
    assert_alike(*map(write, twins("QWEN3VL_8B", "qwen_image")))


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_comfyuis_writer_gets_a_lora_on_the_head_and_hooks(
    write, text_encoders_dir, write_lora, with_lora, card, monkeypatch
):
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel.QWEN3_8B)
    monkeypatch.setattr(management, "should_use_bf16", lambda *_, **__: False)
    narrow = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    narrow |= {"num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setattr(llama, "Qwen3_8BConfig", functools.partial(llama.Qwen3_8BConfig, **narrow))
    size = dataclasses.replace(SHALLOW, width=64, family=families.QWEN3_8B, lm_head=True)
    path = standins.write_qwen(text_encoders_dir / "with_head.safetensors", size, "fp32")
    name = write_lora({"text_encoders.qwen3_8b.transformer.model.lm_head": (151936, 64)})
    on_cpu, on_card = (
        GlyphLoadCLIP.execute(path.name, type="flux2", precision="exact", device=each)[0]
        for each in ("cpu", "default")
    )
    expected = write(with_lora(on_cpu, name), length=1)
    assert relative_error(expected[1], write(on_card, length=1)[1]) > 0.1
    [hooks] = nodes_hooks.CreateHookLora().create_hook(name, 0, 1.0)
    [hooked] = nodes_hooks.SetClipHooks().apply_hooks(on_card, False, True, hooks)
    for clip in (with_lora(on_card, name), hooked):
        assert_alike(write(clip, length=1), expected, 1e-3)
    assert on_card.encoder.builtin is not None


@pytest.mark.parametrize("driver", ["dynamic"], indirect=True)
def test_a_gguf_file_writes_on_a_card(shallow, write, card):
    expected, clip = write(shallow("Q8_0")), shallow("Q8_0", device="gpu")
    assert_alike(write(clip), expected)
    assert card.used > 151936 * 256 and clip.encoder.builtin is None


def test_a_card_that_is_too_small_leaves_the_text_to_the_cpu(shallow, write, card):
    card.size, card.free_as_reported = 2_000_000, 24 * 10**9
    found = write(shallow("Q8_0", device="auto"))
    assert torch.equal(found[1], write(shallow("Q8_0"))[1])
