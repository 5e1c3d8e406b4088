"""The layers from which ComfyUI builds an encoder for us, as its `custom_operations`.

The others, such as norms and convolutions, stay ComfyUI's, and read their mapped weights' values.
"""

import contextlib
from dataclasses import replace
from typing import Any

import comfy.ops
import torch
from torch import Tensor, nn
from torch.nn import functional

from ....text_encoders.weights import StoredTensor
from ....text_encoders.weights.quantisation import Weight, experts_of
from ....text_encoders.weights.stored import with_whole_rows
from .mapped import MappedWeight

# Of a table of tokens, whose last rows no token has. Converters cut them off: 0.3% of Qwen's.
_SPARE_SHARE = 1 / 128
_FEWEST_TOKENS = 32000


class _Fitting(nn.Module):
    """Takes a weight whose stored shape is not quite its own: padded, packed or cut."""

    weight: Tensor
    bias: Tensor | None

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *others: Any) -> None:
        given, shape = state.get(f"{prefix}weight"), tuple(self.weight.shape)
        if isinstance(given, MappedWeight):
            with torch._C.DisableTorchFunction():  # a `Recording` would leave our tensors empty
                fitted = given.stored and self._fitted(given.stored, shape)
            if fitted:
                weight = MappedWeight(shape, given.dtype, lambda: fitted, given.reader)
                state[f"{prefix}weight"] = weight
        nn.Module._load_from_state_dict(self, state, prefix, *others)

    def _fitted(self, stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor | None:
        if len(stored.shape) != 2:
            return None
        spare = int(_SPARE_SHARE * shape[0]) * (shape[0] >= _FEWEST_TOKENS)
        if stored.shape[1] == shape[1] and 0 <= shape[0] - stored.shape[0] <= spare:
            return with_whole_rows(stored)
        return replace(stored, shape=shape) if Weight.of(stored).fits(shape) else None


class Operations(comfy.ops.manual_cast):
    class Linear(_Fitting, comfy.ops.manual_cast.Linear):
        def forward(self, x: Tensor) -> Tensor:
            if isinstance(self.weight, MappedWeight):
                return self.weight.reader.linear(x, self.weight, self.bias)
            out: Tensor = super().forward(x)  # another pack has put a tensor of its own there
            return out

    class Embedding(_Fitting, comfy.ops.manual_cast.Embedding):
        def forward(self, ids: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
            if isinstance(table := self.weight, MappedWeight):
                return table.reader.look_up(table, ids).to(out_dtype or table.dtype)
            out: Tensor = super().forward(ids, out_dtype=out_dtype)
            return out

    class MoEExperts(_Fitting):
        """A bank of matrices, of which each is multiplied as a linear layer's is."""

        def __init__(
            self,
            num_experts: int,
            in_features: int,
            out_features: int,
            bias: bool = True,
            **factory: Any,
        ) -> None:
            super().__init__()
            self.num_experts = num_experts
            self.in_features, self.out_features = in_features, out_features
            shape = num_experts, out_features, in_features
            self.weight = nn.Parameter(torch.empty(shape, **factory), requires_grad=False)
            self.bias = nn.Parameter(torch.empty(shape[:2], **factory), False) if bias else None
            self.experts: list[StoredTensor] = []

        def bank_resident(self, _: Tensor) -> contextlib.AbstractContextManager[Any]:
            return contextlib.nullcontext(self)

        def expert_linear(self, x: Tensor, number: int) -> Tensor:
            bank: Any = self.weight
            out: Tensor
            if self.experts and not bank.reader.is_patched(bank):
                expert = self.experts[number]
                key = f"{bank.key.removesuffix('weight')}{number}.weight"
                weight = MappedWeight(expert.shape, bank.dtype, lambda: expert, bank.reader, key)
                out = bank.reader.linear(x, weight, None)
            else:
                out = functional.linear(x, bank[number].to(x))
            return out if self.bias is None else out + self.bias[number].to(out)

        def _fitted(self, stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor | None:
            self.experts = experts_of(stored, shape)
            return replace(stored, shape=shape) if self.experts else None
