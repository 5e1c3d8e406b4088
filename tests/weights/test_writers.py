"""Other programs that touch a file while it is read."""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from glyph_encoder import GlyphEncoderError
from glyph_encoder.text_encoders.weights import open_encoders

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has leases.")


@pytest.fixture
def path(kit, tmp_path):
    return shutil.copy(kit.qwen_file, tmp_path / "qwen.safetensors")


def test_cp_waits_for_the_readers_who_get_an_error(kit, path):
    qwen, _ = open_encoders([path])
    message = "qwen.safetensors was opened for writing by another program"
    with pytest.raises(GlyphEncoderError, match=message), qwen.reading():
        with qwen.reading():  # another reader's end does not end this one's lease
            qwen.check_unchanged()
        writer, deadline = subprocess.Popen(["cp", kit.byt5_file, path]), time.monotonic() + 30
        with pytest.raises(GlyphEncoderError, match=message):
            while time.monotonic() < deadline:
                qwen.check_unchanged()
        with pytest.raises(subprocess.TimeoutExpired):
            writer.wait(0.2)
        kit.assert_values(qwen.tensors, kit.qwen)  # a bus error, had the file been truncated
    assert writer.wait(10) == 0
    assert path.read_bytes() == kit.byt5_file.read_bytes()
    with pytest.raises(GlyphEncoderError, match="changed on disk"), qwen.reading():
        pytest.fail("The new file would have been read.")


@pytest.mark.parametrize(
    "command", ["chmod 400 $0", "chmod +r $0", "ln $0 $0.2", "ln $0 $0.2; rm $0.2", "cp $0 $0.2"]
)
def test_what_leaves_the_content_alone_fails_nothing(kit, path, command):
    qwen, _ = open_encoders([path])
    time.sleep(0.02)  # the file system's clock is coarse
    with qwen.reading():
        subprocess.run(["sh", "-c", command, path], check=True, timeout=10)
        qwen.check_unchanged()
    assert (path.stat().st_ctime_ns != qwen.stamps[0].version[2]) == (command[:2] != "cp")
    with qwen.reading():
        kit.assert_values(qwen.tensors, kit.qwen)


def test_a_file_that_cannot_be_leased_is_read_all_the_same(kit, path):
    """A torrent client keeps its files open for writing."""
    with path.open("r+b"):
        before = len(list(Path("/proc/self/fd").iterdir()))
        qwen, _ = open_encoders([path], mmap=False)
        with qwen.reading():
            kit.assert_values(qwen.tensors, kit.qwen)
        assert len(list(Path("/proc/self/fd").iterdir())) == before
