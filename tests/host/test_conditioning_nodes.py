import sys

import folder_paths
import pytest
import torch

import nodes as stock
from glyph_encoder import GlyphEncoderError
from glyph_encoder.nodes import user_files, watch
from glyph_encoder.nodes.conditioning_edit import GlyphMergeConditioning, GlyphRemoveLettering
from glyph_encoder.nodes.conditioning_files import GlyphLoadConditioning, GlyphSaveConditioning
from glyph_encoder.text_encoders.conditioning_file import save_conditioning

GLYPHS = "conditioning_byt5small"


def conditioning(rows, glyph_rows=0, width=8, **options):
    generator = torch.Generator().manual_seed(rows)
    if glyph_rows:
        options[GLYPHS] = torch.randn(1, glyph_rows, 1472, generator=generator)
    return [[torch.randn(1, rows, width, generator=generator), {"pooled_output": None, **options}]]


def glyphs(value):
    return value[0][1][GLYPHS]


def merge(a, b, mode="concatenate", blend=0.5):
    return GlyphMergeConditioning.execute(a, b, mode, blend)[0]


def save(value, prefix="conditioning/poster"):
    [name] = GlyphSaveConditioning.execute([value], [prefix])[0]
    return name


def load(name):
    [loaded] = GlyphLoadConditioning.execute(name)[0]
    return loaded


def listed():
    return GlyphLoadConditioning.define_schema().inputs[0].options


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    for label in ("input", "output"):
        (tmp_path / label).mkdir()
        monkeypatch.setattr(folder_paths, f"{label}_directory", str(tmp_path / label))


@pytest.mark.parametrize(
    "node",
    [GlyphMergeConditioning, GlyphRemoveLettering, GlyphSaveConditioning, GlyphLoadConditioning],
)
def test_the_host_accepts_the_schema(node):
    schema = node.GET_SCHEMA()
    assert schema.node_id == node.__name__
    assert all(socket.tooltip for socket in schema.inputs)


def test_concatenate_is_the_stock_one_with_both_letterings():
    a, b = conditioning(5, 3), conditioning(7, 4)
    merged = merge(a, b)
    assert torch.equal(merged[0][0], stock.ConditioningConcat().concat(a, b)[0][0][0])
    assert torch.equal(glyphs(merged), torch.cat([glyphs(a), glyphs(b)], dim=1))
    assert glyphs(a).shape[1] == 3


def test_average_is_the_stock_one_but_cuts_nothing():
    long, short = conditioning(7, 3), conditioning(5, 4)
    [[expected, _]] = stock.ConditioningAverage().addWeighted(long, short, 0.75)[0]
    merged = merge(long, short, "average", 0.25)
    torch.testing.assert_close(merged[0][0], expected)
    torch.testing.assert_close(merge(short, long, "average", 0.75)[0][0], expected)
    assert torch.equal(glyphs(merged), torch.cat([glyphs(long), glyphs(short)], dim=1))


def test_averaging_with_itself_changes_nothing():
    a = conditioning(5, 3)
    merged = merge(a, a, "average")
    assert torch.equal(merged[0][0], a[0][0])
    assert torch.equal(glyphs(merged), glyphs(a))


def test_the_ends_of_the_blend_are_the_inputs():
    a, b = conditioning(5, 3), conditioning(7, 4)
    assert merge(a, b, "average", 0.0) is a
    assert merge(a, b, "average", 1.0) is b


@pytest.mark.parametrize("mode", ["concatenate", "average"])
def test_lettering_on_one_side_or_none(mode):
    lettered, plain = conditioning(5, 3), conditioning(7)
    assert torch.equal(glyphs(merge(lettered, plain, mode)), glyphs(lettered))
    assert torch.equal(glyphs(merge(plain, lettered, mode)), glyphs(lettered))
    assert merge(plain, plain, mode)[0][1] == {"pooled_output": None}


def test_entries_merge_over_the_steps_that_they_share():
    def during(start, end, glyph_rows):
        return stock.ConditioningSetTimestepRange().set_range(
            conditioning(5, glyph_rows), start, end
        )[0]

    merged = merge(during(0, 0.5, 1) + during(0.5, 1, 2), during(0, 0.3, 4) + during(0.3, 1, 8))
    found = [(o["start_percent"], o["end_percent"], o[GLYPHS].shape[1]) for _, o in merged]
    assert found == [(0, 0.3, 5), (0.3, 0.5, 9), (0.5, 1, 10)]
    with pytest.raises(GlyphEncoderError, match="same step"):
        merge(during(0, 0.5, 1), during(0.5, 1, 1))


def test_masks_and_pooled_outputs_follow_the_text():
    a = conditioning(2, pooled_output=torch.zeros(1, 4))
    b = conditioning(3, pooled_output=torch.ones(1, 4), attention_mask=torch.tensor([[0, 1, 0]]))
    assert merge(a, b)[0][1]["attention_mask"].tolist() == [[1, 1, 0, 1, 0]]
    averaged = merge(a, b, "average", 0.25)[0][1]
    assert averaged["attention_mask"].tolist() == [[1, 1, 0]]
    assert averaged["pooled_output"].tolist() == [[0.25] * 4]


def test_the_places_of_pictures_follow_the_text():
    a = conditioning(2, minimax_token_tags=torch.tensor([0, 1]))
    b = conditioning(3, minimax_token_tags=torch.tensor([1, 0, 0]), image_slots=[1])
    joined, averaged = merge(a, b)[0][1], merge(a, b, "average")[0][1]
    assert (joined["minimax_token_tags"].tolist(), joined["image_slots"]) == ([0, 1, 1, 0, 0], [3])
    assert (averaged["minimax_token_tags"].tolist(), averaged["image_slots"]) == ([0, 1, 0], [1])
    before_text = merge(b, conditioning(1))[0][1]
    assert before_text["minimax_token_tags"].tolist() == [1, 0, 0, 1]
    assert before_text["image_slots"] == [1]


def test_conditionings_of_two_models_are_refused():
    with pytest.raises(GlyphEncoderError, match=r"\[1, 5, 8\] and \[1, 5, 16\]"):
        merge(conditioning(5), conditioning(5, width=16))


def test_remove_lettering_clears_what_zero_out_leaves():
    [zeroed] = stock.ConditioningZeroOut().zero_out(
        conditioning(5, 3, guidance=2) + conditioning(4)
    )
    removed = GlyphRemoveLettering.execute(zeroed)[0]
    assert [options for _, options in removed] == [
        {"pooled_output": None, "guidance": 2},
        {"pooled_output": None},
    ]
    assert removed[0][0] is zeroed[0][0]
    assert glyphs(zeroed).any()


def test_stock_settings_survive_saving_and_loading():
    [area] = stock.ConditioningSetAreaPercentage().append(conditioning(5, 3), 0.5, 0.5, 0, 0, 0.8)
    [masked] = stock.ConditioningSetMask().append(conditioning(4), torch.eye(8), "default", 1.0)
    original = area + masked
    name = save(original, "招牌\\shop front")
    assert listed() == ["招牌/ [output]", name]
    assert name == "招牌/shop front_00001_.safetensors [output]"
    loaded = load(name)
    for entry, expected in zip(loaded, original, strict=True):
        assert entry[1].pop("area", None) == expected[1].pop("area", None)
    torch.testing.assert_close(loaded, original, rtol=0, atol=0)


def test_saving_again_overwrites_nothing(monkeypatch):
    names = [save(conditioning(1)), save(conditioning(2))]
    next_name = folder_paths.get_save_image_path
    # As when another process takes the number first.
    monkeypatch.setattr(folder_paths, "get_save_image_path", lambda *a: (*next_name(*a)[:2], 1))
    names.append(save(conditioning(3)))
    assert [load(name)[0][0].shape[1] for name in names] == [1, 2, 3]


def test_hooks_are_named_as_unstorable():
    from comfy.hooks import HookGroup

    with pytest.raises(GlyphEncoderError, match=r"\['hooks'\] is of type HookGroup"):
        save(conditioning(5, hooks=HookGroup()))


@pytest.mark.parametrize("name", ["../out", "..\\out", "a/../../out", "{tmp}/out", "a\0", "", "."])
def test_names_cannot_leave_the_folders(tmp_path, name):
    name = name.format(tmp=tmp_path)
    save_conditioning(tmp_path / "out", conditioning(1))
    with pytest.raises(GlyphEncoderError, match="relative name"):
        save(conditioning(1), name)
    with pytest.raises(GlyphEncoderError, match="relative name"):
        load(name)
    assert "relative name" in GlyphLoadConditioning.validate_inputs(f"{name} [output]")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["input", "out", "output"]


@pytest.mark.skipif(sys.platform == "win32", reason="symbolic links need a privilege there")
def test_links_cannot_leave_the_folders(tmp_path):
    save_conditioning(tmp_path / "private" / "a.safetensors", conditioning(1))
    (tmp_path / "output" / "link").symlink_to(tmp_path / "private")
    with pytest.raises(GlyphEncoderError, match="inside"):
        load("link/a.safetensors [output]")
    with pytest.raises(GlyphEncoderError, match="inside"):
        save(conditioning(1), "link/b")


def test_an_overlong_name_is_a_clear_error():
    for attempt in (lambda name: save(conditioning(1), name), load):
        for name in ("x" * 300, "x" * 300 + "/a"):
            with pytest.raises(GlyphEncoderError):
                attempt(name)


def test_a_corpus_loads_beyond_the_end_of_the_list(tmp_path, monkeypatch):
    monkeypatch.setattr(user_files, "MAX_LISTED", 2)
    for name in ("input/corpus/0/1", "input/corpus/0/2", "input/corpus/1/3", "output/loras/4"):
        save_conditioning(tmp_path / f"{name}.safetensors", conditioning(int(name[-1])))
    assert listed() == [
        f"corpus/{each} [input]" for each in ("0/", "1/", "0/1.safetensors", "0/2.safetensors")
    ]
    assert GlyphLoadConditioning.validate_inputs("corpus/1/3.safetensors") is True
    [typed] = GlyphLoadConditioning.execute(listed()[0], "corpus/1/3.safetensors")[0]
    assert typed[0][0].shape[1] == 3
    assert "There is no" in GlyphLoadConditioning.validate_inputs("corpus/1/3.safetensors [output]")


def test_a_folder_or_a_pattern_gives_its_files_in_order_with_their_names(tmp_path):
    def batch(name):
        loaded, names = GlyphLoadConditioning.execute(name).result
        return [(each[0][0].shape[1], name) for each, name in zip(loaded, names, strict=True)]

    for rows, name in enumerate(["tomato", "胡萝卜", ""], 1):
        GlyphSaveConditioning.execute([conditioning(rows)], ["labels [a]/seed"], [name])
    for rows in (10, 9):
        save_conditioning(
            tmp_path / f"output/labels [a]/x[1]{rows}.safetensors", conditioning(rows)
        )
    (tmp_path / "output/labels [a]/notes.txt").touch()
    seeds, others = [(1, "tomato"), (2, "胡萝卜"), (3, "seed")], [(9, "x[1]9"), (10, "x[1]10")]
    assert listed()[0] == "labels [a]/ [output]"
    assert batch(listed()[0]) == batch("labels [a]") == seeds + others
    assert (batch("labels [a]\\Seed_*"), batch("labels [a]/x[1]* [output]")) == (seeds, others)
    assert "There is no" in GlyphLoadConditioning.validate_inputs("labels [a]/z*")
    assert "relative name" in GlyphLoadConditioning.validate_inputs("../output/*")

    before = GlyphLoadConditioning.fingerprint_inputs("labels [a]")
    save(conditioning(4), "labels [a]/seed")
    assert GlyphLoadConditioning.fingerprint_inputs("labels [a]") != before


def test_a_replaced_file_is_loaded_again(tmp_path):
    path = tmp_path / "input" / "a.safetensors"
    save_conditioning(path, conditioning(1, strength=1))
    before = GlyphLoadConditioning.fingerprint_inputs(path.name)
    assert GlyphLoadConditioning.fingerprint_inputs(path.name) == before
    save_conditioning(path, conditioning(1, strength=2), overwrite=True)
    assert GlyphLoadConditioning.fingerprint_inputs(path.name) != before


def test_a_file_under_a_linked_name_is_loaded_again_only_when_it_changes(tmp_path):
    path = tmp_path / "input" / "linked.safetensors"
    save_conditioning(path, conditioning(1))
    before = GlyphLoadConditioning.fingerprint_inputs("", None)
    GlyphLoadConditioning.execute("", path.name)
    assert GlyphLoadConditioning.fingerprint_inputs("", None) == before
    save_conditioning(path, conditioning(2), overwrite=True)
    assert GlyphLoadConditioning.fingerprint_inputs("", None) != before


def test_a_watch_forgets_nothing_silently_at_its_limit(monkeypatch):
    monkeypatch.setattr(watch, "MAX_FILES", 2)
    files = watch.Watch(len)
    files.add("a"), files.add("b"), files.add("b")
    assert files.version() == 0
    files.add("c")
    assert files.version() == 1


def test_a_bad_prefix_is_refused_before_anything_is_encoded():
    assert "cannot contain ':'" in GlyphSaveConditioning.validate_inputs(["%date:yyyy%/p"])
    assert GlyphSaveConditioning.validate_inputs(["%year%/p"]) is True
    assert GlyphSaveConditioning.validate_inputs([None]) is True
