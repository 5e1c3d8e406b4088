"""Make other programs wait before they write to a file that is being read through a mapping.

`cp` truncates its target, and touching a mapped page past the end kills the process. Linux has
read leases to prevent that. Windows needs none, since it refuses to truncate a mapped file.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from threading import Lock

if sys.platform == "linux":
    import fcntl

_held: dict[int, Path] = {}  # by file descriptor
_lock = Lock()


@contextmanager
def leased(path: Path) -> Iterator[None]:
    """A writer waits until the block ends, or for 45 s (the kernel's `lease-break-time`).

    The block runs without a lease if the kernel grants none: for another user's file, one that is
    already open for writing, and on some network file systems.
    """
    with ExitStack() as stack:
        if sys.platform == "linux":
            with suppress(OSError):
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                # A writer is announced by SIGIO, which kills. SIGURG is ignored by default.
                fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                stack.callback(_release, descriptor)
                with _lock:
                    _held[descriptor] = path
        yield


def writer_waits(path: Path) -> bool:
    """Whether a program has asked to write to the file since a lease on it was taken."""
    if sys.platform != "linux":
        return False
    with _lock:
        ours = (descriptor for descriptor, each in _held.items() if each == path)
        return any(fcntl.fcntl(each, fcntl.F_GETLEASE) != fcntl.F_RDLCK for each in ours)


def _forget_all() -> None:
    """The leases are the parent's, which ends them whenever it likes."""
    global _lock
    _lock = Lock()
    _held.clear()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_forget_all)


def _release(descriptor: int) -> None:
    with _lock:
        _held.pop(descriptor, None)
    if sys.platform == "linux":
        with suppress(OSError):  # the kernel may have taken it back
            # Closing is not enough while a forked child has the descriptor too.
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
