"""The cache in front of an engine, and the routes under which results are filed."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ..cache import keys
from ..cache.keys import Route
from ..cache.results import ResultCache
from ..families import Taps
from .engine import Engine, Input, pack
from .host import Host, Output
from .placing import expects_gpu
from .status import Status

_PASSES_AT_ONCE = 16  # so much of a long batch is lost if it is stopped


def likely_routes(host: Host, engines: Sequence[Engine[Any]]) -> Iterator[Route]:
    """Those of the results that this host may take, the likeliest first."""
    option, packings = host.device_option, (True, False) if host.is_batch else (False,)
    has_gpu = all(each.expects_gpu(host) for each in engines) and expects_gpu(host, ())
    if has_gpu:
        yield from (Route(option, True, False, each) for each in packings)
        if option != "auto":
            return
    fast = [each for each in engines if each.cpu.int8 and each.cpu.int8.obstacle() is None]
    yield from (Route(option, False, bool(fast), each) for each in packings)
    # Only a try shows whether the disk takes int8 weights. The miss would try it next anyway.
    if fast and not has_gpu and not any(each.prepare_int8(host) for each in fast):
        yield from (Route(option, False, False, each) for each in packings)


def route_taken(host: Host, statuses: Sequence[Status]) -> Route:
    """By a result that is made of these parts."""
    modes = {each.placement.mode for each in statuses if each.placement}
    return Route(
        host.device_option,
        expects_gpu(host, ()) and "cpu" not in modes,
        any(each.is_int8 for each in statuses),
        any(each.is_packed for each in statuses),
    )


def encode_cached(
    engine: Engine[Any], inputs: Sequence[Input], taps: Taps, host: Host, cache: ResultCache | None
) -> list[Output]:
    """For a model whose output is, as it stands, a part of the conditioning."""
    weights = engine.weights
    model = cache and keys.of_model(weights, host.overlay(weights).key, engine.precision, taps)
    if cache is None or model is None:
        return host.submit(engine, inputs, taps)
    engine.weights.check_unchanged()
    names = [keys.digest(model, each.key) for each in inputs]
    outputs: dict[int, Output] = {}
    for at, name in enumerate(names):
        if host.is_ready(engine, [inputs[at]], taps):
            continue
        if found := cache.get(name, likely_routes(host, [engine])):
            [[rows, _]], route = found
            outputs[at] = Output(rows, Status(hits=(engine.title,), is_packed=route.packed))
            host.record(outputs[at].status)
    missing = itertools.filterfalse(outputs.__contains__, range(len(inputs)))
    for some in pack([*missing], lambda at: inputs[at].length, _PASSES_AT_ONCE * host.batch_rows):
        computed = host.submit(engine, [inputs[at] for at in some], taps)
        for at, output in zip(some, computed, strict=True):
            cache.put(names[at], route_taken(host, [output.status]), [[output.rows, {}]])
            outputs[at] = output
    return [outputs[at] for at in range(len(inputs))]
