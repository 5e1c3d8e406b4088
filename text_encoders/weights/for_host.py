"""Any file of weights, at any size, for a host that decides what the file is for."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import UnsupportedFormat, UnusableFile, WeightFileError
from ..files.identity import Stamp, unchanged
from ..prompt.notices import Notice
from .contents import Contents, Listing
from .gaps import check_filled
from .gguf_decoders import DECODERS
from .layouts import find_layouts
from .loading import EncoderWeights, check_scale, is_whole_file, load, read_first
from .other_models import identify_layout, name_stranger
from .problems import USE_ANOTHER, OldCheckpoint
from .quantisation import Weight, join_weights
from .recognition import validate
from .relatives import family_of
from .sizes import measure
from .stored import StoredTensor
from .strays import foreign_scheme, is_harmless, strays_of
from .tokenizers import header_tokenizers, lacking_tokenizer, tokenizers_of
from .torch_file import read_old_checkpoint

_BLOCK = re.compile(r".*?\.[0-9]+\.")


@dataclass(frozen=True, eq=False)
class EncoderFile:
    """A file with its other shards. Only the host can tell whether an unknown one is complete."""

    name: str
    title: str  # what it is
    stamps: tuple[Stamp, ...]
    is_native: bool  # whether ComfyUI's own loader would read the same weights from it
    known: EncoderWeights | None = None  # if we have a model for it, which has checked it
    weights: dict[str, Weight] = field(default_factory=dict, repr=False)  # of an unknown one
    needs_all: bool = False  # whether the host must use all in its blocks, as for a changed Qwen
    _read: dict[str, StoredTensor] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, known: EncoderWeights) -> "EncoderFile":
        return cls(known.name, known.family.title, known.stamps, known.is_native, known)

    @classmethod
    def holding(cls, contents: Contents, entries: dict[str, Listing], title: str) -> "EncoderFile":
        weights = join_weights(contents.name, entries, contents.layer_markers)
        is_native = is_whole_file(contents, weights)
        return cls(contents.name, title, contents.stamps, is_native, weights=weights)

    def holds(self, stored: StoredTensor | None) -> bool:
        return stored in (self.known.tensors if self.known else self._read).values()

    def read(self, key: str) -> StoredTensor:
        if key not in self._read:
            with unchanged(self.stamps):
                self._read[key] = self.weights[key].load()
        return self._read[key]

    def check_read(self, obstacle: Callable[[StoredTensor], str | None]) -> list[str]:
        """Refuses the file if what the host has read of it is unsound. Returns the notices."""
        try:
            for key, stored in self._read.items():
                check_scale(self.name, key, stored)
                if reason := self._obstacle(self.weights[key]) or obstacle(stored):
                    kind = UnusableFile if self.weights[key].lacking_scales() else UnsupportedFormat
                    raise kind(f"{self.name} stores {key} {reason}. {USE_ANOTHER}")
            if self._read:
                check_filled(self.stamps, {key: self.weights[key] for key in self._read})
            return self._about_strays()
        except UnusableFile as problem:
            raise WeightFileError(str(problem)) from problem.__cause__

    def check_tokenizer(self) -> None:
        """For a file that the host could not load."""
        if self.known and (advice := lacking_tokenizer(self.known)):
            text = (
                f"{self.name} holds no tokenizer, and ComfyUI has none for {self.title}. {advice}"
            )
            raise WeightFileError(text) from (None if self.is_native else UnsupportedFormat(text))

    @staticmethod
    def _obstacle(weight: Weight) -> str | None:
        if lacking := weight.lacking_scales():
            return f"without its {lacking[0]}"
        return weight.obstacle() if len(weight.shape) == 2 else None  # experts are checked singly

    def _about_strays(self) -> list[str]:
        """What lies in a block that was read, and was not read itself."""
        blocks = {match[0] for key in self._read if (match := _BLOCK.match(key))}
        strays = [
            key
            for key, weight in self.weights.items()
            if key not in self._read and (match := _BLOCK.match(key)) and match[0] in blocks
            if not is_harmless(key, weight)
        ]
        if scheme := foreign_scheme(strays, self.weights):
            fault = f"is quantised with {scheme}, which is not supported"
            raise UnusableFile(f"{self.name} {fault}. {USE_ANOTHER}")
        if strays and self.needs_all:
            raise UnusableFile(
                f"{self.name} has tensors in its layers that cannot be applied "
                f"({strays[0][:120]}). Update ComfyUI, or use the file that its workflow names."
            )
        text = "{file} has tensors that ComfyUI's model does not use, such as {key}."
        return [Notice("unused_tensors", text, file=self.name, key=key[:120]) for key in strays[:1]]


def open_for_host(path: Path, *, mmap: bool = True) -> EncoderFile:
    try:
        try:
            contents = read_first(path, mmap)
        except OldCheckpoint:
            contents = read_old_checkpoint(path)
        return _opened(contents, mmap)
    except UnusableFile as problem:
        raise WeightFileError(str(problem)) from problem.__cause__


def _opened(contents: Contents, mmap: bool) -> EncoderFile:
    layouts = list(find_layouts(contents))
    main = [each for each in layouts if each.kind == "decoder"] or layouts
    is_hosted = contents.is_converted and contents.gguf_architecture in DECODERS
    if is_hosted or len(main) != 1 or (family := family_of(main[0])) is None:
        found = identify_layout(layouts[0]) if layouts else name_stranger(contents)
        return _unknown(contents, found if isinstance(found, str) else found[0].title)
    weights = join_weights(contents.name, main[0].entries, main[0].header_markers)
    size = measure(family.architecture, {key: each.shape for key, each in weights.items()})
    strays, needed = strays_of(family.architecture, size, weights), family.architecture.shapes(size)
    # A relative has more in its blocks, as Gemma 4 has, or something else in the place of a part.
    others = any(key.startswith("model.") and key not in needed for key in weights)
    if (strays or (others and needed.keys() - weights.keys())) and not foreign_scheme(
        strays, weights
    ):
        found = identify_layout(main[0])
        title = found if isinstance(found, str) else f"a relative of {family.title}"
        return replace(_unknown(contents, title), needs_all=family.has_target)
    known = load(validate(contents, main[0], family, (family,)), mmap)
    tokenizers, is_own = tokenizers_of(contents, family)
    known = replace(known, unbuilt=known.unbuilt | tokenizers, is_native=known.is_native and is_own)
    return EncoderFile.of(known)


def _unknown(contents: Contents, title: str) -> EncoderFile:
    if not contents.is_converted:
        return EncoderFile.holding(contents, contents.entries, title)
    name, architecture = contents.name, contents.gguf_architecture[:40]
    if architecture == "clip":
        raise UnusableFile(
            f"{name} is a vision projector (mmproj). Choose the encoder's own file in the loader, "
            "and keep this one in the same folder."
        )
    if architecture not in DECODERS:
        raise UnsupportedFormat(
            f"{name} is {title}, as a GGUF file of the architecture {architecture}, which Glyph "
            "Encoder cannot read. Use the safetensors file that ComfyUI's workflow names."
        )
    if unknown := [key for key in contents.entries if key.startswith("blk.")]:
        raise UnsupportedFormat(
            f"{name} is a kind of the GGUF architecture {architecture} that Glyph Encoder cannot "
            f"read, such as a mixture of experts: it has the tensor {unknown[0][:80]}. Use the "
            "safetensors file that ComfyUI's workflow names."
        )
    tokenizers = header_tokenizers(contents)
    if architecture == "gemma4" and not tokenizers:
        raise UnusableFile(f"{name} holds no tokenizer. Use a GGUF file made by llama.cpp.")
    file = EncoderFile.holding(contents, contents.entries | tokenizers, title)
    return replace(file, needs_all=True)
