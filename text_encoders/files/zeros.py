"""Find long runs of zero bytes in a file without reading all of it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path

_PROBES = 512  # each is a seek, which takes up to 10 ms on a hard disk
_PROBE_BYTES = 512
_PAGE = 4096
_ALWAYS_LONG = 2 * 1024**2
_FARTHEST = 512 * 1024**2  # how far a run is followed in each direction


def zero_runs(path: Path, size: int) -> Iterator[range]:
    """Every run of 0.2% of the file, one at its end, and shorter ones that are holes on disk."""
    stride = max(size // _PROBES, _PAGE // 2)
    shortest = min(max(stride, _PAGE), _ALWAYS_LONG)
    with FileIO(path) as stream:
        end = 0
        for place in sorted({*range(0, size, stride), max(size - _PAGE, 0), *_holes(stream, size)}):
            stream.seek(place)
            if place < end or any(stream.read(_PROBE_BYTES)):
                continue
            start = place - _zeros_from(stream, place, min(place, _FARTHEST), backwards=True)
            end = place + _zeros_from(stream, place, min(size - place, _FARTHEST))
            if end - start >= (_PAGE if end == size else shortest):
                yield range(start, end)


def _holes(stream: FileIO, size: int) -> Iterator[int]:
    """Where the parts start that were never written, if the file system tells."""
    place = 0
    with suppress(AttributeError, OSError):  # Windows has no such seek, and a last hole ends it
        for _ in range(_PROBES):
            if (place := stream.seek(place, os.SEEK_HOLE)) >= size:
                return
            yield place
            place = stream.seek(place, os.SEEK_DATA)


def _zeros_from(stream: FileIO, place: int, most: int, backwards: bool = False) -> int:
    count = 0
    while count < most:
        length = min(max(count, _PAGE), _ALWAYS_LONG, most - count)
        stream.seek(place - count - length if backwards else place + count)
        if (chunk := stream.read(length)) != bytes(length):
            return (
                count + len(chunk) - len(chunk.rstrip(b"\0") if backwards else chunk.lstrip(b"\0"))
            )
        count += length
    return count
