"""What is wrong with a file, and which file is needed instead."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath

from ..errors import UnsupportedFormat, UnusableFile, WeightFileError
from ..families import GLYPH_BYT5, Family
from ..prompt import Target, get_target

USE_ANOTHER = "Use a bf16, fp16, fp8 or GGUF file."


class OtherModel(UnusableFile):
    """A sound file that holds no encoder that can be used."""


class OldCheckpoint(UnusableFile):
    """From before PyTorch 1.6, as some files of CLIP are."""


def damaged(name: str, detail: str, needed: Family | None = None) -> UnusableFile:
    return UnusableFile(f"{name} is damaged: {detail}. Download it again.", needed)


def unknown_marker(name: str, place: str, marker: object) -> UnusableFile:
    return UnsupportedFormat(
        f"{name} is quantised in a way that is not supported: {place} has the unknown marker "
        f"{marker!r:.120}. {USE_ANOTHER}"
    )


def cut_off(name: str, size: int, promised: int | None = None) -> UnusableFile:
    extent = f"its header describes {promised:,}" if promised else "ends inside its header"
    return UnusableFile(
        f"{name} is an incomplete download, or was cut off: it has {size:,} bytes, and {extent}. "
        "Download it again."
    )


def refusal(
    problem: UnusableFile, target: Target | None = None, found: Collection[Family] = ()
) -> WeightFileError:
    """The diagnosis, with a link to each encoder that the target still lacks."""
    diagnosis, target = str(problem), target or get_target("hunyuan_image")
    trained = tuple(each for each in target.families if each.rope == target.family.rope)
    slots = [trained, (GLYPH_BYT5,)][: 1 + target.reads_lettering]
    lacking = [slot for slot in slots if not set(slot) & set(found)]
    if isinstance(needed := problem.needed, Family) and len(lacking) != 1:
        lacking = [next((slot for slot in slots if needed in slot), (needed,))]
    lines = [_advice(slot, diagnosis) for slot in lacking or slots]
    return WeightFileError("\n".join([diagnosis, *lines]))


@contextmanager
def refusing(target: Target | None = None, found: Collection[Family] = ()) -> Iterator[None]:
    """Turn a diagnosis into the public error."""
    try:
        yield
    except UnusableFile as problem:
        raise refusal(problem, target, found) from problem.__cause__


def _advice(families: Sequence[Family], diagnosis: str) -> str:
    """If the diagnosis names a published file, such as one that was cut off, that is the link."""
    published = {link: family for family in families for link in family.links}
    named = [link for link in published if PurePosixPath(link).stem in diagnosis]
    links = [max(named, key=len)] if named else [family.link for family in families]
    return f"{' or '.join(published[link].title for link in links)} is needed: {' or '.join(links)}"
