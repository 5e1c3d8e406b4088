"""What the encoder asks of the program around it. ComfyUI's adapter overrides these answers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .errors import PromptError
from .models.layers import StoredLayer
from .placement import Vram

Advance = Callable[[int], object]


class Runtime:
    def __init__(self, device: str, gpu: torch.device | None) -> None:
        self.device = device
        self.gpu = gpu

    @classmethod
    def standalone(cls, device: str) -> "Runtime":
        if device == "cpu" or not torch.cuda.is_available():
            return cls(device, None)
        return cls(device, torch.device("cuda", torch.cuda.current_device()))

    def patches(self, kind: str) -> str | None:
        """A digest of what alters the weights of "qwen" or "byt5"; None if there can be none."""
        return ""

    def vram(self, gpu: torch.device, missing: int, working: int) -> Vram:
        """`missing` is the size of the weights that are not on the GPU yet."""
        spare = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        return Vram(torch.cuda.mem_get_info(gpu)[0] + spare, missing + working, working)

    def hold(self, gpu: torch.device, layers: Sequence[StoredLayer], working: int) -> None:
        for layer in layers:
            layer.hold(gpu)

    def release(self, layers: Sequence[StoredLayer]) -> None:
        for layer in layers:
            layer.release()
        torch.cuda.empty_cache()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.cuda.OutOfMemoryError)

    def computing(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds all use of the weights. A call that the cache answers never enters it."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def progress(self, total: int, label: str | None = None) -> Iterator[Advance]:
        """Yields a function to call with the steps done since the last call. It may cancel."""
        with tqdm(total=total, desc=label, disable=label is None, delay=1) as bar:
            yield bar.update

    def image_key(self, image: Tensor) -> str | None:
        """A digest of an image and of the weights that would read it; None if there can be none."""
        return None

    def embed_image(self, image: Tensor, device: torch.device) -> Tensor:
        """[1, height, width, 3] -> [rows, columns, Qwen's width], on the CPU."""
        raise PromptError("Images need ComfyUI's vision tower. Encode this prompt in ComfyUI.")
