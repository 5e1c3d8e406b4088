"""What stands in for a node when a workflow is switched to the pack, or back to stock nodes.

The page sends a node's type and values, of which a computed one is None, and edits the graph.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import nodes as stock

from ..text_encoders.families import GLYPH_BYT5
from ..text_encoders.prompt import TARGETS, Target, get_target
from ..text_encoders.prompt.notices import Notice, coded
from .encoder_files import NO_FILE, fault_of, find, is_named_like, published_names, targets_for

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


def _from_stock_loader(values: Values) -> Replacement | str:
    if None in values.values():
        return _COMPUTED
    inputs = [name for name in values if name.startswith("clip_name")]
    fits = {name: targets_for(values[name]) for name in inputs}
    qwen, *others = sorted(inputs, key=lambda name: not fits[name])
    files = [values[name] for name in (qwen, *others)]
    wanted = next((each for each in TARGETS.values() if values["type"] in each.loader_types), None)
    if not fits[qwen]:
        # Without the advice that follows it: the workflow may be for a model that we lack.
        if wanted and (fault := fault_of(files, wanted.name)):
            return fault.partition("\n")[0]
        text = "It loads no encoder that Glyph Encoder can use: {files}."
        return Notice("other_encoder", text, files=", ".join(files))

    targets = [TARGETS[name] for name in fits[qwen]]
    target = next((each for each in targets if values["type"] in each.loader_types), None)
    if target is None and wanted:
        text = "The type {type} needs {encoder}, which {file} is not."
        needed = " or ".join(family.title for family in wanted.families)
        return fault_of(files[:1], wanted.name) or Notice(
            "type_needs", text, type=values["type"], encoder=needed, file=files[0]
        )
    if target is None:
        return Notice(
            "other_type",
            "Glyph Encoder has no target for the type {type}. "
            "With {file} it serves only these types: {types}.",
            type=values["type"],
            file=files[0],
            types=", ".join(type_ for each in targets for type_ in each.loader_types),
        )
    for name in files[1:]:
        if not find(name) and not is_named_like(name, GLYPH_BYT5):
            return Notice("not_byt5", "Its second file, {file}, is not Glyph-ByT5.", file=name)
    if fault := fault_of(files, target.name):
        return fault

    carried = {"qwen_name": qwen, "target": "type", "device": "device"}
    chosen = {"target": target.name, "device": "cpu" if values.get("device") == "cpu" else "auto"}
    if others:
        return Replacement("GlyphCLIPLoader", {**carried, "byt5_name": others[0]}, chosen)
    return Replacement("GlyphCLIPLoader", carried, {**chosen, "byt5_name": NO_FILE})


def _to_stock_loader(values: Values) -> Replacement | str:
    if None in (values["qwen_name"], values["byt5_name"], values["target"]):
        return _COMPUTED
    target = get_target(values["target"])
    type_, losses = _stock_type(target), _lost_settings(values, target)
    in_single, in_dual = (
        type_ in loader.INPUT_TYPES()["required"]["type"][0]
        for loader in (stock.CLIPLoader, stock.DualCLIPLoader)
    )
    if not in_single and not in_dual:
        losses.append(Notice("newer_host", "The type {type} needs a newer ComfyUI.", type=type_))

    is_dual = in_dual and (values["byt5_name"] != NO_FILE or not in_single)
    files = {"clip_name1": "qwen_name", "clip_name2": "byt5_name"}
    files = files if is_dual else {"clip_name": "qwen_name"}
    chosen = {"type": type_, "device": "cpu" if values["device"] == "cpu" else "default"}
    for (new, old), families in zip(files.items(), (target.families, [GLYPH_BYT5]), strict=False):
        name = values[old]
        if name == NO_FILE or name.lower().endswith(".gguf") or _SHARD.search(name):
            family = next((each for each in families if is_named_like(name, each)), families[0])
            chosen[new] = published_names(family)[0]
            text = "The built-in loader needs a whole safetensors file, so {old} became {new}."
            losses.append(Notice("other_file", text, old=name, new=chosen[new]))
    carried = {**files, "type": "target", "device": "device"}
    return Replacement("DualCLIPLoader" if is_dual else "CLIPLoader", carried, chosen, (*losses,))


def _stock_type(target: Target) -> str:
    """For a target with no type of its own, ComfyUI uses another's template."""
    like = (each for each in TARGETS.values() if each.template == target.core_template)
    return (target.loader_types or next(like).loader_types)[0]


def _lost_settings(values: Values, target: Target) -> list[str]:
    losses: list[str] = []
    if values["rules"] != "comfyui" and (target.reads_lettering or target.core_template):
        text = "The built-in encoder has its own template and quote rules, so pictures may differ."
        losses.append(Notice("other_rules", text))
    usual = {
        "rules": ("standard", "comfyui"),
        "precision": ("balanced",),
        "device": ("auto", "cpu"),
    }
    return losses + _lost([name for name in usual if values[name] not in usual[name]])


def _lost(inputs: list[str]) -> list[str]:
    text = "The stock node has nothing for: {inputs}."
    return [Notice("lost_inputs", text, inputs=", ".join(inputs))] if inputs else []


def _to_stock_encode(values: Values) -> Replacement:
    inputs = ("lettering", "no_lettering", "choices")
    losses = _lost([name for name in inputs if values[name] not in ("", False)])
    if re.search(r"[{}]|//|/\*", values["text"] or ""):
        text = "The stock node reads braces as choices, and // or /* as the start of a comment."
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
    return Replacement(None, losses=(Notice("taken_out", "Taken out: no stock node does this."),))


def _keep(_: Values) -> str:
    return Notice("needs_pack", "No stock node does this, so the workflow still needs the pack.")


_RULES: dict[str, Callable[[Values], Replacement | str]] = {
    "CLIPLoader": _from_stock_loader,
    "DualCLIPLoader": _from_stock_loader,
    "GlyphCLIPLoader": _to_stock_loader,
    "GlyphTextEncode": _to_stock_encode,
    "GlyphMergeConditioning": _to_stock_merge,
    **dict.fromkeys(
        ("GlyphRemoveLettering", "GlyphInspectPrompt", "GlyphSelfCheck", "GlyphSaveConditioning"),
        _take_out,
    ),
}
