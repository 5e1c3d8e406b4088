"""The command on a real Ray, which it starts for itself on loopback."""

import importlib.util
import ipaddress
import os
import sys
import tempfile
import time
from contextlib import suppress

import psutil
import pytest

from glyph_encoder import GlyphEncoderError
from glyph_encoder.corpus import ConditioningDataset
from glyph_encoder.corpus.cluster import MAX_ATTEMPTS, counted_attempt, share_resources

PROMPTS = [f"Poster {n}" + " very" * (n % 9) + f' saying "{n}"' * (n % 2) for n in range(160)]

# Python runs this in each of Ray's processes. It notes every host that one of them asks for, which
# a look at open sockets could miss, and lets none through but loopback.
GUARD = """
import os, sys

def guard(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("localhost", "127.0.0.1", "::1"):
        with open(os.path.join(os.path.dirname(__file__), "hosts.txt"), "a") as hosts:
            print(host, file=hosts)
        raise OSError("only loopback is allowed")

sys.addaudithook(guard)
"""


class Watched:
    """A command, and all the processes and sockets seen under it."""

    def __init__(self, command):
        self.command = command
        self.titles = {}
        self.addresses = set()

    def look(self):
        with suppress(psutil.NoSuchProcess):
            for process in [self.command, *self.command.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    if title := " ".join(process.cmdline()):
                        self.titles[process] = title
        pids = {process.pid for process in self.titles}
        for socket in psutil.net_connections("inet"):
            if socket.pid in pids:
                self.addresses |= {end.ip for end in (socket.laddr, socket.raddr) if end}

    def named(self, text):
        return [process for process, title in self.titles.items() if text in title]

    def survivors(self):
        alive = []
        for process in self.titles:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)


def is_loopback(address):
    return ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
@pytest.mark.skipif(sys.platform != "linux", reason="finds workers by their process titles")
def test_two_workers_give_the_same_folder_on_loopback_though_one_is_killed(
    encode, encode_arguments, tmp_path, out
):
    source = tmp_path / "a.txt"
    source.write_text("\n".join([*PROMPTS, PROMPTS[0]]))
    (tmp_path / "guard").mkdir()
    (tmp_path / "guard/sitecustomize.py").write_text(GUARD)
    arguments = encode_arguments(source, "--ray", "--workers", 2, "--batch-tokens", 40)
    files_at_kill = []

    def step():
        run.look()
        files = len(list(out.glob("conditioning/*.safetensors")))
        busy = run.named("_Worker)).submit")
        if files and busy and len(run.named("ray::MapWorker")) == 2 and not files_at_kill:
            busy[0].kill()
            files_at_kill.append(files)
        return run.command.poll() is not None

    # Not under tmp_path, since the paths of Ray's sockets may have only 107 bytes.
    with tempfile.TemporaryDirectory() as ray_folder:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(tmp_path / "guard"), os.environ["PYTHONPATH"]]),
            "RAY_TMPDIR": ray_folder,
            "RAY_worker_niceness": "0",  # at Ray's 15, workers starve on a busy machine
        }
        command = [sys.executable, "-m", "glyph_encoder", *arguments]
        run = Watched(psutil.Popen(command, cwd=tmp_path, env=environment))
        try:
            wait_for(step, 600)
            wait_for(lambda: not run.survivors(), 60)
            assert not run.survivors()
        finally:
            for process in run.survivors():
                process.kill()

    assert run.command.returncode == 0
    assert files_at_kill[0] < len(PROMPTS)
    assert len(run.named("ray::MapWorker")) == 3  # the two, and the one that Ray restarted
    assert run.addresses
    assert [address for address in run.addresses if not is_loopback(address)] == []
    assert [path.read_text() for path in tmp_path.glob("guard/hosts.txt")] == []
    assert not run.named("dashboard.py")

    alone = tmp_path / "alone"
    assert encode(source, "--out", alone).status == 0
    assert (out / "manifest.jsonl").read_bytes() == (alone / "manifest.jsonl").read_bytes()
    assert {p.relative_to(out) for p in out.rglob("*")} == {
        p.relative_to(alone) for p in alone.rglob("*")
    }
    for item, expected in zip(ConditioningDataset(out), ConditioningDataset(alone), strict=True):
        for stream in ("text", "glyphs") if item["lettering"] else ("text",):
            assert (item[stream] - expected[stream]).norm() <= 0.01 * expected[stream].norm()


def test_a_batch_that_kills_every_worker_ends_the_run(tmp_path):
    tally = tmp_path / "tally"
    for _ in range(2 * MAX_ATTEMPTS):
        with counted_attempt(tally):
            pass
    for _ in range(MAX_ATTEMPTS):
        with suppress(SystemExit), counted_attempt(tally):
            sys.exit()
    with pytest.raises(GlyphEncoderError, match="--batch-tokens"), counted_attempt(tally):
        pass


@pytest.mark.parametrize(
    ("workers", "device", "expected"),
    [(None, "auto", (4, 1, 1)), (None, "cpu", (2, 8, 0)), (3, "cpu", (3, 4, 0))],
)
def test_a_worker_takes_a_gpu_or_a_share_of_a_node(workers, device, expected):
    assert share_resources([{"CPU": 8}, {"CPU": 16, "GPU": 4}], workers, device) == expected


def test_more_workers_than_ray_could_place_are_refused():
    with pytest.raises(GlyphEncoderError, match="1 GPUs for 2 workers"):
        share_resources([{"CPU": 8, "GPU": 1}], 2, "auto")
