"""Choose the projector (mmproj) that belongs to a model without a vision tower of its own."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from ..errors import UnusableFile, WeightFileError
from ..families import Family
from ..files.identity import Stamp, reading
from .contents import Contents
from .file_sets import visible_files
from .formats import read_contents

# GGML has no 3-D convolution, so the patch embedding is stored as one kernel for each frame.
PATCH_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")
_FORMAT = re.compile(
    r"(?<![^\W_])(?:[it]?q[0-9](?:[_-](?:[01k]|x{0,2}[sml]|nl))*|(?:b?f|(?:mx|nv)?fp)[0-9]+)(?![^\W_])"
)
# What says nothing of the model: quantisers' marks, a shard's number, and a second download's.
_FILLER = re.compile(r"mmproj|(?<![^\W_])(?:gguf|model|ud|i1)(?![^\W_])|-\d+-of-\d+|\(\d+\)")


def projector_width(contents: Contents, family: Family) -> int | None:
    """The width of the Qwen that a projector feeds, if it is built like the family's tower."""
    if family.tower is None:
        return None
    # The first tells it from other Qwens' projectors, and the second frame from everyone else's.
    deepstack = family.tower.deepstack
    mark = f"v.deepstack.{deepstack[0]}.fc1.weight" if deepstack else "v.blk.0.ffn_gate.weight"
    if not {mark, "mm.2.weight", *PATCH_FRAMES} <= contents.entries.keys():
        return None
    return next(iter(contents.entries["mm.2.weight"].shape), None)


def find_projector(
    name: str,
    stamps: Sequence[Stamp],
    mmap: bool,
    misfit: Callable[[Contents], str | None],
    other_file: str,
) -> Contents:
    """Fine-tunes have projectors of their own, so of those that fit, the name decides.

    `misfit` is None for a file that fits. Otherwise it says why not, if that is worth telling.
    """
    fitting, broken, passed_over = [], {}, []
    for path in _neighbours(stamps):
        try:
            reason = misfit(contents := read_contents(path, mmap))
        except UnusableFile as problem:
            passed_over.append(str(problem))
            if "mmproj" in path.name.lower():
                broken[_words(path.name)] = str(problem)
            continue
        if reason is None:
            fitting.append(contents)
        elif reason:
            passed_over.append(reason)
    if not fitting:
        raise WeightFileError(
            " ".join([f"{name} has no vision tower, which images need.", *passed_over])
            + " Put the mmproj GGUF that is published with it in the same folder, or use "
            + other_file
        )
    own = stamps[0].path
    closest = _closest({*(_words(each.name) for each in fitting), *broken}, _words(own.name))
    rivals = [
        contents
        for words in closest
        for contents in _most_precise([each for each in fitting if _words(each.name) == words])
    ]
    if not rivals:  # another model's projector is no stand-in for the right one
        raise WeightFileError(f"The projector of {name} cannot be used. {broken[closest[0]]}")
    if len({each.stamps[0].sample for each in rivals}) > 1:
        raise WeightFileError(
            f"Several projectors fit {name}, and their names do not say which is its own: "
            f"{', '.join(sorted(each.name for each in rivals))}. Rename the right one to "
            f"mmproj-{own.stem}.gguf, and move any other of that model's name out of the folder."
        )
    return rivals[0]


def _neighbours(stamps: Sequence[Stamp]) -> Iterator[Path]:
    """The other GGUF files beside the model's and, if that is a link, beside its target."""
    if not stamps:
        return
    path = stamps[0].path
    with reading(path):
        own = path.resolve()
        folders = dict.fromkeys([path.parent.resolve(), own.parent])
        files = [file for folder in folders for file in visible_files(folder)]
    for file in files:
        if file.suffix.lower() == ".gguf" and file.resolve() != own:
            yield file


def _words(name: str) -> frozenset[str]:
    """What a file's name says of its model.

    >>> sorted(_words("Qwen2.5-VL-7B.mmproj-UD-Q4_K_XL (1).gguf"))
    ['2', '5', '7', 'b', 'qwen', 'vl']
    """
    text = _FILLER.sub(" ", _FORMAT.sub(" ", Path(name).stem.lower()))
    return frozenset(re.findall(r"\d+|[^\W\d_]+", text))


def _closest(names: Collection[frozenset[str]], own: frozenset[str]) -> list[frozenset[str]]:
    """A word that the model's name lacks marks another model. Then fewer differences win."""
    names = [words for words in names if words <= own] or names
    best = [words for words in names if not any(other ^ own < words ^ own for other in names)]
    return sorted(best, key=sorted)


def _most_precise(versions: list[Contents]) -> list[Contents]:
    """The largest of one model's projectors, and any that claim to be the same file."""

    def grade(contents: Contents) -> tuple[int, list[str]]:
        return contents.stamps[0].size, _FORMAT.findall(contents.name.lower())

    return [each for each in versions if grade(each) == max(map(grade, versions))]
