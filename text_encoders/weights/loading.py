"""From the paths that someone chose to the two encoders' weights."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch

from ..architectures import Architecture, Size
from ..errors import UnsupportedFormat, UnusableFile, WeightFileError
from ..families import FAMILIES, GLYPH_BYT5, Family
from ..files.identity import Stamp, identify, unchanged
from ..prompt import Target, get_target
from .base import Weights
from .contents import Contents
from .file_sets import file_sets, read_file_set
from .gaps import check_filled
from .problems import USE_ANOTHER, OldCheckpoint, OtherModel, damaged, refusal, refusing
from .quantisation import Weight
from .recognition import Recognised, recognise, targets_for
from .stored import StoredTensor

AnyPath = str | os.PathLike[str]
# ComfyUI's own loader finds a model only under the names that begin like these.
_COMFY_TABLES = (
    "model.embed_tokens.weight",
    "model.language_model.embed_tokens.weight",
    "shared.weight",
)


@dataclass(frozen=True, eq=False)
class EncoderWeights(Weights):
    """One complete encoder, or its vision tower, under canonical keys."""

    family: Family
    architecture: Architecture = field(repr=False)
    size: Size
    name: str
    tensors: dict[str, StoredTensor] = field(repr=False)
    unbuilt: dict[str, StoredTensor] = field(default_factory=dict, repr=False)
    """What the source holds besides, such as `visual.*` and `lm_head.weight`."""
    notices: list[str] = field(default_factory=list)
    identity: str | None = None
    """The same in every process, until the file is replaced or rewritten."""
    stamps: tuple[Stamp, ...] = field(default=(), repr=False)
    """Of the file or its shards. Weights that came from memory have none, and no identity."""
    mmap: bool = True
    is_native: bool = False
    """Whether ComfyUI's own loader would read the same weights from the file."""

    @cached_property
    def matrices(self) -> dict[str, StoredTensor]:  # type: ignore[override]
        parts = self.architecture.parts(self.size["blocks"])
        return {p.name: self.tensors[f"{p.name}.weight"] for p in parts if p.kind == "linear"}

    @property
    def settings(self) -> tuple[object, ...]:
        return self.family.rope, self.family.epsilon

    def read_up_to(self, blocks: int) -> list[StoredTensor]:
        parts = (part for part in self.architecture.parts(blocks) if part.kind != "table")
        keys = (key for part in parts for key in part.shapes(self.size))
        return list(filter(None, map(self.tensors.get, keys)))

    def narrowed(self, dtype: torch.dtype) -> "EncoderWeights":
        """The same, with each plain matrix that is wider rounded to `dtype`, in private memory."""
        rounded = {
            f"{name}.weight": narrow
            for name, each in self.matrices.items()
            if (narrow := each.narrowed(dtype)) is not each
        }
        identity = self.identity and f"{self.identity} as {dtype}"
        return replace(self, tensors=self.tensors | rounded, identity=identity) if rounded else self

    def check_formats(self, obstacle: Callable[[StoredTensor], str | None]) -> None:
        """Refuse the file if a backend says that it cannot multiply one of the tensors."""
        for key, stored in self.tensors.items():
            if reason := obstacle(stored):
                diagnosis = f"{self.name} stores {key} as {stored.storage}, {reason}. {USE_ANOTHER}"
                with refusing():
                    raise UnsupportedFormat(diagnosis, self.family)


def open_encoders(
    paths: Iterable[AnyPath], target: Target | str = "hunyuan_image", *, mmap: bool = True
) -> tuple[EncoderWeights, EncoderWeights | None]:
    """The target's Qwen and, if it is there, ByT5, from files or folders in any order."""
    target = get_target(target)
    sources, problems = [], []
    for path in paths:
        try:
            sources.append(find_encoders(path, target, mmap))
        except UnusableFile as problem:
            # Its traceback would form a cycle, and keep the files mapped until a collection.
            problems.append(problem.with_traceback(None))
    found = {encoder.family for source in sources for encoder in source}
    if problems:
        raise refusal(problems[0], target, found) from problems[0].__cause__

    with refusing(target, found):
        qwen, byt5 = choose_pair(sources)
    with refusing(target):
        return load(qwen, mmap), load(byt5, mmap) if byt5 else None


def targets_of(path: AnyPath) -> list[str]:
    """The names of the targets that a file's Qwen fits. None do if the file cannot be used."""
    try:
        encoders = find_encoders(path, None, mmap=True)
    except UnusableFile:
        return []
    return targets_for([family for encoder in encoders for family in encoder.fits])


def change_mark(path: AnyPath) -> str:
    """Text that changes when any file that a path stands for does. Reads no weight file."""
    try:
        return repr([Stamp.of(file) for files in file_sets(absolute(path)) for file in files])
    except (UnusableFile, OSError) as problem:
        return str(problem)


def find_encoders(path: AnyPath, target: Target | None, mmap: bool) -> list[Recognised]:
    """The encoders in a file or folder: at least one, and at most one of each family."""
    sources, others = [], []
    for files in file_sets(absolute(path)):
        try:
            contents = read_file_set(files, mmap)
            with unchanged(contents.stamps):
                sources.append(recognise(contents, target))
        except OtherModel as other:
            others.append(other.with_traceback(None))
    if not sources:
        raise others[0]
    encoders = [encoder for source in sources for encoder in source]
    for family in FAMILIES:
        names = [encoder.contents.name for encoder in encoders if encoder.family == family]
        if len(names) > 1:
            raise UnusableFile(
                f"The folder {path} holds {family.title} more than once ({', '.join(names)}). "
                "Choose one of those files.",
                family,
            )
    return encoders


def read_first(path: AnyPath, mmap: bool) -> Contents:
    """A file with its other shards, or the first checkpoint of a folder."""
    return read_file_set(file_sets(absolute(path))[0], mmap)


def is_mappable(path: AnyPath) -> bool:
    """A PyTorch checkpoint has to be read whole. A bad file raises the loader's own error."""
    try:
        return any(entry.path for entry in read_first(path, mmap=True).entries.values())
    except OldCheckpoint:
        return False
    except UnusableFile as problem:
        raise WeightFileError(str(problem)) from problem.__cause__


def load(encoder: Recognised, mmap: bool) -> EncoderWeights:
    name, stamps = encoder.contents.name, encoder.contents.stamps
    needed = encoder.family.architecture.shapes(encoder.size)
    with unchanged(stamps):
        check_filled(stamps, encoder.weights, encoder.family)
        tensors = {key: encoder.weights[key].load(shape) for key, shape in needed.items()}
        unbuilt = {key: each.load() for key, each in encoder.weights.items() if key not in needed}
    for key, stored in tensors.items():
        check_scale(name, key, stored, encoder.family)
    has_own_names = any(key in encoder.contents.entries for key in _COMFY_TABLES)
    return EncoderWeights(
        family=encoder.family,
        architecture=encoder.family.architecture,
        size=encoder.size,
        name=name,
        tensors=marked(tensors, encoder.family.architecture, encoder.size),
        unbuilt=unbuilt,
        notices=encoder.notices,
        identity=identify(encoder.family.name, stamps) if stamps else None,
        stamps=stamps,
        mmap=mmap,
        is_native=has_own_names and is_whole_file(encoder.contents, encoder.weights),
    )


def check_scale(name: str, key: str, stored: StoredTensor, family: Family | None = None) -> None:
    if stored.scale is not None and (bad := stored.scale[~stored.scale.isfinite()]).numel():
        raise damaged(name, f"the scale of {key} is {bad[0].item()}", family)


def is_whole_file(contents: Contents, weights: Mapping[str, Weight]) -> bool:
    """ComfyUI reads no shards and no GGUF, nor the GGUF blocks that CLIPSave writes."""
    has_blocks = contents.is_gguf or any(each.entry.ggml_type for each in weights.values())
    return len(contents.stamps) == 1 and not has_blocks and not contents.is_renamed


def marked(
    tensors: dict[str, StoredTensor], architecture: Architecture, size: Size
) -> dict[str, StoredTensor]:
    """With `adds_one` wherever the architecture has it."""
    keys = (f"{part.name}.weight" for part in architecture.parts(size["blocks"]) if part.adds_one)
    return tensors | {key: replace(tensors[key], adds_one=True) for key in keys}


def choose_pair(sources: list[list[Recognised]]) -> tuple[Recognised, Recognised | None]:
    # Of two files that each hold both encoders, each serves the slot that it is in.
    qwen, byt5 = _choose(sources, is_qwen=True), _choose(sources[::-1], is_qwen=False)
    if qwen is None:
        if byt5 is None:
            raise UnusableFile("No encoder file was chosen.")
        raise UnusableFile(
            f"{byt5.contents.name} is {byt5.family.title} alone, which reads only the lettering."
        )
    return qwen, byt5


def _choose(sources: list[list[Recognised]], is_qwen: bool) -> Recognised | None:
    """A file of its own outranks a file that holds both encoders."""
    alone: list[Recognised] = []
    embedded: list[Recognised] = []
    for source in sources:
        suitable = (each for each in source if (each.family != GLYPH_BYT5) == is_qwen)
        (alone if len(source) == 1 else embedded).extend(suitable)
    if len(alone) > 1:
        names = " and ".join(sorted({encoder.contents.name for encoder in alone}))
        other = f"{GLYPH_BYT5.title}, or none" if is_qwen else "the Qwen"
        raise UnusableFile(
            f"The same encoder, {alone[0].family.title}, was chosen twice: {names}. The other file "
            f"must be {other}."
        )
    return next(iter(alone + embedded), None)


def absolute(path: AnyPath) -> Path:
    # Links stay unresolved: a shard's siblings lie beside its link, and a link can be repointed.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for "~name")
