"""`glyph-encoder cache`: show or empty the cache."""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..text_encoders.cache.location import (
    FOLDER_VARIABLE,
    find_cache_folder,
    resolve_cache_folder,
)
from ..text_encoders.errors import GlyphEncoderError
from . import AddParser

if TYPE_CHECKING:
    from ..text_encoders.cache.store import DiskStore


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "cache",
        help="show or empty the cache",
        description="Show or empty the cache of encoded prompts and prepared weights.",
    )
    parser.add_argument("action", choices=("info", "clear"))
    parser.add_argument(
        "--dir",
        type=Path,
        help=f"the cache folder, or a ComfyUI folder (default: {FOLDER_VARIABLE}, else the ComfyUI "
        "in COMFYUI_DIR, the one that holds this pack, or the one around the current folder)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    folder = resolve_cache_folder(arguments.dir) if arguments.dir else find_cache_folder()
    if folder.is_file():
        raise GlyphEncoderError(f"{folder} is a file. Name the cache's folder.")

    from ..text_encoders.cache.store import DiskStore

    store = DiskStore(folder)
    print(f"Folder:           {store.folder}{'' if folder.exists() else ' (does not exist)'}")
    return _show(store) if arguments.action == "info" else _clear(store)


def _show(store: "DiskStore") -> int:
    info = store.info()
    used, limit = _size(info.entry_bytes), _size(info.limit_bytes)
    print(f"Entries:          {info.entries:,} ({used} of {limit})")
    print(f"Prepared weights: {info.prepared_files:,} ({_size(info.prepared_bytes)})")
    return 0


def _clear(store: "DiskStore") -> int:
    cleared = store.clear()
    print(f"Files deleted:    {cleared.files:,} ({_size(cleared.freed_bytes)})")
    for path, reason in cleared.refused.items():
        print(f"Could not delete {path}: {reason}", file=sys.stderr)
    if cleared.refused:
        print(
            "Windows keeps a file that is in use. Close ComfyUI, check the folder's permissions, "
            "and run this again.",
            file=sys.stderr,
        )
    return 1 if cleared.refused else 0


def _size(count: int) -> str:
    for unit, scale in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"
