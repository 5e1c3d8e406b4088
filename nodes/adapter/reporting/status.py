"""What each node's last encode did, for the page. Stock nodes have no way to show it themselves.

ComfyUI skips a node whose inputs it has seen before, in any workflow and under any id. So a
record is filed under the node's inputs, where a later run that skips the node finds it too.
"""

import hashlib
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

import nodes

from ....text_encoders.prompt.notices import coded
from ....text_encoders.prompt.reports import Readings

if TYPE_CHECKING:
    from .reports import Report

Graph = Mapping[str, Mapping[str, Any]]  # ComfyUI's API format

_LOADERS = ("GlyphCLIPLoader", "GlyphLoadCLIP", "GlyphDualLoadCLIP", "GlyphLTXTextEncoderLoader")
MAX_BYTES = 4_000_000  # of all records, as JSON. An ordinary one takes about 1,000.


@dataclass
class _Record:
    run: str
    class_type: str
    target: str
    readings: Readings = field(default_factory=Readings)
    status: list[Any] = field(default_factory=list)
    size: int = 0


_records: dict[str, _Record] = {}  # oldest first
_lock = threading.Lock()  # the route reads them from another thread


def record(reports: Sequence["Report"], target: str) -> None:
    """File these under the running node, if there is one. ComfyUI's own CLIP has no `target`."""
    context, running = get_executing_context(), get_progress_state().dynprompt
    if not reports or context is None or not running.has_node(context.node_id):
        return
    # A node may have expanded into others, of which the page knows nothing.
    graph, node = running.get_original_prompt(), running.get_real_node_id(context.node_id)
    key = _key(graph, node)
    with _lock:
        found = _records.pop(key, None)
        if found is None or found.run != context.prompt_id:  # a list runs one node many times
            found = _Record(context.prompt_id, graph[node]["class_type"], target)
        for tokens in filter(None, (each.tokens for each in reports)):
            found.readings.add(tokens)
        computed = next((r for r in reports if not (r.status and r.status.cached)), reports[0])
        found.status = [coded(line) for line in computed.status_lines()]
        found.size = len(json.dumps([found.readings.data(), found.status]))
        _records[key] = found
        while sum(each.size for each in _records.values()) > MAX_BYTES:
            del _records[next(iter(_records))]


def encodes_of(run: str) -> list[dict[str, Any]]:
    """A record for each node of this run that has encoded, in it or `earlier`."""
    graph = _graph_of(run)
    with _lock:
        encoders = {each.class_type for each in _records.values()}
        keys = {id_: _key(graph, id_) for id_ in graph if graph[id_]["class_type"] in encoders}
        return [
            {
                "node": node,
                "loader": _loader_of(graph, node, found.target),
                "earlier": found.run != run,
                "status": found.status,
                **found.readings.data(),
            }
            for node, key in keys.items()
            if (found := _records.get(key))
        ]


def loaders_of(run: str) -> dict[str, dict[str, Any]]:
    """What was chosen in each loader that is ours in this run, except through a link."""
    return {
        id_: {name: value for name, value in node["inputs"].items() if not is_link(value)}
        for id_, node in _graph_of(run).items()
        if _is_our_loader(node)
    }


def _is_our_loader(node: Mapping[str, Any]) -> bool:
    """By the class that runs, which under the setting is not the one that the graph names."""
    return getattr(nodes.NODE_CLASS_MAPPINGS.get(node["class_type"]), "__name__", "") in _LOADERS


def _graph_of(run: str) -> Graph:
    from server import PromptServer  # Here, since scripts that only encode have no need of it.

    queue = PromptServer.instance.prompt_queue
    running, _ = queue.get_current_queue_volatile()  # first, since a run moves from here to there
    items = [*running, *(each["prompt"] for each in queue.get_history(run).values())]
    return next((graph for _, id_, graph, *_ in items if id_ == run), {})


def _ancestry(graph: Graph, node: str, prefix: str = "") -> list[str]:
    """The node and all that feed it through inputs named with `prefix`, nearest first."""
    found = [node]
    for id_ in found:
        for name, value in sorted(graph[id_].get("inputs", {}).items()):
            is_followed = name.startswith(prefix) and is_link(value)
            if is_followed and value[0] in graph and value[0] not in found:
                found.append(value[0])
    return found


def _key(graph: Graph, node: str) -> str:
    places = {id_: place for place, id_ in enumerate(_ancestry(graph, node))}
    described = [
        (
            graph[id_]["class_type"],
            _is_our_loader(graph[id_]),
            {
                name: [places.get(value[0]), value[1]] if is_link(value) else value
                for name, value in graph[id_].get("inputs", {}).items()
            },
        )
        for id_ in places
    ]
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()


def _loader_of(graph: Graph, node: str, target: str) -> str | None:
    """The CLIP's own way comes first, since a second loader may have served to write the prompt."""
    for id_ in [*_ancestry(graph, node, "clip"), *_ancestry(graph, node)]:
        inputs = graph[id_]["inputs"]
        chosen = inputs.get("target", inputs.get("type", target))
        if target and _is_our_loader(graph[id_]) and (chosen == target or is_link(chosen)):
            return id_
    return None
