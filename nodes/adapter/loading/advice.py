"""What to tell someone whose files are not those of the type that they chose."""

from collections.abc import Sequence

from ....text_encoders import families
from ....text_encoders.errors import WeightFileError
from ....text_encoders.weights import EncoderFile

_DUAL = "Load Dual CLIP (Glyph)"
# By the name of a file's family.
_USES = {
    families.UMT5.name: "This is Wan's encoder: choose the type wan, in Load CLIP (Glyph).",
    families.T5.name: (
        "Choose the type of your model, such as chroma, ltxv or sd3. For FLUX.1, load it with "
        f"CLIP-L in {_DUAL}, with the type flux."
    ),
    families.GLYPH_BYT5.name: (
        "It only reads the lettering: choose it beside Qwen2.5-VL-7B in Glyph CLIP Loader."
    ),
    families.LLAMA.name: (
        f"For HunyuanVideo, load Llama with CLIP-L in {_DUAL}, with the type hunyuan_video. For "
        "FLUX.2, load Mistral alone, with the type flux2."
    ),
    families.GEMMA3.name: (
        "For LTX, choose it as the first file, with the type ltxv. The second must be a checkpoint "
        "of LTX that has the text projection, or that projection alone."
    ),
}
_OTHERWISE = "Choose the text encoder and the type that ComfyUI's workflow for your model names."


def wrong_choice(files: Sequence[EncoderFile], kind: str, cause: str = "") -> WeightFileError:
    """`cause` is why ComfyUI's own loader failed, if it was tried."""
    names = " and ".join(each.name for each in files)
    lines = [f"ComfyUI cannot build an encoder of the type {kind} from {names}."]
    for file in files:
        use = _USES.get(file.known.family.name, "") if file.known else ""
        lines.append(f"{file.name} is {file.title}. {use}".rstrip())
    if not any(file.known and file.known.family.name in _USES for file in files):
        lines.append(_OTHERWISE)
    return WeightFileError("\n".join([*lines, *[f"ComfyUI says: {cause}"] * bool(cause)]))
