"""Ids for rows that have none, file names for ids, and the training and validation split."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

NOT_IN_WINDOWS_NAMES = re.compile(r'[<>:"|?*\x00-\x1f]')

_MAX_STEM_CHARACTERS = 48  # leaves room in Windows' 260 for the folder, and in 255 bytes for CJK
_MIN_PART_CHARACTERS = 12
# Save Image fills in what stands between per cent signs.
_SAFE_NAME = re.compile(r'(?![. ])[^<>:"|?*/\\%]{1,64}(?<![. ])')
# Lower case only, because Windows and macOS take `Cat` and `cat` for one file.
_PLAIN_ID = re.compile(rf"[a-z0-9][a-z0-9_-]{{0,{_MAX_STEM_CHARACTERS - 1}}}")
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|com\d|lpt\d")


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def id_from_prompt(prompt: str) -> str:
    """Unlike a line number, it stays the same when lines are added above."""
    opening = "-".join(re.findall(r"[a-z0-9]+", prompt[:100].lower()))[:28].strip("-")
    return f"{opening or 'prompt'}-{short_hash(prompt)}"


def file_stem(row_id: str) -> str:
    """A name that is safe on every system, and depends on nothing but the id."""
    if _PLAIN_ID.fullmatch(row_id) and not _WINDOWS_DEVICE.fullmatch(row_id):
        return row_id
    readable = _letters(row_id)[-_MAX_STEM_CHARACTERS:].strip("_-")
    # No plain id has a plus sign, so the two kinds of name never meet.
    return f"{readable or 'id'}+{short_hash(row_id)}"


def readable_name(*texts: str) -> str:
    """A safe name for people to read. Unlike `file_stem`, two texts may share one.

    The longest text is cut first, so that a long description leaves room for the product.
    """
    parts = [part for text in texts if (part := _letters(text[:200]).strip("_-"))]
    for limit in range(_MAX_STEM_CHARACTERS, _MIN_PART_CHARACTERS - 1, -1):
        name = "_".join(part[:limit].rstrip("_-") for part in parts)
        if len(name) <= _MAX_STEM_CHARACTERS:
            break
    name = name[:_MAX_STEM_CHARACTERS].rstrip("_-")
    return f"{name}_" if _WINDOWS_DEVICE.fullmatch(name.lower()) else name or "prompt"


def safe_name(text: str) -> str:
    """The text itself if Save Image can take it as a prefix, and else its readable name."""
    is_safe = _SAFE_NAME.fullmatch(text) and text.isprintable() and len(text.encode()) <= 200
    is_device = _WINDOWS_DEVICE.fullmatch(text.lower().partition(".")[0].strip())
    return text if is_safe and not is_device else readable_name(text)


def distinct(names: Iterable[str]) -> list[str]:
    """A name that comes again gets a number."""
    found = []
    uses: Counter[str] = Counter()  # in lower case, as Windows compares them
    for first in names:
        name = first
        while uses[name.lower()]:
            uses[first.lower()] += 1
            name = f"{first}-{uses[first.lower()]}"
        uses[name.lower()] += 1
        found.append(name)
    return found


def _letters(text: str) -> str:
    """With `_` for all else. `\\w` lacks the marks that Hindi and Thai write their vowels with."""
    marks = "".join(each for each in set(text) if unicodedata.category(each) in ("Mn", "Mc"))
    return re.sub(rf"[^\w{marks}-]+", "_", text)


def choose_split(key: str, validation_share: float, seed: int) -> str:
    """It depends only on the row's key and the seed, so adding rows moves no other."""
    lot = int(short_hash(f"{seed}:{key}"), 16) / 16**12
    return "validation" if lot < validation_share else "train"
