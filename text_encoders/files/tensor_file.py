"""Safetensors files that carry a format name, a version and a checksum.

Files are read into memory, never mapped: Windows cannot delete or replace a mapped file.
"""

import hashlib
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import safetensors.torch
import torch

from ..errors import GlyphEncoderError
from .header import METADATA, Header, canonical, encode_header, read_header


class TensorFileError(GlyphEncoderError):
    """A file is damaged, of another format, or of a newer version."""


@dataclass(frozen=True)
class TensorFormat:
    name: str
    version: int

    def dumps(self, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> bytes:
        """Return the file's bytes, which depend on the arguments alone."""
        plain = safetensors.torch.save({name: _packed(t) for name, t in tensors.items()})
        stream = io.BytesIO(plain)
        header, data = read_header(stream), memoryview(plain)[stream.tell() :]
        header[METADATA] = {**metadata, "format": self.name, "version": str(self.version)}
        header[METADATA]["sha256"] = _checksum(header, data)
        return b"".join([encode_header(header), data])

    def read(self, path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Return a file's tensors and metadata. Raises `TensorFileError` or `OSError`."""
        with path.open("rb") as file:
            # The header comes first, so that a model picked by mistake is refused unread.
            header = self._read_header(file, path)
            data_start = file.tell()
            file.seek(0)
            content = file.read()
        metadata = header[METADATA]
        if metadata.pop("sha256", None) != _checksum(header, memoryview(content)[data_start:]):
            raise _damaged(path, "its checksum does not match")
        try:
            tensors = safetensors.torch.load(content)
        except (safetensors.SafetensorError, KeyError) as error:
            raise _damaged(path, f"its tensors cannot be read ({error})") from error
        # Copies have torch's usual alignment, on which the last bits of a matmul can depend.
        return {name: tensor.clone() for name, tensor in tensors.items()}, metadata

    def _read_header(self, file: BinaryIO, path: Path) -> Header:
        try:
            header = read_header(file)
        except (EOFError, ValueError) as error:
            raise TensorFileError(
                f"{path} is damaged, or is not a safetensors file. Copy or save it again."
            ) from error
        metadata = header.get(METADATA)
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


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """Safetensors refuses tensors that share memory or are not contiguous."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _checksum(header: Header, data: memoryview) -> str:
    digest = hashlib.sha256(canonical(header))
    digest.update(data)
    return digest.hexdigest()


def _damaged(path: Path, reason: str) -> TensorFileError:
    return TensorFileError(f"{path} is damaged: {reason}. Copy or save it again.")
