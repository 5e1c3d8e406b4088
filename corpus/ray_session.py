"""Join the user's Ray cluster, or start a private Ray that talks to nothing but loopback."""

import importlib.util
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..text_encoders.errors import GlyphEncoderError
from .settings import Cluster

# Only offsets and counts pass through it. Ray's default is 30% of RAM.
_OBJECT_STORE_BYTES = 128 << 20
_LOOPBACK_ADDRESS = re.compile(r"(localhost|127\.0\.0\.1|\[::1\]):\d+")


def require_ray() -> None:
    if not all(importlib.util.find_spec(name) for name in ("ray", "pyarrow", "pandas")):
        raise GlyphEncoderError('Ray Data is not installed. Run: pip install "ray[data]"')


@contextmanager
def ray_session(cluster: Cluster) -> Iterator[None]:
    # Given "local", Ray would start itself with all its defaults.
    address = None if cluster.address == "local" else cluster.address
    # Ray reads these when it is imported, and its processes inherit them.
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"  # also stops Ray Data asking for a Prometheus
    # Ray Data makes Ray print a false alarm about its workers' arguments at every start.
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")
    if not address:
        # Ray would make a lasting token in the user's home folder.
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    if not address or _LOOPBACK_ADDRESS.fullmatch(address):
        # Despite its name, this holds on Linux too. Without it Ray listens on every interface,
        # and finds its own address by opening a socket toward a public DNS server.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray

    try:
        if address:
            _join(address)
        else:
            _start_private(cluster.workers or 1)
        yield
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise GlyphEncoderError(f"Cannot join Ray at {address!r}: {error}") from error


def _start_private(workers: int) -> None:
    import ray
    from ray._private import ray_constants, services

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise GlyphEncoderError(
            "Ray was imported before it could be confined to this machine. "
            "Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before Python starts."
        )

    def no_api_server(*_: Any, **__: Any) -> tuple[None, None]:
        return None, None  # what Ray carries on with when the server fails to start

    # With the dashboard and statistics both off, Ray 2.61 still starts the dashboard's process for
    # its statistics module, which asks three clouds' metadata addresses where it is running.
    # No option prevents that, and Ray Data does not need the process.
    start_api_server, services.start_api_server = services.start_api_server, no_api_server
    try:
        ray.init(
            "local",  # never a cluster that RAY_ADDRESS or an earlier `ray start` names
            include_dashboard=False,
            num_cpus=max(workers, os.cpu_count() or 1),
            resources={"TPU": 0},  # a TPU's details would be asked of a metadata address
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
    finally:
        services.start_api_server = start_api_server
