"""Any Qwen, at any size, for a host that decides by itself what the file is for."""

from dataclasses import replace
from pathlib import Path

from ..architectures import Shapes
from ..errors import UnusableFile, WeightFileError
from ..families import QWEN3_4B, QWEN3VL_4B, QWEN3VL_8B, QWEN25_VL, Family
from .contents import Contents
from .file_sets import file_sets, read_file_set
from .layouts import Layout, find_layouts
from .loading import EncoderWeights, absolute, load
from .other_models import identify_layout, name_stranger
from .recognition import validate
from .sizes import measure

_PICKLES = (".bin", ".ckpt", ".pkl", ".pt", ".pt2", ".pth")  # of which a host may read older kinds


def open_decoder(path: Path, *, mmap: bool = True) -> EncoderWeights | str:
    """Its weights, or else why a sound file holds none that we can run."""
    try:
        contents = read_file_set(file_sets(absolute(path))[0], mmap)
    except UnusableFile as problem:
        if path.suffix.lower() in _PICKLES:
            return str(problem).partition(". ")[0]
        raise WeightFileError(str(problem)) from problem.__cause__
    layouts = list(find_layouts(contents))
    decoders = [each for each in layouts if each.kind == "decoder"]
    if len(decoders) != 1 or (family := _family_of(decoders[0], contents)) is None:
        title = _title(layouts[0], contents) if layouts else name_stranger(contents)
        return f"{contents.name} is {title}"
    try:
        return load(validate(contents, decoders[0], family, (family,)), mmap)
    except UnusableFile as problem:
        raise WeightFileError(str(problem)) from problem.__cause__


def _family_of(layout: Layout, contents: Contents) -> Family | None:
    """With the file's own depth, since only the host knows how much of it will be read."""
    shapes = {key: entry.shape for key, entry in layout.entries.items()}
    fits = identify_layout(layout, contents.gguf_architecture)
    if isinstance(fits, str):
        title, fits = fits, (QWEN25_VL, QWEN3_4B, QWEN3VL_4B, QWEN3VL_8B)
        has_tower = contents.gguf_architecture == "qwen3vl" or any("visual." in k for k in shapes)
        fits = tuple(
            replace(each, title=title)
            for each in fits
            if _has_blocks_of(each, shapes) and (each.tower or not has_tower)
        )
    if not fits:
        return None
    # Stand-ins and new sizes may fit several. Their towers differ in depth.
    family = min(fits, key=lambda each: _tower_misfit(each, shapes))
    architecture, stem = family.architecture, f"{family.architecture.stem}."
    blocks = 1 + max(int(key.split(".")[2]) for key in shapes if key.startswith(stem))
    size = {**measure(architecture, shapes), "blocks": blocks}
    after = QWEN3_4B.architecture.after if "model.norm.weight" in shapes else ()
    return replace(family, architecture=replace(architecture, published=size, after=after))


def _has_blocks_of(family: Family, keys: Shapes) -> bool:
    own = family.architecture.shapes({**family.architecture.published, "blocks": 1})
    first = {k for k in keys if k.startswith("model.layers.0.") and k.endswith(("weight", ".bias"))}
    is_qwen = any(key.endswith(("q_norm.weight", "k_proj.bias")) for key in first)
    return is_qwen and {key for key in first if not key.endswith("scale_weight")} <= own.keys()


def _tower_misfit(family: Family, shapes: Shapes) -> bool:
    tower = family.tower
    return tower is not None and any(
        (f"{tower.stem}.{block}.norm1.weight" in shapes) != (block < tower.published["blocks"])
        for block in range(tower.published["blocks"] + 1)
        if f"{tower.stem}.0.norm1.weight" in shapes
    )


def _title(layout: Layout, contents: Contents) -> str:
    fits = identify_layout(layout, contents.gguf_architecture)
    return fits if isinstance(fits, str) else fits[0].title
