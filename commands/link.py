"""`glyph-encoder link`: make this install's nodes appear in a ComfyUI."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from ..text_encoders.errors import GlyphEncoderError
from . import AddParser

_PACK = Path(__file__).resolve().parent.parent
_LINK_NAME = "glyph-encoder"


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "link",
        help="add the nodes to a ComfyUI",
        description=f"Make custom_nodes/{_LINK_NAME} a link to this install, so that ComfyUI finds "
        "its nodes, preview, help and templates. Delete the link to undo it.",
    )
    parser.add_argument(
        "comfyui", type=Path, metavar="COMFYUI", help="the folder that holds custom_nodes"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    custom_nodes = _custom_nodes(arguments.comfyui.expanduser().absolute())
    link = custom_nodes / _LINK_NAME
    try:
        for entry in custom_nodes.iterdir():
            if entry.exists() and entry.samefile(_PACK) and entry.suffix != ".disabled":
                print(f"This install is already there, as {entry}.")
                return 0
        if os.path.lexists(link):
            raise GlyphEncoderError(
                f"{link} exists and is not this install. Move it out of custom_nodes, and run "
                "this again."
            )
        if sys.platform == "win32":
            # A junction needs no privilege there; a symbolic link does.
            importlib.import_module("_winapi").CreateJunction(str(_PACK), str(link))
        else:
            link.symlink_to(_PACK, target_is_directory=True)
    except OSError as error:
        raise GlyphEncoderError(
            f"Cannot make the link {link}: {error.strerror}. Copy {_PACK} there instead."
        ) from error
    print(f"Linked {link} to {_PACK}. Restart ComfyUI.")
    return 0


def _custom_nodes(named: Path) -> Path:
    # People also name custom_nodes itself, or the portable Windows build, which holds ComfyUI.
    for folder in (named / "custom_nodes", named / "ComfyUI" / "custom_nodes", named):
        if folder.name == "custom_nodes" and folder.is_dir():
            return folder
    raise GlyphEncoderError(f"There is no custom_nodes in {named}. Name ComfyUI's own folder.")
