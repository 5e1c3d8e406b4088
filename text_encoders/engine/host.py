"""What the engine asks of the program around it. ComfyUI's adapter overrides these answers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..backends.base import BaseBackend
from ..backends.gpu import GpuBackend
from ..errors import PromptError
from ..families import Family
from ..models.layers import Backend
from ..weights import EncoderWeights, Residence
from .placement import Vram

Advance = Callable[[int], object]


class Host:
    """Lasts for one call."""

    gpu_backend: type[GpuBackend] = GpuBackend
    obstacle = staticmethod(BaseBackend.obstacle)  # why its backends cannot multiply a format

    def __init__(self, device_option: str, gpu: torch.device | None) -> None:
        self.device_option = device_option
        self.gpu = gpu

    def patches(self, family: Family) -> str | None:
        """The key of whatever alters this family's weights, or None if there can be none."""
        return ""

    def wrap(self, backend: BaseBackend) -> Backend:
        """The backend with those patches, and with the formats that only the host knows."""
        return backend

    def vram(self, gpu: torch.device, missing: int, working: int) -> Vram:
        """`missing` is the size of the weights that are not on the GPU yet."""
        spare = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        return Vram(torch.cuda.mem_get_info(gpu)[0] + spare, missing + working, working)

    def hold(self, gpu: torch.device, residences: Sequence[Residence], working: int) -> None:
        for residence in residences:
            residence.hold(gpu)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.cuda.OutOfMemoryError)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the passes. A call that the cache answers never enters it."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def progress(self, total: int, label: str | None = None) -> Iterator[Advance]:
        """Yields a function to call with the steps done since the last call. It may cancel."""
        with tqdm(total=total, desc=label, disable=label is None, delay=1) as bar:
            yield bar.update

    def embed_image(self, image: Tensor, tower: EncoderWeights, backend: Backend) -> Tensor:
        """[1, height, width, 3] -> [rows, columns, Qwen's width], on the CPU."""
        raise PromptError("Images need ComfyUI's vision tower. Encode this prompt in ComfyUI.")
