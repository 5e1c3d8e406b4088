"""What tells one version of a file from another, short of reading all of it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import UnusableFile, WeightFileError
from .lease import leased, writer_waits

_HEAD_BYTES = 256 * 1024  # the published headers take about 90 kB
_SAMPLES, _SAMPLE_BYTES = 16, 4096


@dataclass(frozen=True)
class Stamp:
    """What the file system said about a file when it was opened."""

    path: Path
    size: int
    # Inode, modification time and change time. Copying tools can restore only the second.
    version: tuple[int, int, int]
    sample: bytes = field(default=b"", compare=False, repr=False)
    """A digest of the header and of some values, if the stamp is `sampled`."""
    _harmless: set[int] = field(default_factory=set, init=False, compare=False, repr=False)

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        facts = path.stat()
        return cls(path, facts.st_size, (facts.st_ino, facts.st_mtime_ns, facts.st_ctime_ns))

    def sampled(self) -> "Stamp":
        with self.path.open("rb") as stream:
            digest = hashlib.sha256(stream.read(_HEAD_BYTES))
            for sample in range(1, _SAMPLES + 1):
                stream.seek(max(0, self.size * sample // _SAMPLES - _SAMPLE_BYTES))
                digest.update(stream.read(_SAMPLE_BYTES))
        return replace(self, sample=digest.digest())

    def change(self, strict: bool = True) -> str | None:
        """What has happened to the file since, if anything. If `strict`, even `chmod` counts."""
        if writer_waits(self.path):
            return "was opened for writing by another program"
        try:
            now = Stamp.of(self.path)
            is_same = now == self or (not strict and self._has_the_content_of(now))
        except OSError:
            return "was moved or deleted"
        return None if is_same else "changed on disk"

    def check_unchanged(self) -> None:
        if event := self.change(strict=False):
            raise WeightFileError(
                f"{self.path.name} {event} after it was loaded. Reload the encoder: in ComfyUI, "
                "run the workflow again."
            )

    def _has_the_content_of(self, now: "Stamp") -> bool:
        """`chmod` and a new link move only the change time. So can `cp -p`, hence the samples."""
        if (now.size, now.version[:2]) != (self.size, self.version[:2]):
            return False
        if now.version[2] not in self._harmless and now.sampled().sample == self.sample:
            self._harmless.add(now.version[2])
        return now.version[2] in self._harmless


@contextmanager
def unchanged(stamps: Sequence[Stamp]) -> Iterator[None]:
    """Keep writers waiting while mapped files are read, and check the files before and after."""
    with ExitStack() as stack:
        for stamp in stamps:
            stack.enter_context(leased(stamp.path))
            stamp.check_unchanged()
        yield
        for stamp in stamps:
            stamp.check_unchanged()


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
    """A digest that changes with the files, from their sampled stamps."""
    facts = [(stamp.size, stamp.version, stamp.sample) for stamp in stamps]
    return hashlib.sha256(repr((label, facts)).encode()).hexdigest()
