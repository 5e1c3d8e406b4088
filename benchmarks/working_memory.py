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

_SIZE = standins.QwenSize(width=256, blocks=2, heads=2, kv_heads=1, feed_forward=512)
_LENGTHS = (2_000, 8_000, 32_000, 128_000)  # only MiniMax H3's pictures reach the last two


def rows(files: Files, runs: int) -> Iterator[Row]:
    path = files.kept("narrow.safetensors", lambda path: standins.write_qwen(path, _SIZE))
    peaks = {length: in_own_process(partial(_peak, path, length)) for length in _LENGTHS}
    for (few, small), (many, large) in itertools.pairwise(peaks.items()):
        case, against = f"Working memory at {many:,} tokens", f"{few:,}, {small / 1e6:.0f} MB"
        ratio = large / small
        yield Row(case, f"{large / 1e6:.0f} MB", against, f"{ratio:.1f}×", "≤ 5×", ratio <= 5)


def _peak(path: Path, length: int) -> int:
    decoder = Decoder(open_encoders([path], "qwen_image")[0])
    engine = DecoderEngine(decoder, "balanced", None, path.parent)
    encode = partial(
        engine.encode,
        taps=Taps((_SIZE.blocks,)),
        host=Host(Options("", "", "balanced", "cpu"), None),
    )
    encode([Request([0] * 64)])  # compiles the kernels
    with Peak(partial(private_bytes, psutil.Process())) as peak:
        encode([Request(range(1, 1 + length))])
    return peak.rise
