"""What the engine asks of the program around it. ComfyUI's adapter overrides these answers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..backends.base import BaseBackend
from ..backends.carriers import Carrier, PinnedCarrier
from ..backends.gpu import GpuBackend
from ..errors import PromptError
from ..families import Family
from ..models.layers import Backend
from ..prompt.notices import Notice
from ..weights import EncoderWeights, Residence
from .placement import Placement, Vram, Working

Advance = Callable[[int], object]

# AMD's chips with bf16 products: CDNA, and RDNA from its third generation. The others emulate them.
_AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")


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

    def why_no_gpu(self) -> str:
        """The notice for someone who asked for the GPU by name."""
        option = self.device_option
        return Notice(
            "needs_gpu", "Device {option} needs a GPU, so the CPU was used.", option=option
        )

    def has_bf16(self, gpu: torch.device) -> bool:
        card = torch.cuda.get_device_properties(gpu)
        if torch.version.hip:  # ROCm's capability numbers are 9 or more for every card
            return bool(card.gcnArchName.startswith(_AMD_WITH_BF16))
        return bool(card.major >= 8)  # Ampere

    @functools.cached_property
    def carrier(self) -> Carrier:
        return PinnedCarrier()

    def vram(self, gpu: torch.device, residences: Sequence[Residence], working: Working) -> Vram:
        missing = self.missing_bytes(gpu, residences)
        held = sum(each.size(weight) for each in residences for weight in each.wanted) - missing
        return Vram(self.spare_bytes(gpu), missing + working.resident, working.streaming, held)

    def missing_bytes(self, gpu: torch.device, residences: Sequence[Residence]) -> int:
        return sum(each.missing_bytes(gpu) for each in residences)

    def spare_bytes(self, gpu: torch.device) -> int:
        cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
        return torch.cuda.mem_get_info(gpu)[0] + cached

    def hold(
        self,
        gpu: torch.device,
        residences: Sequence[Residence],
        placement: Placement,
        working: Working,
    ) -> None:
        """Bring what is on the GPU to the amount that the placement keeps."""
        room = placement.keeps - self.vram(gpu, residences, working).held
        for residence in reversed(residences):
            room += residence.release(-room)
        for residence in residences if placement.keeps else ():
            room -= residence.hold(gpu, room, self.carrier.send)

    def release(self, residences: Sequence[Residence]) -> None:
        """Give back all VRAM."""
        for residence in residences:
            residence.release()
        self.empty_cache()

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
        """[1 or 2 frames, h, w, 3] -> [1 + DeepStack features, tokens, width], on the CPU."""
        raise PromptError("Images need ComfyUI's vision tower. Encode this prompt in ComfyUI.")
