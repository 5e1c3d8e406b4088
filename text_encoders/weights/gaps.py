"""Notice a download that reserved the whole file and never filled it."""

from collections.abc import Iterator, Mapping, Sequence

from ..errors import UnusableFile
from ..families import Family
from ..files.identity import Stamp, reading
from ..files.zeros import zero_runs
from .contents import Listing
from .quantisation import Weight

_SLACK = 3  # zero bytes in the values beside a run, which seem to be part of it
_SHORTEST_ROW = 128  # bytes. Too many gaps would line up with shorter rows by chance
_FEWEST_COLUMNS = 8  # bytes, for the same reason
_UNUSED_SHARE = 1 / 64  # of a table. Qwen's unused tokens take 0.3%, and may round to zero


def check_filled(
    stamps: Sequence[Stamp], weights: Mapping[str, Weight], family: Family | None = None
) -> None:
    """Refuse a file in which these weights have zeros that no model would have."""
    for stamp in stamps:
        with reading(stamp.path):
            for run in zero_runs(stamp.path, stamp.size):
                touched = [
                    (key, entry)
                    for key, entry in _entries(weights)
                    if entry.path == stamp.path and _covers(run, entry)
                ]
                if touched and _is_gap(run, touched, stamp.size):
                    raise UnusableFile(
                        f"{stamp.path.name} is an incomplete download: it has the right length, "
                        f"but only zeros from byte {run.start:,} to {run.stop:,}, where "
                        f"{touched[0][0]} belongs. Let the download finish, or download it again.",
                        family,
                    )


def _entries(weights: Mapping[str, Weight]) -> Iterator[tuple[str, Listing]]:
    for key, weight in weights.items():
        yield key, weight.entry
        yield from ((f"the scale of {key}", scale) for scale in weight.scales.values())


def _covers(run: range, entry: Listing) -> bool:
    return len(_overlap(run, entry)) > min(_SLACK, len(entry.span) - 1)


def _overlap(run: range, entry: Listing) -> range:
    return range(max(run.start, entry.span.start), min(run.stop, entry.span.stop))


def _is_gap(run: range, touched: Sequence[tuple[str, Listing]], file_size: int) -> bool:
    """Pruning zeros whole tensors, rows or columns. A download knows nothing of any of them."""
    [(_, first), *others] = touched
    unused = first.span[-int(len(first.span) * _UNUSED_SHARE) :]
    is_unused = not others and len(first.shape) == 2 and _overlap(run, first).start in unused
    if run.stop == file_size:  # where a download stops, whatever lies there
        if (not is_unused and len(_overlap(run, first)) < len(first.span)) or others:
            return True
    elif is_unused and run.stop <= first.span.stop + _SLACK:
        return False  # these tokens' values may round to zero, or not
    for _, entry in touched:
        zeros = _overlap(run, entry)
        if not (_is_edge(zeros.start, entry, 1) and _is_edge(zeros.stop, entry, -1)):
            return True
    return False


def _is_edge(place: int, entry: Listing, inwards: int) -> bool:
    """Whether a model's own zeros may begin (1) or end (-1) at this byte of the file."""
    span = entry.span
    row = len(span) // entry.shape[0] if len(entry.shape) > 1 else len(span)
    row = row if row >= _SHORTEST_ROW else len(span)
    if (rest := (span.start - place) * inwards % row) <= _SLACK:
        return True
    # Pruned columns adjoin the rows. Then the next row outwards has them too.
    neighbour = min(place, place + rest * inwards) - row * inwards + _SLACK * (inwards > 0)
    if neighbour not in span or rest - _SLACK < _FEWEST_COLUMNS or entry.path is None:
        return False
    with entry.path.open("rb") as stream:
        stream.seek(neighbour)
        return not any(stream.read(rest - _SLACK))
