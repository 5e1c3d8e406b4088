"""Ids, splits, filters and statistics, which all show in a dry run."""

import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from glyph_encoder import tokenize
from glyph_encoder.corpus.ids import file_stem
from glyph_encoder.corpus.pipeline import pack_batches
from glyph_encoder.corpus.plan import Job

AWKWARD_IDS = ["../../x", "/etc/x", r"C:\x", "nul", "NUL", "com1", "aux.txt", "a.", "a ", "a", "A"]


@pytest.fixture
def dry_run(command, tmp_path):
    def dry_run(name, content, *flags):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return command("encode", tmp_path / name, "--dry-run", "--list", *flags)

    return dry_run


@given(st.lists(st.text(min_size=1) | st.sampled_from([*AWKWARD_IDS, "𠀀" * 300]), unique=True))
def test_file_names_are_safe_and_distinct_whatever_the_case(ids):
    stems = [file_stem(row_id) for row_id in ids]
    assert len({stem.casefold() for stem in stems}) == len(ids)
    for stem in stems:
        assert not re.search(r'[\x00-\x20<>:"/\\|?*.]', stem)
        assert not re.fullmatch(r"con|prn|aux|nul|com\d|lpt\d", stem, re.IGNORECASE)
        assert len(f"{stem}.safetensors".encode()) <= 255


def test_a_duplicate_id_names_both_lines(dry_run):
    run = dry_run("a.csv", "id,prompt\n7,A cat\n8,A dog\n7,A fox\n")
    assert (run.status, [entry["prompt"] for entry in run.listed]) == (1, ["A cat", "A dog"])
    assert re.search(r"line 4: Duplicate id '7'.*line 2", run.err)


def test_repeated_lines_get_ids_of_their_own(dry_run):
    run = dry_run("a.txt", "A cat\n" * 3)
    assert (run.status, len({entry["file"] for entry in run.listed})) == (0, 3)


def test_ids_and_splits_stay_when_rows_are_added(dry_run):
    def splits(numbers, seed):
        content = "".join(f"Poster {number}\n" for number in numbers)
        run = dry_run("a.txt", content, "--validation", "20%", "--seed", seed)
        return {entry["id"]: entry["split"] for entry in run.listed}

    before, after = splits(range(0, 600, 2), seed=1), splits(range(600), seed=1)
    assert before.items() <= after.items()
    assert 90 < list(after.values()).count("validation") < 150
    assert splits(range(600), seed=2) != after


def test_the_sources_own_split_is_kept(dry_run):
    run = dry_run("a.csv", "text,split\nA cat,Test\nA dog,\n")
    assert [entry["split"] for entry in run.listed] == ["test", "train"]


def test_filters_say_what_they_dropped_and_statistics_count_the_rest(dry_run):
    prompts = ["cat" + " cat" * count for count in range(9)]
    lengths = [len(tokens.qwen_ids) - tokens.crop for tokens in map(tokenize, prompts)]
    flags = ("--min-tokens", lengths[2], "--max-tokens", lengths[4])
    run = dry_run("a.txt", "\n".join(prompts), *flags)
    assert (run.status, [entry["tokens"] for entry in run.listed]) == (0, lengths[2:5])
    assert "Dropped by --min-tokens: 2\nDropped by --max-tokens: 4" in run.err
    assert f"min {lengths[2]}, median {lengths[3]}, p90 {lengths[4]}" in run.err


def test_a_dry_run_shows_every_notice_and_each_refused_prompt(dry_run):
    run = dry_run("a.txt", "".join(f'Sign "{n}\n' for n in range(30)) + "x" * 100_001)
    assert (run.status, run.err.count("notice: ")) == (1, 30)
    assert "error: a.txt, line 31" in run.err


@pytest.mark.parametrize("name", ["a.txt", "a.csv", "a.jsonl"])
def test_an_empty_source_is_an_error(dry_run, name):
    assert dry_run(name, "\n").status == 2


def test_a_dry_run_needs_no_torch_and_writes_nothing(tmp_path, out):
    (tmp_path / "a.txt").write_text("A cat")
    script = "import sys, glyph_encoder.__main__ as m; sys.exit(m.main() or 'torch' in sys.modules)"
    arguments = ["encode", "a.txt", "--dry-run", "--out", out]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True)
    assert not out.exists()


def test_batches_are_sorted_within_a_window_and_keep_to_the_budget():
    jobs = (Job("", "", "", "[]", tokens) for tokens in [1, 9, 4, 5, 30, 2])
    batches = pack_batches(jobs, window=4, tokens=10)
    assert [[job.tokens for job in batch] for batch in batches] == [[9], [5, 4, 1], [30], [2]]
