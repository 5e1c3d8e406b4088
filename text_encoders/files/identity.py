"""What tells one version of a file from another, short of reading all of it."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..errors import UnusableFile, WeightFileError

_HEAD_BYTES = 256 * 1024  # the published headers take about 90 kB
_SAMPLES, _SAMPLE_BYTES = 8, 4096


@dataclass(frozen=True)
class Stamp:
    """What the file system said about a file when it was opened."""

    path: Path
    size: int
    # Inode, modification time and change time. Copying tools can restore only the second.
    version: tuple[int, int, int]

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        facts = path.stat()
        return cls(path, facts.st_size, (facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns))

    def change(self) -> str | None:
        """What has happened to the file since, if anything."""
        try:
            return None if Stamp.of(self.path) == self else "changed on disk"
        except OSError:
            return "was moved or deleted"

    def check_unchanged(self) -> None:
        if event := self.change():
            raise WeightFileError(
                f"{self.path.name} {event} after it was loaded. Reload the encoder: in ComfyUI, "
                "run the workflow again."
            )


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Explain the operating system's errors."""
    try:
        yield
    except FileNotFoundError as error:
        state = "is a link whose target is missing" if path.is_symlink() else "does not exist"
        raise UnusableFile(f"{path} {state}.") from error
    except OSError as error:
        raise UnusableFile(f"{path} cannot be read: {error.strerror or error}.") from error


def identify(label: str, stamps: Iterable[Stamp]) -> str:
    """A digest that changes with the files, from their stamps, headers and a few samples."""
    digest = hashlib.sha256(label.encode())
    for stamp in stamps:
        digest.update(repr((stamp.size, stamp.version)).encode())
        with reading(stamp.path), stamp.path.open("rb") as stream:
            digest.update(stream.read(_HEAD_BYTES))
            for sample in range(1, _SAMPLES + 1):
                stream.seek(max(0, stamp.size * sample // _SAMPLES - _SAMPLE_BYTES))
                digest.update(stream.read(_SAMPLE_BYTES))
    return digest.hexdigest()
