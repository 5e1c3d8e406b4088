"""What is wrong with a file, and which file is needed instead."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from ..errors import UnusableFile, WeightFileError
from ..families import FAMILIES, Family


class OtherModel(UnusableFile):
    """A sound file that holds neither encoder."""


def damaged(name: str, detail: str, needed: Family | None = None) -> UnusableFile:
    return UnusableFile(f"{name} is damaged: {detail}. Download it again.", needed)


def cut_off(name: str, size: int, promised: int | None = None) -> UnusableFile:
    extent = f"its header describes {promised:,}" if promised else "ends inside its header"
    return UnusableFile(
        f"{name} is an incomplete download, or was cut off: it has {size:,} bytes, and {extent}. "
        "Download it again."
    )


def refusal(problem: UnusableFile, found: Collection[Family] = ()) -> WeightFileError:
    """The diagnosis, with a link to each encoder that is still lacking."""
    lacking = [family for family in FAMILIES if family not in found]
    if isinstance(problem.needed, Family) and len(lacking) != 1:
        lacking = [problem.needed]
    lines = [f"{family.title} is needed: {family.link}" for family in lacking or FAMILIES]
    return WeightFileError("\n".join([str(problem), *lines]))


@contextmanager
def refusing() -> Iterator[None]:
    """Turn a diagnosis into the public error."""
    try:
        yield
    except UnusableFile as problem:
        raise refusal(problem) from problem.__cause__
