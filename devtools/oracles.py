"""Independent references for our models: `transformers`, on stand-ins and on trained weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from ..text_encoders.architectures import HEAD_SIZE
from .standins import Byt5Size, QwenSize


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Relative L2, the measure of every tolerance in this project."""
    if found.shape != expected.shape:
        raise ValueError(f"The shapes differ: {list(found.shape)} and {list(expected.shape)}.")
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def reference_qwen(state: Mapping[str, Tensor], size: QwenSize) -> Any:
    """Qwen2.5-VL's text model around the tensors, which are not copied."""
    config = transformers.Qwen2_5_VLTextConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.feed_forward,
        num_hidden_layers=size.blocks,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    )
    assert size.width == size.heads * HEAD_SIZE
    with torch.device("meta"):
        model: Any = transformers.Qwen2_5_VLTextModel(config)
    own = {key.removeprefix("model."): state[key] for key in state if key.startswith("model.")}
    model.load_state_dict(own, assign=True)
    model.rotary_emb = type(model.rotary_emb)(config)  # its buffers are in no state dict
    return model.eval()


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
