"""What we do not understand runs on ComfyUI's own code, and the status says why."""

import comfy.sd1_clip
import pytest
import safetensors.torch
import torch
from comfy.text_encoders import llama

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import standins
from glyph_encoder.nodes.adapter.clip import GlyphCLIP
from glyph_encoder.nodes.adapter.combined import CombinedModel
from glyph_encoder.nodes.encode import GlyphTextEncode
from glyph_encoder.nodes.twin_loaders import GlyphLoadCLIP

pytestmark = pytest.mark.usefixtures("may_fall_back")

PROMPT = "A red kite"


def load(name, type="lumina2"):
    return GlyphLoadCLIP.execute(name, type=type, device="cpu", precision="exact", cache=False)


def assert_falls_back(clip, stock, reason):
    [[found, _]], report, *_ = GlyphTextEncode.execute(clip, PROMPT).result
    assert torch.equal(found, nodes.CLIPTextEncode().encode(stock, PROMPT)[0][0][0])
    assert "ComfyUI's own encoder is used, since " in report and reason in report


def test_another_encoder(text_encoders_dir, monkeypatch):
    build, sizes = (
        comfy.clip_model.CLIPTextModel.__init__,
        {"hidden_size": 48, "num_hidden_layers": 2},
    )
    monkeypatch.setattr(
        comfy.clip_model.CLIPTextModel, "__init__", lambda s, c, *a: build(s, c | sizes, *a)
    )
    state = comfy.sd1_clip.SDClipModel().transformer.state_dict()
    state = {key: torch.randn(each.shape) / 7 for key, each in state.items()}
    safetensors.torch.save_file(state, text_encoders_dir / "some_clip.safetensors")
    output, [stock] = (
        load("some_clip.safetensors"),
        nodes.CLIPLoader().load_clip("some_clip.safetensors"),
    )
    assert_falls_back(
        output.result[0].clone(), stock, "some_clip.safetensors is a CLIP text encoder"
    )
    assert output.ui["glyph_notices"][0]["code"] == "host_code"


def another_activation(monkeypatch):
    monkeypatch.setattr(llama.Qwen3_4BConfig, "mlp_activation", "gelu_pytorch_tanh")


def scaled_positions(monkeypatch):
    monkeypatch.setattr(llama.Qwen3_4BConfig, "rope_scale", 2.0)


def layers_counted_from_one(monkeypatch):
    forward = llama.Llama2_.forward

    def shifted(self, *given, intermediate_output=None, **named):
        shift = isinstance(intermediate_output, int)
        return forward(
            self,
            *given,
            intermediate_output=intermediate_output - 1 if shift else intermediate_output,
            **named,
        )

    monkeypatch.setattr(llama.Llama2_, "forward", shifted)


def a_window(monkeypatch):
    monkeypatch.setattr(llama.Qwen3_4BConfig, "sliding_window", 4096, raising=False)


@pytest.mark.parametrize(
    "change", [another_activation, scaled_positions, layers_counted_from_one, a_window]
)
def test_a_decoder_that_has_changed(narrow_file, narrow_host, monkeypatch, change):
    narrow_host("QWEN3_4B")
    change(monkeypatch)
    name = narrow_file("QWEN3_4B").name
    [clip], [stock] = load(name).result, nodes.CLIPLoader().load_clip(name, "lumina2")
    assert not isinstance(clip, GlyphCLIP)
    assert_falls_back(clip, stock, "its decoder")
    with pytest.raises(ge.GlyphEncoderError, match=r"since its decoder.*is a GGUF file"):
        load(narrow_file("QWEN3_4B", "F32").name)


def test_glyph_clip_loader_then_keeps_to_its_own_tokenizer(ours, narrow_file, encode, monkeypatch):
    options = {"qwen": narrow_file("QWEN3_4B", "F32"), "byt5": None, "target": "z_image"}
    expected, _ = encode(ours(**options))
    another_activation(monkeypatch)
    clip = ours(**options)
    assert isinstance(clip.cond_stage_model, CombinedModel)
    assert torch.equal(encode(clip)[0], expected)


def test_an_unknown_argument_with_a_lora_and_clip_skip(twins, write_lora, with_lora, monkeypatch):
    forward = llama.Llama2_.forward

    def with_gain(self, *given, gain=1, **named):
        return tuple(each * gain for each in forward(self, *given, **named))

    monkeypatch.setattr(llama.Llama2_, "forward", with_gain)
    monkeypatch.setattr(
        llama.Qwen3_4B, "forward", lambda self, *a, **k: self.model(*a, gain=2, **k)
    )
    name = write_lora({"lora_te_layers_1_mlp_down_proj": (64, 64)})
    clips = (
        nodes.CLIPSetLastLayer().set_last_layer(with_lora(each, name), -4)[0] for each in twins()
    )
    assert_falls_back(*clips, "its decoder was given the argument gain")


def test_a_wrapper_that_reaches_into_the_decoder(twins, monkeypatch):
    def reaching(self, *given, **named):
        return (
            tuple(
                each * self.model.layers[0].self_attn.num_heads
                for each in self.model(*given, **named)
                if each is not None
            )
            * 2
        )

    monkeypatch.setattr(llama.Qwen3_4B, "forward", reaching)
    assert_falls_back(*twins(), "AttributeError")


def test_another_packs_code_is_never_dropped_on_the_way(twins):
    clip = twins("QWEN3_06B", "stable_diffusion")[0].clone()
    inner = clip.patcher.get_model_object("qwen3_06b.encode_token_weights")
    clip.patcher.add_object_patch("qwen3_06b.encode_token_weights", lambda pairs: inner(pairs))
    with pytest.raises(ge.GlyphEncoderError, match=r"starts with padding.*cannot be carried over"):
        clip.encode("<|endoftext|>A cat")


@pytest.mark.parametrize("fault", ["cut off", "a tensor is missing", "a web page"])
def test_a_broken_file_still_gets_our_error(text_encoders_dir, narrow_file, fault):
    path, whole = text_encoders_dir / f"broken {fault}.safetensors", narrow_file("QWEN3_06B")
    if fault == "a tensor is missing":
        state = standins.qwen_state()
        del state["model.layers.2.mlp.up_proj.weight"]
        safetensors.torch.save_file(state, path)
    else:
        path.write_bytes(whole.read_bytes()[:-9] if fault == "cut off" else b"<!DOCTYPE html>")
    with pytest.raises(
        ge.GlyphEncoderError, match=rf"{path.name} is (an incomplete|incomplete|a web page)"
    ):
        load(path.name)
