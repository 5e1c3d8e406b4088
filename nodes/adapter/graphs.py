"""What can be told of a queued workflow without running it."""

from collections.abc import Iterable, Mapping
from typing import Any

from comfy_execution.graph_utils import is_link

from ...text_encoders.cache import keys

Graph = Mapping[str, Mapping[str, Any]]  # ComfyUI's API format

# ComfyUI's nodes that only compute a value from their inputs. No other node is ever run ahead.
_PLAIN_NODES = {
    f"comfy_extras.nodes_{each}" for each in ("string", "primitive", "logic", "preview_any")
}


class Unknown(Exception):
    """Only running the job would show this value."""


class Workflow:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._digests: dict[str, str] = {}
        self._outputs: dict[str, Any] = {}

    def needed_by(self, outputs: Iterable[str]) -> list[str]:
        """The nodes that may run."""
        found = list(outputs)
        seen = set(found)
        for node in found:
            for link in filter(is_link, self.graph[node]["inputs"].values()):
                if link[0] in self.graph and link[0] not in seen:
                    seen.add(link[0])
                    found.append(link[0])
        return found

    def digest(self, node: str, without: str | None = None) -> str:
        """Of a node and all that feeds it, but for one input, and whatever their ids."""
        if without is None and node in self._digests:
            return self._digests[node]
        inputs = [
            (name, (self.digest(value[0]), value[1]) if is_link(value) else value)
            for name, value in sorted(self.graph[node]["inputs"].items())
            if name != without
        ]
        digest = keys.digest(str(self.graph[node]["class_type"]), inputs)
        return digest if without else self._digests.setdefault(node, digest)

    def text(self, node: str, name: str) -> str | None:
        """What this input will be, if it is a text that can be told now."""
        try:
            value = self._value(self.graph[node]["inputs"][name])
        except Exception:  # such as a bad regular expression, which its own job will report
            return None
        return value if isinstance(value, str) else None

    def _value(self, given: Any) -> Any:
        if not is_link(given):
            return given
        node, output = given
        if node not in self._outputs:
            self._outputs[node] = self._run(self.graph[node])
        return self._outputs[node][output]

    def _run(self, node: Mapping[str, Any]) -> Any:
        import nodes

        kind, given = nodes.NODE_CLASS_MAPPINGS[node["class_type"]], node["inputs"]
        if getattr(kind, "RELATIVE_PYTHON_MODULE", None) not in _PLAIN_NODES:
            raise Unknown
        declared = kind.INPUT_TYPES()
        options = {**declared.get("required", {}), **declared.get("optional", {})}
        lazy = [name for name in given if dict(*options.get(name, ())[1:2]).get("lazy")]
        values = {name: None if name in lazy else self._value(it) for name, it in given.items()}
        if lazy:  # a switch, whose other side may well be unknown
            wanted = kind.check_lazy_status(**values) or ()
            values |= {name: self._value(given[name]) for name in wanted}
        result = getattr(kind(), kind.FUNCTION)(**_nested(values))
        return result["result"] if isinstance(result, dict) else result


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """A node whose inputs can grow gets `values.a` as the entry `a` of `values`."""
    nested: dict[str, Any] = {}
    for path, value in values.items():
        *groups, name = path.split(".")
        place = nested
        for group in groups:
            place = place.setdefault(group, {})
        place[name] = value
    return nested
