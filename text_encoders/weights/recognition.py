"""Decide which encoders a file holds, and that nothing they need is missing or misshapen."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ..architectures import Architecture, Size
from ..errors import UnsupportedFormat, UnusableFile
from ..families import GLYPH_BYT5, Family
from ..prompt import TARGETS, Target
from . import sizes
from .contents import Contents
from .layouts import Kind, Layout, find_layouts
from .other_models import holds_diffusion_model, identify_layout, name_stranger
from .problems import USE_ANOTHER, OtherModel
from .quantisation import Weight, join_weights
from .stored import FP8_FORMATS
from .strays import stray_fault


@dataclass(frozen=True)
class Recognised:
    """A complete encoder whose values are still unread."""

    family: Family
    fits: tuple[Family, ...]  # all that its tensors allow
    contents: Contents
    size: Size
    weights: dict[str, Weight]
    notices: list[str]


def recognise(contents: Contents, target: Target | None) -> list[Recognised]:
    """A Qwen that suits the target, or ByT5, or both. Without a target, any of ours suits."""
    name = contents.name
    found: dict[Kind, Recognised] = {}
    relatives: dict[Kind, str] = {}
    for layout in find_layouts(contents):
        fits = identify_layout(layout)
        if isinstance(fits, str):
            relatives.setdefault(layout.kind, fits)
        elif (family := _choose(fits, target)) is None:
            use = f"which is for the target {' or '.join(targets_for(fits))}"
            relatives.setdefault(layout.kind, f"{titles_of(fits)}, {use}")
        elif layout.kind in found:
            raise UnsupportedFormat(
                f"{name} holds {family.title} twice, under different key names. "
                "Use a file that holds it once.",
                family,
            )
        else:
            found[layout.kind] = validate(contents, layout, family, fits)
    if list(found) == ["decoder"] and "t5" in relatives:
        found["decoder"].notices.append(f"{name} also holds {relatives['t5']}, which is not used.")
    decoder = found.get("decoder")
    if target and decoder and decoder.family.rope != target.family.rope:
        decoder.notices.append(
            f"{name} is {decoder.family.title}, but {target.title} was trained with a Qwen3. It "
            "runs as one, as in ComfyUI, which may harm the image."
        )
    if found:
        return list(found.values())
    for kind, relative in relatives.items():
        if holds_diffusion_model(contents):
            raise OtherModel(f"{name} is a diffusion model's checkpoint with {relative}.")
        if kind == "t5":
            raise OtherModel(f"{name} is {relative}, not {GLYPH_BYT5.title}.", GLYPH_BYT5)
        reader = f"The target {target.name} cannot" if target else "No target can"
        raise OtherModel(f"{name} is {relative}. {reader} use it.", target and target.family)
    raise OtherModel(f"{name} is {name_stranger(contents)}.")


def targets_for(families: Collection[Family]) -> list[str]:
    return [name for name, target in TARGETS.items() if set(target.families) & set(families)]


def titles_of(families: Collection[Family]) -> str:
    is_any_size = len({each.architecture.published["width"] for each in families}) > 1
    if is_any_size:  # at no published width
        return " or ".join(dict.fromkeys(each.title.rpartition("-")[0] for each in families))
    return " or ".join(each.title for each in families)


def _choose(fits: tuple[Family, ...], target: Target | None) -> Family | None:
    allowed = (*target.families, GLYPH_BYT5) if target else fits
    return next((family for family in fits if family in allowed), None)


def validate(
    contents: Contents, layout: Layout, family: Family, fits: tuple[Family, ...]
) -> Recognised:
    name = contents.name
    weights = join_weights(name, layout.entries, layout.header_markers)
    architecture = family.architecture
    size = sizes.measure(architecture, {key: weight.shape for key, weight in weights.items()})
    title, all_scaled = f"The {family.title} in {name}", "scaled_fp8" in layout.entries
    check_complete(title, family, architecture, size, weights, all_scaled)
    if fault := sizes.fault(architecture, size):
        raise UnsupportedFormat(f"{name} is not built like {family.title}: {fault}.", family)
    notices = []
    if differences := sizes.differences(architecture, size):
        notices.append(
            f"{name} is built like {family.title}, but not at the published size ({differences}). "
            "The published diffusion models were not trained with it."
        )
    stated = contents.gguf_settings.get(f"{contents.gguf_architecture}.rope.freq_base")
    if family.rope and isinstance(stated, int | float) and stated not in (0, family.rope.base):
        notices.append(
            f"{name} states a RoPE base of {stated:,.0f}, so it is not the {family.title} that the "
            f"diffusion models were trained with. It runs with {family.rope.base:,.0f}, as in "
            "ComfyUI."
        )
    return Recognised(family, fits, contents, size, weights, notices)


def check_complete(
    name: str,
    family: Family,
    architecture: Architecture,
    size: Size,
    weights: Mapping[str, Weight],
    all_scaled: bool = False,
) -> None:
    """Refuse unless every needed tensor is there, in its shape and format, and no other is."""
    if fault := stray_fault(architecture, size, weights):
        raise UnusableFile(f"{name} {fault}. {USE_ANOTHER}", family)
    needed = architecture.shapes(size)
    missing = [key for key in needed if key not in weights]
    for part in architecture.parts(size["blocks"]):
        if part.kind == "linear" and (weight := weights.get(f"{part.name}.weight")):
            missing += [f"{part.name}.{suffix}" for suffix in weight.lacking_scales()]
            is_fp8 = weight.entry.dtype in FP8_FORMATS.values()
            if all_scaled and is_fp8 and not weight.scales and not weight.marker:
                missing.append(f"{part.name}.scale_weight")
    if missing:
        listed = ", ".join(missing[:3]) + ", ..." * (len(missing) > 3)
        count = "1 tensor is" if len(missing) == 1 else f"{len(missing)} tensors are"
        raise UnusableFile(
            f"{name} is incomplete: {count} missing ({listed}). If it is one of "
            "several shards, keep them in one folder under their original names. Otherwise "
            "download it again.",
            family,
        )
    for key in needed:
        if obstacle := weights[key].obstacle():
            kind = UnusableFile if weights[key].lacking_scales() else UnsupportedFormat
            raise kind(f"{name} stores {key} {obstacle}. {USE_ANOTHER}", family)
    for key, shape in needed.items():
        if weights[key].fits(shape):
            continue
        # An unknown format may fold its matrices, which misleads `measure` about all the others.
        if unknown := next((each.format for each in weights.values() if not each.is_known), None):
            raise UnsupportedFormat(
                f"{name} is quantised with {unknown[:40]}, which is not supported. {USE_ANOTHER}",
                family,
            )
        raise UnusableFile(
            f"{name} is inconsistent: {key} has the shape {list(weights[key].shape)}, where the "
            f"other tensors call for {list(shape)}. It was converted or merged that way, so use "
            "another file.",
            family,
        )
