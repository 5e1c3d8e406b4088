"""How the decoder's memory grows with its rows, on a model so narrow that weights do not count."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from ..devtools import standins
from ..text_encoders.engine.decoder import DecoderEngine
from ..text_encoders.engine.host import Host
from ..text_encoders.engine.request import Request
from ..text_encoders.families import Taps
from ..text_encoders.models.decoder import Decoder
from ..text_encoders.options import Options
from ..text_encoders.weights import open_encoders
from .files import Files
from .measuring import Peak, in_own_process, private_bytes
from .rows import Row

_SIZE = standins.QwenSize(width=256, blocks=2, heads=1, kv_heads=1, feed_forward=512)
_LENGTHS = (2_000, 8_000, 65_536)  # the last is a long MiniMax H3 video
_SLACK = 1.25  # over linear growth


def rows(files: Files, runs: int) -> Iterator[Row]:
    path = files.kept("narrow.safetensors", lambda path: standins.write_qwen(path, _SIZE))
    peaks = {length: in_own_process(partial(_peak, path, length)) for length in _LENGTHS}
    for (few, small), (many, large) in itertools.pairwise(peaks.items()):
        case, against = f"Working memory at {many:,} tokens", f"{few:,}, {small / 1e6:.0f} MB"
        ratio, limit = large / small, _SLACK * many / few
        result, goal = f"{ratio:.1f}×", f"≤ {limit:.3g}×"
        yield Row(case, f"{large / 1e6:.0f} MB", against, result, goal, ratio <= limit)


def _peak(path: Path, length: int) -> int:
    decoder = Decoder(open_encoders([path], "qwen_image")[0])
    engine = DecoderEngine(decoder, "balanced", path.parent)
    encode = partial(
        engine.encode,
        taps=Taps((_SIZE.blocks,)),
        host=Host(Options("", "", "balanced", "cpu"), None),
    )
    encode([Request([0] * 64)])  # compiles the kernels
    with Peak(partial(private_bytes, psutil.Process())) as peak:
        encode([Request(range(1, 1 + length))])
    return peak.rise
