"""Our encode nodes, cancel, progress, the log and ComfyUI's flags."""

import shutil

import comfy.model_management as management
import comfy.utils
import folder_paths
import pytest
import safetensors.torch
import torch
from utils.extra_config import load_extra_path_config

import glyph_encoder as ge
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.encode import GlyphTextEncode, GlyphTextEncodeBatch
from glyph_encoder.nodes.loader import GlyphCLIPLoader

PROMPTS = ['A sign "ONE"', "a long walk " * 20, 'A sign "THREE"']


def batch(clip, text):
    return GlyphTextEncodeBatch.execute([clip], text).result[0]


@pytest.fixture
def on_progress(monkeypatch):
    monkeypatch.setattr(comfy.utils, "PROGRESS_THROTTLE_MIN_INTERVAL", 0, raising=False)

    def listen(listener):
        hook = lambda done, total, *_, **__: listener(done, total)  # noqa: E731
        monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", hook)

    return listen


@pytest.mark.parametrize(
    "text", [PROMPTS, ["\r\n\r\n".join(PROMPTS) + "\n"]], ids=["list", "lines"]
)
def test_a_batch_is_in_order_and_one_visit(ours, encode, on_progress, text):
    clip, steps = ours(), []
    on_progress(lambda *step: steps.append(step))
    conditionings = batch(clip, text)
    assert steps == [(1, 2), (2, 2)] * 2  # two blocks of each encoder
    for prompt, [[found, extras]] in zip(PROMPTS, conditionings, strict=True):
        expected, glyphs = encode(clip, prompt)
        assert relative_error(found, expected) < 1e-4
        assert ("conditioning_byt5small" in extras) == (glyphs is not None)


def test_a_bad_prompt_in_a_batch_is_named_by_its_number(ours):
    with pytest.raises(ge.GlyphEncoderError, match="Prompt 2: "):
        batch(ours(), ["fine", "x" * 200_000])


@pytest.mark.parametrize("many", [False, True])
def test_cancel_stops_within_a_block_and_spoils_nothing(ours, encode, on_progress, many):
    clip, steps = ours(cache=True), []
    on_progress(lambda *step: (steps.append(step), management.interrupt_current_processing()))
    with pytest.raises(management.InterruptProcessingException):
        batch(clip, PROMPTS) if many else encode(clip)
    assert len(steps) == 1
    on_progress(lambda *_: None)
    assert all(map(torch.equal, encode(clip), encode(ours())))


def test_the_lettering_input_replaces_the_quotes(ours, encode):
    clip = ours()
    outputs = GlyphTextEncode.execute(clip, 'like "Alien"', "A\nB").result
    [[_, extras]], report, lettered, entries = outputs
    assert torch.equal(extras["conditioning_byt5small"], encode(clip, '"A" and "B"')[1])
    assert lettered and entries == "A\nB" and 'Text "A". Text "B". ' in report
    assert not GlyphTextEncode.execute(clip, "no quotes", "").result[2]


def test_with_the_stock_node_notices_go_to_the_log(ours, encode, caplog):
    encode(ours(byt5=None), '(red:1.3) sign "OPEN"')
    assert "(red:1.3)" in caplog.text and "ByT5" in caplog.text


def test_with_the_stock_node_what_is_left_out_goes_to_the_log(ours, encode, caplog):
    with caplog.at_level("INFO"):
        assert encode(ours(), 'A door with no "EXIT" sign')[1] is None
    assert "Left out (negated): EXIT" in caplog.text


def test_our_node_takes_cores_clip_and_says_what_it_could_not_use(core, encode):
    [[rows, _]], report, *_ = GlyphTextEncode.execute(core(), "a cat", "HELLO").result
    assert torch.equal(rows, encode(core(), "a cat")[0])
    assert "ComfyUI's own encoder" in report and "`lettering` was not used" in report


def test_the_cache_is_on_by_default_in_comfyuis_cache_folder(
    qwen_in, encode, base_dir, monkeypatch, reports
):
    monkeypatch.delenv("GLYPH_ENCODER_CACHE_DIR")
    for expected in (False, True):
        [clip] = GlyphCLIPLoader.execute(qwen_in("bf16").name, "none", "hunyuan_image").result
        encode(clip, "cached by default")
        assert reports[-1].status.cached == expected
    assert list((base_dir / "user" / "__cache" / "glyph_encoder").rglob("*.safetensors"))


def test_extra_model_paths_and_gguf_files_are_listed(qwen_in, encode, tmp_path, monkeypatch):
    folders, suffixes = folder_paths.folder_names_and_paths["text_encoders"]
    monkeypatch.setitem(
        folder_paths.folder_names_and_paths, "text_encoders", ([*folders], suffixes)
    )
    (tmp_path / "我的 模型").mkdir()
    shutil.copy(qwen_in("Q4_K"), tmp_path / "我的 模型" / "通义 q4.gguf")
    config = tmp_path / "extra_model_paths.yaml"
    config.write_text("mine:\n  text_encoders: 我的 模型\n", encoding="utf-8")
    load_extra_path_config(str(config))
    assert "通义 q4.gguf" in GlyphCLIPLoader.INPUT_TYPES()["required"]["qwen_name"][1]["options"]
    [clip] = GlyphCLIPLoader.execute("通义 q4.gguf", "none", "hunyuan_image").result
    assert encode(clip)[0].isfinite().all()


def test_disable_mmap_reads_the_weights_into_memory(
    ours, encode, qwen_in, text_encoders_dir, set_flag
):
    set_flag("disable_mmap")
    path = shutil.copy(qwen_in("bf16"), text_encoders_dir / "unmapped.safetensors")
    clip = ours(qwen=path)
    assert torch.equal(encode(clip)[0], encode(ours("bf16"))[0])
    key = "qwen25_7b.transformer.model.layers.0.mlp.up_proj.weight"
    path.write_bytes(bytes(path.stat().st_size))  # a mapping would now show zeros
    found, expected = (each.cond_stage_model.state_dict()[key] for each in (clip, ours("bf16")))
    assert torch.equal(found, expected)


def test_the_fp32_flag_means_exact(ours, encode, set_flag):
    expected, _ = encode(ours("bf16"))
    set_flag("fp32_text_enc")
    assert torch.equal(encode(ours("bf16", precision="balanced"))[0], expected)


def test_the_fp8_flag_narrows_qwen_under_its_own_cache_key(
    ours, encode, qwen_in, text_encoders_dir, set_flag
):
    state = safetensors.torch.load_file(qwen_in("bf16"))
    state |= {k: v.to(torch.float8_e4m3fn) for k, v in state.items() if "_proj.weight" in k}
    safetensors.torch.save_file(state, path := text_encoders_dir / "plain_fp8.safetensors")
    expected, _ = encode(ours(qwen=path))
    wide, glyphs = encode(ours("bf16", cache=True))
    set_flag("fp8_e4m3fn_text_enc")
    clip = ours("bf16", cache=True)
    narrow, same_glyphs = encode(clip)
    assert torch.equal(narrow, expected)
    assert 1e-3 < relative_error(narrow, wide) < 0.1
    assert torch.equal(glyphs, same_glyphs)
