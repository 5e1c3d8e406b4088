"""`glyph-encoder inspect`: show what a prompt sends to each encoder, without weights."""

import argparse
import json
import sys

from ..text_encoders.errors import PromptError
from ..text_encoders.prompt import (
    MAX_CHARACTERS,
    RULES,
    TARGETS,
    printable,
    report,
    report_data,
    tokenize,
)
from . import AddParser

_MAX_BYTES = 4 * MAX_CHARACTERS + 4  # four bytes a character at most, and a byte order mark


def register(add_parser: AddParser) -> None:
    summary = "show a prompt's lettering, token counts and notices"
    parser = add_parser("inspect", help=summary, description=f"{summary.capitalize()}.")
    parser.add_argument("prompt", metavar="PROMPT", help="the prompt, or - for standard input")
    parser.add_argument(
        "--target", choices=TARGETS, default=next(iter(TARGETS)), help="default: %(default)s"
    )
    parser.add_argument("--rules", choices=RULES, default=RULES[0], help="default: %(default)s")
    parser.add_argument(
        "--lettering",
        action="append",
        metavar="TEXT",
        help="an entry that replaces the prompt's quotes; repeat for more, or give '' for none",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with the token ids")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    prompt = _read_standard_input() if arguments.prompt == "-" else arguments.prompt
    tokens = tokenize(prompt, arguments.target, arguments.rules, arguments.lettering)
    if arguments.json:
        ids = {"qwen_ids": tokens.qwen_ids, "byt5_ids": tokens.byt5_ids}
        print(printable(json.dumps(report_data(tokens) | ids, ensure_ascii=False)))
    else:
        print(printable(report(tokens)))
    return 0


def _read_standard_input() -> str:
    data = sys.stdin.buffer.read(_MAX_BYTES + 1)
    if len(data) > _MAX_BYTES:
        raise PromptError(
            f"The prompt is over the limit of {MAX_CHARACTERS:,} characters. Shorten it."
        )
    # Windows PowerShell and Notepad write UTF-16 with a byte order mark.
    encoding = "utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    try:
        return data.decode(encoding).removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError:
        raise PromptError("Standard input is not UTF-8 text. Save the prompt as UTF-8.") from None
