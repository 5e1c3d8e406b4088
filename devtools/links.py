"""Give the checkout another name, as `custom_nodes`, Python and mypy each need."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def link_pack(folder: Path, name: str = "glyph_encoder") -> Path:
    link = folder / name
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        import _winapi  # not mklink, whose shell would read an & in a path as a command

        # A junction needs no privilege there; a symbolic link does.
        _winapi.CreateJunction(str(ROOT), str(link))
    else:
        link.symlink_to(ROOT, target_is_directory=True)
    return link
