import json
import random

import pytest
import torch
from torch.utils.data import DataLoader

from glyph_encoder import GlyphEncoderError
from glyph_encoder.corpus import ConditioningDataset, LengthBucketSampler, collate_conditioning


@pytest.fixture
def folder(encode, tmp_path, out):
    prompts = [f'A sign "{"x" * n}"' if n % 3 else "A cat" + " cat" * n for n in range(14)]
    (tmp_path / "a.txt").write_text("\n".join(prompts))
    encode(tmp_path / "a.txt", "--validation", 0.4)
    return out


def test_spawned_workers_give_padded_batches_with_masks(folder):
    dataset = ConditioningDataset(folder / "manifest.jsonl")
    items = {item["id"]: item for item in dataset}
    loader = DataLoader(
        dataset,
        batch_sampler=LengthBucketSampler(dataset, 4),
        collate_fn=collate_conditioning,
        num_workers=2,
        multiprocessing_context="spawn",  # as on Windows
    )
    for batch in loader:
        for place, row_id in enumerate(batch["id"]):
            item = items.pop(row_id)
            for stream in ("text", "glyphs"):
                padded, mask = batch[stream][place], batch[f"{stream}_mask"][place]
                expected = padded[:0] if item[stream] is None else item[stream]
                assert torch.equal(padded[mask], expected)
                assert not padded[~mask].any()
    assert not items


def test_a_batch_without_lettering_has_an_empty_glyph_stream(folder):
    dataset = ConditioningDataset(folder)
    batch = collate_conditioning([dataset[0], dataset[3]])
    assert (batch["glyphs"].shape, batch["glyphs_mask"].shape) == ((2, 0, 1472), (2, 0))


def test_splits_partition_the_manifest(folder):
    train, validation = (ConditioningDataset(folder, name) for name in ("train", "validation"))
    assert len(train) + len(validation) == 14
    assert {item["split"] for item in validation} == {"validation"}
    with pytest.raises(GlyphEncoderError, match="train, validation"):
        ConditioningDataset(folder, "test")


@pytest.mark.parametrize(
    ("change", "message"), [({"version": 2}, "version 2"), ({"file": "../x"}, "line 1 is damaged")]
)
def test_a_manifest_that_cannot_be_trusted_is_refused(folder, change, message):
    entry = ConditioningDataset(folder).entry(0)
    (folder / "manifest.jsonl").write_text(json.dumps(entry | change))
    with pytest.raises(GlyphEncoderError, match=message):
        ConditioningDataset(folder)


def test_the_sampler_groups_lengths_and_reshuffles_each_epoch():
    lengths = random.Random(0).choices(range(5, 300), k=1003)
    sampler = LengthBucketSampler(lengths, 8, seed=3)
    first, second = list(sampler), list(sampler)
    assert first != second
    assert len(first) == len(sampler)
    assert sorted(index for batch in first for index in batch) == list(range(1003))
    padded = sum(len(batch) * max(lengths[index] for index in batch) for batch in first)
    assert padded < 1.05 * sum(lengths)
    sampler.set_epoch(0)
    assert list(sampler) == first


def test_drop_last_leaves_only_full_batches():
    assert [len(b) for b in LengthBucketSampler(range(10), 4, drop_last=True)] == [4, 4]
    assert list(LengthBucketSampler([5], 4, drop_last=True)) == []
