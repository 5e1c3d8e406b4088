"""How often the job that ComfyUI is running will need an encoder's weights."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from ..encoder import LoadedEncoder
from ..graphs import Graph, Workflow

_A_LIST = 100  # its length cannot be told


@dataclass
class _Job:
    id: str
    nodes: dict[str, str]  # the digest of each that encodes with this loader's CLIP
    unchanged: set[str]  # which ComfyUI will skip
    passes: Counter[object] = field(default_factory=Counter)  # so far, by model


def passes_in_job(encoder: LoadedEncoder, model: object) -> int:
    """Counts one more for this model. Returns those still to come, or if more, those so far."""
    context, progress = get_executing_context(), get_progress_state()
    if context is None or not progress.dynprompt.has_node(context.node_id):
        return 1
    workflow = Workflow(progress.dynprompt.get_original_prompt())
    running = progress.dynprompt.get_real_node_id(context.node_id)
    if encoder.job is None or encoder.job.id != context.prompt_id:
        encoder.job = _new_job(context.prompt_id, workflow, running, encoder.job)
    job: _Job = encoder.job
    job.passes[model] += 1
    if _runs_for_each_of_a_list(workflow, running):
        return _A_LIST
    # Those that were guessed have been encoded with an earlier one.
    done = job.unchanged | encoder.guessed.get(job.id, set()) | progress.nodes.keys()
    return max(job.passes[model], 1 + len(job.nodes.keys() - done - {running}))


def _new_job(id_: str, workflow: Workflow, running: str, last: _Job | None) -> _Job:
    graph = workflow.graph
    outputs = [node for node in graph if getattr(_class_of(graph, node), "OUTPUT_NODE", False)]
    nodes = {
        node: workflow.digest(node)
        for node in workflow.needed_by(outputs)
        if "CONDITIONING" in getattr(_class_of(graph, node), "RETURN_TYPES", ())
        and _loader_of(graph, node) == _loader_of(graph, running) != node
    }
    before = set(last.nodes.values()) if last else set()
    return _Job(id_, nodes, {node for node, digest in nodes.items() if digest in before})


def _runs_for_each_of_a_list(workflow: Workflow, node: str) -> bool:
    kinds = [_class_of(workflow.graph, each) for each in workflow.needed_by([node])]
    has_list = any(any(getattr(each, "OUTPUT_IS_LIST", None) or ()) for each in kinds[1:])
    return has_list and not getattr(kinds[0], "INPUT_IS_LIST", False)


def _loader_of(graph: Graph, node: str) -> str:
    for _ in graph:
        if not is_link(link := graph[node]["inputs"].get("clip")) or link[0] not in graph:
            break
        node = link[0]
    return node


def _class_of(graph: Graph, node: str) -> Any:
    import nodes

    return nodes.NODE_CLASS_MAPPINGS.get(graph[node].get("class_type"))
