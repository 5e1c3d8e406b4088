"""The pack's CPU time in an encode on a GPU, outside the model: hashing, checks, copies, the cache.

This tree and the last release run on the same hollow simulated card, at the published sizes. Only
the thread that the job waits for is timed. ComfyUI's own wrappers, and the copies over the bus,
are timed apart, since Load CLIP has them too.
"""

import functools
import importlib.util
import pkgutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ...devtools.fake_driver import finish_node
from ...devtools.fake_gpu import FakeGpu
from ...text_encoders.cache.results import finish_writing
from ..any_encoder import RELEASE, released_tree
from ..counting import hollow_card
from ..files import Files
from ..measuring import Remote, take_turns
from ..rows import Row
from . import simulation
from .workflows import WORKFLOWS, Workflow

_SHARE = 0.2
_OURS = __name__.rpartition(".benchmarks")[0]
_OLD = "released_glyph_encoder"  # so that it can run on this tree's simulated card
# The loader, and whose time each of these functions takes.
_PARTS = (
    "nodes.adapter.loading.loaders:load_type",
    [
        ("nodes.adapter.forward.decoder:DecoderForward.__call__", "own"),
        ("nodes.adapter.forward.vision:TowerEngine.read", "own"),
        ("nodes.adapter.forward.comfyui:RunnerReader.run", "own"),
        ("nodes.adapter.forward.comfyui:_Work.run", "model"),
        ("nodes.adapter:caching.check_finite", "own"),
        ("nodes.adapter.forward:stack.with_checked_pictures", "own"),
    ],
)
_RELEASED_PARTS = (
    "nodes.adapter.loading:load_twin",
    [
        ("nodes.adapter.decoder:StandInDecoder.forward", "own"),
        ("nodes.adapter.vision:StandInTower._forward", "own"),
        ("nodes.adapter.vision:Tower.forward", "model"),
    ],
)


class Side:
    def __init__(self, workflow: Workflow, release: Path | None) -> None:
        self._workflow, self._number, self._stack = workflow, 0, ExitStack()
        self._seconds, self._inside = defaultdict[str, float](float), ["idle"]
        enter = self._stack.enter_context
        paths = workflow.write_files(enter(simulation.comfyui()))
        enter(hollow_card(48 * simulation.GIB, is_dynamic=False))
        package = _imported(release) if release else _OURS

        def found(path: str) -> Any:
            return pkgutil.resolve_name(f"{package}.{path}")

        loader, parts = _RELEASED_PARTS if release else _PARTS
        load = found(loader)
        for path, part in [*parts, ("text_encoders.models.decoder:Decoder.forward", "model")]:
            owner, name = path.rsplit(".", 1)
            self._time(found(owner), name, part)
        if release:
            enter(mock.patch.object(found("text_encoders.weights.loading:"), "check_filled"))
        else:
            self._time_comfyuis_code(found("nodes.adapter.caching:CachedCalls"))
            self._time_towers(found("nodes.adapter.forward.vision:"))
        self._time_downloads()
        options = found("text_encoders.options:Options")(
            workflow.type, "comfyui", "balanced", "gpu"
        )
        # The release is timed only in the parts that are named, and this tree in all the rest too.
        self._clip, self._rest = (
            load(paths, options, True),
            "comfyui" if release else "own",
        )
        self.seconds()

    def seconds(self) -> float:
        """Of a new prompt, and for H3 of a new image too."""
        self._number += 1
        number, workflow = self._number, self._workflow
        images = [torch.rand(1, high, wide - 32 * number, 3) for high, wide in workflow.images]
        named = {"images": images} if images else {}
        tokens = self._clip.tokenize(" a" * (workflow.words + number), **named)
        self._seconds.clear()
        self._timed(self._clip.encode_from_tokens_scheduled, self._rest)(tokens)
        finish_node()
        finish_writing()
        return self._seconds["own"]

    def parts(self) -> dict[str, float]:
        """Of the last prompt."""
        return dict(self._seconds)

    def _time_comfyuis_code(self, calls: Any) -> None:
        """Its classes are left alone, since the cache would take that for another pack's code."""
        answer = calls._answer

        def timed(own: Any, call: Any, key: str | None, compute: Any) -> Any:
            assert key is not None, "Without the cache there would be less to time."
            return answer(own, call, key, self._timed(compute, "comfyui"))

        self._patch(calls, "_answer", timed)

    def _time_towers(self, vision: Any) -> None:
        original = vision.original
        self._patch(vision, "original", lambda *given: self._timed(original(*given), "model"))

    def _time_downloads(self) -> None:
        """With the first touch of their memory, which the hollow card leaves to the next reader."""
        copy = FakeGpu._copy

        def touching(
            card: FakeGpu, target: Tensor, source: Tensor, *given: Any, **named: Any
        ) -> Any:
            if source.is_meta and not target.is_meta:
                target.zero_()
            return copy(card, target, source, *given, **named)

        self._patch(FakeGpu, "_copy", self._timed(touching, "bus"))

    def _time(self, owner: object, name: str, part: str) -> None:
        self._patch(owner, name, self._timed(getattr(owner, name), part))

    def _patch(self, owner: object, name: str, function: object) -> None:
        self._stack.enter_context(mock.patch.object(owner, name, function))

    def _timed(self, function: Callable[..., Any], part: str) -> Callable[..., Any]:
        """Its time goes to that part, and not to its caller's."""

        def timed(*given: Any, **named: Any) -> Any:
            caller, started = self._inside[-1], time.thread_time()
            self._inside.append(part)
            try:
                return function(*given, **named)
            finally:
                self._inside.pop()
                seconds = time.thread_time() - started
                self._seconds[part] += seconds
                self._seconds[caller] -= seconds

        return timed


def rows(files: Files, runs: int) -> Iterator[Row]:
    by_type = {each.type: each for each in WORKFLOWS}
    cases = [
        replace(by_type["ltxv"], words=100),
        replace(by_type["minimax"], words=100, images=((1024, 1024),)),
        replace(by_type["krea2"], words=400),
    ]
    with released_tree() as release:
        for each in cases:
            with ExitStack() as stack:
                sides = [
                    stack.enter_context(Remote(functools.partial(Side, each, tree)))
                    for tree in (None, release)
                ]
                ours, before = take_turns(runs, *(side.timer() for side in sides))
                parts = [side.call("parts") for side in sides]
            case = f"{each.name} on a GPU: the pack's CPU time outside the model"
            yield Row.within(case, ours, RELEASE, before, _SHARE)
            whole, old = (it["own"] + it["comfyui"] + it["bus"] for it in parts)
            case = "The same with ComfyUI's wrappers and the copies from the GPU"
            yield Row(
                case, f"{whole:.2f} s", f"{RELEASE}, {old:.2f} s", f"{whole / old:.2f} of its time"
            )


def _imported(folder: Path) -> str:
    spec = importlib.util.spec_from_file_location(_OLD, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[_OLD] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    return _OLD
