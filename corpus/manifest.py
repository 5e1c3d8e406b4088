"""`manifest.jsonl`: one JSON object a prompt, in the source's order."""

import json
import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, TypedDict, cast

from ..text_encoders.prompt import printable
from .errors import OutputError

MANIFEST_NAME = "manifest.jsonl"
FILES_FOLDER = "conditioning"
RECORD_NAME = "encoder.json"  # the weights and options that made the files
VERSION = 1


class Entry(TypedDict):
    version: int
    id: str
    prompt: str
    file: str  # relative to the manifest, with slashes
    lettering: list[str]
    tokens: int  # rows of the text tensor
    glyph_tokens: int  # rows of the ByT5 tensor, or 0
    split: str
    label: str | None
    class_id: int | None
    media: str | None
    notices: list[str]
    digest: str  # of the token ids


def own_paths(root: Path) -> list[Path]:
    """What a source's reader must pass over if the output lies in its tree."""
    root = root.resolve()
    return [root, root / FILES_FOLDER, root / RECORD_NAME]


def format_entry(entry: Entry) -> str:
    # JSON allows some line breaks in a string, but `str.splitlines` and editors split at them.
    return printable(json.dumps(entry, ensure_ascii=False))


def find_manifest(path: str | os.PathLike[str]) -> Path:
    return Path(path, MANIFEST_NAME) if Path(path).is_dir() else Path(path)


def read_manifest(path: str | os.PathLike[str]) -> Iterator[Entry]:
    """Stream the entries of a manifest, given it or its folder."""
    return (entry for _, entry in locate_entries(find_manifest(path)))


def locate_entries(path: Path) -> Iterator[tuple[int, Entry]]:
    """Each entry with the offset of its line."""
    try:
        with path.open("rb") as stream:
            offset = 0
            for number, line in enumerate(stream, 1):
                if line.strip():
                    yield offset, parse_entry(line, f"{path}, line {number}")
                offset += len(line)
    except OSError as error:
        raise OutputError(
            f"Cannot read {path}: {error.strerror}. `glyph-encoder encode` writes it when it ends."
        ) from error


def parse_entry(line: bytes, where: str) -> Entry:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        entry = None
    if isinstance(entry, dict) and entry.get("version", VERSION) != VERSION:
        raise OutputError(
            f"{where} is of manifest version {entry['version']!r}, and this release reads "
            f"version {VERSION}. Update Glyph Encoder."
        )
    if not _is_entry(entry):
        raise OutputError(f"{where} is damaged. Run `glyph-encoder encode` again to rewrite it.")
    return cast(Entry, entry)


def _is_entry(value: Any) -> bool:
    if not isinstance(value, dict) or not value.keys() >= Entry.__required_keys__:
        return False
    if not isinstance(value["file"], str) or not isinstance(value["tokens"], int):
        return False
    file = PureWindowsPath(value["file"])  # it knows both kinds of separator
    return not file.anchor and ".." not in file.parts
