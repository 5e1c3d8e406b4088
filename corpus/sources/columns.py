"""Find the prompt and its companions among a table's columns or a JSON object's fields."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import SourceError
from .records import SourceOptions

# In order of trust: a later group counts only where no name of an earlier one is present.
_PROMPT_NAMES = (
    ("prompt", "caption", "text"),
    ("prompttext", "textprompt", "captiontext", "positiveprompt", "positive", "imageprompt"),
    ("description", "sentence", "提示词", "プロンプト", "프롬프트", "промпт"),
    ("prompts", "captions", "texts"),
)
_ID_NAMES = ("id", "promptid", "uid", "uuid", "key")
_LABEL_NAMES = ("label", "class", "classname", "category")
_MEDIA_NAMES = (
    *("media", "mediapath", "filename", "imagepath", "videopath", "filepath"),
    *("image", "video", "file", "path"),
)
_SPLIT_NAMES = ("split",)
_COMPANION_NAMES = frozenset(_ID_NAMES + _LABEL_NAMES + _MEDIA_NAMES + _SPLIT_NAMES)


@dataclass(frozen=True)
class Columns:
    """Positions among the names."""

    prompt: int
    id: int | None = None
    label: int | None = None
    media: int | None = None
    split: int | None = None


def fold(name: str) -> str:
    """`File Name`, `file_name` and `FILENAME` are one name."""
    return re.sub(r"[\W_]+", "", name).casefold() or name.strip()


def header_score(names: Sequence[str], wanted: str | None) -> tuple[int, int, int] | None:
    """How much a row looks like the header, or None if it names no prompt column."""
    folded = [fold(name) for name in names if name]
    groups = ((fold(wanted),),) if wanted else _PROMPT_NAMES
    ranks = [rank for rank, group in enumerate(groups) if any(name in group for name in folded)]
    if not ranks:
        return None
    return sum(name in _COMPANION_NAMES for name in folded), -ranks[0], len(folded)


def find_columns(names: Sequence[str], options: SourceOptions, where: str) -> Columns:
    folded = [fold(name) for name in names]

    def only(candidates: Sequence[int], problem: str, flag: str) -> int:
        if len(candidates) == 1:
            return candidates[0]
        listed = ", ".join(repr(name[:40]) for name in names[:40] if name)
        raise SourceError(f"{where}: {problem}. Choose one with {flag}. The columns are: {listed}.")

    def chosen(wanted: str, flag: str) -> int:
        matches = [place for place, name in enumerate(names) if name == wanted]
        matches = matches or [place for place, name in enumerate(folded) if name == fold(wanted)]
        if not matches and wanted.isdecimal() and 1 <= int(wanted) <= len(names):
            return int(wanted) - 1
        return only(matches, f"{len(matches) or 'No'} columns are named {wanted!r}", flag)

    def usual_prompt() -> int:
        for group in _PROMPT_NAMES:
            if matches := [place for place, name in enumerate(folded) if name in group]:
                rivals = " or ".join(repr(names[place]) for place in matches)
                return only(matches, f"The prompt could be {rivals}", "--column")
        return only([], "No column has a usual name for prompts", "--column")

    prompt = chosen(options.column, "--column") if options.column else usual_prompt()

    def companion(usual: Sequence[str]) -> int | None:
        places = (folded.index(name) for name in usual if name in folded)
        return next((place for place in places if place != prompt), None)

    return Columns(
        prompt,
        chosen(options.id_column, "--id-column") if options.id_column else companion(_ID_NAMES),
        companion(_LABEL_NAMES),
        companion(_MEDIA_NAMES),
        companion(_SPLIT_NAMES),
    )
