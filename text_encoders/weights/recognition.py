"""Decide which encoders a file holds, and that nothing they need is missing or misshapen."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass

from .architectures import PUBLISHED, Dimensions, Shapes, read_dimensions
from .contents import Contents
from .layouts import Layout, find_layouts
from .other_models import holds_diffusion_model, name_relative, name_stranger
from .problems import TITLES, Kind, OtherModel, UnusableFile
from .quantisation import USE_ANOTHER, Weight, foreign_scheme, join_weights
from .stored import FP8_FORMATS

_TABLES = ("embed_tokens.weight", "shared.weight", "relative_attention_bias.weight")


@dataclass(frozen=True)
class Recognised:
    """A complete encoder whose values are still unread."""

    kind: Kind
    contents: Contents
    dimensions: Dimensions
    weights: dict[str, Weight]
    notices: list[str]


def recognise(contents: Contents, host_formats: bool) -> list[Recognised]:
    """At least one encoder, and at most one of each kind."""
    found: dict[Kind, Recognised] = {}
    relatives: dict[Kind, str] = {}
    for layout in find_layouts(contents):
        if relative := name_relative(layout, contents.gguf_architecture):
            relatives.setdefault(layout.kind, relative)
        elif layout.kind in found:
            raise UnusableFile(
                f"{contents.name} holds {TITLES[layout.kind]} twice, under different key names. "
                "Use a file that holds it once.",
                layout.kind,
            )
        else:
            found[layout.kind] = _validate(contents, layout, host_formats)
    if "qwen" in found and "byt5" in relatives and "byt5" not in found:
        notice = f"{contents.name} also holds {relatives['byt5']}, which is not used."
        found["qwen"].notices.append(notice)
    if found:
        return list(found.values())
    for kind, relative in relatives.items():
        if holds_diffusion_model(contents):
            raise OtherModel(f"{contents.name} is a diffusion model's checkpoint with {relative}.")
        raise OtherModel(f"{contents.name} is {relative}, not {TITLES[kind]}.", kind)
    raise OtherModel(f"{contents.name} is {name_stranger(contents)}.")


def _validate(contents: Contents, layout: Layout, host_formats: bool) -> Recognised:
    kind, name = layout.kind, contents.name
    if scheme := foreign_scheme(layout.entries):
        raise UnusableFile(
            f"{name} is quantised with {scheme}, which is not supported. {USE_ANOTHER}", kind
        )
    weights = join_weights(name, layout.entries, layout.header_markers)
    size = read_dimensions(kind, {key: weight.shape for key, weight in weights.items()})
    needed = size.shapes()
    all_scaled = "scaled_fp8" in layout.entries
    check_complete(f"The {TITLES[kind]} in {name}", kind, weights, needed, host_formats, all_scaled)
    if fault := size.fault() if all(astuple(size)) else "some of its tensors are empty":
        raise UnusableFile(f"{name} is not built like {TITLES[kind]}: {fault}.", kind)
    notices = []
    if size != (published := PUBLISHED[kind]):
        differences = ", ".join(
            f"{field.replace('_', ' ')} {value} instead of {getattr(published, field)}"
            for field, value in vars(size).items()
            if value != getattr(published, field)
        )
        notices.append(
            f"{name} is built like {TITLES[kind]}, but not at the published size ({differences}). "
            "The published diffusion models were not trained with it."
        )
    return Recognised(kind, contents, size, weights, notices)


def check_complete(
    name: str,
    kind: Kind,
    weights: Mapping[str, Weight],
    needed: Shapes,
    host_formats: bool,
    all_scaled: bool = False,
) -> None:
    """Refuse unless every needed tensor is there, in its shape and in a usable format."""
    missing = [key for key in needed if key not in weights]
    for key in needed:
        if key in weights and len(needed[key]) == 2 and not key.endswith(_TABLES):
            weight, layer = weights[key], key.removesuffix("weight")
            missing += [layer + suffix for suffix in weight.lacking_scales()]
            is_fp8 = weight.entry.dtype in FP8_FORMATS.values()
            if all_scaled and is_fp8 and not weight.scales and not weight.marker:
                missing.append(f"{layer}scale_weight")
    if missing:
        listed = ", ".join(missing[:3]) + ", ..." * (len(missing) > 3)
        count = "1 tensor is" if len(missing) == 1 else f"{len(missing)} tensors are"
        raise UnusableFile(
            f"{name} is incomplete: {count} missing ({listed}). If it is one of "
            "several shards, keep them in one folder under their original names. Otherwise "
            "download it again.",
            kind,
        )
    for key, shape in needed.items():
        if obstacle := weights[key].obstacle(host_formats):
            raise UnusableFile(f"{name} stores {key} {obstacle}. {USE_ANOTHER}", kind)
        if not weights[key].fits(shape):
            raise UnusableFile(
                f"{name} is inconsistent: {key} has the shape "
                f"{list(weights[key].shape)}, where the other tensors call for {list(shape)}. "
                "Download it again.",
                kind,
            )
