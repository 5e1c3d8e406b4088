"""The `glyph-encoder` command. Without an install, `python FOLDER` runs it from its folder."""

import argparse
import importlib.util
import io
import sys
from collections.abc import Sequence
from pathlib import Path


def main(argv: Sequence[str] | None = None) -> int:
    from . import __version__
    from .commands import cache, check, encode, inspect, link
    from .text_encoders.errors import GlyphEncoderError
    from .text_encoders.prompt import printable

    # A redirected Windows console has a legacy code page, which cannot print most lettering.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")

    parser = argparse.ArgumentParser(
        prog="glyph-encoder",
        description="Turn prompts into conditioning for the image and video models that use Qwen.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subcommands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (inspect, check, encode, cache, link):
        command.register(subcommands.add_parser)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except GlyphEncoderError as error:
        return _refuse(printable(str(error)))
    except KeyboardInterrupt:
        return 130


def _main_from_folder() -> int:
    """Python runs a folder as a loose script, and its name may be no package's, so give it one."""
    folder = Path(__file__).absolute().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != folder.resolve()]
    if any(argument.startswith("--ray") for argument in sys.argv):
        return _refuse(f'Ray\'s workers need an install. Run: pip install "{folder}[ray]"')
    spec = importlib.util.spec_from_file_location("glyph_encoder", folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    try:
        return int(importlib.import_module("glyph_encoder.__main__").main())
    except ModuleNotFoundError as error:
        return _refuse(
            f"{sys.executable} has no {error.name}. Use the Python that runs ComfyUI, and give it "
            f'what the pack needs: -m pip install -r "{folder / "requirements.txt"}"'
        )


def _refuse(reason: object) -> int:
    print(f"glyph-encoder: {reason}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main() if __package__ else _main_from_folder())
