"""Times Glyph Encoder beside ComfyUI's encoder and other peers, and prints a table."""

import argparse
import io
import os
import platform
import sys
from pathlib import Path

import psutil
import torch

from ..devtools.locations import cache_folder, comfyui_dir
from ..text_encoders.cpu import compiled
from . import cases, jobs
from .files import Files
from .rows import HEADER, draw

GROUPS = {**jobs.PARTS, **cases.GROUPS}


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", line_buffering=True)
    parser = argparse.ArgumentParser(prog="python devtools/run.py benchmark", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"jobs, {', '.join(GROUPS)} (default: all)")
    parser.add_argument("--runs", type=int, default=5, help="the best of this many counts")
    parser.add_argument("--chart", type=Path, metavar="PNG", help="also draw the speed-ups")
    parser.add_argument(
        "--folder",
        type=Path,
        default=cache_folder() / "stand-ins",
        help="where the stand-ins are kept, about 130 GB for all groups (default: %(default)s)",
    )
    parser.add_argument(
        "--tidy", action="store_true", help="delete each group's stand-ins, so that 60 GB will do"
    )
    arguments = parser.parse_args()
    chosen = [name for name in GROUPS if {name, name.partition(".")[0]} & set(arguments.groups)]
    if unknown := set(arguments.groups) - {*GROUPS, "jobs"}:
        parser.error(f"unknown group {', '.join(unknown)}; choose from {', '.join(GROUPS)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")

    os.environ.pop("GLYPH_ENCODER_CACHE_DIR", None)  # the user's own cache stays as it is
    print(_machine(), HEADER, sep="\n\n")
    rows, files = [], Files(arguments.folder.absolute())
    for group in chosen or GROUPS:
        for row in GROUPS[group](files, arguments.runs):
            print(row)
            rows.append(row)
        if arguments.tidy:
            files.tidy()
    if arguments.chart and any(row.speed_up for row in rows):
        draw(rows, arguments.chart)
    return 1 if any(row.met is False for row in rows) else 0


def _machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    obstacle = compiled.why_not()
    kernels = f"no compiled kernels ({obstacle})" if obstacle else "compiled kernels"
    return (
        f"{platform.system()} {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{gpu}, torch {torch.__version__}, {kernels}, {comfyui_dir().name}"
    )


if __name__ == "__main__":
    sys.exit(main())
