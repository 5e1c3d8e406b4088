"""PyTorch checkpoints, such as Tencent's `byt5_model.pt`.

`torch.load(mmap=True)` maps copy-on-write, which Windows charges in full against the page file.
So torch reads only the table of tensors, and their bytes are mapped like any other file's.
"""

import pickle
import struct
import zipfile
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from .contents import Contents, Entry
from .disk import WeightFile
from .problems import UnusableFile, damaged

_WRAPPERS = ("state_dict", "module", "model")
_MOST_TIES = 4  # a whole T5 lists its embedding table under four names
_LOCAL_HEADER = struct.Struct("<26xHH")  # a ZIP member's, ending in the lengths of what follows


def read_torch_archive(file: WeightFile) -> Contents:
    records = _storage_records(file)
    table = _unpickle(file, "meta")
    if sum(tensor.nbytes for tensor in table.values()) > _MOST_TIES * file.size:
        raise damaged(file.name, "its tensors claim more values than the file holds")
    starts = {key: _storage_start(tensor, records) for key, tensor in table.items()}
    located = {key: start for key, start in starts.items() if start is not None}
    read_whole = cache(partial(_unpickle, file, "cpu"))

    entries, seen = {}, set()
    for key, tensor in table.items():
        if tensor.nbytes > tensor.untyped_storage().nbytes():
            raise damaged(file.name, f"{key} claims more values than the file holds for it")
        load: Callable[[], Tensor]
        if len(located) < len(table):
            load = partial(_from_whole_file, file, read_whole, key)
        else:
            load = partial(_from_storage, file, located[key], tensor, located[key] in seen)
            seen.add(located[key])
        entries[key] = Entry(tuple(tensor.shape), tensor.dtype, load)
    return Contents(file.name, entries, (file.stamp,))


def _storage_records(file: WeightFile) -> dict[int, int]:
    """The length of each uncompressed member of the archive, by the offset of its bytes."""
    records = {}
    with file.open() as stream:
        try:
            archive = zipfile.ZipFile(stream)
            for member in archive.infolist():
                if member.compress_type == zipfile.ZIP_STORED:
                    stream.seek(member.header_offset)
                    skipped = sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size)))
                    records[stream.tell() + skipped] = member.file_size
                    # torch would swap the bytes of storages that it has not read.
                    if member.filename.endswith("/byteorder") and member.file_size == len("big"):
                        raise UnusableFile(f"{file.name} is big-endian. Use a safetensors file.")
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise UnusableFile(
                f"{file.name} is an incomplete download, or was cut off: the end of its archive "
                "is missing. Download it again."
            ) from error
    if not any(name.endswith("/data.pkl") for name in archive.namelist()):
        raise UnusableFile(f"{file.name} is a ZIP archive. Unpack it and choose the file inside.")
    claimed = sum(member.file_size for member in archive.infolist())
    if max([claimed, *map(sum, records.items())]) > file.size:
        raise damaged(file.name, "its archive claims more bytes than the file holds")
    return records


def _unpickle(file: WeightFile, device: str) -> dict[str, Tensor]:
    # From a stream, because torch trusts a path's suffix more than the file's content.
    with file.open() as stream:
        try:
            state = torch.load(stream, map_location=device, weights_only=True)
        except pickle.UnpicklingError as error:
            raise UnusableFile(
                f"{file.name} is damaged, or holds Python objects besides tensors. Unpickling "
                "those could run code, so it was not loaded. Use a safetensors file."
            ) from error
        except Exception as error:  # torch reports damage with a dozen different types
            raise damaged(file.name, "PyTorch cannot read it, so it may be cut off") from error
    return {
        key: value
        for key, value in _unwrap(state).items()
        if isinstance(key, str) and isinstance(value, Tensor) and value.layout == torch.strided
    }


def _unwrap(state: object) -> Mapping[Any, Any]:
    """The state dict inside a training checkpoint."""
    for wrapper in _WRAPPERS:
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    return state if isinstance(state, Mapping) else {}


def _storage_start(tensor: Tensor, records: Mapping[int, int]) -> int | None:
    """Where a meta tensor's bytes lie. Older torch does not say, and repacking misleads it."""
    storage = tensor.untyped_storage()
    start = getattr(storage, "_checkpoint_offset", -1)
    return start if records.get(start) == storage.nbytes() else None


def _from_storage(file: WeightFile, start: int, table_entry: Tensor, is_tied: bool) -> Tensor:
    count = table_entry.untyped_storage().nbytes() // table_entry.itemsize
    storage = file.tensor(start, count * table_entry.itemsize, table_entry.dtype, (count,))
    view = storage.as_strided(table_entry.shape, table_entry.stride(), table_entry.storage_offset())
    # CLIPSave cannot write tensors that share a storage or skip through one.
    if is_tied or view.numel() < count or not view.is_contiguous():
        return _own_copy(view)
    return view


def _from_whole_file(file: WeightFile, read: Callable[[], dict[str, Tensor]], key: str) -> Tensor:
    state = read()
    file.stamp.check_unchanged()
    if state[key].is_meta:
        raise damaged(file.name, f"it holds no values for {key}")
    return _own_copy(state[key])


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
