"""What is wrong with a file, and which file is needed instead."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal

from ..errors import WeightFileError

Kind = Literal["qwen", "byt5"]
KINDS: tuple[Kind, ...] = ("qwen", "byt5")
TITLES: dict[Kind, str] = {"qwen": "Qwen2.5-VL-7B", "byt5": "Glyph-ByT5"}

_FOLDER = (
    "https://huggingface.co/Comfy-Org/HunyuanImage_2.1_ComfyUI"
    "/resolve/main/split_files/text_encoders"
)
LINKS: dict[Kind, str] = {
    "qwen": f"{_FOLDER}/qwen_2.5_vl_7b.safetensors",
    "byt5": f"{_FOLDER}/byt5_small_glyphxl_fp16.safetensors",
}


class UnusableFile(Exception):
    """A diagnosis on its way to becoming a `WeightFileError`.

    A reader knows what a file is. Only its caller knows which encoder is still lacking.
    """

    def __init__(self, diagnosis: str, needed: Kind | None = None) -> None:
        super().__init__(diagnosis)
        self.needed = needed

    def refusal(self, found: Collection[Kind] = ()) -> WeightFileError:
        lacking = [kind for kind in KINDS if kind not in found]
        if self.needed and len(lacking) != 1:
            lacking = [self.needed]
        lines = [f"{TITLES[kind]} is needed: {LINKS[kind]}" for kind in lacking or KINDS]
        return WeightFileError("\n".join([str(self), *lines]))


class OtherModel(UnusableFile):
    """A sound file that holds neither encoder."""


def damaged(name: str, detail: str, needed: Kind | None = None) -> UnusableFile:
    return UnusableFile(f"{name} is damaged: {detail}. Download it again.", needed)


def cut_off(name: str, size: int, promised: int | None = None) -> UnusableFile:
    extent = f"its header describes {promised:,}" if promised else "ends inside its header"
    return UnusableFile(
        f"{name} is an incomplete download, or was cut off: it has {size:,} bytes, and {extent}. "
        "Download it again."
    )


@contextmanager
def refusing() -> Iterator[None]:
    """Turn a diagnosis into the public error."""
    try:
        yield
    except UnusableFile as problem:
        raise problem.refusal() from problem.__cause__
