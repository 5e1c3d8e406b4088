import subprocess
import sys

from glyph_encoder.devtools.links import ROOT
from glyph_encoder.devtools.tasks import Check, run_checks


def exiting_with(status):
    return Check(f"status {status}", [sys.executable, "-c", f"print('said'); exit({status})"])


def test_one_failed_check_fails_the_run_and_the_others_still_run(capfd):
    assert run_checks([exiting_with(0)]) == 0
    assert run_checks([exiting_with(1), exiting_with(5), exiting_with(0)]) == 1
    output = capfd.readouterr().out
    assert output.count("said") == 4
    assert output.count("FAILED") == 2


def test_the_bootstrap_needs_no_installed_package(tmp_path):
    command = [sys.executable, "-I", "-S", ROOT / "devtools" / "run.py", "--help"]
    assert "COMFYUI_DIR" in subprocess.check_output(command, cwd=tmp_path, text=True)
