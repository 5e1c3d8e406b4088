"""Give the checkout another name, as `custom_nodes`, Python and mypy each need."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def link_pack(folder: Path, name: str = "glyph_encoder") -> Path:
    link = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        # A junction needs no privilege there; a symbolic link does.
        subprocess.run(["cmd", "/c", "mklink", "/J", link, ROOT], check=True, capture_output=True)
    else:
        link.symlink_to(ROOT, target_is_directory=True)
    return link
