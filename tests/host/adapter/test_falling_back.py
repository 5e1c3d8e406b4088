"""What our forward does not understand runs ComfyUI's on the same weights. Nothing else does."""

import comfy.sd
import pytest
import safetensors.torch
import torch
from comfy.text_encoders import llama, qwen3vl

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter.clip import GlyphCLIP
from glyph_encoder.nodes.adapter.forward.combined import CombinedModel
from glyph_encoder.nodes.adapter.loading import assembly
from glyph_encoder.nodes.adapter.weights.operations import Operations
from glyph_encoder.nodes.encode import GlyphTextEncode
from glyph_encoder.nodes.twin_loaders import GlyphLoadCLIP
from glyph_encoder.text_encoders.models.decoder import Decoder

PROMPT = "A red kite"


def load(name, type="lumina2"):
    return GlyphLoadCLIP.execute(name, type=type, device="cpu", precision="exact", cache=False)


def assert_falls_back(clip, builtin, reason, prompt=PROMPT):
    [[found, _]], report, *_ = GlyphTextEncode.execute(clip, prompt).result
    assert relative_error(found, nodes.CLIPTextEncode().encode(builtin, prompt)[0][0][0]) < 1e-4
    assert "ComfyUI's own code computes it" in report and reason in report
    assert "Device: cpu" in report and clip.encoder.builtin is None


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
    [builtin] = nodes.CLIPLoader().load_clip(name, "lumina2")
    for each in (name, narrow_file("QWEN3_4B", "F32").name):
        assert_falls_back(load(each).result[0], builtin, "its decoder")


def test_glyph_clip_loader_follows_a_decoder_that_has_changed(
    ours, twins, narrow_file, monkeypatch
):
    another_activation(monkeypatch)
    clip = ours(qwen=narrow_file("QWEN3_4B", "F32"), byt5=None, target="z_image")
    assert_falls_back(clip, twins()[1], "its decoder")


def test_only_a_failed_assembly_loads_comfyuis_clip(
    ours, narrow_file, narrow_host, encode, monkeypatch
):
    gguf = {"qwen": narrow_file("QWEN3_4B", "F32"), "byt5": None, "target": "z_image"}
    expected, _ = encode(ours(**gguf))
    monkeypatch.setattr(Operations.Linear, "__init__", lambda self: None)
    clip = ours(**gguf)
    assert isinstance(clip.cond_stage_model, CombinedModel)
    assert torch.equal(encode(clip)[0], expected)

    narrow_host("QWEN3_4B")
    output = load(narrow_file("QWEN3_4B").name)
    assert not isinstance(clip := output.result[0].clone(), GlyphCLIP)
    assert "ComfyUI's own encoder is used, since" in GlyphTextEncode.execute(clip, PROMPT)[1]
    assert output.ui["glyph_notices"][0]["code"] == "host_code"
    with pytest.raises(ge.GlyphEncoderError, match="builds it in another way"):
        load(gguf["qwen"].name)


@pytest.mark.parametrize(
    "error", [MemoryError(), RuntimeError("can't allocate memory"), ZeroDivisionError()], ids=repr
)
def test_a_failure_of_ours_is_no_reason_to_fall_back(twins, narrow_file, monkeypatch, error):
    def fail(*_, **__):
        raise error

    clip, _ = twins()
    monkeypatch.setattr(comfy.sd, "load_clip", lambda *_: pytest.fail("A second CLIP was loaded."))
    for owner, name in ((Decoder, "forward"), (assembly, "bind"), (Operations.Linear, "_fitted")):
        monkeypatch.setattr(owner, name, fail)
        with pytest.raises(type(error)):
            load(narrow_file("QWEN3_4B").name)
    with pytest.raises(type(error)):
        clip.encode(PROMPT)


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


def test_a_wrapper_finds_comfyuis_own_layers_in_the_decoder(twins, assert_same, monkeypatch):
    def reaching(self, *given, **named):
        heads = self.model.layers[0].self_attn.num_heads
        return None, self.model(*given, **named)[1] * heads

    monkeypatch.setattr(llama.Qwen3_4B, "forward", reaching)
    assert_same(*(nodes.CLIPTextEncode().encode(clip, PROMPT)[0] for clip in twins()))


def test_a_module_beside_the_decoder(twins, narrow_file, text_encoders_dir, monkeypatch, reports):
    build, forward = qwen3vl.Qwen3VL.__init__, qwen3vl.Qwen3VL.forward

    def with_connector(self, config, dtype, device, operations):
        build(self, config, dtype, device, operations)
        layer = operations.Linear(64, 64, bias=False, device=device, dtype=dtype)
        self.text_connector = torch.nn.ModuleDict({"proj": layer})

    def connected(self, *given, **named):
        return (self.text_connector.proj(forward(self, *given, **named)[0]),) * 2

    clip, builtin = twins("QWEN3VL_4B", "mage")
    expected = builtin.encode(PROMPT) @ (weight := torch.randn(64, 64)).T
    state = safetensors.torch.load_file(narrow_file("QWEN3VL_4B"))
    path = text_encoders_dir / "with_connector.safetensors"
    safetensors.torch.save_file(state | {"text_connector.proj.weight": weight}, path)
    monkeypatch.setattr(qwen3vl.Qwen3VL, "__init__", with_connector)
    monkeypatch.setattr(qwen3vl.Qwen3VL, "forward", connected)
    [clip] = load(path.name, "mage").result
    assert relative_error(clip.encode(PROMPT), expected) < 1e-4
    assert not reports[-1].notices and clip.encoder.generator is not None


def test_another_packs_code_is_never_dropped_on_the_way(twins):
    def patched(clip):
        clip = clip.clone()
        inner = clip.patcher.get_model_object("qwen3_06b.encode_token_weights")
        doubled = lambda pairs: (2 * inner(pairs)[0], None, {})  # noqa: E731
        clip.patcher.add_object_patch("qwen3_06b.encode_token_weights", doubled)
        return clip

    clips = twins("QWEN3_06B", "stable_diffusion")
    assert_falls_back(*map(patched, clips), "starts with padding", "<|endoftext|>A cat")


def test_a_hook_on_a_layer_is_run(twins):
    for clip in (clips := twins()):
        layer = clip.cond_stage_model.qwen3_4b.transformer.model.layers[3].mlp
        layer.register_forward_hook(lambda _, __, out: out * 3)
    assert_falls_back(*clips, "another node has put code into its layers")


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
