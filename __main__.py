"""The `glyph-encoder` command."""

import argparse
import io
import sys
from collections.abc import Sequence

from . import __version__
from .commands import cache, check, encode, inspect
from .text_encoders.errors import GlyphEncoderError


def main(argv: Sequence[str] | None = None) -> int:
    # A redirected Windows console has a legacy code page, which cannot print most lettering.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")

    parser = argparse.ArgumentParser(
        prog="glyph-encoder",
        description="Turn prompts into conditioning for HunyuanImage 2.1 and its relatives.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subcommands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (inspect, check, encode, cache):
        command.register(subcommands.add_parser)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except GlyphEncoderError as error:
        print(f"glyph-encoder: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
