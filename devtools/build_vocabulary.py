"""Derive tokenizer_data/merges.txt from Qwen's own qwen.tiktoken.

    python devtools/build_vocabulary.py path/to/qwen.tiktoken

tokenizer_data/README.md says where to get that file.
"""

import argparse
import base64
import hashlib
from pathlib import Path

SOURCE_SHA256 = "b2b1b8dfb5cc5f024bafc373121c6aba3f66f9a5a0269e243470a1de16a33186"
DATA_FOLDER = Path(__file__).resolve().parent.parent / "tokenizer_data"


def byte_letters() -> dict[int, str]:
    """The printable character that stands for each byte in a byte-level vocabulary."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {
        **{byte: chr(byte) for byte in printable},
        **{byte: chr(256 + index) for index, byte in enumerate(others)},
    }


def last_merge(token: bytes, ranks: dict[bytes, int]) -> list[bytes]:
    """The two tokens that are left when the bytes of `token` are merged in order of rank."""
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        _, at = min(
            (ranks.get(parts[at] + parts[at + 1], len(ranks)), at) for at in range(len(parts) - 1)
        )
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def merge_lines(source: bytes) -> list[str]:
    ranks = {
        base64.b64decode(token): int(rank) for token, rank in map(bytes.split, source.splitlines())
    }
    letters = byte_letters()
    return [
        " ".join(part.decode("latin-1").translate(letters) for part in last_merge(token, ranks))
        for token in sorted(ranks, key=ranks.__getitem__)
        if len(token) > 1
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description="Derive merges.txt from qwen.tiktoken.")
    parser.add_argument("source", type=Path)
    source = parser.parse_args().source.read_bytes()
    if hashlib.sha256(source).hexdigest() != SOURCE_SHA256:
        parser.error(f"this is not Qwen's vocabulary, whose SHA-256 is {SOURCE_SHA256}")
    merges = "".join(f"{line}\n" for line in merge_lines(source)).encode()
    (DATA_FOLDER / "merges.txt").write_bytes(merges)
    checksum = f"{hashlib.sha256(merges).hexdigest()}  merges.txt\n"
    (DATA_FOLDER / "SHA256SUMS").write_bytes(checksum.encode())
    print(checksum, end="")


if __name__ == "__main__":
    main()
