"""Peak memory of `glyph-encoder encode` as its source grows, on a very small stand-in."""

import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from ..corpus import read_manifest
from ..devtools.standins import Byt5Size, QwenSize, write_byt5, write_qwen
from .measuring import private_bytes

COUNTS = (10_000, 100_000)

# Small, so that neither weights nor activations hide a growth of a few bytes a prompt.
_QWEN = QwenSize(width=128, blocks=3, heads=1, kv_heads=1, feed_forward=128)
_BYT5 = Byt5Size(width=1472, blocks=1, heads=6, feed_forward=64)
_LETTERED_EVERY = 100  # lettering makes a file ten times as large
_WORDS = ("red", "old", "quiet", "harbour", "poster", "at", "night", "fox", "in", "snow")
_POLL_SECONDS = 0.02


def measure(work_dir: Path, counts: Iterable[int] = COUNTS) -> dict[int, int]:
    """Number of prompts -> peak private bytes. 100,000 prompts take 1 GB of disk for a while."""
    work_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=work_dir.absolute()) as name:
        folder = Path(name)
        qwen = write_qwen(folder / "qwen.safetensors", _QWEN)
        byt5 = write_byt5(folder / "byt5.safetensors", _BYT5)
        peaks = {}
        for count in counts:
            source, out = _write_prompts(folder / f"{count}.tsv", count), folder / str(count)
            flags = ["--qwen", qwen, "--byt5", byt5, "--out", out, "--device", "cpu"]
            peaks[count] = _peak_of(["encode", str(source), *map(str, flags)], folder)
            written = sum((out / entry["file"]).exists() for entry in read_manifest(out))
            if written != count:
                raise RuntimeError(f"The command wrote {written:,} of {count:,} files.")
        return peaks


def _write_prompts(path: Path, count: int) -> Path:
    """All differ, so that each is encoded."""
    choices = random.Random(0)
    with path.open("w", encoding="utf-8") as stream:
        stream.write("id\tprompt\n")
        for number in range(count):
            words = " ".join(choices.choices(_WORDS, k=choices.randint(1, 8)))
            lettering = "" if number % _LETTERED_EVERY else f' saying "NO {number}"'
            stream.write(f"{number}\t{words} {number:06}{lettering}\n")
    return path


def _peak_of(arguments: list[str], folder: Path) -> int:
    # Not resolved: a checkout is imported through a link that bears the package's name.
    search_path = [str(Path(__file__).absolute().parents[2]), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, search_path))}
    command = [sys.executable, "-m", "glyph_encoder", *arguments]
    log_path = folder / "log.txt"
    peak = 0
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log) as child,
    ):
        process = psutil.Process(child.pid)
        while child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, private_bytes(process))
            time.sleep(_POLL_SECONDS)
    if child.returncode:
        raise RuntimeError(f"The command failed:\n{log_path.read_text('utf-8')[-2000:]}")
    return peak
