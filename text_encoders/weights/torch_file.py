"""PyTorch checkpoints, such as Tencent's `byt5_model.pt`."""

import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .contents import Contents, entries_of
from .disk import WeightFile
from .problems import UnusableFile, damaged

_WRAPPERS = ("state_dict", "module", "model")
# The format from before PyTorch 1.6 has no table of contents, so it must be read whole before it
# can be recognised. Glyph-ByT5 takes 0.9 GB in fp32.
_LARGEST_LEGACY_FILE = 2 * 1024**3


def read_torch_archive(file: WeightFile) -> Contents:
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise UnusableFile(
            f"{file.name} is an incomplete download, or was cut off: the end of its archive is "
            "missing. Download it again."
        ) from error
    if not any(member.filename.endswith("/data.pkl") for member in members):
        raise UnusableFile(f"{file.name} is a ZIP archive. Unpack it and choose the file inside.")
    if sum(member.file_size for member in members) > file.size:
        raise damaged(file.name, "its archive claims more bytes than the file holds")
    return _load(file, mapped=file.use_mmap)


def read_legacy_torch_file(file: WeightFile) -> Contents:
    if file.size > _LARGEST_LEGACY_FILE:
        raise UnusableFile(
            f"{file.name} is a checkpoint in PyTorch's old format, which is read only up to 2 GiB. "
            "Use a safetensors file."
        )
    return _load(file, mapped=False)


def _load(file: WeightFile, mapped: bool) -> Contents:
    try:
        state = torch.load(str(file.path), map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        raise UnusableFile(
            f"{file.name} is damaged, or holds Python objects besides tensors. Unpickling those "
            "could run code, so it was not loaded. Use a safetensors file."
        ) from error
    except Exception as error:  # torch reports damage with a dozen different types
        raise damaged(file.name, "PyTorch cannot read it, so it may be cut off") from error

    state = _unwrap(state)
    entries = entries_of(state)
    addresses = set()
    for key, entry in entries.items():
        tensor = state[key]
        if tensor.layout != torch.strided or tensor.is_meta:
            raise damaged(file.name, f"{key} holds no dense values")
        storage = tensor.untyped_storage()
        if tensor.nbytes > storage.nbytes():
            raise damaged(file.name, f"{key} claims more values than the file holds for it")
        # Tied and sliced tensors share a storage, which CLIPSave could not write.
        shared = storage.data_ptr() in addresses or tensor.nbytes < storage.nbytes()
        if shared or not tensor.is_contiguous():
            entries[key] = replace(entry, load=partial(_own_copy, tensor))
        addresses.add(storage.data_ptr())
    return Contents(file.name, entries, (file.stamp,))


def _unwrap(state: object) -> Mapping[Any, Any]:
    """The state dict inside a training checkpoint."""
    for wrapper in _WRAPPERS:
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    return state if isinstance(state, Mapping) else {}


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
