"""Independent references for our models: `transformers`, on stand-ins and on trained weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ..text_encoders.architectures import HEAD_SIZE
from ..text_encoders.families import QWEN25_VL
from .standins import Byt5Size, QwenSize


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Relative L2, the measure of every tolerance in this project."""
    if found.shape != expected.shape:
        raise ValueError(f"The shapes differ: {list(found.shape)} and {list(expected.shape)}.")
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def reference_qwen(state: Mapping[str, Tensor], size: QwenSize) -> Any:
    """The family's text model around the tensors, which are not copied."""
    kind = "Qwen2_5_VLText" if size.family == QWEN25_VL else "Qwen3VLText"
    kind = kind if size.family.tower else "Qwen3"
    config = getattr(transformers, f"{kind}Config")(**_text_settings(size))
    with torch.device("meta"):
        model = getattr(transformers, f"{kind}Model")(config)
    own = {key.removeprefix("model."): state[key] for key in state if key.startswith("model.")}
    model.load_state_dict({"norm.weight": torch.ones(size.width)} | own, assign=True)
    model.rotary_emb = type(model.rotary_emb)(config)  # its buffers are in no state dict
    return model.eval()


def _text_settings(size: QwenSize) -> dict[str, Any]:
    """The constants are those of the published configurations, not of our records."""
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6}
    if size.family == QWEN25_VL:
        assert size.width == size.heads * HEAD_SIZE
        rope["mrope_section"] = [16, 24, 24]
    elif size.family.tower:
        rope |= {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    return {
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size": size.feed_forward,
        "num_hidden_layers": size.blocks,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope,
    }


def reference_byt5(state: Mapping[str, Tensor], size: Byt5Size) -> Any:
    settings: dict[str, Any] = {
        "vocab_size": size.vocabulary,
        "d_model": size.width,
        "d_kv": size.head_size,
        "d_ff": size.feed_forward,
        "num_layers": size.blocks,
        "num_heads": size.heads,
        "feed_forward_proj": "gated-gelu",
    }
    model: Any = transformers.T5EncoderModel(transformers.T5Config(**settings))
    model.load_state_dict({**state, "encoder.embed_tokens.weight": state["shared.weight"]})
    return model.eval()


def hidden_states(model: Any, ids: Sequence[int], layer: int | None = None) -> Tensor:
    """fp32 [1, n, width]: `hidden_states[layer]`, or for None the output after the final norm."""
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_hidden_states=True, use_cache=False)
    states: Tensor = output.last_hidden_state if layer is None else output.hidden_states[layer]
    return states.float()
