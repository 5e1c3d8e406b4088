"""Switch each of Comfy Org's workflows that loads a Qwen, in the real page, and check the result.

`python devtools/run.py workflows` takes several minutes. No model is needed or run: the page goes
by the files' names, and ComfyUI validates against empty files of those names.
"""

import asyncio
import copy
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from playwright.sync_api import Page
from tqdm import tqdm

from . import browser
from .host import import_comfyui
from .links import link_pack
from .server import Graph, start_server

STOCK_LOADERS = ("CLIPLoader", "DualCLIPLoader")
_FILE_NAME = re.compile(r"[\w. ()-]+\.[a-z][a-z\d]{1,10}")
_THERE_AND_BACK = """async (workflow) => {
    const { command, toast } = app.extensionManager;
    const [told, add] = [[], toast.add];
    toast.add = ({ summary, detail }) => told.push([summary, ...detail.split("\\n\\n")]);
    const graph = async () => (await app.graphToPrompt()).output;
    await app.loadGraphData(workflow, true, false, app.extensionManager.workflow.activeWorkflow);
    const before = await graph();
    await command.execute("GlyphEncoder.SwitchToGlyph");
    const after = await graph();
    await command.execute("GlyphEncoder.SwitchToStock");
    toast.add = add;
    return { before, after, back: await graph(), told: told[0] };
}"""


def with_qwen() -> dict[str, Any]:
    """By name, the workflows in which a stock loader names a Qwen file."""
    folder = resources.files("comfyui_workflow_templates_json") / "templates"
    texts = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    found = {name: json.loads(text) for name, text in texts.items() if b"CLIPLoader" in text}
    return {
        name.removesuffix(".json"): workflow
        for name, workflow in sorted(found.items())
        if any("qwen" in str(node["widgets_values"][0]).lower() for node in loaders_of(workflow))
    }


def loaders_of(workflow: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for graph in (workflow, *(workflow.get("definitions") or {}).get("subgraphs", ())):
        yield from (node for node in graph["nodes"] if node["type"] in STOCK_LOADERS)


def switch(page: Page, workflow: Mapping[str, Any]) -> dict[str, Any]:
    """The graph `before`, `after` and switched `back`, and what the user was `told`."""
    return dict(page.evaluate(_THERE_AND_BACK, workflow))


def faults_of(result: Mapping[str, Any]) -> list[str]:
    before, after = _inputs(result["before"]), _inputs(result["after"])
    faults = [] if _inputs(result["back"]) == before else ["the reverse differs"]
    for id_ in before.keys() | after.keys():
        (old_type, old), (new_type, new) = before.get(id_, (None, {})), after.get(id_, (None, {}))
        if old_type in STOCK_LOADERS and new_type == "GlyphCLIPLoader":
            files = {value for name, value in old.items() if name.startswith("clip_name")}
            if files != {new["qwen_name"], new["byt5_name"]} - {"none"}:
                faults.append(f"{id_} lost a file")
        elif (old_type, old) != (new_type, new):
            faults.append(f"{id_} changed")
    return faults


def _inputs(graph: Graph) -> dict[str, tuple[str | None, dict[str, Any]]]:
    return {id_: (node.get("class_type"), node["inputs"]) for id_, node in graph.items()}


async def _validity(base_dir: Path, results: Mapping[str, Any]) -> dict[str, str]:
    import execution
    import folder_paths

    import nodes

    graphs = [result["before"] for result in results.values()]
    values = (
        value for graph in graphs for node in graph.values() for value in node["inputs"].values()
    )
    names = {value for value in values if isinstance(value, str) and _FILE_NAME.fullmatch(value)}
    folders = [
        paths[0]
        for kind, (paths, _) in folder_paths.folder_names_and_paths.items()
        if kind != "custom_nodes"
    ]
    for folder in map(Path, [*folders, folder_paths.get_input_directory()]):
        if base_dir in folder.parents:
            folder.mkdir(parents=True, exist_ok=True)
            for name in names:
                (folder / name).touch()
    (base_dir / "custom_nodes").mkdir(exist_ok=True)
    link_pack(base_dir / "custom_nodes", "glyph-encoder")
    await nodes.init_extra_nodes(init_api_nodes=False)

    async def is_valid(graph: Graph) -> bool:
        # Validation writes into the graph.
        valid, _, _, errors = await execution.validate_prompt("", copy.deepcopy(graph), None)
        return bool(valid and not errors)

    async def outcome(before: Graph, after: Graph) -> str:
        if await is_valid(after):
            return "validates"
        if await is_valid(before):
            return "FAULT: no longer validates"
        ours = {
            id_: node for id_, node in after.items() if node.get("class_type") == "GlyphCLIPLoader"
        }
        readers = {
            f"{id_} read": {"class_type": "PreviewAny", "inputs": {"source": [id_, 0]}}
            for id_ in ours
        }
        if ours and not await is_valid({**ours, **readers}):
            return "FAULT: its loader does not validate"
        return "this ComfyUI refuses the original too"

    return {name: await outcome(each["before"], each["after"]) for name, each in results.items()}


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        base_dir = Path(folder).resolve()
        with start_server(base_dir / "page") as server, browser.blank_page(server) as page:
            browser.load(page, server)
            page.add_style_tag(content="body * { visibility: hidden !important }")  # for speed
            page.evaluate("app.canvas.pause_rendering = true")
            workflows = tqdm(with_qwen().items())
            results = {name: switch(page, workflow) for name, workflow in workflows}
        import_comfyui(base_dir / "validation")
        validity = asyncio.run(_validity(base_dir / "validation", results))

    totals: Counter[str] = Counter()
    for name, result in results.items():
        lines = result["told"]
        outcome = (
            "left alone" if lines[0].startswith("Switched 0") else f"switched, {validity[name]}"
        )
        outcome += "".join(f", FAULT: {fault}" for fault in faults_of(result))
        totals[outcome] += 1
        print(f"{name}: {outcome}", *lines, sep="\n    ")
    print(*(f"{count:4} {outcome}" for outcome, count in totals.most_common()), sep="\n")
    return int(any("FAULT" in outcome for outcome in totals))


if __name__ == "__main__":
    sys.exit(main())
