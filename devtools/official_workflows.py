"""Check the setting and the switch on each of Comfy Org's workflows that loads a text encoder.

`python devtools/run.py workflows` takes several minutes. No model is needed: the real page goes by
the files' names, and ComfyUI validates and runs the loaders with empty files of those names.
"""

import asyncio
import copy
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from playwright.sync_api import Page
from tqdm import tqdm

from . import browser
from .graphs import node as graph_node
from .host import import_comfyui
from .links import link_pack
from .server import Graph, Server, start_server

STOCK_LOADERS = ("CLIPLoader", "DualCLIPLoader", "LTXAVTextEncoderLoader")
LEAST_SHARE = 0.96  # of the use, in which we compute every encoder
_TEMPLATES = resources.files("comfyui_workflow_templates_json") / "templates"
_FILE_NAME = re.compile(r"[\w. ()-]+\.[a-z][a-z\d]{1,10}")
_THERE_AND_BACK = """async (workflow) => {
    const { command, toast } = app.extensionManager;
    const [told, add] = [[], toast.add];
    toast.add = ({ summary, detail }) => told.push([summary, ...detail.split("\\n\\n")]);
    const graph = async () => (await app.graphToPrompt()).output;
    await app.loadGraphData(workflow, true, false, app.extensionManager.workflow.activeWorkflow);
    // A node with a growing list of inputs, named like "images.image1", resizes at every load.
    const layout = () => {
        const workflow = app.rootGraph.serialize();
        return [workflow, ...(workflow.definitions?.subgraphs ?? [])]
            .flatMap(({ nodes, groups }) => [...nodes.sort((a, b) => a.id - b.id), ...groups])
            .filter(({ inputs }) => !inputs?.some(({ name }) => name.includes(".")))
            .map(({ pos, size, bounding }) => [...(bounding ?? [...pos, ...size])].map(Math.round));
    };
    const [before, placed] = [await graph(), layout()];
    await command.execute("GlyphEncoder.SwitchToGlyph");
    const after = await graph();
    await command.execute("GlyphEncoder.SwitchToStock");
    toast.add = add;
    return { before, after, back: await graph(), told: told[0], layouts: [placed, layout()] };
}"""


def read(name: str) -> Any:
    return json.loads((_TEMPLATES / f"{name}.json").read_bytes())


def with_encoder() -> dict[str, Any]:
    """By name, the workflows that load a text encoder, alone or as part of a checkpoint."""
    names = (path.name.removesuffix(".json") for path in _TEMPLATES.iterdir() if path.is_file())
    found = {name: read(name) for name in sorted(names) if not name.startswith("index")}
    return {name: each for name, each in found.items() if "nodes" in each and any(loaders_of(each))}


def loaders_of(workflow: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    def kinds(slots: Any) -> set[str]:
        return {str(slot.get("type")) for slot in slots or ()}

    for graph in (workflow, *(workflow.get("definitions") or {}).get("subgraphs", ())):
        for node in graph["nodes"]:
            gives = kinds(slot for slot in node.get("outputs") or () if slot.get("links"))
            is_source = "Loader" in node["type"] and "CLIP" in gives - kinds(node.get("inputs"))
            if is_source or node["type"] in STOCK_LOADERS:
                yield node


def share_of(names: Iterable[str], among: Iterable[str]) -> float:
    """Of the uses that Comfy Org has counted."""
    listed = (each for group in read("index") for each in group["templates"])
    uses = Counter({each["name"]: each.get("usage", 0) for each in listed})
    return sum(uses[name] for name in names) / sum(uses[name] for name in among)


def switch(page: Page, workflow: Mapping[str, Any]) -> dict[str, Any]:
    """The graph `before`, `after` and switched `back`, and what the user was `told`."""
    return dict(page.evaluate(_THERE_AND_BACK, workflow))


def faults_of(result: Mapping[str, Any]) -> list[str]:
    before, after = _inputs(result["before"]), _inputs(result["after"])
    faults = [] if _inputs(result["back"]) == before else ["the reverse differs"]
    if result["layouts"][0] != result["layouts"][1]:
        faults.append("the reverse has another layout")
    for id_ in before.keys() | after.keys():
        (old_type, old), (new_type, new) = before.get(id_, (None, {})), after.get(id_, (None, {}))
        if old_type in STOCK_LOADERS and new_type == "GlyphCLIPLoader":
            files = {value for name, value in old.items() if name.startswith("clip_name")}
            if files != {new["qwen_name"], new["byt5_name"]} - {"none"}:
                faults.append(f"{id_} lost a file")
        elif old_type in STOCK_LOADERS:
            if new_type == old_type:
                faults.append(f"{id_} was left alone")
            elif new != {**old, "precision": "balanced", "cache": True}:
                faults.append(f"{id_} has other values")
        elif (old_type, old) != (new_type, new):
            faults.append(f"{id_} changed")
    return faults


def _inputs(graph: Graph) -> dict[str, tuple[str | None, dict[str, Any]]]:
    return {id_: (node.get("class_type"), node["inputs"]) for id_, node in graph.items()}


def _loaders_in(graph: Graph) -> dict[str, Graph]:
    """For each stock loader, a graph that runs it and what it needs, and nothing else."""

    def with_sources(id_: str) -> dict[str, Any]:
        links = (value for value in graph[id_]["inputs"].values() if isinstance(value, list))
        sources = (with_sources(source) for source, _ in links)
        return {id_: graph[id_]} | {key: each for found in sources for key, each in found.items()}

    return {
        id_: with_sources(id_) | {"read": graph_node("PreviewAny", source=[id_, 0])}
        for id_, each in graph.items()
        if each.get("class_type") in STOCK_LOADERS
    }


def _under_the_setting(server: Server, graph: Graph) -> str:
    """Only our loader says of an empty file that it is one, and it must do so as the stock node."""
    outcome = "runs through ours"
    for id_, part in _loaders_in(graph).items():
        error = server.run(part).error or ""
        if "value_not_in_list" in error:  # `_validity` compares this with the stock loader
            outcome = "has a loader that needs a newer ComfyUI"
        elif not re.match(rf"{graph[id_]['class_type']}: .* is empty", error):
            return f"FAULT: {id_} gave {error[:200]!r}"
    return outcome


async def _validity(base_dir: Path, results: Mapping[str, Any]) -> dict[str, list[str]]:
    """Of each workflow when it is switched, and under the setting."""
    import execution
    import folder_paths

    import nodes

    from ..nodes.stock_loaders import route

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
        for id_, part in _loaders_in(before).items():
            if await is_valid(part) and not await is_valid({**part, id_: after[id_]}):
                return "FAULT: its loader does not validate"
        return "this ComfyUI refuses the original too"

    outcomes = {}
    for name, each in results.items():
        route(routed := copy.deepcopy(each["before"]))
        outcomes[name] = [await outcome(each["before"], it) for it in (each["after"], routed)]
        if json.dumps(routed) != json.dumps(each["before"]):
            outcomes[name][1] = "FAULT: another graph would be saved"
    return outcomes


def main() -> int:
    workflows = with_encoder()
    with tempfile.TemporaryDirectory() as folder:
        base_dir = Path(folder).resolve()
        with start_server(base_dir / "page") as server, browser.blank_page(server) as page:
            browser.load(page, server)
            # For speed. `add_style_tag` fails if the page's policy blocks a request meanwhile.
            style = "<style>body * { visibility: hidden !important }</style>"
            page.evaluate("html => document.head.insertAdjacentHTML('beforeend', html)", style)
            page.evaluate("app.canvas.pause_rendering = true")
            results = {name: switch(page, each) for name, each in tqdm(workflows.items())}
        import_comfyui(base_dir / "empty")
        validity = asyncio.run(_validity(base_dir / "empty", results))
        with start_server(base_dir / "empty") as server:
            server.post("/settings/GlyphEncoder.StockLoaders", True)
            runs = {name: _under_the_setting(server, it["before"]) for name, it in results.items()}

    totals: Counter[str] = Counter()
    gains: dict[str, list[bool]] = {}  # for each loader of each workflow, checkpoints included
    for name, result in results.items():
        (summary, *lines), (switched, routed) = result["told"], validity[name]
        faults = "".join(f", FAULT: {fault}" for fault in faults_of(result))
        outcomes = [f"switched: {switched}{faults}", f"setting: {runs[name]}, {routed}"]
        outcomes = outcomes if any(lines) else [f"has none of these loaders{faults}"]
        is_sound = "FAULT" not in str(outcomes)
        gains[name] = [
            is_sound and it["type"] in STOCK_LOADERS for it in loaders_of(workflows[name])
        ]
        totals.update(outcomes)
        print(name, *outcomes, summary, *lines, sep="\n    ")
    print(*(f"{count:4} {outcome}" for outcome, count in sorted(totals.items())), sep="\n")
    some, every = ([name for name in gains if test(gains[name])] for test in (any, all))
    share = share_of(some, workflows)
    print(f"We compute an encoder in {len(some)} of {len(workflows)}: {share:.1%} of their use.")
    share = share_of(every, workflows)
    print(f"We compute every encoder in {len(every)}: {share:.1%}.")
    return int(share < LEAST_SHARE or any("FAULT" in outcome for outcome in totals))


if __name__ == "__main__":
    sys.exit(main())
