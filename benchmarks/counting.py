"""What an encode asks of a card, counted on a hollow simulated one under a real ComfyUI."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from ..devtools import standins
from ..devtools.fake_driver import comfyui_on, finish_node
from ..devtools.fake_gpu import GPU, FakeGpu
from ..devtools.fake_hollow import KnownShapes
from ..devtools.fake_kitchen import cuda_back_end
from ..text_encoders.gpu import trial
from ..text_encoders.gpu.card import Card
from ..text_encoders.options import Options
from ..text_encoders.prompt.targets import get_target
from ..text_encoders.weights import for_host, loading
from .hollow import write_hollow
from .meter import Counts, metering

_LOADER_TYPES = {"hunyuan_image": "HUNYUAN_IMAGE", "z_image": "LUMINA2"}


@contextlib.contextmanager
def hollow_card(size: int, is_dynamic: bool, has_kitchen: bool = True) -> Iterator[FakeGpu]:
    """Under ComfyUI, which must have been imported. No check passes on it, so none is made."""
    from ..nodes.adapter.devices import dynamic

    card = FakeGpu(size, hollow=True)
    with (
        torch.inference_mode(),
        KnownShapes(),  # type: ignore[no-untyped-call]
        comfyui_on(card, is_dynamic),
        cuda_back_end(card) if has_kitchen else contextlib.nullcontext(),
        mock.patch.dict(dynamic._passed, {GPU: True}),
        mock.patch.object(Card, "describe", side_effect=AssertionError),  # no step down may hide
        mock.patch.object(trial, "_steps", lambda _: ()),
        mock.patch.object(loading, "check_filled"),  # a hollow file is all gaps
        mock.patch.object(for_host, "check_filled"),
    ):
        assert dynamic.is_on(GPU) == is_dynamic
        yield card


@dataclass(frozen=True)
class Counter:
    """One CLIP on one card."""

    card: FakeGpu
    clip: Any

    def encode(self, prompt: str, clip: Any = None) -> Counts:
        clip = clip or self.clip
        with metering(self.card) as counts:
            clip.encode_from_tokens_scheduled(clip.tokenize(prompt))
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

        from ..nodes.adapter.loading.loaders import load_target

        paths = self._files()
        with hollow_card(int(self.free), self.dynamic, self.kitchen) as card:
            if device is None:
                kind = comfy.sd.CLIPType[_LOADER_TYPES[self.target]]
                clip = comfy.sd.load_clip(list(map(str, paths)), clip_type=kind)
            else:
                clip = load_target(
                    paths, Options(self.target, "standard", "balanced", device), False
                )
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
