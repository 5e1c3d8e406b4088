"""Feed a trainer from an encoded folder, without the encoder."""

import math
import os
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, Sampler

from ..text_encoders.conditioning_file import GLYPHS_KEY, load_conditioning
from ..text_encoders.errors import GlyphEncoderError
from .errors import OutputError
from .manifest import Entry, find_manifest, locate_entries, parse_entry

GLYPH_WIDTH = 1472  # Glyph-ByT5's, for a batch in which no prompt has lettering

Item = dict[str, Any]


def load_streams(root: Path, entry: Entry) -> tuple[torch.Tensor, torch.Tensor | None]:
    """An entry's text [L, W], and its glyphs [M, 1472] if it has lettering."""
    text, options = load_conditioning(root / entry["file"])[0]
    glyphs = options.get(GLYPHS_KEY)
    return text[0], None if glyphs is None else glyphs[0]


class ConditioningDataset(Dataset[Item]):
    """The prompts of a manifest, or of one split of it.

    An item is the manifest's entry with `text` [L, W] and `glyphs` [M, 1472] or None. The dataset
    holds two numbers a prompt and no open file, so `DataLoader` workers copy it cheaply.
    """

    def __init__(self, manifest: str | os.PathLike[str], split: str | None = None) -> None:
        self._manifest = find_manifest(manifest).absolute()
        self._offsets = array("q")
        self.lengths = array("i")  # each item's text tokens, for `LengthBucketSampler`
        splits = set()
        for offset, entry in locate_entries(self._manifest):
            splits.add(entry["split"])
            if split in (None, entry["split"]):
                self._offsets.append(offset)
                self.lengths.append(entry["tokens"])
        if split is not None and split not in splits:
            raise OutputError(
                f"{self._manifest} has no split {split!r}, only: {', '.join(sorted(splits))}. "
                "`glyph-encoder encode --validation` makes one."
            )
        self._size = self._manifest.stat().st_size

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Item:
        entry = self.entry(index)
        text, glyphs = load_streams(self._manifest.parent, entry)
        return {**entry, "text": text, "glyphs": glyphs}

    def entry(self, index: int) -> Entry:
        """An item without its tensors."""
        with self._manifest.open("rb") as stream:
            if os.fstat(stream.fileno()).st_size != self._size:
                raise OutputError(f"{self._manifest} has changed. Create the dataset again.")
            stream.seek(self._offsets[index])
            return parse_entry(stream.readline(), f"Item {index} of {self._manifest}")


class LengthBucketSampler(Sampler[list[int]]):
    """Batches of similar length, for `DataLoader(batch_sampler=...)`.

    Each epoch shuffles the items, sorts them by length within buckets of `batches_per_bucket`
    batches, and shuffles the batches. The order depends only on `seed` and the epoch, which moves
    on with each pass unless `set_epoch` sets it.
    """

    def __init__(
        self,
        lengths: ConditioningDataset | Sequence[int],
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        seed: int = 0,
        batches_per_bucket: int = 50,
    ) -> None:
        if batch_size < 1 or batches_per_bucket < 1:
            raise GlyphEncoderError("batch_size and batches_per_bucket must be at least 1.")
        self._lengths = torch.tensor(
            lengths.lengths if isinstance(lengths, ConditioningDataset) else lengths
        )
        self.batch_size = batch_size
        self.drop_last = drop_last
        self._shuffle = shuffle
        self._seed = seed
        self._bucket_size = batch_size * batches_per_bucket
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        rounded = math.floor if self.drop_last else math.ceil
        return rounded(len(self._lengths) / self.batch_size)

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        self._epoch += 1

        def order(count: int) -> torch.Tensor:
            return (
                torch.randperm(count, generator=generator) if self._shuffle else torch.arange(count)
            )

        # Items are dropped before sorting, or the longest would be dropped every epoch.
        kept = order(len(self._lengths))[: len(self) * self.batch_size]
        buckets = torch.split(kept, self._bucket_size)
        by_length = torch.cat([b[self._lengths[b].argsort(stable=True)] for b in buckets])
        for batch in order(len(self)).tolist():
            yield by_length[batch * self.batch_size : (batch + 1) * self.batch_size].tolist()


def collate_conditioning(items: Sequence[Item]) -> dict[str, Any]:
    """Pad both streams on the right with zeros.

    Gives `text` [B, L, W], `glyphs` [B, M, 1472], their `text_mask` and `glyphs_mask` (True on
    real tokens), and a list for every other key. M is 0 if no prompt has lettering.
    """
    batch: dict[str, Any] = {key: [item[key] for item in items] for key in items[0]}
    lettered = [glyphs for glyphs in batch["glyphs"] if glyphs is not None]
    no_glyphs = lettered[0][:0] if lettered else batch["text"][0].new_zeros(0, GLYPH_WIDTH)
    batch["glyphs"] = [no_glyphs if glyphs is None else glyphs for glyphs in batch["glyphs"]]
    for stream in ("text", "glyphs"):
        lengths = torch.tensor([len(rows) for rows in batch[stream]])
        batch[stream] = pad_sequence(batch[stream], batch_first=True)
        batch[f"{stream}_mask"] = torch.arange(batch[stream].shape[1]) < lengths[:, None]
    return batch
