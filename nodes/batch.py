"""The prompts of a batch, as the node and its preview both read them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from ..text_encoders.errors import PromptError

P = TypeVar("P")
T = TypeVar("T")


def prompts_of(text: list[Any], split_lines: bool) -> list[str]:
    """The items of a list stay whole. ComfyUI passes a text just as it does a list of one."""
    if len(text) != 1:
        return text
    if isinstance(text[0], list | tuple):  # a list sent as one value
        return list(text[0])
    if isinstance(text[0], str) and split_lines:
        return [line for line in re.split(r"\r\n|\r|\n", text[0]) if line.strip("\ufeff").strip()]
    return text


def is_list_input(graph: Any, node_id: str, name: str) -> bool:
    """Whether an input gets a list, even through nodes that ComfyUI runs once for each item.

    Only the graph can tell a list of one item from a single value.
    """
    from comfy_execution.graph import get_input_info
    from comfy_execution.graph_utils import is_link

    import nodes

    links, seen = [graph.get_node(node_id)["inputs"].get(name)], set()
    while links:
        if not is_link(link := links.pop()) or tuple(link) in seen:
            continue
        seen.add(tuple(link))
        origin = graph.get_node(link[0])
        kind = nodes.NODE_CLASS_MAPPINGS[origin["class_type"]]
        if any((getattr(kind, "OUTPUT_IS_LIST", None) or ())[link[1] : link[1] + 1]):
            return True
        if not getattr(kind, "INPUT_IS_LIST", False):
            declared = kind.INPUT_TYPES()
            # A lazy input, as on a switch, may not have been used.
            links += [
                value
                for key, value in origin["inputs"].items()
                if not (get_input_info(kind, key, declared)[2] or {}).get("lazy")
            ]
    return False


def typed_prompts(graph: Any, node_id: str, name: str) -> list[str]:
    """The prompts that are typed in a Batch node, if an input is connected straight to one."""
    from comfy_execution.graph_utils import is_link

    link = graph.get_node(node_id)["inputs"].get(name)
    origin = graph.get_node(link[0]) if is_link(link) else {}
    if origin.get("class_type") != "GlyphTextEncodeBatch":
        return []
    text, split_lines = origin["inputs"]["text"], origin["inputs"].get("split_lines", True)
    return prompts_of([text], bool(split_lines)) if isinstance(text, str) else []


def lettering_for(prompts: list[str], lettering: Sequence[str]) -> list[str]:
    """One text for each prompt. A single text serves them all."""
    if len(lettering) not in (1, len(prompts)):
        raise PromptError(
            f"`text` has {len(prompts):,} prompts and `lettering` has {len(lettering):,} items. "
            "Connect both to the same table, or disconnect `lettering`."
        )
    return list(lettering) * (len(prompts) // len(lettering))


def tokenize_each(prompts: Iterable[P], tokenize: Callable[[P], T]) -> Iterator[T]:
    for number, prompt in enumerate(prompts, 1):
        try:
            yield tokenize(prompt)
        except PromptError as error:
            raise PromptError(f"Prompt {number}: {error}") from error
