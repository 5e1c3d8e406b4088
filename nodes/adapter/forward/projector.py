"""The towers of a model that ComfyUI runs, for a file that leaves them to a projector (mmproj)."""

import logging
import weakref
from typing import TYPE_CHECKING, Any

from comfy.cli_args import args as flags
from torch import nn

from ....text_encoders.errors import UnusableFile, WeightFileError
from ....text_encoders.files.identity import Stamp, identify, unchanged
from ....text_encoders.weights import EncoderFile
from ....text_encoders.weights.contents import Contents
from ....text_encoders.weights.gguf_towers import towers_in
from ....text_encoders.weights.projectors import find_projector
from ..devices.host import ComfyHost
from ..weights.binding import bind, unset_keys
from ..weights.mapped import MappedWeight
from .methods import original, take_over

if TYPE_CHECKING:
    from .comfyui import RunnerReader

_log = logging.getLogger(__name__)

# The modules of ComfyUI's transformers that read each kind of input.
_MODULES = {
    "image": ("visual", "vision_model", "multi_modal_projector"),
    "audio": ("audio_model", "audio_projector"),
}
_ADVICE = "the safetensors file that ComfyUI's workflow names."


def lacks_tower(transformer: nn.Module) -> bool:
    towers = _modules(transformer, "image").values()
    return bool(towers) and all(all(unset_keys(each).values()) for each in towers)


class Projector:
    """It is opened at the first image or sound, so one that is added later needs no reloading."""

    def __init__(
        self, reader: "RunnerReader", prefix: str, transformer: nn.Module, file: EncoderFile
    ) -> None:
        self._reader, self._prefix, self._file = reader, prefix, file
        self._transformer = weakref.ref(transformer)
        self._shapes = {kind: _shapes(transformer, kind) for kind in _MODULES}
        buffers = transformer.named_buffers(prefix.removesuffix("."))
        self._defaults = {key: it.stored for key, it in buffers if isinstance(it, MappedWeight)}
        self._opened: EncoderFile | None = None
        take_over(transformer, "preprocess_embed", self._preprocess)

    @property
    def stamps(self) -> tuple[Stamp, ...]:
        return self._opened.stamps if self._opened else ()

    def identity(self) -> str:
        """That of the file which `open` would take now."""
        return identify("projector", self._find().stamps)

    def open(self) -> None:
        """Or open again, if the file was replaced."""
        contents, encoder = self._find(), self._reader.encoder
        if contents.stamps == self.stamps:
            return
        file = EncoderFile.holding(contents, towers_in(contents), "a projector")
        transformer = self._transformer()
        kinds = [kind for kind, shapes in self._shapes.items() if _fits(contents, shapes)]
        assert transformer is not None
        modules = {n: it for kind in _MODULES for n, it in _modules(transformer, kind).items()}
        wanted = tuple(f"{name}." for kind in kinds for name in _modules(transformer, kind))
        found = {self._prefix + k: file.read(k) for k in file.weights if k.startswith(wanted)}
        file.check_read(ComfyHost.obstacle)
        sources = self._defaults | found
        for name, module in modules.items():
            prefix = f"{self._prefix}{name}."
            self._reader.forget(prefix)
            bind(module, prefix, lambda key, _: sources.get(key), encoder, self._reader)
        self._opened = file
        _log.info("Glyph Encoder: %s reads images through %s.", self._file.name, file.name)

    def _preprocess(self, transformer: nn.Module, embed: Any, *given: Any, **named: Any) -> Any:
        if (kind := embed.get("type")) in _MODULES and _modules(transformer, kind):
            if self._reader.runner is None or self._opened is None:  # else its call has opened it
                self.open()
            if any(any(unset_keys(each).values()) for each in _modules(transformer, kind).values()):
                raise WeightFileError(
                    f"The projector {self.stamps[0].path.name} cannot read audio. Download the "
                    f"newest mmproj GGUF of {self._file.name}, or disconnect the audio."
                )
        with unchanged(self.stamps):
            return original(transformer, "preprocess_embed")(embed, *given, **named)

    def _find(self) -> Contents:
        def misfit(contents: Contents) -> str | None:
            if _fits(contents, self._shapes["image"]):
                return None
            is_projector = contents.gguf_architecture == "clip"
            return f"{contents.name} is the projector of another model." * is_projector

        name, stamps = self._file.name, self._file.stamps
        try:
            return find_projector(name, stamps, not flags.disable_mmap, misfit, _ADVICE)
        except UnusableFile as problem:
            raise WeightFileError(str(problem)) from problem.__cause__


def _modules(transformer: nn.Module, kind: str) -> dict[str, nn.Module]:
    return {name: each for name, each in transformer.named_children() if name in _MODULES[kind]}


def _shapes(transformer: nn.Module, kind: str) -> dict[str, tuple[int, ...]]:
    modules = _modules(transformer, kind).items()
    return {
        key: tuple(it.shape) for name, each in modules for key, it in each.named_parameters(name)
    }


def _fits(contents: Contents, shapes: dict[str, tuple[int, ...]]) -> bool:
    return shapes.items() <= {key: each.shape for key, each in towers_in(contents).items()}.items()
