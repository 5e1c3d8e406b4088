"""The decoder call alone, with no target or template, against `transformers`."""

from dataclasses import replace

import pytest
import torch

from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import reference_qwen, relative_error
from glyph_encoder.text_encoders.cache.results import ResultCache
from glyph_encoder.text_encoders.cache.store import DiskStore
from glyph_encoder.text_encoders.engine.caching import encode_cached
from glyph_encoder.text_encoders.engine.decoder import DecoderEngine
from glyph_encoder.text_encoders.engine.host import Host
from glyph_encoder.text_encoders.engine.request import Request
from glyph_encoder.text_encoders.families import QWEN3VL_4B, Taps
from glyph_encoder.text_encoders.models.decoder import Decoder
from glyph_encoder.text_encoders.models.spans import DeepStack
from glyph_encoder.text_encoders.options import Options
from glyph_encoder.text_encoders.weights import open_encoders

pytestmark = pytest.mark.usefixtures("kernels")

SIZE = standins.QwenSize(128, 4, 4, 2, 128, vocabulary=2000, family=QWEN3VL_4B)
TAPS = Taps((0, 2, 4), normed=True)
HOST = Host(Options("", "", "exact", "cpu"), None)
ROWS = 150


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    path = standins.write_qwen(tmp_path_factory.mktemp("call") / "qwen", SIZE, "fp32")
    return open_encoders([path], "krea2")[0]


@pytest.fixture
def call(weights, tmp_path):
    """Each engine is new, unless one is given. They share a cache on disk if asked to."""

    def call(request, engine=None, cached=False):
        cache = ResultCache(DiskStore(tmp_path)) if cached else None
        engine = engine or DecoderEngine(Decoder(weights), "exact", tmp_path)
        return encode_cached(engine, [request], TAPS, HOST, cache)[0]

    return call


def with_a_picture(seed=0, text=0):
    """Rows 20 to 44 are a picture of 4 x 6, and rows 130 to 140 and the last three are padding."""
    random = torch.Generator().manual_seed(seed)
    rows, positions = torch.randn(ROWS, 128, generator=random), torch.arange(ROWS).repeat(3, 1)
    rows[44:] += text
    positions[:, 20:44] = 20 + torch.cartesian_prod(*map(torch.arange, (1, 4, 6))).t()
    positions[:, 44:] -= 18
    mask = [not (130 <= row < 140 or row >= ROWS - 3) for row in range(ROWS)]
    added = DeepStack(torch.arange(20, 44), torch.randn(2, 24, 128, generator=random))
    return Request(rows, positions, mask, added, common_rows=12)


def test_every_input_has_its_meaning(call):
    request, reference = with_a_picture(), reference_qwen(standins.qwen_state(SIZE), SIZE)
    entering, is_picture = [], torch.zeros(1, ROWS, dtype=torch.bool)
    is_picture[0, 20:44] = True
    for block in reference.layers[::2]:
        block.register_forward_pre_hook(lambda _, given: entering.append(given[0].clone()))
    with torch.no_grad():
        last = reference(
            inputs_embeds=request.rows[None].clone(),
            attention_mask=torch.tensor([request.key_mask]).long(),
            position_ids=request.positions[:, None],
            visual_pos_masks=is_picture,
            deepstack_visual_embeds=list(request.deepstack.features),
        ).last_hidden_state
    expected = torch.stack([*entering, last], dim=2)[0]
    assert relative_error(call(request).rows, expected) < 1e-4
    read = [149, 3, 135, 141]
    assert relative_error(call(replace(request, read=read)).rows, expected[read]) < 1e-4


def test_ids_give_what_their_embeddings_do(call, weights):
    ids = list(range(100, 130))
    rows = weights.tensors["model.embed_tokens.weight"].data[ids]
    assert torch.equal(call(Request(ids)).rows, call(Request(rows)).rows)


def test_rows_that_nobody_reads_or_looks_at_are_not_computed(call, passes):
    call(Request([5] * 30, key_mask=[True] * 10 + [False] * 20, read=range(4, 8)))
    call(Request([5] * 30, key_mask=[False] * 20 + [True] * 10, read=range(20, 30)))
    assert passes["qwen"] == [8, 10]


def test_a_picture_is_known_by_its_positions_and_computed_once(call, weights, passes, tmp_path):
    engine = DecoderEngine(Decoder(weights), "exact", tmp_path)
    call(with_a_picture(), engine)
    again = call(with_a_picture(text=1), engine)
    assert passes["qwen"] == [ROWS, ROWS - 44]
    assert torch.equal(again.rows, call(with_a_picture(text=1)).rows)


def test_each_input_is_part_of_the_key(call):
    request = with_a_picture()
    rows, features = request.rows.clone(), request.deepstack.features.clone()
    rows[-1, -1] += 1e-3
    features[1, 5, 5] += 1e-3
    changes = {
        "rows": rows,
        "positions": request.positions + 1,
        "key_mask": [True] * ROWS,
        "deepstack": DeepStack(request.deepstack.rows, features),
        "read": range(1, ROWS),
    }
    assert [call(request, cached=True).status.cached for _ in range(2)] == [False, True]
    for name, value in changes.items():
        changed = replace(request, **{name: value})
        found = call(changed, cached=True)
        assert not found.status.cached and torch.equal(found.rows, call(changed).rows), name
