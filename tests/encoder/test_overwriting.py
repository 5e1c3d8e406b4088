"""`cp` over an encoder file in the middle of an encode. A bus error would end the child alone."""

import subprocess
import sys

import pytest

from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders.families import QWEN3_4B

ENCODE_UNTIL_STOPPED = """
import subprocess, sys, threading
import glyph_encoder as ge

path, other = sys.argv[1:]
def load():
    return ge.TextEncoder.load(path, target="z_image", precision="exact", device="cpu")

encoder = load()
encoder.encode(["a cat"])
copying = threading.Timer(0.2, subprocess.run, [["cp", other, path]])
copying.start()
try:
    for number in range(200):
        encoder.encode([f"{number} " + "a red kite " * 600])
except ge.GlyphEncoderError as error:
    print(error)
copying.join()
print("Encoded again:", load().encode(["a cat"])[0].text.isfinite().all().item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has leases.")
def test_cp_during_an_encode_gives_an_error_and_the_process_lives(tmp_path):
    size = standins.narrow(QWEN3_4B)
    path = standins.write_qwen(tmp_path / "qwen.safetensors", size, "fp32")
    other = standins.write_qwen(tmp_path / "other.safetensors", size, "bf16", seed=1)
    command = [sys.executable, "-c", ENCODE_UNTIL_STOPPED, path, other]
    child = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=tmp_path)
    assert child.returncode == 0, child.stderr
    assert child.stdout.startswith("qwen.safetensors ") and "Reload the encoder" in child.stdout
    assert child.stdout.endswith("Encoded again: True\n")
    assert path.read_bytes() == other.read_bytes()
