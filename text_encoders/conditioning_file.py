"""A conditioning as one safetensors file. docs/conditioning-files.md describes the format."""

import json
import math
import os
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .errors import GlyphEncoderError
from .files.atomic import writing
from .files.header import METADATA, read_header
from .files.tensor_file import TensorFileError, TensorFormat

Conditioning = list[Any]  # ComfyUI's: one [tensor, options] pair for each entry.
GLYPHS_KEY = "conditioning_byt5small"  # ByT5's output among the options.

FORMAT = TensorFormat("glyph-encoder conditioning", version=1)
MAX_NESTING = 32
# What every safetensors release that ComfyUI accepts can hold. Other dtypes are kept as bytes.
_NATIVE_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
}


class ConditioningFileError(GlyphEncoderError):
    """A conditioning cannot be stored, or a file holds none."""


class ConditioningExistsError(ConditioningFileError):
    """The file name is taken."""


class BatchRow(NamedTuple):
    """A file's place among those that were saved together."""

    number: int  # of the batch, in its folder
    saved: str  # when, in ISO 8601 and UTC
    rows: int
    row: int  # from 1


def save_conditioning(
    path: str | os.PathLike[str],
    conditioning: Conditioning,
    *,
    overwrite: bool = False,
    name: str = "",
    batch: BatchRow | None = None,
) -> None:
    """Write the file whole or not at all, making its folder. Equal values give equal bytes.

    `name` is the prompt's, which `load_named` gives back.
    """
    path = Path(path)
    content = file_content(conditioning, name, batch)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path, overwrite=overwrite) as stream:
            stream.write(content)
    except OSError as error:
        if isinstance(error, FileExistsError) and os.path.lexists(path):
            raise ConditioningExistsError(
                f"{path} exists already and was left as it is. Choose another name."
            ) from error
        raise ConditioningFileError(
            f"Cannot write {path}: {error.strerror}. Check the name, the folder and its free space."
        ) from error


def file_content(conditioning: Conditioning, name: str, batch: BatchRow | None) -> bytes:
    if not _is_conditioning(conditioning):
        raise ConditioningFileError(
            "Cannot save this: a conditioning is a list of [tensor, dict] pairs."
        )
    structure, tensors = pack(conditioning)
    metadata = {"conditioning": structure}
    if name:
        metadata["name"] = name.encode(errors="replace").decode()
    if batch:
        metadata["batch"] = json.dumps(batch._asdict(), separators=(",", ":"))
    return FORMAT.dumps(tensors, metadata)


def batch_row_of(path: Path) -> BatchRow | None:
    """From the header alone. None also for a file that is unreadable, as loading it will say."""
    try:
        with path.open("rb") as stream:
            found = json.loads(read_header(stream)[METADATA]["batch"])
        saved = datetime.fromisoformat(found["saved"]).isoformat()
        return BatchRow(int(found["number"]), saved, int(found["rows"]), int(found["row"]))
    except (OSError, EOFError, LookupError, TypeError, ValueError, OverflowError, RecursionError):
        return None


def load_conditioning(path: str | os.PathLike[str]) -> Conditioning:
    """Return what was saved, with its tensors on the CPU. The file is not kept open or mapped."""
    return load_named(path)[0]


def load_named(path: str | os.PathLike[str]) -> tuple[Conditioning, str]:
    """The same with the prompt's name, which is empty if the file records none."""
    path = Path(path)
    try:
        tensors, metadata = FORMAT.read(path)
    except TensorFileError as error:
        raise ConditioningFileError(str(error)) from error
    except OSError as error:
        raise ConditioningFileError(
            f"Cannot read {path}: {error.strerror}. Check the name and its permissions."
        ) from error
    malformed = f"{path} is damaged: it does not describe a conditioning. Save it again."
    try:
        conditioning: Conditioning = unpack(metadata["conditioning"], tensors)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ConditioningFileError(malformed) from error
    if not _is_conditioning(conditioning):
        raise ConditioningFileError(malformed)
    return conditioning, metadata.get("name", "")


def verify(path: str | os.PathLike[str]) -> bool:
    """Tell whether `load_conditioning` would succeed."""
    try:
        load_conditioning(path)
    except ConditioningFileError:
        return False
    return True


def pack(conditioning: Conditioning) -> tuple[str, dict[str, torch.Tensor]]:
    """Its structure as JSON, and the tensors that the JSON names."""
    packer = _Packer()
    return json.dumps(packer.pack(conditioning, ()), separators=(",", ":")), packer.tensors


def unpack(structure: str, tensors: dict[str, torch.Tensor]) -> Any:
    return _unpack(json.loads(structure), tensors)


def _is_conditioning(value: object) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(entry, list | tuple) and len(entry) == 2 and isinstance(entry[1], dict)
        for entry in value
    )


class _Packer:
    """Splits a value into JSON and the tensors that the JSON names."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}

    def pack(self, value: Any, where: tuple[Any, ...]) -> Any:
        if len(where) > MAX_NESTING:
            raise _unstorable(where[:3], f"contains itself or is nested over {MAX_NESTING} deep")
        # Exact types only: an enum or a named tuple would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is bytes:
            return {"bytes": value.hex()}
        if kind in (list, tuple):
            items = [self.pack(item, (*where, index)) for index, item in enumerate(value)]
            return items if kind is list else {"tuple": items}
        if kind is dict:
            pairs = [
                [self.pack(part, (*where, pair[0])) for part in pair] for pair in value.items()
            ]
            return {"dict": pairs}
        if isinstance(value, torch.Tensor):
            return self._pack_tensor(value, where)
        raise _unstorable(where, f"is of type {kind.__name__}")

    def _pack_tensor(self, tensor: torch.Tensor, where: tuple[Any, ...]) -> dict[str, Any]:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise _unstorable(where, "is a sparse, quantised or nested tensor")
        if tensor.is_meta:
            raise _unstorable(where, "is a tensor without data")
        name = _tensor_name(where)
        if name in self.tensors:
            name += f"#{len(self.tensors)}"
        if tensor.dtype in _NATIVE_DTYPES:
            self.tensors[name] = tensor
            return {"tensor": name}
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
        self.tensors[name] = flat.view(torch.uint8)
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"tensor": name, "dtype": dtype, "shape": list(tensor.shape)}


def _tensor_name(where: tuple[Any, ...]) -> str:
    """`0.text` for the first entry's tensor, `0.conditioning_byt5small` for one of its options."""
    entry, half, *keys = where
    parts = [entry, *keys] if half == 1 else [entry, "text", *keys]
    return re.sub(r"[^\w.]", "_", ".".join(map(str, parts)), flags=re.ASCII)


def _unstorable(where: tuple[Any, ...], reason: str) -> ConditioningFileError:
    place = "".join(f"[{key!r}]" for key in where)
    return ConditioningFileError(
        f"Cannot save this conditioning: conditioning{place} {reason}. A file holds tensors, "
        "numbers, strings, bytes, None, lists, tuples and dicts. Save the conditioning before the "
        "node that adds this value (ControlNet and hooks, for example), and apply that node after "
        "loading."
    )


def _unpack(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match node:
        case list():
            return [_unpack(item, tensors) for item in node]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
        case {"dict": pairs}:
            return {_unpack(key, tensors): _unpack(value, tensors) for key, value in pairs}
        case {"float": text}:
            return float(text)
        case {"bytes": text}:
            return bytes.fromhex(text)
        case {"tensor": name, "dtype": dtype_name, "shape": shape}:
            dtype = vars(torch).get(dtype_name)
            if not isinstance(dtype, torch.dtype):
                raise ValueError(f"unknown dtype {dtype_name!r}")
            if tensors[name].numel() == 0 and 0 in shape:
                return torch.empty(shape, dtype=dtype)
            return tensors[name].view(dtype).reshape(shape)
        case {"tensor": name}:
            return tensors[name]
        case dict():
            raise ValueError(f"unknown value {node!r}")
    return node
