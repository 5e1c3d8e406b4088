"""Tell a file's format from its first bytes, whatever its name says."""

import codecs
from pathlib import Path

from ..errors import UnusableFile
from ..files.mapping import WeightFile
from .contents import Contents
from .gguf_file import read_gguf
from .problems import OldCheckpoint, cut_off
from .safetensors_file import read_safetensors
from .torch_file import read_torch_archive

HEAD_BYTES = 512
_LEGACY_TORCH_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_ARCHIVE_MAGICS = (b"\x1f\x8b", b"7z\xbc\xaf", b"Rar!", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")


def read_contents(path: Path, use_mmap: bool) -> Contents:
    file = WeightFile(path, use_mmap)
    with file.open() as stream:
        head = stream.read(HEAD_BYTES)
    if head.startswith(b"GGUF"):
        return read_gguf(file)
    # Eight bytes of length come first, and the top ones are zero unless the header lies.
    if head[8:9] == b"{" and (b"\0" in head[:8] or not head[:8].isascii()):
        return read_safetensors(file)
    if head.startswith(b"PK\x03\x04"):
        return read_torch_archive(file)
    if head[4:8] == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return read_safetensors(file)
    if 0 < file.size <= 8 and b"\0" in head:
        raise cut_off(file.name, file.size)
    if head.startswith(b"\x80") and _LEGACY_TORCH_MAGIC in head[:32]:
        # It has no table of contents, so its sizes cannot be checked before they are allocated.
        raise OldCheckpoint(
            f"{file.name} is a checkpoint in the format from before PyTorch 1.6. Use a "
            "safetensors file."
        )
    raise UnusableFile(f"{file.name} {failed_download(head) or _other_content(head)}")


def failed_download(head: bytes) -> str | None:
    """What was saved in place of the file, if its first bytes show that."""
    if not head:
        return "is empty: the download failed. Download it again."
    if not any(head):
        return "starts with nothing but zeros: the download is incomplete. Download it again."
    text = _as_text(head)
    if text.startswith("version https://git-lfs"):
        return (
            "is a Git LFS pointer, a small note that stands for the real file. Run `git lfs pull` "
            "in its repository, or download the file from its direct link."
        )
    if text.startswith("<"):
        return (
            "is a web page (HTML) saved under the file's name. Delete it, and download the file "
            "from its direct link."
        )
    return None


def _other_content(head: bytes) -> str:
    if head.startswith(_ARCHIVE_MAGICS):
        return "is a compressed archive. Unpack it and choose the file inside."
    text = _as_text(head)
    if "\ufffd" not in text[:-1] and "".join(text.split()).isprintable():
        return f"is text, not weights. It starts with {text[:60]!r}."
    return "is not a safetensors, GGUF or PyTorch file."


def _as_text(head: bytes) -> str:
    wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return head.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
