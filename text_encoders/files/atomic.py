"""Files that appear whole or not at all."""

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")  # what a killed writer leaves


@contextlib.contextmanager
def writing(path: Path, *, overwrite: bool = True, durable: bool = True) -> Iterator[BinaryIO]:
    """A stream whose content becomes `path` if the block succeeds.

    Raises `FileExistsError` unless `overwrite`. `durable` waits for the disk.
    """
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        if overwrite:
            partial.replace(path)
        else:
            _publish_new(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _publish_new(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)  # Unlike a rename, this fails if another writer came first.
    except FileExistsError:
        raise
    except OSError:
        # exFAT and some network drives have no hard links: claim the name, then fill it.
        path.touch(exist_ok=False)
        try:
            partial.replace(path)
        except OSError:
            path.unlink()
            raise
