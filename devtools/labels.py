"""Write the copies of each label and tooltip: `python devtools/run.py labels`.

English is typed in the schemas, and Chinese in locales/zh/nodeDefs.json. Of a help page, only the
paragraphs between the description and the list of inputs are written by hand.
"""

import asyncio
import json
import tempfile
from pathlib import Path
from typing import Any

from .host import import_comfyui
from .links import ROOT

_PAGES = {"en": "{}.md", "zh": "{}/zh.md"}
_HEADINGS = {"en": ("Inputs", "Outputs"), "zh": ("输入", "输出")}
_INPUT_LINES = {"en": "- `{key}`: {tooltip}", "zh": "- {name}（`{key}`）：{tooltip}"}
_OUTPUT_LINES = {"en": "- {name}: {tooltip}", "zh": "- {name}：{tooltip}"}


def locale_path(language: str) -> Path:
    return ROOT / "locales" / language / "nodeDefs.json"


def english() -> dict[str, Any]:
    """The schemas in the form of a locale. It needs ComfyUI."""
    from ..nodes.extension import GlyphExtension

    schemas = (node.GET_NODE_INFO_V1() for node in asyncio.run(GlyphExtension().get_node_list()))
    return {schema["name"]: labels_of(schema) for schema in schemas}


def labels_of(schema: dict[str, Any]) -> dict[str, Any]:
    inputs = {**schema["input"].get("required", {}), **schema["input"].get("optional", {})}
    outputs = zip(schema["output_name"], schema["output_tooltips"], strict=True)
    return {
        "display_name": schema["display_name"],
        "description": schema["description"],
        "inputs": {
            name: {"name": name, "tooltip": options["tooltip"]}
            for name, (_, options) in inputs.items()
        },
        "outputs": {
            str(i): {"name": name, "tooltip": tip} for i, (name, tip) in enumerate(outputs)
        },
    }


def copies(labels_in_english: dict[str, Any]) -> dict[Path, str]:
    """Each generated file, with the text that it should have."""
    locales = {"en": labels_in_english, "zh": json.loads(locale_path("zh").read_bytes())}
    files = {locale_path("en"): json.dumps(locales["en"], indent=2, ensure_ascii=False) + "\n"}
    for language, nodes in locales.items():
        for name, labels in nodes.items():
            path = ROOT / "web" / "docs" / _PAGES[language].format(name)
            old = path.read_text(encoding="utf-8") if path.exists() else ""
            files[path] = _page(old, labels, language)
    return files


def _page(old: str, labels: dict[str, Any], language: str) -> str:
    inputs, outputs = (f"## {heading}" for heading in _HEADINGS[language])
    by_hand = old.partition(inputs)[0].strip().split("\n\n")[2:]
    input_line, output_line = _INPUT_LINES[language], _OUTPUT_LINES[language]
    paragraphs = [
        f"# {labels['display_name']}",
        labels["description"],
        *by_hand,
        inputs,
        "\n".join(input_line.format(key=key, **each) for key, each in labels["inputs"].items()),
        outputs,
        "\n".join(output_line.format(**each) for each in labels["outputs"].values()),
    ]
    return "\n\n".join(paragraphs) + "\n"


def main() -> None:
    with tempfile.TemporaryDirectory() as base_dir:
        import_comfyui(Path(base_dir))
        for path, text in copies(english()).items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
