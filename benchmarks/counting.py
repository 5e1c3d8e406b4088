"""What an encode asks of a card, counted on a hollow simulated one under a real ComfyUI."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..devtools import standins
from ..devtools.fake_driver import comfyui_on, finish_node
from ..devtools.fake_gpu import GPU, FakeGpu
from ..devtools.fake_kitchen import cuda_back_end
from ..text_encoders.options import Options
from ..text_encoders.prompt.targets import get_target
from ..text_encoders.weights import loading
from .hollow import write_hollow

_LOADER_TYPES = {"hunyuan_image": "HUNYUAN_IMAGE", "z_image": "LUMINA2"}


@dataclass(frozen=True)
class Counts:
    uploaded: int
    blocking_copies: int
    kernels: int
    vram: int  # the peak
    pinned: int  # the peak so far


class _Kernels(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A kernel is one aten call on the card that is not a view. An allocation counts too."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made, given = (
            {
                id(t.untyped_storage())
                for t in tree_leaves(each)
                if isinstance(t, Tensor)
                if t.is_meta
            }
            for each in (result, (args, kwargs))
        )
        writes = made - given or (made and func._schema.is_mutable)
        self.count += bool(writes)
        return result


@dataclass(frozen=True)
class Counter:
    """One CLIP on one card."""

    card: FakeGpu
    clip: Any

    def encode(self, prompt: str, clip: Any = None) -> Counts:
        card, clip = self.card, clip or self.clip
        card.uploaded, card.blocking_copies, card.peak = 0, 0, card.used
        with _Kernels() as kernels:  # type: ignore[no-untyped-call]
            clip.encode_from_tokens_scheduled(clip.tokenize(prompt))
        counts = Counts(
            card.uploaded, card.blocking_copies, kernels.count, card.peak, card.peak_pinned
        )
        finish_node()
        return counts


@dataclass(frozen=True)
class Setting:
    folder: Path  # for the hollow files
    storage: str
    target: str = "hunyuan_image"
    has_byt5: bool = False
    free: float = 48e9
    dynamic: bool = True
    kitchen: bool = True  # whether comfy-kitchen has its CUDA kernels

    @contextlib.contextmanager
    def counting(self, device: str | None) -> Iterator[Counter]:
        """A `device` of None means the built-in encoder. ComfyUI must have been imported."""
        import comfy.sd

        from ..nodes.adapter.devices import dynamic
        from ..nodes.adapter.loading.loaders import load_target

        dynamic._passed[GPU] = True  # its sample would come back empty from a hollow card
        card, paths = FakeGpu(int(self.free), hollow=True), self._files()
        with (
            torch.inference_mode(),
            comfyui_on(card, self.dynamic),
            cuda_back_end(card) if self.kitchen else contextlib.nullcontext(),
            mock.patch.object(loading, "check_filled"),  # a hollow file is all gaps
        ):
            if device is None:
                kind = comfy.sd.CLIPType[_LOADER_TYPES[self.target]]
                clip = comfy.sd.load_clip(list(map(str, paths)), clip_type=kind)
            else:
                clip = load_target(
                    paths, Options(self.target, "standard", "balanced", device), False
                )
            assert dynamic.is_on(GPU) == self.dynamic
            yield Counter(card, clip)

    def _files(self) -> list[Path]:
        """New ones each time, since loaders on one file share what they put on a card."""
        folder, family = Path(tempfile.mkdtemp(dir=self.folder)), get_target(self.target).family
        recipes = standins.qwen_recipes(standins.published(family))
        paths = [write_hollow(folder / "qwen.safetensors", recipes, self.storage)]
        if self.has_byt5:
            recipes = standins.byt5_recipes(standins.PUBLISHED_BYT5)
            paths.append(write_hollow(folder / "byt5.safetensors", recipes, "fp16"))
        return paths
