import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from filelock import FileLock

from glyph_encoder import TextEncoder
from glyph_encoder.corpus import read_manifest
from glyph_encoder.devtools.overwriting import start_overwriting
from glyph_encoder.devtools.standins import write_qwen
from glyph_encoder.text_encoders.conditioning_file import load_conditioning, verify
from glyph_encoder.text_encoders.models.decoder import Decoder

PROMPTS = [
    "A cat",
    'A long banner over a street that says "SALE, 50% off"',
    "招牌“营业中”",
    "A cat",
]


@pytest.fixture
def source(tmp_path):
    return write_table(tmp_path / "prompts.tsv", PROMPTS)


def write_table(path, prompts):
    rows = "".join(f"{number}\t{prompt}\n" for number, prompt in enumerate(prompts))
    path.write_text(f"id\tprompt\n{rows}", encoding="utf-8")
    return path


def stamps(out):
    files = (out / "conditioning").glob("*.safetensors")
    return {path.stem: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def test_files_hold_what_the_library_encodes(encode, encoder_files, source, out):
    run = encode(source, "--precision", "exact")
    assert run.status == 0
    assert "Encoded: 3\nShared with an identical prompt: 1" in run.out
    entries = list(read_manifest(out))
    assert [entry["prompt"] for entry in entries] == PROMPTS
    assert entries[1]["lettering"] == ["SALE, 50% off"]

    encoder = TextEncoder.load(*encoder_files, precision="exact", device="cpu")
    for entry in entries:
        [expected] = encoder.encode([entry["prompt"]])
        [[text, options]] = load_conditioning(out / entry["file"])
        assert text.shape[1] == entry["tokens"]
        assert (text - expected.text).norm() <= 1e-4 * expected.text.norm()
        glyphs = options.get("conditioning_byt5small")
        torch.testing.assert_close(glyphs, expected.glyphs, rtol=1e-3, atol=1e-4)
        assert entry["glyph_tokens"] == (0 if glyphs is None else glyphs.shape[1])


def test_only_missing_damaged_and_changed_items_are_redone(encode, tmp_path, out):
    prompts = [f"Poster {number}" for number in range(5)]
    encode(write_table(tmp_path / "a.tsv", prompts))
    before = stamps(out)
    (out / "conditioning/0.safetensors").unlink()
    damaged = out / "conditioning/1.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    prompts[2] = "Another poster altogether"

    run = encode(write_table(tmp_path / "a.tsv", prompts))
    assert "Encoded: 3\nAlready up to date: 2" in run.out
    assert {name for name, stamp in stamps(out).items() if stamp == before[name]} == {"3", "4"}
    for entry in read_manifest(out):
        assert load_conditioning(out / entry["file"])[0][0].shape[1] == entry["tokens"]


@pytest.mark.parametrize("lost", ["manifest.jsonl", ".ledger.sqlite"])
def test_a_damaged_manifest_or_ledger_costs_no_encoding(encode, source, out, lost):
    encode(source)
    before = stamps(out), (out / "manifest.jsonl").read_bytes()
    (out / lost).write_bytes(b"damaged" * 100)
    assert encode(source).status == 0
    assert (stamps(out), (out / "manifest.jsonl").read_bytes()) == before


# A shell starts a background job with SIGINT ignored, and children inherit that.
AS_IN_A_TERMINAL = """
import runpy, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
runpy.run_module("glyph_encoder", run_name="__main__")
"""


@pytest.mark.parametrize("how", ["SIGINT", "SIGKILL"])
@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_a_stopped_run_resumes(encode, encode_arguments, tmp_path, out, how):
    source = write_table(tmp_path / "a.tsv", [f"Poster {number}" for number in range(150)])
    arguments = encode_arguments(source, "--batch-tokens", 1)
    with subprocess.Popen(
        [sys.executable, "-c", AS_IN_A_TERMINAL, *arguments], cwd=tmp_path
    ) as run:
        while len(stamps(out)) < 3 and run.poll() is None:
            time.sleep(0.005)
        run.send_signal(getattr(signal, how))
    assert run.returncode == {"SIGINT": 130, "SIGKILL": -9}[how]
    finished = stamps(out)
    assert 3 <= len(finished) < 150

    assert encode(source).status == 0
    assert finished.items() <= stamps(out).items()
    assert [verify(out / entry["file"]) for entry in read_manifest(out)] == [True] * 150
    assert len(list((out / "conditioning").iterdir())) == 150


@pytest.mark.parametrize(
    "flags", [("--rules", "vendor"), ("--target", "qwen_image"), ("--precision", "exact")]
)
def test_other_options_are_refused(encode, source, out, flags):
    encode(source)
    before = stamps(out)
    run = encode(source, *flags)
    assert (run.status, stamps(out)) == (2, before)
    assert f"{flags[0]} was" in run.err


def test_weights_are_known_by_content(encode, encoder_files, source, tmp_path):
    encode(source)
    copy = shutil.copyfile(encoder_files[0], tmp_path / "renamed.safetensors")
    assert "Already up to date: 4" in encode(source, "--qwen", copy).out
    run = encode(source, "--qwen", write_qwen(tmp_path / "other.safetensors", seed=1))
    assert (run.status, "--qwen was" in run.err) == (2, True)


def test_a_bad_row_leaves_the_rest_and_sets_the_status(encode, tmp_path, out):
    run = encode(write_table(tmp_path / "a.tsv", ["A cat", "", "A dog"]))
    assert (run.status, [entry["id"] for entry in read_manifest(out)]) == (1, ["0", "2"])
    assert "a.tsv, line 3" in run.err


def test_without_byt5_lettering_gets_a_notice(command, encoder_files, source, out):
    assert command("encode", source, "--qwen", encoder_files[0], "--out", out).status == 0
    entry = list(read_manifest(out))[1]
    assert entry["glyph_tokens"] == 0
    assert "ByT5" in entry["notices"][0]


def test_files_of_removed_rows_stay_until_pruned(encode, source, out):
    encode(source)
    (out / "conditioning/mine.safetensors").touch()
    assert (
        "no longer listed (--prune deletes them): 2" in encode(write_table(source, PROMPTS[:2])).out
    )
    assert len(stamps(out)) == 5
    encode(source, "--prune")
    assert set(stamps(out)) == {"0", "1", "mine"}


def test_nothing_is_pruned_while_a_row_is_bad(encode, tmp_path, out):
    (source := tmp_path / "a.csv").write_text("id,prompt,label\na,A cat,x\nb,A dog,x\nc,A fox,x\n")
    encode(source)
    source.write_text("id,prompt,label\na,A cat,x\nb,A dog, asleep,x\n")
    run = encode(source, "--prune")
    assert (run.status, set(stamps(out))) == (1, {"a", "b", "c"})
    assert "deletes nothing while a row is bad): 2" in run.out


def test_identical_prompts_are_copied_where_links_fail(encode, source, out, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    encode(source)
    first, repeat = (out / f"conditioning/{number}.safetensors" for number in (0, 3))
    assert first.read_bytes() == repeat.read_bytes()


def test_the_output_may_lie_in_the_source_tree(encode, make_tree):
    tree = make_tree({"cat/1.png": "", "dog/1.png": ""})
    for _ in range(2):
        run = encode(tree, "--template", "A {}", "--out", tree / "cache", "--list")
        assert [(entry["class_id"], entry["media"]) for entry in run.listed] == [
            (0, (tree / "cat/1.png").resolve().as_posix()),
            (1, (tree / "dog/1.png").resolve().as_posix()),
        ]


def test_a_second_run_on_one_folder_is_refused(encode, source, out):
    out.mkdir()
    with FileLock(out / ".lock"):
        run = encode(source)
    assert (run.status, "Another run" in run.err, stamps(out)) == (2, True, {})


def test_another_programs_manifest_is_left_alone(encode, source, out):
    out.mkdir()
    (out / "manifest.jsonl").write_text("mine")
    assert (encode(source).status, (out / "manifest.jsonl").read_text()) == (2, "mine")


def test_a_terminal_shows_progress_and_an_estimate(encode, source, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert re.search(r"Encoding: 100%.*\[\d\d:\d\d<00:00.*3 prompts", encode(source).err)


def test_unsafe_ids_stay_inside_the_folder(encode, tmp_path, out):
    ids = ["../up", str(tmp_path / "absolute"), "NUL", "cat", "Cat"]
    (tmp_path / "a.csv").write_text("id,prompt\n" + "".join(f"{i},A {i}\n" for i in ids))
    assert encode(tmp_path / "a.csv").status == 0
    assert [entry["id"] for entry in read_manifest(out)] == ids
    written = list(tmp_path.rglob("*.safetensors"))
    assert [path.parent for path in written] == [out / "conditioning"] * len(ids)


@pytest.mark.parametrize("limit", [300, 3000])
def test_batch_tokens_sets_the_size_of_a_pass(encode, tmp_path, monkeypatch, limit):
    rows, forward = [], Decoder.forward

    def counting(self, spans, *rest):
        rows.append(sum(len(span.embeddings) for span in spans if span.start))  # no template
        return forward(self, spans, *rest)

    monkeypatch.setattr(Decoder, "forward", counting)
    source = write_table(tmp_path / "a.tsv", [f"{n} " + "fox " * 90 for n in range(35)])
    assert encode(source, "--batch-tokens", limit).status == 0
    assert limit - 100 < max(rows) <= limit


@pytest.mark.skipif(sys.platform == "win32", reason="writes into a mapped file")
def test_weights_overwritten_in_mid_run_leave_no_file(encode, source, tmp_path, out, monkeypatch):
    qwen, forward = write_qwen(tmp_path / "qwen.safetensors"), Decoder.forward

    def overwriting(self, spans, *rest):
        if spans[-1].start:
            start_overwriting(qwen)
        return forward(self, spans, *rest)

    monkeypatch.setattr(Decoder, "forward", overwriting)
    run = encode(source, "--qwen", qwen)
    assert (run.status, stamps(out)) == (2, {})
    # Where Linux grants a lease, the writer is caught before it has changed anything.
    assert re.search("qwen.safetensors (was opened for writing|changed on disk)", run.err)
