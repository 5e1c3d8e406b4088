"""The CUDA back end of `comfy-kitchen` on the simulated card.

Its own Python runs, with every torch call that it makes. Only its compiled library is stood in for,
by the eager back end. Each of those kernels fills one new tensor, and so counts as one launch.
"""

import contextlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import comfy_kitchen as ck  # now, or it would take the simulated card for a real one
import torch
from torch import Tensor

from .fake_gpu import FakeGpu

_NAMES = ("dequantize_per_tensor_fp8", "dequantize_int8_simple_dtype", "dequantize_nvfp4")


def enter(function: Callable[..., Tensor], /, *given: Any, **named: Any) -> Tensor:
    """Each call of the back end passes here, so that a meter can leave its time out."""
    return function(*given, **named)


@contextlib.contextmanager
def cuda_back_end(card: FakeGpu) -> Iterator[Any]:
    """Yields the stand-in for the library."""
    cuda, eager, registry = ck.backends.cuda, ck.backends.eager, ck.registry

    def fp8(x: Tensor, scale: Tensor, out: Tensor, code: int, *_: int) -> None:
        numbers = x.view(cuda.DTYPE_CODE_TO_DTYPE[code])
        out.copy_(eager.dequantize_per_tensor_fp8(numbers, scale, torch.float32))

    def int8(q: Tensor, scale: Tensor, out: Tensor, *_: int) -> None:
        out.copy_(eager.dequantize_int8_simple(q, scale[:, None]))

    def nvfp4(qx: Tensor, scale: Tensor, blocks: Tensor, out: Tensor, *_: int) -> None:
        out.copy_(eager.dequantize_nvfp4(qx, scale, blocks.view(torch.float8_e4m3fn), out.dtype))

    def launched(kernel: Callable[..., None]) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            if not all(a.is_cuda and a.is_contiguous() for a in arguments if isinstance(a, Tensor)):
                raise TypeError("A kernel takes contiguous tensors on the card.")
            if not card.hollow:
                card.launch([each for each in arguments if isinstance(each, Tensor)])
                with torch._C.DisableTorchFunction():
                    kernel(*arguments)

        return launch

    library = SimpleNamespace(
        dequantize_per_tensor_fp8=launched(fp8),
        dequantize_int8_simple=launched(int8),
        dequantize_nvfp4=launched(nvfp4),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(cuda, _C=library, _wrap_for_dlpack=lambda t: t))
        for table in (registry._backends, registry._capabilities, registry._constraints):
            stack.enter_context(mock.patch.dict(table))
        stack.enter_context(mock.patch.object(registry, "_disabled", {"triton"}))
        constraints = cuda._build_constraints()
        back_end = SimpleNamespace(**{name: _entered(getattr(cuda, name)) for name in _NAMES})
        registry.register("cuda", back_end, {name: constraints[name] for name in _NAMES})
        yield library


def _entered(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *given, **named: enter(function, *given, **named)
