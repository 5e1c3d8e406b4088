"""ComfyUI's own queue and executor in this process, where a simulated card can serve them."""

import asyncio
import contextlib
import copy
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from .locations import comfyui_dir
from .server import Graph

_EXTRAS = ("string", "primitive", "logic", "preview_any", "qwen", "minimax_h3", "textgen")
_NO_CACHE_LIMITS = {"lru": 0, "ram": 0, "ram_inactive": 0}


@dataclass
class Outcome:
    kept: dict[str, Any] = field(default_factory=dict)  # what reached each `Keep` node, by its id
    error: str | None = None


class LocalQueue:
    """Graphs may also use `Given`, whose output is the object of that `name`, and `Keep`."""

    def __init__(self, server: Any) -> None:
        import execution

        self.given: dict[str, Any] = {"vae": SimpleNamespace(encode=lambda _: torch.zeros(1))}
        self.outcome = Outcome()
        self._queue = server.prompt_queue = execution.PromptQueue(server)
        self._executor = execution.PromptExecutor(server, cache_args=_NO_CACHE_LIMITS)
        self._numbers = itertools.count()

    def put(self, *graphs: Graph) -> None:
        for graph, number in zip(graphs, self._numbers, strict=False):
            outputs = [name for name, each in graph.items() if each["class_type"] == "Keep"]
            self._queue.put((number, f"job {number}", copy.deepcopy(graph), {}, outputs, {}))

    def run_next(self) -> Outcome:
        (_, name, graph, extra, outputs, _), place = self._queue.get()
        self.outcome = Outcome()
        self._executor.execute(graph, name, extra, outputs)
        self._queue.task_done(place, {}, None)
        events = dict(self._executor.status_messages)
        if "execution_interrupted" in events:
            self.outcome.error = "interrupted"
        elif failure := events.get("execution_error"):
            self.outcome.error = failure["exception_message"].strip()
        return self.outcome

    def run(self, *graphs: Graph) -> list[Outcome]:
        """All of them are waiting when the first starts."""
        self.put(*graphs)
        return [self.run_next() for _ in graphs]


@contextlib.contextmanager
def local_queue(more_nodes: Mapping[str, type] | None = None) -> Iterator[LocalQueue]:
    """ComfyUI must have been imported."""
    import server

    import nodes

    from ..nodes.extension import GlyphExtension

    # All that the queue and the executor want of the web server is to tell the page.
    instance = mock.Mock(client_id=None, sockets_metadata={})
    instance.send_sync = instance.queue_updated = lambda *_, **__: None
    queue = LocalQueue(instance)

    async def load() -> None:
        for name in _EXTRAS:
            path = comfyui_dir() / "comfy_extras" / f"nodes_{name}.py"
            assert await nodes.load_custom_node(str(path), module_parent="comfy_extras")
        ours = await GlyphExtension().get_node_list()
        nodes.NODE_CLASS_MAPPINGS.update({each.GET_SCHEMA().node_id: each for each in ours})

    with (
        mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, {**_plain_nodes(queue), **(more_nodes or {})}),
        mock.patch.object(server.PromptServer, "instance", instance, create=True),
    ):
        asyncio.run(load())
        yield queue


def _plain_nodes(queue: LocalQueue) -> dict[str, type]:
    class Given:
        RETURN_TYPES, FUNCTION = ("*",), "give"

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            return {"required": {"name": ("STRING",)}}

        def give(self, name: str) -> tuple[Any]:
            return (queue.given[name],)

    class Keep:
        RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "keep", True

        @classmethod
        def INPUT_TYPES(cls) -> dict[str, Any]:
            return {"required": {"value": ("*",)}, "hidden": {"node": "UNIQUE_ID"}}

        @classmethod
        def IS_CHANGED(cls, **_: object) -> float:
            return float("nan")  # which equals nothing, so the node always runs

        def keep(self, value: Any, node: str) -> tuple[()]:
            queue.outcome.kept[node] = value
            return ()

    return {"Given": Given, "Keep": Keep}
