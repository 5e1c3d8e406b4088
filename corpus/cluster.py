"""Encode batches on Ray Data, with one encoder a worker.

Workers read their batches from a file in the output folder and write their results beside it, so
no tensor crosses the network twice. Ray restarts a worker that dies and hands out its batch again.
"""

import json
import logging
import math
import shutil
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..text_encoders.errors import GlyphEncoderError
from .plan import Job
from .ray_session import ray_session
from .settings import Cluster, EncoderSettings
from .writer import Outcome, Writer

_SCRATCH_FOLDER = ".ray-batches"
_BATCHES_NAME = "batches.jsonl"
MAX_ATTEMPTS = 5  # Ray Data retries without end, even a batch that kills every worker


def write_on_ray(
    batches: Iterable[list[Job]],
    settings: EncoderSettings,
    identity: Mapping[str, str | None],
    root: Path,
    cluster: Cluster,
) -> Generator[Outcome, None, None]:
    # Workers start in another folder.
    root = root.absolute()
    settings = replace(
        settings,
        qwen=settings.qwen and settings.qwen.absolute(),
        byt5=settings.byt5 and settings.byt5.absolute(),
    )
    scratch = root / _SCRATCH_FOLDER
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        offsets = _save_batches(batches, scratch / _BATCHES_NAME)
        with ray_session(cluster):
            for reply in _map_offsets(
                offsets, (settings, identity, root), settings.options.device_option, cluster
            ):
                if "error" in reply:
                    raise GlyphEncoderError(f"On a Ray worker: {reply['error']}")
                yield Outcome(**reply)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class _Worker:
    def __init__(
        self, settings: EncoderSettings, identity: Mapping[str, str | None], root: Path
    ) -> None:
        self._settings = settings
        self._identity = identity
        self._root = root
        self._writer: Writer | None = None

    def __call__(self, rows: Mapping[str, Any]) -> dict[str, list[str]]:
        return {"reply": [json.dumps(self._reply(int(offset))) for offset in rows["offset"]]}

    def _reply(self, offset: int) -> dict[str, Any]:
        """Errors travel as text, since Ray would bury their message in tracebacks."""
        scratch = self._root / _SCRATCH_FOLDER
        try:
            batch = _load_batch(scratch / _BATCHES_NAME, offset)
            with counted_attempt(scratch / f"{offset}.attempts"):
                self._writer = self._writer or self._load_writer()
                return self._writer.write(batch)._asdict()
        except (GlyphEncoderError, OSError) as error:
            return {"error": str(error)}

    def _load_writer(self) -> Writer:
        writer = Writer(self._settings, self._root)
        if writer.identity() != self._identity:
            raise GlyphEncoderError("Its weights differ. Put the same files on every node.")
        return writer


@contextmanager
def counted_attempt(tally: Path) -> Iterator[None]:
    """A process that dies inside the block leaves its mark in `tally`."""
    with tally.open("ab") as stream:
        if stream.tell() >= MAX_ATTEMPTS:
            raise GlyphEncoderError(
                f"{MAX_ATTEMPTS} workers died on one batch, most likely for lack of memory. "
                "Run the same command with fewer --workers or --batch-tokens to resume."
            )
        stream.write(b".")
    yield
    tally.unlink(missing_ok=True)


def _map_offsets(
    offsets: list[int], worker_arguments: tuple[Any, ...], device: str, cluster: Cluster
) -> Generator[dict[str, Any], None, None]:
    import ray.data
    from ray.exceptions import RayError

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)

    known = ray.nodes()  # type: ignore[no-untyped-call, unused-ignore]
    nodes = [node["Resources"] for node in known if node["Alive"]]
    workers, cpus, gpus = share_resources(nodes, cluster.workers, device)
    rows = ray.data.from_items([{"offset": at} for at in offsets], override_num_blocks=len(offsets))
    replies = rows.map_batches(
        _Worker,
        fn_constructor_args=worker_arguments,
        batch_size=1,
        compute=ray.data.ActorPoolStrategy(size=min(workers, len(offsets))),
        num_cpus=cpus,
        num_gpus=gpus,
    )
    try:
        for block in replies.iter_batches(batch_size=None, prefetch_batches=0):
            yield from map(json.loads, block["reply"])
    except RayError as error:
        raise GlyphEncoderError(
            f"Ray gave up: {error}\nRun the same command to resume, with fewer --workers or "
            "--batch-tokens if memory ran out."
        ) from error


def share_resources(
    nodes: list[Mapping[str, float]], workers: int | None, device: str
) -> tuple[int, int, int]:
    """The number of workers, and the CPUs and GPUs of each. Ray waits forever for too many."""
    resource = "GPU" if device != "cpu" and any(node.get("GPU") for node in nodes) else "CPU"
    nodes = [node for node in nodes if node.get(resource) and node.get("CPU")]
    capacity = sum(int(node[resource]) for node in nodes)
    workers = workers or (capacity if resource == "GPU" else len(nodes))
    if not 0 < workers <= capacity:
        raise GlyphEncoderError(
            f"Ray has {capacity} {resource}s for {workers} workers. Lower --workers or add nodes."
        )
    if resource == "GPU":
        return workers, 1, 1
    per_node = math.ceil(workers / len(nodes))
    return workers, max(min(int(node["CPU"]) for node in nodes) // per_node, 1), 0


def _save_batches(batches: Iterable[list[Job]], path: Path) -> list[int]:
    offsets = []
    with path.open("wb") as stream:
        for batch in batches:
            offsets.append(stream.tell())
            stream.write(json.dumps(batch).encode() + b"\n")
    return offsets


def _load_batch(path: Path, offset: int) -> list[Job]:
    try:
        with path.open("rb") as stream:
            stream.seek(offset)
            return [Job(*job) for job in json.loads(stream.readline())]
    except OSError as error:
        raise GlyphEncoderError(
            f"Cannot read {path}. --out must be a folder that all nodes share under one path."
        ) from error
