"""Tell a file's format from its first bytes, whatever its name says."""

import codecs
from pathlib import Path

from .contents import Contents
from .disk import WeightFile
from .gguf_file import read_gguf
from .problems import UnusableFile, cut_off
from .safetensors_file import read_safetensors
from .torch_file import read_legacy_torch_file, read_torch_archive

_LEGACY_TORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_ARCHIVE_MAGICS = (b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")
_DOWNLOAD_DIRECTLY = "Delete it, and download the file from its direct link."


def read_contents(path: Path, use_mmap: bool) -> Contents:
    file = WeightFile(path, use_mmap)
    with file.open() as stream:
        head = stream.read(512)
    if head.startswith(b"GGUF"):
        return read_gguf(file)
    # Eight bytes of length come first, and the top ones are zero unless the header lies.
    if head[8:9] == b"{" and (b"\0" in head[:8] or not head[:8].isascii()):
        return read_safetensors(file)
    if head.startswith(b"PK\x03\x04"):
        return read_torch_archive(file)
    if head.startswith(b"\x80") and _LEGACY_TORCH_MAGIC in head[:32]:
        return read_legacy_torch_file(file)
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return read_safetensors(file)
    if 0 < file.size <= 8 and b"\0" in head:
        raise cut_off(file.name, file.size)
    raise UnusableFile(f"{file.name} {_what_it_is_instead(head)}")


def _what_it_is_instead(head: bytes) -> str:
    if not head:
        return "is empty: the download failed. Download it again."
    if not any(head):
        return "starts with nothing but zeros: the download is incomplete. Download it again."
    if head.startswith(_ARCHIVE_MAGICS):
        return "is a compressed archive. Unpack it and choose the file inside."
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = head.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
    if text.startswith("version https://git-lfs"):
        return (
            "is a Git LFS pointer, a small note that stands for the real file. Run `git lfs pull` "
            "in its repository, or download the file from its direct link."
        )
    if text.startswith("<"):
        return f"is a web page (HTML) saved under the file's name. {_DOWNLOAD_DIRECTLY}"
    if "\ufffd" not in text[:-1] and "".join(text.split()).isprintable():
        return f"is text, not weights. It starts with {text[:60]!r}."
    return "is not a safetensors, GGUF or PyTorch file."
