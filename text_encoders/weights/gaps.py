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
_UNUSED_SHARE = 1 / 64  # of a table. Qwen's unused tokens take 0.3%, and may round to zero


def check_filled(
    stamps: Sequence[Stamp], weights: Mapping[str, Weight], family: Family | None = None
) -> None:
    """Refuse a file in which these weights have zeros that no model would have."""
    for stamp in stamps:
        with reading(stamp.path):
            for run in zero_runs(stamp.path, stamp.size):
                for key, entry in _entries(weights):
                    if entry.path == stamp.path and _is_gap(run, key, entry, stamp.size):
                        raise UnusableFile(
                            f"{stamp.path.name} is an incomplete download: it has the right "
                            f"length, but only zeros from byte {run.start:,} to {run.stop:,}, "
                            f"where {key} belongs. Let the download finish, or download it again.",
                            family,
                        )


def _entries(weights: Mapping[str, Weight]) -> Iterator[tuple[str, Listing]]:
    for key, weight in weights.items():
        yield key, weight.entry
        yield from ((f"the scale of {key}", scale) for scale in weight.scales.values())


def _is_gap(run: range, key: str, entry: Listing, file_size: int) -> bool:
    """Pruning leaves whole matrices or whole rows of zeros. A download knows nothing of either."""
    span = entry.span
    covered = len(range(max(run.start, span.start), min(run.stop, span.stop)))
    if not covered or covered <= _SLACK < len(span):
        return False
    if covered == len(span):
        return len(entry.shape) < 2 and not key.endswith(".bias")
    if len(run) > covered + _SLACK or len(entry.shape) < 2:
        return True
    if covered < _UNUSED_SHARE * len(span):
        return False
    if (row := len(span) // entry.shape[0]) < _SHORTEST_ROW:
        return True
    overhang = max((span.start - run.start) % row, (run.stop - span.start) % row)
    return overhang > _SLACK or run.stop == file_size
