"""Safetensors files that carry a format name, a version and a checksum, and appear atomically.

Files are read into memory, never mapped: Windows cannot delete or replace a mapped file.
"""

import contextlib
import hashlib
import json
import os
import re
import struct
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch

from .errors import GlyphEncoderError

PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")
_HEADER_SIZE = struct.Struct("<Q")
_MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
_METADATA = "__metadata__"


class TensorFileError(GlyphEncoderError):
    """A file is damaged, of another format, or of a newer version."""


@dataclass(frozen=True)
class TensorFormat:
    name: str
    version: int

    def dumps(self, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> bytes:
        """Return the file's bytes, which depend on the arguments alone."""
        plain = safetensors.torch.save({name: _packed(t) for name, t in tensors.items()})
        data_start = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(plain)[0]
        data = memoryview(plain)[data_start:]
        # The library writes metadata in a random order, so it is added to the header here.
        header = json.loads(plain[_HEADER_SIZE.size : data_start])
        header[_METADATA] = {**metadata, "format": self.name, "version": str(self.version)}
        header[_METADATA]["sha256"] = _checksum(header, data)
        text = _canonical(header)
        text += b" " * (-len(text) % 8)  # Keeps the data aligned, as the library does.
        return b"".join([_HEADER_SIZE.pack(len(text)), text, data])

    def read(self, path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Return a file's tensors and metadata. Raises `TensorFileError` or `OSError`."""
        with path.open("rb") as file:
            # The header comes first, so that a model picked by mistake is refused unread.
            header = self._read_header(file, path)
            data_start = file.tell()
            file.seek(0)
            content = file.read()
        metadata = header[_METADATA]
        if metadata.pop("sha256", None) != _checksum(header, memoryview(content)[data_start:]):
            raise _damaged(path, "its checksum does not match")
        try:
            tensors = safetensors.torch.load(content)
        except (safetensors.SafetensorError, KeyError) as error:
            raise _damaged(path, f"its tensors cannot be read ({error})") from error
        # Copies have torch's usual alignment, on which the last bits of a product can depend.
        return {name: tensor.clone() for name, tensor in tensors.items()}, metadata

    def _read_header(self, file: BinaryIO, path: Path) -> dict[str, Any]:
        try:
            [size] = _HEADER_SIZE.unpack(file.read(_HEADER_SIZE.size))
            header = json.loads(file.read(size)) if size <= _MAX_HEADER_BYTES else None
        except (struct.error, ValueError, RecursionError):
            header = None
        if not isinstance(header, dict):
            raise TensorFileError(
                f"{path} is damaged, or is not a safetensors file. Copy or save it again."
            )
        metadata = header.get(_METADATA)
        if not isinstance(metadata, dict) or metadata.get("format") != self.name:
            raise TensorFileError(
                f"{path} is a safetensors file, but not a {self.name} file. "
                "Choose one that Glyph Encoder saved."
            )
        version = str(metadata.get("version"))
        if not re.fullmatch(r"[0-9]{1,9}", version):
            raise _damaged(path, "it states no version")
        if int(version) > self.version:
            raise TensorFileError(
                f"{path} has format version {version}, and this Glyph Encoder reads up to "
                f"version {self.version}. Update Glyph Encoder."
            )
        return header


def write_atomically(
    path: Path,
    content: bytes,
    *,
    overwrite: bool,
    durable: bool = True,
    staging: Path | None = None,
) -> None:
    """Make `path` appear whole or not at all. Raises `FileExistsError` unless `overwrite`.

    `durable` waits for the disk. The partial file lies in `staging`, by default beside `path`.
    """
    partial = (staging or path.parent) / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("xb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if overwrite:
            partial.replace(path)
        else:
            _publish_new(partial, path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _publish_new(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)  # Unlike a rename, this fails if another writer came first.
    except FileExistsError:
        raise
    except OSError:
        # exFAT and some network drives have no hard links: claim the name, then fill it.
        path.touch(exist_ok=False)
        try:
            partial.replace(path)
        except OSError:
            path.unlink()
            raise


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Safetensors refuses tensors that share memory or are not contiguous."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _canonical(header: dict[str, Any]) -> bytes:
    return json.dumps(header, sort_keys=True, separators=(",", ":")).encode("ascii")


def _checksum(header: dict[str, Any], data: memoryview) -> str:
    digest = hashlib.sha256(_canonical(header))
    digest.update(data)
    return digest.hexdigest()


def _damaged(path: Path, reason: str) -> TensorFileError:
    return TensorFileError(f"{path} is damaged: {reason}. Copy or save it again.")
