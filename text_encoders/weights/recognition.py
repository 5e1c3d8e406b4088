"""Decide which encoders a file holds, and that nothing they need is missing or misshapen."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import UnusableFile
from ..families import GLYPH_BYT5, QWEN25_VL, Architecture, Family, Size
from . import sizes
from .contents import Contents
from .layouts import Layout, find_layouts
from .other_models import holds_diffusion_model, name_relative, name_stranger
from .problems import OtherModel
from .quantisation import USE_ANOTHER, Weight, foreign_scheme, join_weights
from .stored import FP8_FORMATS


@dataclass(frozen=True)
class Recognised:
    """A complete encoder whose values are still unread."""

    family: Family
    contents: Contents
    size: Size
    weights: dict[str, Weight]
    notices: list[str]


def recognise(contents: Contents) -> list[Recognised]:
    """At least one encoder, and at most one of each family."""
    found: dict[Family, Recognised] = {}
    relatives: dict[Family, str] = {}
    for layout in find_layouts(contents):
        if relative := name_relative(layout, contents.gguf_architecture):
            relatives.setdefault(layout.family, relative)
        elif layout.family in found:
            raise UnusableFile(
                f"{contents.name} holds {layout.family.title} twice, under different key names. "
                "Use a file that holds it once.",
                layout.family,
            )
        else:
            found[layout.family] = _validate(contents, layout)
    if QWEN25_VL in found and GLYPH_BYT5 in relatives and GLYPH_BYT5 not in found:
        notice = f"{contents.name} also holds {relatives[GLYPH_BYT5]}, which is not used."
        found[QWEN25_VL].notices.append(notice)
    if found:
        return list(found.values())
    for family, relative in relatives.items():
        if holds_diffusion_model(contents):
            raise OtherModel(f"{contents.name} is a diffusion model's checkpoint with {relative}.")
        raise OtherModel(f"{contents.name} is {relative}, not {family.title}.", family)
    raise OtherModel(f"{contents.name} is {name_stranger(contents)}.")


def _validate(contents: Contents, layout: Layout) -> Recognised:
    family, name = layout.family, contents.name
    if scheme := foreign_scheme(layout.entries):
        raise UnusableFile(
            f"{name} is quantised with {scheme}, which is not supported. {USE_ANOTHER}", family
        )
    weights = join_weights(name, layout.entries, layout.header_markers)
    architecture = family.architecture
    size = sizes.measure(architecture, {key: weight.shape for key, weight in weights.items()})
    title, all_scaled = f"The {family.title} in {name}", "scaled_fp8" in layout.entries
    check_complete(title, family, architecture, size, weights, all_scaled)
    if fault := sizes.fault(architecture, size):
        raise UnusableFile(f"{name} is not built like {family.title}: {fault}.", family)
    notices = []
    if differences := sizes.differences(architecture, size):
        notices.append(
            f"{name} is built like {family.title}, but not at the published size ({differences}). "
            "The published diffusion models were not trained with it."
        )
    return Recognised(family, contents, size, weights, notices)


def check_complete(
    name: str,
    family: Family,
    architecture: Architecture,
    size: Size,
    weights: Mapping[str, Weight],
    all_scaled: bool = False,
) -> None:
    """Refuse unless every needed tensor is there, in its shape and in a known format."""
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
    for key, shape in needed.items():
        if obstacle := weights[key].obstacle():
            raise UnusableFile(f"{name} stores {key} {obstacle}. {USE_ANOTHER}", family)
        if not weights[key].fits(shape):
            raise UnusableFile(
                f"{name} is inconsistent: {key} has the shape "
                f"{list(weights[key].shape)}, where the other tensors call for {list(shape)}. "
                "Download it again.",
                family,
            )
