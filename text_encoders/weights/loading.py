"""From the paths that someone chose to the two encoders' weights."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from .contents import Contents, entries_of
from .disk import Stamp, identify
from .file_sets import file_sets, read_file_set
from .problems import KINDS, TITLES, Kind, OtherModel, UnusableFile, damaged, refusing
from .recognition import Recognised, recognise
from .stored import StoredTensor

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class EncoderWeights:
    """One complete encoder, under canonical keys."""

    kind: Kind
    path: Path | None
    """The file, or the first of its shards. None for weights that came from memory."""
    name: str
    tensors: dict[str, StoredTensor] = field(repr=False)
    unbuilt: dict[str, StoredTensor] = field(repr=False)
    """What the source holds besides, such as `visual.*` and `lm_head.weight`."""
    notices: list[str]
    identity: str | None
    """The same in every process, until the file is replaced or rewritten."""
    stamps: tuple[Stamp, ...] = field(default=(), repr=False)
    mmap: bool = True
    host_formats: bool = False
    """How it was opened, which is also how its vision tower will be."""

    def check_unchanged(self) -> None:
        """Call before reading the tensors: those of a rewritten file change under their readers."""
        for stamp in self.stamps:
            stamp.check_unchanged()


def open_encoders(
    paths: Iterable[AnyPath], *, mmap: bool = True, host_formats: bool = False
) -> tuple[EncoderWeights, EncoderWeights | None]:
    """Qwen and, if it is there, ByT5, from files or folders in any order.

    `host_formats` admits the formats that only ComfyUI's operations can expand.
    """
    sources, problems = [], []
    for path in paths:
        try:
            sources.append(find_encoders(path, mmap, host_formats))
        except UnusableFile as problem:
            # Its traceback would form a cycle, and keep the files mapped until a collection.
            problems.append(problem.with_traceback(None))
    if problems:
        found = {encoder.kind for source in sources for encoder in source}
        raise problems[0].refusal(found) from problems[0].__cause__

    with refusing():
        qwen, byt5 = choose_pair(sources)
        return load(qwen, mmap, host_formats), load(byt5, mmap, host_formats) if byt5 else None


def weights_from_state_dict(
    state_dict: Mapping[str, Tensor], name: str, host_formats: bool = False
) -> list[EncoderWeights]:
    """The encoders in a state dict, which is left as it is and whose tensors are not copied."""
    with refusing():
        encoders = recognise(Contents(name, entries_of(state_dict)), host_formats)
        return [load(encoder, False, host_formats) for encoder in encoders]


def fingerprint(path: AnyPath) -> str:
    """Text that changes when any file that a path stands for does. Reads no weight file."""
    try:
        return repr([Stamp.of(file) for files in file_sets(absolute(path)) for file in files])
    except (UnusableFile, OSError) as problem:
        return str(problem)


def find_encoders(path: AnyPath, mmap: bool, host_formats: bool) -> list[Recognised]:
    """The encoders in a file or folder: at least one, and at most one of each kind."""
    sources, others = [], []
    for files in file_sets(absolute(path)):
        try:
            sources.append(recognise(read_file_set(files, mmap), host_formats))
        except OtherModel as other:
            others.append(other.with_traceback(None))
    if not sources:
        raise others[0]
    encoders = [encoder for source in sources for encoder in source]
    for kind in KINDS:
        names = [encoder.contents.name for encoder in encoders if encoder.kind == kind]
        if len(names) > 1:
            raise UnusableFile(
                f"The folder {path} holds {TITLES[kind]} more than once ({', '.join(names)}). "
                "Choose one of those files.",
                kind,
            )
    return encoders


def load(encoder: Recognised, mmap: bool, host_formats: bool) -> EncoderWeights:
    name, stamps = encoder.contents.name, encoder.contents.stamps
    needed = encoder.dimensions.shapes()
    tensors = {key: encoder.weights[key].load(shape) for key, shape in needed.items()}
    for key, stored in tensors.items():
        if stored.scale is not None and not math.isfinite(stored.scale.item()):
            raise damaged(name, f"the scale of {key} is {stored.scale.item()}", encoder.kind)
    weights = EncoderWeights(
        kind=encoder.kind,
        path=stamps[0].path if stamps else None,
        name=name,
        tensors=tensors,
        unbuilt={key: each.load() for key, each in encoder.weights.items() if key not in needed},
        notices=encoder.notices,
        identity=identify(encoder.kind, stamps) if stamps else None,
        stamps=stamps,
        mmap=mmap,
        host_formats=host_formats,
    )
    weights.check_unchanged()
    return weights


def choose_pair(sources: list[list[Recognised]]) -> tuple[Recognised, Recognised | None]:
    # Of two files that each hold both encoders, each serves the slot that it is in.
    qwen, byt5 = _choose("qwen", sources), _choose("byt5", sources[::-1])
    if qwen is None:
        raise UnusableFile(
            f"{byt5.contents.name} is Glyph-ByT5 alone, which reads only the lettering."
            if byt5
            else "No encoder file was chosen.",
            "qwen",
        )
    return qwen, byt5


def _choose(kind: Kind, sources: list[list[Recognised]]) -> Recognised | None:
    """A file of its own outranks a file that holds both encoders."""
    alone = [source[0] for source in sources if len(source) == 1 and source[0].kind == kind]
    if len(alone) > 1:
        names = " and ".join(sorted({encoder.contents.name for encoder in alone}))
        other: Kind = "byt5" if kind == "qwen" else "qwen"
        raise UnusableFile(
            f"The same encoder, {TITLES[kind]}, was chosen twice: {names}. The other file must be "
            f"{TITLES[other]}{', or none' * (other == 'byt5')}.",
            other,
        )
    embedded = [encoder for source in sources for encoder in source if encoder.kind == kind]
    return next(iter(alone + embedded), None)


def absolute(path: AnyPath) -> Path:
    # Links stay unresolved: a shard's siblings lie beside its link, and a link can be repointed.
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path's raises for "~name")
