"""The steps that the models are made of, in plain torch. Each device's runner has quicker ones."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import buffers
from ..weights import StoredTensor

Activation = Literal["silu", "gelu"]  # GELU has its tanh form
Advance = Callable[[int], object]  # is told how many more steps are done, and may cancel
Fetch = Callable[[Tensor], Tensor]  # brings one of a patch's tensors to the device
Factors = list[tuple[Tensor, Tensor]]

MOST_SCORES = 1 << 24  # at a time, in attention that is not fused


def most_queries(scores_of_each: int) -> int:
    """How many stay within `MOST_SCORES`."""
    return max(1, MOST_SCORES // scores_of_each)


class Mask(NamedTuple):
    """Which keys a query sees."""

    is_causal: bool  # if so, the last query belongs to the last key
    window: int | None = None  # the most that it sees, its own among them


class Patch(Protocol):
    """All that alters one weight, such as some LoRAs."""

    def low_rank(self, shape: tuple[int, ...], fetch: Fetch) -> Factors | None:
        """fp32 pairs (up, down) whose products sum to the patch, if there are such."""

    def merge(self, original: Tensor, fetch: Fetch) -> Tensor:
        """A patched copy of the fp32 values."""


@dataclass(frozen=True)
class Overlay:
    """What a host adds to the stored weights for one call. The weights stay as they are."""

    patches: Mapping[StoredTensor, Patch] = field(default_factory=dict)
    key: str | None = ""  # covers the patches. None if foreign code can change a result
    # A host may know more formats.
    dequantize: Callable[[StoredTensor], Tensor] = StoredTensor.dequantize

    def look_up(self, table: StoredTensor, ids: Tensor) -> Tensor:
        """[...] -> fp32 [..., width], on the CPU, so that a table of 1 GB never moves."""
        patch, places = self.patches.get(table), ids.flatten()
        factors = patch.low_rank(table.shape, Tensor.cpu) if patch else []
        rows = (
            table.dequantize(places) if table.host_state is None else self.dequantize(table)[places]
        )
        if patch and factors is None:
            rows = patch.merge(self.dequantize(table), Tensor.cpu)[places]
        for up, down in factors or ():
            rows += up[places] @ down
        return rows.view(*ids.shape, -1)


class Runner:
    """Runs one model on one device. The residual stream is always fp32."""

    device = buffers.CPU
    dtype = torch.float32  # of what linear layers give, and of keys and values
    chunk_rows = 512  # go through a block together, which bounds memory and the wait for a cancel
    least_prefix = 1  # the fewest rows of a common prefix that are worth keeping

    def __init__(self) -> None:
        self.overlay = Overlay()
        self._advance: Advance = lambda steps: None
        self.on_read: Callable[[Tensor], object] = id  # is told of each matrix, to read ahead of it
        self.merged: Mapping[StoredTensor, StoredTensor] = {}  # patched copies, to read instead
        self._vectors: dict[StoredTensor, StoredTensor] = {}
        self._last_bias: dict[Hashable, Tensor] = {}

    @property
    def matmul_dtype(self) -> torch.dtype:
        return self.dtype

    @property
    def rounding_traits(self) -> str:
        """All else that decides the last bits of a result here."""
        return ""

    @property
    def is_repeatable(self) -> bool:
        """Whether a row's bits depend on no other row of its pass, nor on the threads."""
        return False

    @property
    def kernels(self) -> str:
        """Which ones run, for people."""
        return "plain torch"

    @contextlib.contextmanager
    def running(self, overlay: Overlay, advance: Advance) -> Iterator[None]:
        idle = self.overlay, self._advance
        self.overlay, self._advance = overlay, advance
        try:
            yield
        finally:
            self.overlay, self._advance = idle
            self._last_bias.clear()

    @contextlib.contextmanager
    def block(self, block: nn.Module) -> Iterator[None]:
        """Surrounds all use of one block in a pass."""
        yield
        self._advance(1)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def fetch_patch(self, tensor: Tensor) -> Tensor:
        return self.upload(tensor)

    def fetch(self, weight: StoredTensor) -> StoredTensor:
        """On this device. Norms and biases are fp32."""
        if len(weight.shape) > 1:
            return weight
        if weight not in self._vectors:
            self._vectors[weight] = replace(weight, data=weight.data.float())
        return self._vectors[weight]

    def patched(self, weight: StoredTensor) -> Tensor:
        """fp32. It may be the mapped file itself: do not write."""
        values = self.overlay.dequantize(self.fetch(weight))
        patch = self.overlay.patches.get(weight)
        return patch.merge(values, self.fetch_patch) if patch else values

    def values(self, weight: StoredTensor) -> Tensor:
        """Those that our own models compute with."""
        values = self.patched(weight)
        if not weight.adds_one:
            return values
        # ComfyUI rounds the sum to the file's type, which moves a result by 1e-3 in bf16.
        return (
            (values + 1).to(weight.data.dtype).float() if weight.data.itemsize == 2 else values + 1
        )

    def project(self, x: Tensor, *layers: nn.Module) -> list[Tensor]:
        """What each linear layer makes of one input."""
        return [layer(x, self) for layer in layers]

    def linear(self, x: Tensor, weight: StoredTensor, bias: StoredTensor | None) -> Tensor:
        """[rows, in] -> [rows, out]"""
        self._advance(0)  # a long prompt's block is slow
        weight = self.merged.get(weight, weight)
        self.on_read(weight.data)
        patch = self.overlay.patches.get(weight)
        factors = patch.low_rank(weight.shape, self.fetch_patch) if patch else []
        if factors is None or weight.host_state is not None:
            out = functional.linear(x.float(), self.values(weight)).to(self.dtype)
        else:
            out = self.matmul(x, weight) if weight.order is None else self._reordered(x, weight)
            for up, down in factors:
                out += x.float() @ down.t() @ up.t()
        return out if bias is None else out.add_(self.values(bias))

    def matmul(self, x: Tensor, weight: StoredTensor) -> Tensor:
        """`x @ weight.T`, in the order in which its rows and columns are stored."""
        return functional.linear(x, replace(weight, order=None).dequantize())

    def _reordered(self, x: Tensor, weight: StoredTensor) -> Tensor:
        order = weight.order
        assert order is not None
        if order.axis:
            return self.matmul(order.as_in_file(x, 1), weight)
        return order.as_in_model(self.matmul(x, weight), 1)

    def rms_norm(self, x: Tensor, weight: StoredTensor, epsilon: float) -> Tensor:
        """Over the last dimension."""
        return functional.rms_norm(x, weight.shape, self.values(weight), epsilon)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        """`activation(gates) * values`, written over `gates`."""
        if activation == "silu":
            torch.ops.aten.silu_(gates)
        else:
            torch.ops.aten.gelu_(gates, approximate="tanh")
        return gates.mul_(values)

    def rope(self, heads: Tensor, rotations: Tensor, out: Tensor | None = None) -> Tensor:
        """Turn `heads` [rows, heads, size] by fp32 matrices [rows, 1, 2, 2, size / 2]."""
        out = heads.new_empty(heads.shape) if out is None else out
        low, high = torch.unflatten(heads, 2, (2, 1, -1)).unbind(2)
        first, second = rotations.unbind(2)
        torch.addcmul(low * first, high, second, out=torch.unflatten(out, 2, (2, -1)))
        return out

    def attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, out: Tensor
    ) -> None:
        """`queries` and `out` are [rows, heads, size], and the others [key heads, seen, size]."""
        (count, heads, size), (key_heads, total, _) = queries.shape, keys.shape
        for first in range(0, count, step := self.queries_at_once(heads * total)):
            rows = min(step, count - first)
            seen = total - count + first + rows if mask.is_causal else total
            # Heads that share keys become more rows of one head, so that no key is copied.
            some = buffers.contiguous(queries[first : first + rows].transpose(0, 1))
            mixed = self.biased_attention(
                some.view(1, key_heads, -1, size),
                keys[None, :, :seen],
                values[None, :, :seen],
                self._bias(mask, heads // key_heads, rows, seen),
            )
            out[first : first + rows] = mixed.reshape(some.shape).transpose(0, 1)

    def queries_at_once(self, scores_of_each: int) -> int:
        """This bounds the biases and the scores."""
        return 128

    def biased_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor
    ) -> Tensor:
        """Each [1, heads, n, size], and `bias` [1, heads or 1, n, keys] to add to the scores."""
        return functional.scaled_dot_product_attention(queries, keys, values, bias)

    def _bias(self, mask: Mask, group: int, rows: int, seen: int) -> Tensor:
        """[1, 1, group * rows, seen]. A short prompt has the same one in every block."""
        if (key := (mask, group, rows, seen)) not in self._last_bias:
            self._last_bias.clear()
            bias = buffers.empty(group, rows, seen, dtype=self.dtype, device=self.device).zero_()
            if mask.is_causal:
                bias[:, :, -rows:] = bias.new_full((rows, rows), -math.inf).triu_(1)
            if mask.window:
                bias += bias.new_full((rows, seen), -math.inf).tril_(seen - rows - mask.window)
            self._last_bias[key] = bias.view(1, 1, -1, seen)
        return self._last_bias[key]
