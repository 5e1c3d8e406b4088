"""Another program that writes into an encoder file, for tests."""

import os
import threading
import time
from pathlib import Path

from ..text_encoders.files.lease import writer_waits


def start_overwriting(path: Path, count: int = 50_000) -> None:
    """Returns once the file's last bytes are zeros, or the writer is being made to wait."""

    def overwrite() -> None:
        with path.open("r+b") as stream:
            stream.seek(-count, os.SEEK_END)
            stream.write(bytes(count))

    writer = threading.Thread(target=overwrite)
    writer.start()
    while writer.is_alive() and not writer_waits(path):
        time.sleep(0.001)
