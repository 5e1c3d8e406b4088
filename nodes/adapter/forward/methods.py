"""Stands in for a method of a module that ComfyUI built for us. Its class is never changed."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any


def take_over(module: Any, name: str, function: Callable[..., Any]) -> None:
    """From now on the method is `function`, which gets the module first, as a method does."""
    # A cycle would keep the files mapped, and VRAM taken.
    setattr(module, name, functools.partial(_with_module, weakref.ref(module), function))


def is_taken_over(module: Any, name: str) -> bool:
    """Whether it still is: another pack may have put its own method there since."""
    return getattr(getattr(module, name), "func", None) is _with_module


def method_of(module: Any, name: str) -> Callable[..., Any]:
    """The function that has taken it over, or else its class's. Either gets the module first."""
    is_ours = is_taken_over(module, name)
    return getattr(module, name).args[1] if is_ours else getattr(type(module), name)  # type: ignore[no-any-return]


def modules_of(model: Any) -> list[Any]:
    """The model first. Every encode looks at them all, and torch's `modules` is slow."""
    found, seen = [model], {None, model}
    for module in found:
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)
    return found


def original(module: Any, name: str) -> Callable[..., Any]:
    return functools.partial(getattr(type(module), name), module)


@contextlib.contextmanager
def replacing(module: Any, name: str, value: object) -> Iterator[None]:
    own = vars(module)
    before, own[name] = {name: own[name]} if name in own else {}, value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def _with_module(
    module: weakref.ref[Any], function: Callable[..., Any], /, *given: Any, **named: Any
) -> Any:
    return function(module(), *given, **named)
