"""Say what a good file is."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import UnusableFile, WeightFileError
from ..families import FAMILIES, GLYPH_BYT5, QWEN25_VL
from .for_host import EncoderFile, open_for_host
from .gguf_towers import towers_in
from .loading import AnyPath, EncoderWeights, choose_pair, find_encoders, load, read_first
from .other_models import HOST_ENCODERS, LTX_PROJECTION
from .problems import OldCheckpoint, OtherModel, refusal, refusing
from .projectors import projector_width
from .recognition import Recognised, targets_for, titles_of
from .stored import StoredTensor
from .vision import load_projector, open_tower

_ENCODER_BLOCK = re.compile(
    r"^(model\.|language_model\.|encoder\.)*(layers|block)\.0\.(self_attn|linear_attn|layer)\."
)


def describe(path: AnyPath) -> str:
    """A few lines on what a file or folder holds. A bad one raises the loader's own error."""
    with refusing():
        try:
            encoders = find_encoders(path, None, mmap=True)
        except OldCheckpoint:
            if lines := _lines_for_host(open_for_host(Path(path))):
                return "\n".join(lines)
            raise
        except OtherModel:
            contents = read_first(path, mmap=True)
            if towers := towers_in(contents):
                file = EncoderFile.holding(contents, towers, "a projector")
                tensors = list(map(file.read, file.weights))
                file.check_read(lambda _: None)
                return (
                    f"{contents.name} is a vision projector (mmproj) for Qwen3.5 or Gemma.\n"
                    f"  Stored as: {_storage(tensors)}\n"
                    "  Keep it beside its encoder. It is not chosen in the loader."
                )
            widths = {each: projector_width(contents, each) for each in FAMILIES}
            if (family := next(filter(widths.get, widths), None)) is None:
                if lines := _lines_for_host(open_for_host(Path(path))):
                    return "\n".join(lines)
                raise
            kind = family.title.rpartition("-")[0]
            return (
                f"{contents.name} is a vision projector (mmproj) for a {kind} of width "
                f"{widths[family]}.\n"
                f"  Stored as: {_storage(load_projector(contents, family).tensors.values())}\n"
                "  Keep it beside the Qwen file. It is not chosen in the loader."
            )
        lines = [line for encoder in encoders for line in _lines(encoder)]
    if [encoder.family for encoder in encoders] == [GLYPH_BYT5]:
        lines.append(f"  Use it with {QWEN25_VL.title}: {QWEN25_VL.link}")
    return "\n".join(lines)


def pair_conflict(first: AnyPath, second: AnyPath) -> str | None:
    """Why two paths that are each good cannot be loaded together."""
    try:
        sources = [find_encoders(path, None, mmap=True) for path in (first, second)]
    except UnusableFile:
        return None  # a projector takes no slot, and `describe` explains everything else
    try:
        choose_pair(sources)
    except UnusableFile as problem:
        return str(refusal(problem, found={each.family for source in sources for each in source}))
    return None


def _lines(encoder: Recognised) -> Iterator[str]:
    weights, size = load(encoder, mmap=True), encoder.size
    yield f"{weights.name} holds {titles_of(encoder.fits)}."
    yield f"  Size: {size['blocks']} blocks of width {size['width']}, {size['vocabulary']:,} tokens"
    yield f"  Stored as: {_storage(weights.tensors.values())}"
    if any(stored.host_state for stored in weights.tensors.values()):
        yield "  Works only inside ComfyUI, whose own operations dequantise this format."
    if weights.family.tower:
        yield f"  Images: {_image_support(weights)}"
    if targets := targets_for(encoder.fits):
        yield f"  Targets: {', '.join(targets)}"
    for notice in weights.notices:
        yield f"  Notice: {notice}"


def _lines_for_host(file: EncoderFile) -> list[str]:
    """Of an encoder that only ComfyUI builds, and none for a file that is no encoder."""
    projection = [key for key in file.weights if key.startswith("text_embedding_projection.")]
    if file.known or file.title in HOST_ENCODERS or any(map(_ENCODER_BLOCK.match, file.weights)):
        title, keys = file.title, list(file.weights)
    elif projection:  # in a checkpoint, of which nothing else is read
        title, keys = LTX_PROJECTION, projection
    else:
        return []
    file.check_tokenizer()
    tensors = list(file.known.tensors.values() if file.known else map(file.read, keys))
    notices = [*file.check_read(lambda _: None), *(file.known.notices if file.known else ())]
    return [
        f"{file.name} holds {title}.",
        f"  Stored as: {_storage(tensors)}",
        "  Load it in ComfyUI, with the Glyph loader and the type that your model needs.",
        *(f"  Notice: {notice}" for notice in notices),
    ]


def _storage(tensors: Iterable[StoredTensor]) -> str:
    sizes: Counter[str] = Counter()
    for stored in tensors:
        sizes[stored.storage] += stored.data.nbytes
    return ", ".join(f"{name} ({_amount(size)})" for name, size in sizes.most_common())


def _amount(size: int) -> str:
    if size >= 10**9:
        return f"{size / 10**9:.1f} GB"
    return f"{size / 10**6:.0f} MB" if size >= 10**6 else f"{size / 10**3:.0f} kB"


def _image_support(qwen: EncoderWeights) -> str:
    try:
        tower = open_tower(qwen)
    except WeightFileError as error:
        return f"no, text only. {str(error).splitlines()[0]}"
    return "yes" if tower.stamps == qwen.stamps else f"yes, through the projector {tower.name}"
