"""What stands in for a node when a workflow is switched to the pack, or back to stock nodes.

The page sends a node's type and values, of which a computed one is None, and edits the graph.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ..text_encoders.families import FAMILIES, GLYPH_BYT5, Family
from ..text_encoders.prompt import TARGETS, Target, get_target
from ..text_encoders.prompt.notices import Notice, coded
from .encoder_files import (
    FOLDER,
    NO_FILE,
    damage_of,
    fault_of,
    file_inputs,
    find,
    fits,
    folder_of,
    is_named_like,
    published_names,
)
from .stock_loaders import ROUTED, TWINS
from .twin_loaders import LETTERED_TYPES, GlyphDualLoadCLIP, GlyphLoadCLIP

Values = Mapping[str, Any]

_COMPUTED = Notice("computed", "A file or a setting comes from another node.")
_SHARD = re.compile(r"-\d+-of-\d+\.")


@dataclass(frozen=True)
class Replacement:
    type: str | None
    """None takes the node out, and passes its input on."""
    carried: Mapping[str, str] = field(default_factory=dict)
    """For an input of the new node, the old one whose link and value it takes."""
    values: Values = field(default_factory=dict)
    """Those that are new, or differ."""
    losses: tuple[str, ...] = ()


def plan(node_type: str, values: Values) -> dict[str, Any]:
    """A `Replacement` as JSON values, or the `reason` for leaving the node alone."""
    found = _RULES.get(node_type, _keep)(values)
    if isinstance(found, str):
        return {"reason": coded(found)}
    return {**vars(found), "losses": [coded(loss) for loss in found.losses]}


def _from_stock_loader(twin: str, values: Values) -> Replacement | str:
    files = [values[name] for name in _encoder_inputs(values)]
    # Beside a node that is not installed, a subgraph may hand on another widget's value.
    is_known = all(isinstance(value, str) for value in values.values())
    is_lettered = is_known and values.get("type") in LETTERED_TYPES
    if is_lettered and (found := _to_lettering_loader(values)):
        return found
    fault = damage_of(files) if is_known else None
    return fault or Replacement(twin, {name: name for name in values})


def _encoder_inputs(values: Values) -> list[str]:
    return [name for name in file_inputs(values) if folder_of(name) == FOLDER]


def _to_lettering_loader(values: Values) -> Replacement | str | None:
    """None if a file is not there, and its name does not say which of the two it is."""
    target = values["type"]
    qwen, *others = sorted(file_inputs(values), key=lambda name: not fits(values[name], target))
    files = [values[name] for name in (qwen, *others)]
    if fault := fault_of(files, target):
        return fault
    are_byt5 = all(find(name) or is_named_like(name, GLYPH_BYT5) for name in files[1:])
    if not (fits(files[0], target) and are_byt5):
        return None
    carried = {"qwen_name": qwen, "target": "type"}
    carried |= {"device": "device"} if "device" in values else {}  # ComfyUI-GGUF's have none
    chosen = {} if values.get("device") == "cpu" else {"device": "auto"}
    if others:
        return Replacement("GlyphCLIPLoader", {**carried, "byt5_name": others[0]}, chosen)
    return Replacement("GlyphCLIPLoader", carried, {**chosen, "byt5_name": NO_FILE})


def _from_twin(stock: str, values: Values) -> Replacement:
    carried = {name: name for name in values if name not in ("precision", "cache")}
    families = dict.fromkeys(_encoder_inputs(values), ())
    return _stock_loader(stock, carried, values, families, {}, [])


def _from_lettering_loader(values: Values) -> Replacement | str:
    if None in (values["qwen_name"], values["byt5_name"], values["target"]):
        return _COMPUTED
    target, losses = get_target(values["target"]), list[str]()
    if values["rules"] != "comfyui" and (target.reads_lettering or target.core_template):
        text = "ComfyUI's own encoder reads prompts and quotes differently, so images may differ."
        losses.append(Notice("other_rules", text))
    type_ = _stock_type(target)
    if not target.loader_types:
        text = "ComfyUI's loader has no type for {target}, so it is loaded as {type}."
        losses.append(Notice("no_own_type", text, target=target.name, type=type_))
    in_single, in_dual = (
        type_ in twin.INPUT_TYPES()["required"]["type"][1]["options"]
        for twin in (GlyphLoadCLIP, GlyphDualLoadCLIP)
    )
    if not in_single and not in_dual:
        losses.append(Notice("newer_host", "The type {type} needs a newer ComfyUI.", type=type_))

    is_dual = in_dual and (values["byt5_name"] != NO_FILE or not in_single)
    files = {"clip_name1": "qwen_name", "clip_name2": "byt5_name"}
    files = files if is_dual else {"clip_name": "qwen_name"}
    families = dict(zip(files, (target.families, [GLYPH_BYT5]), strict=False))
    carried = {**files, "type": "target", "device": "device"}
    stock = "DualCLIPLoader" if is_dual else "CLIPLoader"
    return _stock_loader(stock, carried, values, families, {"type": type_}, losses)


def _stock_loader(
    stock: str,
    carried: Mapping[str, str],
    values: Values,
    families: Mapping[str, Sequence[Family]],
    chosen: dict[str, Any],
    losses: list[str],
) -> Replacement:
    """`families` has, for each of its file inputs, what the file must be, if that is known."""
    usual = {
        "rules": ("standard", "comfyui"),
        "precision": ("balanced",),
        "device": ("default", "auto", "cpu", None),
        "cache": (True,),
    }
    losses += _lost([name for name in usual if name in values and values[name] not in usual[name]])
    if values["device"] not in ("default", "cpu", None):
        chosen["device"] = "default"
    for input_, known in families.items():
        name = str(values[carried[input_]])
        if name != NO_FILE and not name.lower().endswith(".gguf") and not _SHARD.search(name):
            continue
        likely = [each for each in known or FAMILIES if is_named_like(name, each)] or known
        if likely:
            chosen[input_] = published_names(likely[0])[0]
            text = "ComfyUI's loader needs a whole safetensors file, so {old} became {new}."
            losses.append(Notice("other_file", text, old=name, new=chosen[input_]))
        else:
            text = "ComfyUI's loader cannot read {file}. Choose a whole safetensors file."
            losses.append(Notice("unreadable_file", text, file=name))
    return Replacement(stock, carried, chosen, (*losses,))


def _stock_type(target: Target) -> str:
    """For a target with no type of its own, ComfyUI uses another's template."""
    like = (each for each in TARGETS.values() if each.template == target.core_template)
    return (target.loader_types or next(like).loader_types)[0]


def _lost(inputs: list[str]) -> list[str]:
    text = "ComfyUI's node has no input for: {inputs}."
    return [Notice("lost_inputs", text, inputs=", ".join(inputs))] if inputs else []


def _to_stock_encode(values: Values) -> Replacement:
    inputs = ("lettering", "no_lettering", "choices")
    losses = _lost([name for name in inputs if values[name] not in ("", False)])
    if re.search(r"[{}]|//|/\*", values["text"] or ""):
        text = "ComfyUI's node reads braces as choices, and // or /* as the start of a comment."
        losses.append(Notice("dynamic_prompt", text))
    return Replacement("CLIPTextEncode", {"clip": "clip", "text": "text"}, losses=(*losses,))


def _to_stock_merge(values: Values) -> Replacement | str:
    if None in (values["mode"], values["blend"]):
        return _COMPUTED
    carried = {"conditioning_to": "conditioning_a", "conditioning_from": "conditioning_b"}
    losses = (Notice("second_lettering", "The second conditioning's lettering is lost."),)
    if values["mode"] != "average":
        return Replacement("ConditioningConcat", carried, losses=losses)
    strength = {"conditioning_to_strength": round(1 - values["blend"], 6)}
    return Replacement("ConditioningAverage", carried, strength, losses)


def _take_out(_: Values) -> Replacement:
    return Replacement(None, losses=(Notice("taken_out", "Taken out: ComfyUI has no such node."),))


def _keep(_: Values) -> str:
    return Notice("needs_pack", "ComfyUI has no such node, so the workflow still needs the pack.")


_RULES: dict[str, Callable[[Values], Replacement | str]] = {
    **{stock: partial(_from_stock_loader, twin) for stock, twin in ROUTED.items()},
    **{twin: partial(_from_twin, stock) for stock, twin in TWINS.items()},
    "GlyphCLIPLoader": _from_lettering_loader,
    "GlyphTextEncode": _to_stock_encode,
    "GlyphMergeConditioning": _to_stock_merge,
    **dict.fromkeys(
        ("GlyphRemoveLettering", "GlyphInspectPrompt", "GlyphSelfCheck", "GlyphSaveConditioning"),
        _take_out,
    ),
}
