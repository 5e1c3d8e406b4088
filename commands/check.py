"""`glyph-encoder check`: say what encoder files are, or what is wrong with them."""

import argparse
from pathlib import Path

from ..text_encoders.errors import WeightFileError
from ..text_encoders.prompt import printable
from . import AddParser


def register(add_parser: AddParser) -> None:
    parser = add_parser(
        "check",
        help="say what encoder files are, or what is wrong with them",
        description="Say what encoder files are, or what is wrong with them. "
        "The exit status is 1 if any of them cannot be used, or if two are not a pair.",
    )
    parser.add_argument("files", nargs="+", metavar="FILE", help="a file, shard, index or folder")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from ..text_encoders.weights import describe, pair_conflict

    paths = [path for argument in arguments.files for path in _expand(Path(argument))]
    reports, status = [], 0
    for path in paths:
        try:
            reports.append(describe(path))
        except WeightFileError as error:
            reports.append(str(error))
            status = 1
    if status == 0 and len(paths) == 2 and (conflict := pair_conflict(*paths)):
        reports.append(f"They cannot be loaded as a pair. {conflict}")
        status = 1
    print(printable("\n\n".join(reports)))
    return status


def _expand(path: Path) -> list[Path]:
    """Windows' shells leave wildcards to the program."""
    if "*" in path.name and "**" not in path.name:
        return sorted(path.parent.glob(path.name)) or [path]
    return [path]
