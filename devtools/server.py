"""A real ComfyUI server on loopback, with the pack in its `custom_nodes`."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .host import host_flags
from .links import link_pack
from .locations import comfyui_dir, pinned_frontend

Graph = Mapping[str, Mapping[str, Any]]  # ComfyUI's API format: id -> {class_type, inputs}.

_POLL_SECONDS = 0.02
_STARTUP_SECONDS = 300
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
_without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(RuntimeError):
    """The server stopped, or did not answer in time."""


@dataclass(frozen=True)
class Run:
    outputs: dict[str, Any]  # Node id -> what the node shows in the browser.
    error: str | None  # Why the graph was refused or stopped.
    cached: list[str]  # The nodes that ComfyUI did not run again.
    log: str  # What the server logged meanwhile.
    seconds: float


@dataclass(frozen=True)
class Server:
    url: str
    base_dir: Path
    process: subprocess.Popen[bytes]
    log_path: Path

    @property
    def log(self) -> str:
        return _COLOUR_CODE.sub("", self.log_path.read_text(encoding="utf-8", errors="replace"))

    def read(self, route: str, body: bytes | None = None) -> bytes:
        request = urllib.request.Request(self.url + route, body)
        request.add_header("Content-Type", "application/json")
        with _without_proxy.open(request, timeout=120) as response:
            return bytes(response.read())

    def get(self, route: str) -> Any:
        return json.loads(self.read(route))

    def post(self, route: str, body: Any) -> Any:
        return json.loads(self.read(route, json.dumps(body).encode()) or "null")

    def run(self, graph: Graph, timeout: float = 300) -> Run:
        """Queue a graph and wait. A refused or failed graph is a `Run` with an `error`."""
        log_start, start = len(self.log), time.perf_counter()
        try:
            queued = self.post("/prompt", {"prompt": graph})
        except urllib.error.HTTPError as refusal:
            with refusal:
                reason = refusal.read().decode()
            return Run({}, reason, [], self.log[log_start:], time.perf_counter() - start)
        for _ in self._polls(timeout):
            if history := self.get(f"/history/{queued['prompt_id']}"):
                break
        record = history[queued["prompt_id"]]
        events = dict(record["status"]["messages"])
        # With several output nodes, ComfyUI runs the valid ones and only mentions the others.
        error = json.dumps(queued["node_errors"]) if queued["node_errors"] else None
        if failure := events.get("execution_error"):
            error = f"{failure['node_type']}: {failure['exception_message'].strip()}"
        elif "execution_interrupted" in events:
            error = "interrupted"
        cached = events.get("execution_cached", {}).get("nodes", [])
        seconds = time.perf_counter() - start
        return Run(record["outputs"], error, cached, self.log[log_start:], seconds)

    def wait_until_ready(self) -> None:
        for _ in self._polls(_STARTUP_SECONDS):
            with contextlib.suppress(OSError):
                self.get("/queue")
                return

    def _polls(self, timeout: float) -> Iterator[None]:
        deadline = time.monotonic() + timeout
        while self.process.poll() is None:
            if time.monotonic() > deadline:
                raise ServerError(f"ComfyUI took over {timeout} s. Its log:\n{self.log}")
            yield
            time.sleep(_POLL_SECONDS)
        raise ServerError(f"ComfyUI exited with {self.process.returncode}. Its log:\n{self.log}")


@contextlib.contextmanager
def start_server(
    base_dir: Path,
    *,
    pack_name: str | None = "glyph-encoder",
    flags: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """Serve `base_dir`, with the pack linked as `custom_nodes/<pack_name>` unless that is None."""
    base_dir = base_dir.absolute()
    custom_nodes = base_dir / "custom_nodes"
    custom_nodes.mkdir(parents=True, exist_ok=True)
    if pack_name is not None and not (custom_nodes / pack_name).exists():
        link_pack(custom_nodes, pack_name)
    port = _free_port()
    command = [sys.executable, "-B", "-u", "-X", "utf8", str(comfyui_dir() / "main.py")]
    command += ["--listen", "127.0.0.1", "--port", str(port), *host_flags(base_dir), *flags]
    command += ["--front-end-root", str(pinned_frontend())]
    # Without PYTHONPATH the pack is found as a user's is, under its folder's name alone.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with tempfile.NamedTemporaryFile(
        dir=base_dir, prefix="server-", suffix=".log", delete=False
    ) as log:
        process = subprocess.Popen(
            command,
            cwd=base_dir,
            env={**variables, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    try:
        server = Server(f"http://127.0.0.1:{port}", base_dir, process, Path(log.name))
        server.wait_until_ready()
        yield server
    finally:
        process.kill()
        process.wait()


def model_folder_flags(base_dir: Path, folders: Iterable[Path]) -> list[str]:
    """Flags that show a server models where they lie, without a link or a copy."""
    listed = "\n".join(str(folder.absolute()) for folder in folders)
    config = {"extra": dict.fromkeys(("text_encoders", "diffusion_models"), listed)}
    path = base_dir / "model_paths.yaml"  # JSON is YAML
    path.write_text(json.dumps(config, ensure_ascii=False), encoding="utf-8")
    return ["--extra-model-paths-config", str(path)]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
