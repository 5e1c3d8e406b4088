"""Where a ComfyUI keeps the cache, found without importing ComfyUI."""

import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import GlyphEncoderError

FOLDER_VARIABLE = "GLYPH_ENCODER_CACHE_DIR"
_IN_USER_DIR = Path("__cache", "glyph_encoder")


def cache_folder(user_dir: str | os.PathLike[str]) -> Path:
    """The cache of the ComfyUI with this user directory, unless the environment moves it."""
    return _named_folder(FOLDER_VARIABLE) or Path(user_dir) / _IN_USER_DIR


def standalone_cache_folder() -> Path:
    """Where the library keeps prepared weights when it was given no cache folder."""
    return _named_folder(FOLDER_VARIABLE) or Path.home() / ".cache" / "glyph-encoder"


def find_cache_folder() -> Path:
    if named := _named_folder(FOLDER_VARIABLE):
        return named
    if comfyui := _named_folder("COMFYUI_DIR"):
        if not _is_comfyui(comfyui):
            raise GlyphEncoderError(
                f"COMFYUI_DIR is {comfyui}, which is not a ComfyUI folder. "
                "Correct it, or name the cache with --dir."
            )
        return cache_folder(comfyui / "user")
    for folder in _likely_comfyui_folders():
        if _is_comfyui(folder):
            return cache_folder(folder / "user")
    raise GlyphEncoderError(
        "Cannot tell where the cache is. Name it with --dir (ComfyUI keeps it in "
        f"{'user' / _IN_USER_DIR}), run this inside the ComfyUI folder, "
        f"or set COMFYUI_DIR or {FOLDER_VARIABLE}."
    )


def resolve_cache_folder(named: Path) -> Path:
    """People name the cache itself, or the ComfyUI that it belongs to."""
    named = named.expanduser()
    return named / "user" / _IN_USER_DIR if _is_comfyui(named) else named


def _named_folder(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return Path(value).expanduser() if value else None


def _likely_comfyui_folders() -> Iterator[Path]:
    # Links are not resolved: a pack linked into custom_nodes belongs to that ComfyUI.
    pack = Path(__file__).absolute().parents[2]
    if pack.parent.name == "custom_nodes":
        yield pack.parent.parent
    current = Path.cwd()
    yield current
    yield current / "ComfyUI"  # The layout of the portable Windows build.
    yield from current.parents


def _is_comfyui(folder: Path) -> bool:
    """True of a base directory too, which holds a ComfyUI's data without its source."""
    return (folder / "custom_nodes").is_dir()
