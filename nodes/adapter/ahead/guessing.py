"""Guesses from ComfyUI's queue which texts the running node's like will tokenize later.

A guess only ever fills the cache, under the key of its own tokens. So a wrong one costs only time.
"""

import heapq
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from comfy_execution.utils import get_executing_context

from ..graphs import Workflow

_MOST_JOBS = 64
_MOST_GUESSES = 48
_LONGEST_TEXT = 20_000  # a longer one fills a pass by itself


class Guess(NamedTuple):
    job: str
    node: str
    text: str


def guesses(text: str, tried: dict[str, set[str]]) -> list[Guess]:
    """For the running job's other nodes and then the next jobs', while it tokenizes this text.

    `tried` has the nodes of each job that need no second guess. Finished jobs are taken out of it.
    """
    context, server = get_executing_context(), sys.modules.get("server")
    instance = getattr(server and server.PromptServer, "instance", None)
    if context is None or instance is None:  # a script, which has no queue
        return []
    running, waiting = instance.prompt_queue.get_current_queue_volatile()
    own = [each for each in running if each[1] == context.prompt_id]
    if not own or context.node_id not in own[0][2]:  # a node that another has expanded into
        return []
    jobs = [*own, *heapq.nsmallest(_MOST_JOBS, waiting, key=lambda job: job[:2])]
    for finished in tried.keys() - {job[1] for job in jobs}:
        del tried[finished]
    tried.setdefault(context.prompt_id, set()).add(context.node_id)
    found: dict[str, Guess] = {}
    try:
        for each in _guesses(jobs, context.node_id, text, tried):
            if each.text != text and len(each.text) <= _LONGEST_TEXT:
                found.setdefault(each.text, each)
            if len(found) == _MOST_GUESSES:
                break
    except (LookupError, RecursionError):  # a graph with a fault, which its own job will meet
        pass
    return list(found.values())


def _guesses(jobs: list[Any], node: str, text: str, tried: dict[str, set[str]]) -> Iterator[Guess]:
    running = Workflow(jobs[0][2])
    if (source := _source(running, node, text)) is None:
        return
    name, before, after = source
    kind, upstream = running.graph[node]["class_type"], running.digest(node, without=name)
    for _, job, graph, _, outputs, *_ in jobs:
        workflow = Workflow(graph)
        for other in workflow.needed_by(outputs):
            if (
                graph[other]["class_type"] == kind
                and other not in tried.get(job, ())
                and workflow.digest(other, without=name) == upstream
                and (value := workflow.text(other, name)) is not None
            ):
                yield Guess(job, other, before + value + after)


def _source(workflow: Workflow, node: str, text: str) -> tuple[str, str, str] | None:
    """The input that holds the text, and what the node has put before and after it."""
    values = {name: workflow.text(node, name) for name in workflow.graph[node]["inputs"]}
    held = {name: value for name, value in values.items() if value is not None and value in text}
    if not held:
        return None
    name = max(held, key=lambda each: (len(held[each]), each in ("text", "prompt")))
    start = text.rindex(held[name])  # an edit node puts its pictures' labels first
    return name, text[:start], text[start + len(held[name]) :]
