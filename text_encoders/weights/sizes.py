"""Read a model's size from the shapes of its tensors."""

import re
from collections import Counter

from ..architectures import Architecture, Shapes, Size


def measure(architecture: Architecture, shapes: Shapes) -> Size:
    """The commonest value of each length, so that one odd tensor is the one that gets blamed.

    A length that no tensor shows is 0. Blocks of the published size imply the published depth.
    """
    published = architecture.published
    numbered = re.compile(rf"{re.escape(architecture.stem)}\.([0-9]{{1,3}})\.")
    blocks = 1 + max((int(match[1]) for key in shapes if (match := numbered.match(key))), default=0)
    votes: dict[str, Counter[int]] = {name: Counter() for name in published}
    for part in architecture.parts(blocks):
        axes = part.axes.split()
        # Only rows count where they can, since quantised formats pack or pad the columns.
        axis = 1 if axes[0].isdigit() and len(axes) > 1 else 0
        for key in (f"{part.name}.weight", f"{part.name}.bias"):
            if axes[axis] in votes and len(shapes.get(key, ())) > axis:
                votes[axes[axis]][shapes[key][axis]] += 1
    size = {name: max(found, key=found.__getitem__, default=0) for name, found in votes.items()}
    if all(size[name] == published[name] for name in size.keys() - {"blocks", "vocabulary"}):
        blocks = max(blocks, published["blocks"])
    return {**size, "blocks": blocks}


def fault(architecture: Architecture, size: Size) -> str | None:
    """Why no model can be built at this size."""
    if not all(size.values()):
        return "some of its tensors are empty"
    for name, divisor in architecture.divisors:
        number = size[divisor] if isinstance(divisor, str) else divisor
        if size[name] % number:
            return f"its {name.replace('_', ' ')}, {size[name]}, is no multiple of {number}"
    return None


def differences(architecture: Architecture, size: Size) -> str:
    """How the size departs from the published one, if it does."""
    return ", ".join(
        f"{name.replace('_', ' ')} {size[name]} instead of {published}"
        for name, published in architecture.published.items()
        if size[name] != published
    )
