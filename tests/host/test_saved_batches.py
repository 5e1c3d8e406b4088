"""A saved batch loads as the batch that was saved."""

import shutil

import folder_paths
import pytest
import torch
from comfy.model_management import InterruptProcessingException

from glyph_encoder import GlyphEncoderError
from glyph_encoder.devtools.graphs import encoding, node
from glyph_encoder.nodes import saver
from glyph_encoder.nodes.conditioning_files import GlyphLoadConditioning, GlyphSaveConditioning
from glyph_encoder.text_encoders.conditioning_file import save_conditioning


@pytest.fixture
def labels(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    return tmp_path / "labels"


def priced(price):
    return [[torch.zeros(1, 1, 2), {"price": price}]]


def save(prices, prefixes=("labels/seed",), names=()):
    return GlyphSaveConditioning.execute([*map(priced, prices)], prefixes, names)[0]


def load(name="labels", batch=""):
    """The prices, the names and the report."""
    output = GlyphLoadConditioning.execute(name, batch=batch)
    return [each[0][1]["price"] for each in output[0]], output[1], output.ui.as_dict()["text"][0]


def test_the_newest_batch_loads_and_the_older_can_be_chosen(labels):
    save_conditioning(labels / "seed_00001_.safetensors", priced(0))  # as earlier releases did
    assert load() == ([0], ["seed"], "Files loaded: 1.")
    save([1, 2], names=["jam", "fig"])
    save([1, 3], names=["jam", "fig"])
    prices, names, report = load()
    assert (prices, names) == ([1, 3], ["jam", "fig"])
    assert [line[:7] for line in report.splitlines()[2:]] == ["Batch 1", "Batch 0"]
    assert [load(batch=each)[0] for each in ("1", "0", "All")] == [[1, 2], [0], [0, 1, 2, 1, 3]]
    with pytest.raises(GlyphEncoderError, match=r"(?s)no batch '7'.*Batch 2 was saved"):
        load(batch="7")


def test_rows_keep_their_order_whatever_their_files_are_called(labels):
    save([1, 2, 3], ["labels/plum", "labels/jam", "labels/apple"])
    shutil.copy(labels / "jam_00001_.safetensors", labels / "jam copy.safetensors")
    assert load()[0] == [1, 2, 3]
    assert load("labels/*p*_*")[:2] == ([1, 3], ["plum", "apple"])


def test_a_pattern_picks_one_of_two_batches_and_each_folder_has_its_own(labels):
    save([1, 2], ["labels/positive"])
    save([3, 4, 5], ["labels/negative", "other/a", "labels/negative"])
    assert [load(name)[0] for name in ("labels/pos*", "labels", "other")] == [[1, 2], [3, 5], [4]]


def test_a_cancelled_save_is_no_batch_until_it_is_finished(labels, monkeypatch):
    def cancel_after_one():
        if any(labels.iterdir()):
            raise InterruptProcessingException

    with monkeypatch.context() as patch, pytest.raises(InterruptProcessingException):
        patch.setattr(saver, "throw_exception_if_processing_interrupted", cancel_after_one)
        save([1, 2, 3])
    for name in ("labels", "labels/seed*"):
        with pytest.raises(GlyphEncoderError, match=r"(?s)no whole batch.*1 of its 3 files"):
            load(name)
    assert load(batch="1")[0] == load("labels/seed_00001_.safetensors")[0] == [1]
    save([1, 2, 3])
    assert load(batch="all")[0] == load()[0] == [1, 2, 3]


@pytest.mark.parametrize("content", [None, b"", b"\2\0\0\0\0\0\0\0{}"])
def test_a_batch_that_lost_a_file_is_passed_over_and_named(labels, content):
    save([1, 2])
    save([1, 3])
    lost = labels / "seed_00004_.safetensors"
    lost.unlink() if content is None else lost.write_bytes(content)
    prices, _, report = load()
    assert (prices, "is not whole: it has 1 of its 2 files" in report) == ([1, 2], True)


def test_names_are_safe_as_a_prefix(labels):
    given = [
        "1/2 price",
        "A jar " * 99,
        "招牌" * 60,
        "%year%",
        "..",
        "nul.x",
        "a\nb",
        "Jam 2",
        "jam 2",
    ]
    save(range(len(given)), names=given)
    names = load()[1]
    assert (names[0], names[-2:]) == ("1_2_price", ["Jam 2", "jam 2-2"])
    for name in names:
        folder, stem, *_ = folder_paths.get_save_image_path(name, str(labels))
        assert (folder.rstrip("/\\"), stem) == (str(labels), name)
        (labels / f"{stem}_00001_.png").touch()


class TestInAServer:
    @pytest.fixture
    def run(self, server, qwen_file, request):
        """Saves two typed batches. Gives the run, and the names that the first folder loads."""
        folder = request.node.name

        def run(text):
            graph = {"clip": encoding(qwen_file.name, "none", "")["clip"]}
            for key, prompts in {"a": text, "b": "One\nTwo"}.items():
                graph[key] = node("GlyphTextEncodeBatch", clip=["clip", 0], text=prompts)
                graph[f"save {key}"] = node(
                    "GlyphSaveConditioning",
                    conditioning=[key, 0],
                    filename_prefix=f"{folder}/{key}/x",
                )
            saved = server.run(graph)
            loading = node("GlyphLoadConditioning", name=f"{folder}/a")
            loaded = server.run({"load": loading, "show": node("PreviewAny", source=["load", 1])})
            assert (saved.error, loaded.error) == (None, None)
            return saved, loaded.outputs["show"]["text"]

        run.folder = server.base_dir / "output" / folder
        return run

    def test_a_change_and_its_undoing_each_give_their_batch(self, run):
        for text in ("Jam £4\nFig", "Jam £5\nFig", "Jam £4\nFig", "Fig", "Jam"):
            assert run(text)[1] == text.replace(" £", "_").split()

    def test_only_a_deleted_file_is_written_again(self, run):
        def times():
            return {path: path.stat().st_mtime_ns for path in run.folder.glob("*/*")}

        run("Jam\nFig\nPlum")
        before, lost = times(), run.folder / "a" / "x_00002_.safetensors"
        lost.unlink()
        assert run("Jam\nFig\nPlum")[1] == ["Jam", "Fig", "Plum"]
        assert {path for path, time in times().items() if time != before.get(path)} == {lost}
