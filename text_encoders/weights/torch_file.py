"""PyTorch checkpoints, such as Tencent's `byt5_model.pt`.

They are read into memory, and only once their table of tensors has shown them to be an encoder.
"""

import pickle
import struct
import zipfile
from collections.abc import Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import UnusableFile
from ..files.mapping import WeightFile
from .contents import Contents, Listing, entries_of
from .problems import damaged

_WRAPPERS = ("state_dict", "module", "model")
_MOST_TIES = 4  # a whole T5 lists its embedding table under four names


def read_torch_archive(file: WeightFile) -> Contents:
    _check_archive(file)
    table = _unpickle(file, "meta")
    if sum(tensor.nbytes for tensor in table.values()) > _MOST_TIES * file.size:
        raise damaged(file.name, "its tensors claim more values than the file holds")
    read, entries = cache(partial(_read_values, file)), {}

    def take(key: str) -> Tensor:
        if read()[key].is_meta:
            raise damaged(file.name, f"it holds no values for {key}")
        return read()[key]

    for key, tensor in table.items():
        if tensor.nbytes > tensor.untyped_storage().nbytes():
            raise damaged(file.name, f"{key} claims more values than the file holds for it")
        entries[key] = Listing(tuple(tensor.shape), tensor.dtype, partial(take, key))
    return Contents(file.name, entries, (file.stamp,))


def read_old_checkpoint(path: Path) -> Contents:
    """All of it at once, as ComfyUI reads it."""
    file = WeightFile(path, use_mmap=False)
    return Contents(file.name, entries_of(_unpickle(file, "cpu")), (file.stamp,))


def _check_archive(file: WeightFile) -> None:
    with file.open() as stream:
        try:
            members = zipfile.ZipFile(stream).infolist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise UnusableFile(
                f"{file.name} is an incomplete download, or was cut off: the end of its archive "
                "is missing. Download it again."
            ) from error
    sizes = {member.filename.partition("/")[2]: member.file_size for member in members}
    if "data.pkl" not in sizes:
        raise UnusableFile(f"{file.name} is a ZIP archive. Unpack it and choose the file inside.")
    if sum(member.file_size for member in members) > file.size:
        raise damaged(file.name, "its archive claims more bytes than the file holds")
    if sizes.get("byteorder") == len("big"):  # torch would swap bytes that it has not read
        raise UnusableFile(f"{file.name} is big-endian. Use a safetensors file.")


def _check_checksums(file: WeightFile, ending: str = "") -> None:
    """Of the archive's members whose names end so. PyTorch itself does not look at them."""
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            if member.CRC and member.filename.endswith(ending):  # `torch.save` can leave it out
                try:
                    with archive.open(member) as content:
                        while content.read(2**20):
                            pass
                except Exception as error:  # each way of packing has errors of its own
                    raise damaged(file.name, "a part of it does not match its checksum") from error


def _unpickle(file: WeightFile, device: str) -> dict[str, Tensor]:
    # From a stream, because torch trusts a path's suffix more than the file's content.
    with file.open() as stream:
        try:
            state = torch.load(stream, map_location=device, weights_only=True)
        except pickle.UnpicklingError as error:
            if zipfile.is_zipfile(stream):
                _check_checksums(file, "data.pkl")
            raise UnusableFile(
                f"{file.name} holds Python objects besides tensors. Unpickling those could run "
                "code, so it was not loaded. Use a safetensors file."
            ) from error
        except Exception as error:  # torch reports damage with a dozen different types
            raise damaged(file.name, "PyTorch cannot read it, so it may be cut off") from error
    return {
        key: value.detach()
        for key, value in _unwrap(state).items()
        if isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided
    }


def _unwrap(state: object) -> Mapping[Any, Any]:
    """The state dict inside a training checkpoint."""
    for wrapper in _WRAPPERS:
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    return state if isinstance(state, Mapping) else {}


def _read_values(file: WeightFile) -> dict[str, Tensor]:
    _check_checksums(file)
    state, seen = _unpickle(file, "cpu"), set()
    file.stamp.check_unchanged()
    for key, tensor in state.items():
        # CLIPSave cannot write tensors that share a storage or skip through one.
        storage = tensor.untyped_storage()
        is_whole = tensor.nbytes == storage.nbytes() and tensor.is_contiguous()
        if storage.data_ptr() in seen or not is_whole:
            state[key] = tensor.clone(memory_format=torch.contiguous_format)
        else:
            seen.add(storage.data_ptr())
    return state
