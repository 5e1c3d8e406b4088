"""The English sentences that may reach the page as plain text, and which of them lack Chinese.

`python devtools/run.py messages` lists those to add to web/words/zh-messages.json, or to delete.
There, `{}` stands for the next value and `{2}` for the second, and null marks a text that no user
sees. Its `pieces` are single words, and parts that the source joins without an f-string.
"""

import ast
import json
import re
import sys
from collections.abc import Iterator

from ..nodes.table_rows import _in_node_terms
from .links import ROOT

CATALOGUE = ROOT / "web" / "words" / "zh-messages.json"
_FOLDERS = ("nodes", "text_encoders", "corpus/sources")
# Prompts, patterns, kernels, and reports that people paste into a bug report.
_NOT_FOR_THE_PAGE = re.compile(
    r"prompt/(quotes/|qwen|targets|reports|notices)|self_check|description|library|/encoding\.py"
    r"|compiled/(?!availability)|architectures|families"
)
_LABELS = ("tooltip", "description", "display_name", "search_aliases", "placeholder")
_OTHER_CALLS = re.compile(
    r"re\.\w+|(_log|logging|warnings)\.\w+|(Value|Type|Runtime|Assertion)Error"
)
_SENTENCE_END = re.compile(r"(?<=\.) +|\n")  # as in web/messages.js
_SENTENCE_BEFORE = re.compile(r"^\{\} (?=[A-Z][a-z]+ )")  # a value that is a whole sentence
_PROSE = re.compile(r"(?:^|\s)[A-Za-z][a-z']+[:,]? (?:\w|\{\})|\{\} [a-z]{2,}")


def in_source() -> dict[str, str]:
    """Each with `{}` for a value, and with its file."""
    paths = sorted(path for folder in _FOLDERS for path in (ROOT / folder).rglob("*.py"))
    found: dict[str, str] = {}
    for path in paths:
        name = path.relative_to(ROOT).as_posix()
        if not _NOT_FOR_THE_PAGE.search(name):
            texts = [_in_node_terms(text) for text in _texts(ast.parse(path.read_bytes()), set())]
            sentences = (each.strip() for text in texts for each in _SENTENCE_END.split(text))
            whole = (_SENTENCE_BEFORE.sub("", each).removesuffix(".") for each in sentences)
            found |= {each: name for each in whole if _PROSE.search(each)}
    return found


def differences() -> tuple[dict[str, str], list[str]]:
    """The sentences that the catalogue lacks, and those of it that are no longer written."""
    found, known = in_source(), json.loads(CATALOGUE.read_bytes())["sentences"]
    lacking = {text: path for text, path in found.items() if text not in known}
    return lacking, [text for text in known if text not in found]


def _texts(node: ast.AST, templates: set[str]) -> Iterator[str]:
    """`templates` are the variables that hold a notice's text, which has a code instead."""
    if isinstance(node, ast.FunctionDef):
        templates = set(re.findall(r"Notice\('\w+', (\w+)", ast.unparse(node)))
    match node:
        case ast.Assign([ast.Name(name)]) if name in templates or name.endswith("_TIP"):
            return
        case ast.Expr(ast.Constant()) | ast.Assert() | ast.Compare():
            return
        case ast.keyword(name) if name in _LABELS:
            return
        case ast.Call(called) if _OTHER_CALLS.fullmatch(ast.unparse(called)):
            return
        case ast.Call(ast.Name("Notice"), [ast.Constant(), *_]):  # A table's notices have no code.
            return
        case ast.Constant(str(text)):
            yield text
            return
        case ast.JoinedStr(parts):
            yield "".join(str(it.value) if isinstance(it, ast.Constant) else "{}" for it in parts)
            children = [it.value for it in parts if isinstance(it, ast.FormattedValue)]
        case _:
            children = list(ast.iter_child_nodes(node))  # type: ignore[arg-type]
    for child in children:
        yield from _texts(child, templates)


def main() -> int:
    lacking, unused = differences()
    for text, path in lacking.items():
        print(f"Add, for {path}: {json.dumps(text, ensure_ascii=False)}")
    for text in unused:
        print(f"Delete: {json.dumps(text, ensure_ascii=False)}")
    return int(bool(lacking or unused))


if __name__ == "__main__":
    sys.exit(main())
