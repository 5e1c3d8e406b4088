"""With the compiled kernels, a prompt's bits are the same however its rows were reached."""

import dataclasses
import random

import pytest
import torch

import glyph_encoder as ge
from glyph_encoder.devtools import standins
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.cache import prefixes

pytestmark = [
    pytest.mark.usefixtures("kernels", "small_matrices_take_every_kernel"),
    pytest.mark.parametrize("kernels", ["compiled"], indirect=True),
]

# Wide enough that torch divides an activation among its threads.
QWEN25 = standins.QwenSize(256, 3, 2, 1, 1280, vocabulary=152064)
QWEN3 = dataclasses.replace(QWEN25, blocks=2, heads=4, kv_heads=2, family=families.QWEN3_4B)
CASES = [
    ("hunyuan_image", QWEN25, "bf16", "balanced", 3),
    ("qwen_image", QWEN25, "fp8_scaled", "exact", 5),
    ("longcat_image", QWEN25, "Q8_0", "balanced", 2),
    ("z_image", QWEN3, "fp16", "exact", 7),
    ("z_image", QWEN3, "Q4_K", "balanced", 1),
]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("target", "size", "storage", "precision", "count"), CASES, ids=[c[2] for c in CASES]
)
def test_any_split_gives_the_bits_of_a_fresh_encode(
    load, passes, threads, tmp_path, target, size, storage, precision, count
):
    path = standins.write_qwen(tmp_path / "qwen", size, storage)
    encoder = load(qwen=path, target=target, precision=precision)
    chance, template = random.Random(storage), ge.tokenize("", target)
    head = template.qwen_ids[: template.template_length]

    def tokens(ids):
        return dataclasses.replace(template, qwen_ids=[*head, *ids])

    def encode(*prompts):
        return [each.text for each in encoder.encode_tokens(map(tokens, prompts))]

    ids = [chance.randrange(1000, 9000) for _ in range(150)]
    threads(1)
    [expected] = encode(ids)
    threads(count)
    for shared in (1, 128, 149, 150, *chance.sample(range(2, 149), 2)):
        encoder.combined.text.prefixes.clear()
        encode([*ids[:shared], *range(chance.randrange(1, 9))])
        passes["qwen"].clear()
        assert torch.equal(encode(ids)[0], expected), shared
        assert sum(passes["qwen"]) == 150 - shared
    encoder.combined.text.prefixes.clear()
    assert torch.equal(encode([7], ids, ids[:40])[1], expected)


def test_padding_follows_a_reused_beginning(load, passes):
    encoder, prompt = load(target="longcat_image"), "A fox in the snow, by a frozen river"
    encoder.encode([f"{prompt} at dawn"])
    [reworded], [fresh] = encoder.encode([prompt]), load(target="longcat_image").encode([prompt])
    assert passes["qwen"][1] == 512 - reworded.tokens.qwen_count
    assert torch.equal(reworded.text, fresh.text)


def test_a_prompt_too_long_to_keep_is_still_encoded(load, passes, monkeypatch):
    monkeypatch.setattr(prefixes, "_RECENT_BYTES", 200_000)
    encoder = load()
    first, again = (encoder.encode(["fox " * 100])[0].text for _ in range(2))
    assert passes["qwen"][1] == again.shape[1]
    assert torch.equal(first, again)
