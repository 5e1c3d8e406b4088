"""What `make test`, `make demo` and `make benchmark` do. Uses the standard library alone."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

from . import bootstrap
from .links import ROOT, link_pack
from .locations import OLDEST_FRONTEND, cache_folder

USAGE = """usage: python devtools/run.py TASK [ARGS]

  test        ruff, mypy, import-linter, ESLint and the tests; ARGS are pytest options
  demo        run a workflow in a real ComfyUI; see `demo --help`
  benchmark   measure speed and memory; see `benchmark --help`
  bits        print a digest of the output for each storage and precision
  labels      copy the nodes' tooltips into locales/en and the help pages
  messages    list the messages that lack Chinese
  workflows   check the setting and the switch on every official workflow
  setup       only prepare the environment, as each of the others does first

Set COMFYUI_DIR to use your own ComfyUI, which is left unchanged."""

_MODULES = {
    "demo": "glyph_encoder.devtools.demo",
    "benchmark": "glyph_encoder.benchmarks",
    "bits": "glyph_encoder.devtools.bits",
    "labels": "glyph_encoder.devtools.labels",
    "messages": "glyph_encoder.devtools.messages",
    "workflows": "glyph_encoder.devtools.official_workflows",
}
_PAGE = "tests/host/page"
_PARALLEL_CHECKS = 3  # on two cores, since the tests of servers, the page and Ray often wait
_NO_TEST_SELECTED = 5  # An exit status of pytest.


@dataclass(frozen=True)
class Check:
    title: str
    command: Sequence[str | Path]
    variables: Mapping[str, str] = field(default_factory=dict)
    folder: Path = ROOT
    passing: tuple[int, ...] = (0,)


def main(argv: Sequence[str]) -> int:
    task, *arguments = argv or ["--help"]
    if task not in ("test", "setup", *_MODULES):
        print(USAGE)
        return 0 if task in ("-h", "--help") else 2
    try:
        python, host = bootstrap.prepare()
        if task in _MODULES:
            return _run_module(python, _MODULES[task], arguments, host)
        bootstrap.ensure_chromium()
        eslint = Check("eslint", [*bootstrap.ensure_eslint(), "web"])
        if task == "setup":
            print(f"Python: {python}", f"ComfyUI: {host}", sep="\n")
            return 0
        with tempfile.TemporaryDirectory(prefix="glyph-link-") as folder:
            return run_checks([eslint, *_checks(python, host, link_pack(Path(folder)), arguments)])
    except KeyboardInterrupt:
        return 130


def _run_module(python: Path, module: str, arguments: Sequence[str], host: Path) -> int:
    with tempfile.TemporaryDirectory(prefix="glyph-link-") as folder:
        link_pack(Path(folder))
        variables = {"PYTHONPATH": folder, "COMFYUI_DIR": str(host), "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.call([python, "-m", module, *arguments], env={**os.environ, **variables})


def _checks(python: Path, host: Path, link: Path, options: Sequence[str]) -> list[Check]:
    mypy = [str(python), "-m", "mypy", "--config-file", str(ROOT / "pyproject.toml")]
    mypy += ["--cache-dir", str(cache_folder() / "mypy")]
    imports = [
        str(python.with_stem("lint-imports")),
        "--no-cache",
        "--no-logo",
        str(ROOT / "pyproject.toml"),
    ]
    # Its own script, because `python -m pytest` would put our `nodes` on the path.
    pytest = [str(python.with_stem("pytest")), "-q", "-ra", "-p", "no:cacheprovider", *options]
    passing = (0, _NO_TEST_SELECTED) if options else (0,)
    checks = [
        Check("ruff check", [python, "-m", "ruff", "check"]),
        Check("ruff format", [python, "-m", "ruff", "format", "--check"]),
        # Through a link, because mypy takes the package's name from its folder.
        Check("mypy", [*mypy, link.name], folder=link.parent),
        Check("imports", imports, folder=link.parent),
    ]

    def tests(title: str, paths: Sequence[str], **more: str) -> Check:
        return Check(title, [*pytest, *paths], {"COMFYUI_DIR": str(host), **more}, passing=passing)

    others = ["tests", *(f"--ignore=tests/{name}" for name in ("host", "encoder", "corpus"))]
    adapter = "tests/host/adapter"
    # The longest come first, so that the processes end together.
    return [
        *checks,
        tests("tests of the encoder", ["tests/encoder"]),
        tests("tests of the adapter", [adapter]),
        tests("tests of the page", [_PAGE]),
        tests("tests of the nodes", ["tests/host", f"--ignore={adapter}", f"--ignore={_PAGE}"]),
        tests("tests of collections", ["tests/corpus"]),
        tests("other tests", others),
        tests(
            f"tests of frontend {OLDEST_FRONTEND}",
            [_PAGE, "-m", "oldest_frontend"],
            COMFYUI_FRONTEND=OLDEST_FRONTEND,
        ),
    ]


def run_checks(checks: Sequence[Check]) -> int:
    """Run them side by side, printing each one's output whole as it ends, then a summary."""
    print(f"==> Running {', '.join(check.title for check in checks)}", flush=True)
    summary, failures = [], 0
    pool = ThreadPoolExecutor(_PARALLEL_CHECKS)
    try:
        running = {pool.submit(_run, check): check for check in checks}
        for future in as_completed(running):
            check, (status, output, seconds) = running[future], future.result()
            print(f"\n==> {check.title} ({seconds:.0f} s)", flush=True)
            sys.stdout.buffer.write(output)
            sys.stdout.buffer.flush()
            passed = status in check.passing
            failures += not passed
            summary.append(f"{'ok    ' if passed else 'FAILED'}  {check.title}")
    finally:
        pool.shutdown(cancel_futures=True)
    print("", *summary, sep="\n")
    return 1 if failures else 0


def _run(check: Check) -> tuple[int, bytes, float]:
    # Torch would take every core in each process, and their threads would wait on each other.
    threads = max(1, (os.cpu_count() or 1) // _PARALLEL_CHECKS)
    variables = {"OMP_NUM_THREADS": str(threads), **os.environ, **check.variables}
    start = time.monotonic()
    # A file, not a pipe: a server that outlived a crashed test would hold a pipe open for ever.
    with tempfile.TemporaryFile() as output:
        status = subprocess.call(
            check.command,
            cwd=check.folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        output.seek(0)
        return status, output.read(), time.monotonic() - start
