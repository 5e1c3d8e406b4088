"""Has ComfyUI build its encoders at a stand-in's size. It knows only the published ones."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

from torch import Tensor

PROBE_WIDTH = 16  # of the tiny models that loading compares, which keep their size


@contextlib.contextmanager
def resized(
    decoder: Mapping[str, int], t5: Mapping[str, int], projection: tuple[int, int] = (4096, 2048)
) -> Iterator[None]:
    """The sizes have ComfyUI's names. `projection` is LTX's widths for video and for audio."""
    from comfy.text_encoders import llama, lt
    from comfy.text_encoders.t5 import T5

    build_decoder, build_t5, ltx = llama.Llama2_.__init__, T5.__init__, lt.LTXAVTEModel
    build_ltx, load_ltx = ltx.__init__, ltx.load_sd

    def new_decoder(self: Any, config: Any, **others: Any) -> None:
        if config.hidden_size != PROBE_WIDTH:
            vars(config).update(decoder)
        build_decoder(self, config, **others)

    def new_ltx(self: Any, **given: Any) -> None:
        build_ltx(self, **given | {"text_projection_type": "none"})
        config, ops = self.gemma3_12b.transformer.model.config, self.gemma3_12b.operations
        inputs = config.hidden_size * (config.num_hidden_layers + 1)
        common = {"dtype": given["dtype"], "device": given["device"]}
        self.text_projection_type = given["text_projection_type"]
        self.text_embedding_projection = (
            lt.DualLinearProjection(inputs, *projection, operations=ops, **common)
            if self.text_projection_type == "dual_linear"
            else ops.Linear(inputs, projection[0], bias=False, **common)
        )

    def load(self: Any, state: dict[str, Tensor]) -> Any:
        is_gemma = "model.embed_tokens.weight" in state  # 0.30 goes by its last block
        return self.gemma3_12b.load_sd(state) if is_gemma else load_ltx(self, state)

    with (
        mock.patch.object(llama.Llama2_, "__init__", new_decoder),
        mock.patch.object(T5, "__init__", lambda self, own, *a: build_t5(self, {**own, **t5}, *a)),
        mock.patch.multiple(ltx, __init__=new_ltx, load_sd=load),
    ):
        yield
