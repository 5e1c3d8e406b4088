"""Which files belong together: shards, their index, and the folders that people keep them in."""

import json
import re
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from ..errors import UnusableFile
from ..files.identity import reading
from ..prompt.text import count_of
from .contents import Contents, Listing
from .formats import HEAD_BYTES, failed_download, read_contents
from .gguf_conversion import unconverted
from .problems import damaged
from .wan_names import with_usual_names

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})(?P<end>\..+)")
_WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".pt", ".pth", ".bin", ".ckpt")
_LARGEST_INDEX = 16 * 1024**2  # Qwen's takes 58 kB
# A Hugging Face folder may hold one model in several of these. The first that exists is taken.
_STANDARD_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# In a diffusers pipeline, Tencent's Glyph-SDXL-v2 and Comfy Org's repositories.
_SUBFOLDERS = (
    "text_encoder",
    "text_encoder_2",
    "checkpoints",
    "text_encoders",
    "split_files/text_encoders",
)

FileSet = tuple[Path, ...]


def file_sets(path: Path) -> list[FileSet]:
    """The checkpoints that a path stands for, each as its one file or all of its shards."""
    with reading(path):
        if not path.is_dir():
            return [_file_set(path)]
        files = _weight_files(path) or [
            file for name in _SUBFOLDERS for file in _weight_files(path / name)
        ]
        if not files:
            raise UnusableFile(f"The folder {path} holds no weight files.")
        return list(dict.fromkeys(_file_set(file) for file in files))


def read_file_set(files: FileSet, use_mmap: bool) -> Contents:
    shards = [read_contents(file, use_mmap) for file in files]
    whole = _joined(shards) if len(shards) > 1 else shards[0]
    return with_usual_names(unconverted(whole) if whole.is_gguf else whole)


def _joined(shards: list[Contents]) -> Contents:
    entries: dict[str, Listing] = {}
    for shard in shards:
        if repeated := shard.entries.keys() & entries.keys():
            raise UnusableFile(
                f"{shard.name} repeats {min(repeated)} from an earlier shard, so the shards are "
                "not one set. Download them again."
            )
        entries.update(shard.entries)
    return replace(
        shards[0],
        name=f"{shards[0].name} (with its {count_of(len(shards) - 1, 'other shard')})",
        entries=entries,
        stamps=tuple(stamp for shard in shards for stamp in shard.stamps),
        layer_markers={k: v for shard in shards for k, v in shard.layer_markers.items()},
    )


def visible_files(folder: Path) -> list[Path]:
    """A folder's files, without the `._name` twins that macOS leaves on other file systems."""
    return sorted(file for file in folder.iterdir() if file.name[0] != "." and not file.is_dir())


def _weight_files(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    for name in _STANDARD_NAMES:
        if (folder / name).is_file():
            return [folder / name]
    return [file for file in visible_files(folder) if file.suffix.lower() in _WEIGHT_SUFFIXES]


def _file_set(path: Path) -> FileSet:
    path.stat()  # a missing file is reported as itself, not as its set
    if path.suffix.lower() == ".json":
        return _complete(path, _listed_shards(path))
    if (name := _SHARD_NAME.fullmatch(path.name)) and 0 < int(name["number"]) <= int(name["count"]):
        pattern = f"-of-{name['count']}{name['end']}"
        numbers = range(1, int(name["count"]) + 1)
        return _complete(path, [f"{name['stem']}-{number:05}{pattern}" for number in numbers])
    for index in sorted(path.parent.glob("[!.]*.index.json")):
        try:
            names = _listed_shards(index)
        except (UnusableFile, OSError):
            continue  # it need not be this file's index
        if path.name in names:
            return _complete(path, names)
    if path.is_symlink() and _SHARD_NAME.fullmatch(path.readlink().name):
        return _file_set(path.parent / path.readlink())
    return (path,)


def _complete(chosen: Path, names: list[str]) -> FileSet:
    """The named shards, from beside the chosen file or beside the file that it links to."""
    missing = [name for name in names if not (chosen.parent / name).exists()]
    if not missing:
        return tuple(chosen.parent / name for name in names)
    if chosen.is_symlink():
        # One step only: in Hugging Face's cache the next leads to a folder of nameless blobs.
        folder = (chosen.parent / chosen.readlink()).parent
        if all((folder / name).exists() for name in names):
            return tuple(folder / name for name in names)
    listed = ", ".join(missing[:4]) + ", ..." * (len(missing) > 4)
    raise UnusableFile(
        f"{chosen.name} belongs to a set of {len(names)} shards, and {len(missing)} of them "
        f"{'is' if len(missing) == 1 else 'are'} missing from {chosen.parent}: {listed}. Download "
        "every shard into that folder, or use a single file."
    )


def _listed_shards(index: Path) -> list[str]:
    if not index.is_file() or index.stat().st_size > _LARGEST_INDEX:
        raise UnusableFile(f"{index.name} is not an index of shards. Choose a weight file.")
    content = index.read_bytes()
    try:
        document = json.loads(content)  # given bytes, it allows for UTF-16 and byte order marks
    except (ValueError, RecursionError) as error:
        if diagnosis := failed_download(content[:HEAD_BYTES]):
            raise UnusableFile(f"{index.name} {diagnosis}") from error
        raise UnusableFile(
            f"{index.name} is not valid JSON ({error}). Download it again, or choose one of the "
            "shards instead."
        ) from error
    match document:
        case {"weight_map": dict(files)} if files and all(type(n) is str for n in files.values()):
            names = sorted(set(files.values()))
        case _:
            raise UnusableFile(
                f"{index.name} is not an index of shards: it has no weight_map. Choose a weight "
                "file, or its folder."
            )
    for name in names:
        parsed = PureWindowsPath(name)  # which knows both separators
        if parsed.anchor or ".." in parsed.parts or not parsed.parts or not name.isprintable():
            raise damaged(index.name, f"it lists {name!r}, which is not a file in its folder")
    return [PureWindowsPath(name).as_posix() for name in names]
