"""Paths, mappings and files that change."""

import gc
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from glyph_encoder import GlyphEncoderError, TextEncoder
from glyph_encoder.devtools.standins import write_qwen
from glyph_encoder.text_encoders.files import lease
from glyph_encoder.text_encoders.weights import change_mark, open_encoders

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
posix = pytest.mark.skipif(
    os.name == "nt", reason="Windows locks mapped files, and links need a privilege"
)


@pytest.mark.parametrize("name", ["my models", "模型 フォルダ", "модели [v2]", "100% {x} $HOME 🙂"])
def test_unusual_names(kit, tmp_path, name):
    (tmp_path / name).mkdir()
    qwen = shutil.copy(kit.qwen_file, tmp_path / name / f"{name}.SAFETENSORS")
    byt5 = shutil.copy(kit.byt5_file, tmp_path / name / f"{name} (1).sft")
    kit.assert_loads(qwen, byt5)
    kit.assert_loads(tmp_path / name)


@posix
def test_links_into_a_hub_cache(kit, tmp_path):
    (tmp_path / "snapshot").mkdir()
    items = list(kit.qwen.items())
    for number in (1, 2):
        kit.save(tmp_path / f"blobs/{number}", dict(items[number - 1 :: 2]))
        shard = tmp_path / f"snapshot/model-0000{number}-of-00002.safetensors"
        shard.symlink_to(f"../blobs/{number}")
    (tmp_path / "folder").symlink_to("snapshot")
    (tmp_path / shard.name).symlink_to(shard)
    (tmp_path / "qwen.safetensors").symlink_to(shard)
    for choice in (shard, "folder", shard.name, "qwen.safetensors"):
        kit.assert_loads(tmp_path / choice, kit.byt5_file)


@posix
def test_links_that_lead_nowhere_and_pipes(kit, tmp_path):
    (tmp_path / "broken").symlink_to("gone")
    kit.assert_refused(tmp_path / "broken", "link whose target is missing")
    (tmp_path / "loop").symlink_to("loop")
    kit.assert_refused(tmp_path / "loop", "cannot be read")
    os.mkfifo(tmp_path / "pipe")
    kit.assert_refused(tmp_path / "pipe", "not a regular file")


@pytest.mark.parametrize("misalignment", [1, 2, 4])
def test_misaligned_tensors(kit, tmp_path, misalignment):
    path = kit.join(tmp_path / "odd.safetensors", *kit.split(kit.qwen_file), misalignment)
    kit.assert_loads(path, kit.byt5_file)
    assert all(t.data.data_ptr() % 4 == 0 for t in open_encoders([path])[0].tensors.values())


def rewrite(path):
    """Other values of the same size, with the old modification time put back."""
    before, content = path.stat(), path.read_bytes()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the file system's clock is coarse
        with path.open("r+b") as stream:
            stream.seek(before.st_size // 3)
            stream.write(content[before.st_size // 3 :][::-1])
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "rewritten": (rewrite, "changed on disk"),
    "replaced": (lambda p: Path(shutil.copy2(p, f"{p}.new")).replace(p), "changed on disk"),
    "truncated": (lambda path: os.truncate(path, 100), "changed on disk"),
    "deleted": (Path.unlink, "was moved or deleted"),
}


@posix
@pytest.mark.parametrize("case", CHANGES)
@pytest.mark.parametrize("victim", ["qwen", "byt5"])
def test_a_change_is_noticed_before_the_next_encode(kit, tmp_path, case, victim):
    size = replace(kit.qwen_size, width=8, blocks=3, vocabulary=152064)
    paths = write_qwen(tmp_path / "qwen", size), shutil.copy(kit.byt5_file, tmp_path / "byt5")
    encoder = TextEncoder.load(*paths, device="cpu", cache_dir=tmp_path / "cache")
    encoder.encode(['"OPEN"'])
    before = change_mark(tmp_path / victim)
    change, event = CHANGES[case]
    change(tmp_path / victim)
    assert change_mark(tmp_path / victim) != before
    with pytest.raises(GlyphEncoderError, match=f"{victim} {event} after it was loaded"):
        encoder.encode(['"OPEN"'])


@posix
def test_identity_follows_every_shard(kit, tmp_path):
    items = list(kit.qwen.items())
    first, second = (
        kit.save(tmp_path / f"q-0000{n}-of-00002.safetensors", dict(items[n - 1 :: 2]))
        for n in (1, 2)
    )
    before, mark = open_encoders([first])[0], change_mark(first)
    assert open_encoders([second], mmap=False)[0].identity == before.identity
    assert change_mark(first) == mark
    rewrite(second)
    assert open_encoders([first])[0].identity != before.identity
    assert change_mark(first) != mark
    with pytest.raises(GlyphEncoderError, match=second.name):
        before.check_unchanged()


@posix
def test_a_repointed_link_is_noticed(kit, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(kit.qwen_file)
    qwen, _ = open_encoders([link])
    link.unlink()
    link.symlink_to(shutil.copy2(kit.qwen_file, tmp_path / "other"))
    with pytest.raises(GlyphEncoderError, match="current changed on disk"):
        qwen.check_unchanged()


def mappings(path):
    """The permissions of each mapping of a file."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split()[1] for line in lines if line.endswith(str(path))]


def is_open(path):
    return any(each.resolve() == path for each in Path("/proc/self/fd").iterdir())


@pytest.fixture
def no_collections():
    gc.disable()
    yield
    gc.enable()


@linux
@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_one_read_only_mapping_that_closes_with_the_last_tensor(
    kit, tmp_path, no_collections, kind
):
    """Windows commits memory for a private mapping, and locks a file while it is mapped or open."""
    path = tmp_path / "qwen"
    {
        "safetensors": lambda: kit.save(path, kit.marked(kit.qwen)),
        "gguf": lambda: write_qwen(path, kit.qwen_size, "Q8_0"),
    }[kind]()
    copied = open_encoders([path], mmap=False)
    assert not mappings(path)
    assert not is_open(path)

    first, second = open_encoders([path]), open_encoders([path])
    key = "model.embed_tokens.weight"
    table = first[0].tensors[key].data
    assert table.data_ptr() == second[0].tensors[key].data.data_ptr()
    del first, second
    assert mappings(path) == ["r--s"]
    assert torch.equal(table, copied[0].tensors[key].data)
    del table
    assert not mappings(path)
    assert not is_open(path)


@linux
def test_a_checkpoint_is_read_and_let_go(kit, tmp_path, no_collections):
    torch.save(kit.qwen, path := tmp_path / "qwen.pt")
    qwen, _ = open_encoders([path])
    assert not mappings(path) and not is_open(path)
    kit.assert_values(qwen.tensors, kit.qwen)


@linux
def test_dropping_an_encoder_that_has_run_lets_its_file_go(kit, tmp_path, no_collections):
    path = write_qwen(tmp_path / "qwen", replace(kit.qwen_size, width=8, vocabulary=152064))
    encoder = TextEncoder.load(path, device="cpu")
    encoder.encode(["a cat"])
    assert mappings(path)
    del encoder
    assert not mappings(path)


@linux
def test_a_refused_file_is_let_go(kit, tmp_path, no_collections):
    """Its owner is about to delete it."""
    state = kit.marked(kit.qwen)
    del state["model.norm.weight"]
    path = kit.save(tmp_path / "incomplete", state)
    try:
        open_encoders([path])
    except GlyphEncoderError:
        assert not mappings(path)
        assert not is_open(path)
    else:
        pytest.fail("The file was accepted.")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has leases.")
def test_a_forked_child_forgets_its_parents_leases(tmp_path):
    (path := tmp_path / "file").write_bytes(b"weights")
    wait, go = os.pipe()
    with lease.leased(path):
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(lease.writer_waits(path))
    os.write(go, b".")
    assert os.waitpid(child, 0)[1] == 0
