"""The public interface as JSON values, to compare with what a release recorded."""

import argparse
import asyncio
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ..commands import cache, check, encode, link
from ..commands import inspect as inspect_command

_PACKAGE = __name__.removesuffix(".devtools.interface")
# Words for people may change, and so may what the page folds away.
_UNPINNED = ("tooltip", "placeholder", "advanced")


def losses(released: Mapping[str, Any], found: Mapping[str, Any]) -> list[str]:
    """The released settings that have changed. A list of options may grow."""
    return [
        key
        for key, value in released.items()
        if not (set(value) <= set(found[key]) if key == "options" else value == found.get(key))
    ]


def commands() -> dict[str, dict[str, Any]]:
    """Each command's arguments, under every spelling."""
    subcommands = argparse.ArgumentParser().add_subparsers()
    for command in (inspect_command, check, encode, cache, link):
        command.register(subcommands.add_parser)
    return {
        name: {
            spelling: {
                "default": action.default,
                "values": action.nargs,
                "required": action.required,
                "options": list(action.choices or ()),
            }
            for action in parser._actions
            for spelling in action.option_strings or [action.dest]
        }
        for name, parser in subcommands.choices.items()
    }


def public_name(dotted: str) -> list[str]:
    """The parameters of a function or a class, in order and with their defaults."""
    module, _, path = dotted.partition(":")
    found: Any = importlib.import_module(f"{_PACKAGE}.{module}".rstrip("."))
    for name in path.split("."):
        found = getattr(found, name)
    is_error = isinstance(found, type) and issubclass(found, Exception)
    return list(_parameters(found)) if callable(found) and not is_error else []


def _parameters(function: Callable[..., object]) -> Iterator[str]:
    for parameter in inspect.signature(function).parameters.values():
        mark = "*" * (parameter.kind is parameter.KEYWORD_ONLY)
        yield mark + str(parameter.replace(annotation=parameter.empty))


def nodes() -> dict[str, dict[str, Any]]:
    """Each node's inputs and outputs, in the order that workflows rely on. It needs ComfyUI."""
    from ..nodes.extension import GlyphExtension

    found = {}
    for node in asyncio.run(GlyphExtension().get_node_list()):
        inputs = [
            {
                "name": name,
                "type": kind,
                "required": group == "required",
                **{key: value for key, value in settings.items() if key not in _UNPINNED},
            }
            for group in ("required", "optional")
            for name, (kind, settings) in node.INPUT_TYPES().get(group, {}).items()
        ]
        outputs = zip(node.RETURN_TYPES, node.RETURN_NAMES, node.OUTPUT_IS_LIST, strict=True)
        found[node.define_schema().node_id] = {
            "inputs": inputs,
            "outputs": [list(output) for output in outputs],
            "takes_lists": node.INPUT_IS_LIST,
            "is_output": node.OUTPUT_NODE,
        }
    return found
