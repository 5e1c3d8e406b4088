"""The cache of what a CLIP returns. Each new loader stands for a restart."""

import threading
from pathlib import Path

import comfy.clip_model
import comfy.sd
import comfy.sd1_clip
import comfyui_version
import pytest
import safetensors.torch
import torch
from comfy.text_encoders import qwen_vl
from comfy_extras.nodes_textgen import TextGenerate

import nodes
from glyph_encoder.devtools import comfy_standins, standins
from glyph_encoder.devtools.graphs import node
from glyph_encoder.devtools.local_queue import local_queue
from glyph_encoder.devtools.resizing import resized
from glyph_encoder.nodes.adapter import fingerprint, gathering
from glyph_encoder.nodes.adapter.weights.mapped import MappedWeight
from glyph_encoder.nodes.encode import GlyphTextEncodeBatch
from glyph_encoder.nodes.twin_loaders import (
    GlyphDualLoadCLIP,
    GlyphLoadCLIP,
    GlyphLTXTextEncoderLoader,
)
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.cache import results
from glyph_encoder.text_encoders.cache.results import finish_writing
from glyph_encoder.text_encoders.cache.store import DiskStore
from glyph_encoder.text_encoders.engine.engine import Engine

PROMPT = "a red fox runs over the snow"
SAMPLING = {"sampling_mode": "on", "temperature": 5.0, "top_k": 50, "top_p": 0.95, "min_p": 0.0}
SAMPLING |= {"repetition_penalty": 1.0, "seed": 1}


def conditioning(clip, prompt=PROMPT, **options):
    return clip.encode_from_tokens_scheduled(clip.tokenize(prompt, **options))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def entries(tmp_path):
    return lambda: finish_writing() or list(tmp_path.glob("cache/entries/*/*"))


@pytest.fixture
def idle(monkeypatch):
    """Calls a function that must run no module and read no weight."""

    def idle(function, *given, **named):
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.Module, "_call_impl", None)
            patch.setattr(Engine, "encode_with", None)
            patch.setattr(MappedWeight, "_values", None)
            return function(*given, **named)

    return idle


@pytest.fixture
def qwen(ours, qwen_file):
    options = {"qwen": qwen_file, "byt5": None, "target": "qwen_image", "cache": True}
    return lambda **others: ours(**options | others)


@pytest.fixture
def gemma(text_encoders_dir, base_dir, monkeypatch):
    """Loads a narrow Gemma 3, with LTX's projection unless it is given a type."""
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda _: comfy.sd.TEModel.GEMMA_3_12B)
    path, projection = text_encoders_dir / "cached_gemma.safetensors", "cached_ltx.safetensors"
    if not path.exists():
        size = {"width": 64, "feed_forward": 64, "blocks": 6, "query_width": 512, "key_width": 256}
        recipes = standins.recipes_of(families.GEMMA3, vocabulary=512, **size)
        tokenizer = {"spiece_model": standins.spiece_model(families.GEMMA3)}
        standins.write_safetensors(path, recipes, "fp32", 0, tokenizer)
        state = {
            f"text_embedding_projection.{kind}_aggregate_embed.{name}": torch.randn(shape)
            for kind in ("video", "audio")
            for name, shape in (("weight", (16, 64 * 7)), ("bias", (16,)))
        }
        (base_dir / "models" / "checkpoints").mkdir(exist_ok=True)
        safetensors.torch.save_file(state, base_dir / "models" / "checkpoints" / projection)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 1, "vocab_size": 512, "num_hidden_layers": 6}

    def load(**options):
        options = {"device": "cpu", **options}
        return GlyphLTXTextEncoderLoader.execute(path.name, projection, **options).result[0]

    with resized(sizes, {}, (16, 16)):
        yield load


@pytest.fixture
def t5_and_clip_l(text_encoders_dir):
    """FLUX's pair: our T5, and a model that ComfyUI's forward runs."""
    narrow = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    narrow |= {"num_hidden_layers": 2, "projection_dim": 64}
    names = ["cached_clip_l.safetensors", "cached_t5.safetensors"]
    with (
        comfy_standins.configured(comfy.clip_model.CLIPTextModel, narrow),
        resized({}, {"d_model": 256, "d_ff": 256, "num_heads": 2, "d_kv": 64, "num_layers": 2}),
        comfy_standins.told("CLIP_L", "T5_XXL"),
    ):
        model = comfy_standins.empty_model("flux", 2, {})
        for name, each in zip(names, comfy_standins.transformers_of(model), strict=True):
            comfy_standins.write(text_encoders_dir / name, each, "bf16", {})
        yield lambda **options: GlyphDualLoadCLIP.execute(*names, type="flux", **options).result[0]


@pytest.mark.parametrize("load", ["qwen", "gemma", "t5_and_clip_l"])
def test_a_hit_runs_nothing_and_its_entry_is_the_conditioning(load, request, idle, entries):
    load = request.getfixturevalue(load)
    first = load()
    miss = conditioning(first)
    [[rows, extras]], [entry] = miss, entries()
    held = rows.nbytes + sum(each.nbytes for each in extras.values() if torch.is_tensor(each))
    assert held < entry.stat().st_size < held + 1000
    for clip in (first, load()):
        assert_equal(idle(conditioning, clip), miss)


def test_writing_into_a_result_spoils_no_later_one(qwen):
    clip, expected = qwen(), conditioning(qwen(cache=False))
    for _ in range(3):
        assert_equal(found := conditioning(clip), expected)
        found[0][0].zero_()


def test_all_that_changes_a_result_changes_its_key(qwen, write_lora, with_lora, reports):
    def with_layer(clip):
        return nodes.CLIPSetLastLayer().set_last_layer(clip, -2)[0]

    def with_setting(clip):
        clip.cond_stage_model.qwen25_7b.layer_norm_hidden_state = True
        return with_layer(clip)

    name = write_lora({"text_encoders.transformer.model.layers.0.mlp.up_proj": (512, 256)})
    changes = [with_layer, with_setting, lambda it: with_lora(it, name)]
    for change in [lambda it: it, *changes, lambda it: with_lora(it, name, 0.5)]:
        found = conditioning(change(qwen()))
        assert not reports[-1].status.cached
        assert_equal(found, conditioning(change(qwen(cache=False))))
        assert_equal(found, conditioning(change(qwen())))
        assert reports[-1].status.cached


def test_another_version_of_comfyuis_code_misses(qwen, reports, monkeypatch, request):
    request.addfinalizer(fingerprint._digest_of_files.cache_clear)
    clip, read, added = qwen(), Path.read_bytes, {}
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + added.get(path.name, b""))

    def is_hit(updated=None):
        added[updated] = b"# a fix"
        fingerprint._digest_of_files.cache_clear()
        conditioning(clip)
        return reports[-1].status.cached

    assert [is_hit(), is_hit(), is_hit("qwen_image.py"), is_hit()] == [False, True, False, True]
    assert not is_hit("sd1_clip.py")
    monkeypatch.setattr(comfyui_version, "__version__", "9.9.9")
    assert not is_hit()


@pytest.mark.parametrize("place", ["object", "class", "hook", "patch"])
def test_nothing_is_cached_or_served_while_another_packs_code_runs(
    qwen, place, monkeypatch, entries, reports
):
    clip, factor = qwen(), [2.0]
    plain, wrapper = conditioning(clip)[0][0], clip.cond_stage_model.qwen25_7b

    def scaled(module, tokens):
        rows, *others = module(tokens)
        return rows * factor[0], *others

    if place == "object":
        wrapper.encode = lambda tokens: scaled(wrapper, tokens)
    elif place == "class":
        monkeypatch.setattr(comfy.sd1_clip.SDClipModel, "encode", scaled)
    elif place == "hook":
        wrapper.register_forward_hook(lambda _, __, out: (out[0] * factor[0], *out[1:]))
    else:
        clip.patcher.add_object_patch("qwen25_7b.encode", lambda tokens: scaled(wrapper, tokens))
    for factor[0] in (2.0, 4.0):
        assert torch.equal(conditioning(clip)[0][0], plain * factor[0])
    assert len(entries()) == 1 and "This result is not cached" in reports[-1].text()


def test_a_picture_does_not_outlive_a_change_to_comfyuis_tower(ours, monkeypatch):
    def load(cache):
        return ours(target="qwen_image", byt5=None, cache=cache)

    clip, picture = load(True), {"images": [torch.rand(1, 56, 56, 3)]}
    before = conditioning(clip, **picture)
    monkeypatch.setattr(qwen_vl.VisionMLP, "forward", lambda _, x: x)
    expected = conditioning(load(False), **picture)
    assert not torch.equal(expected[0][0], before[0][0])
    for each in (clip, load(True)):
        assert_equal(conditioning(each, **picture), expected)


def test_a_reworded_scene_finds_its_lettering_behind_the_dual_loader(
    narrow_host, narrow_file, byt5_file, reports
):
    narrow_host("QWEN25_7B")
    names, size = (narrow_file("QWEN25_7B").name, byt5_file.name), standins.SMALL_BYT5
    for scene in ('a shop, "OPEN"', 'a bar at night, "OPEN"'):
        with (
            comfy_standins.told("QWEN25_7B", "BYT5_SMALL_GLYPH"),
            resized({}, {"num_layers": size.blocks, "d_ff": size.feed_forward}),
        ):
            conditioning(GlyphDualLoadCLIP.execute(*names, type="hunyuan_image").result[0], scene)
    assert "Cache: hit for ByT5 only" in reports[-1].status_lines()


def test_a_prompt_with_weights_has_the_same_bits_whatever_came_before(t5_and_clip_l, card):
    expected = conditioning(t5_and_clip_l(cache=False), "(red:1.3)")
    clip = t5_and_clip_l()
    GlyphTextEncodeBatch.execute([clip], ["(red:1.3)", "a longer one", "red"])
    conditioning(clip, "red")
    assert_equal(conditioning(clip, "(red:1.3)"), expected)


def test_ltxs_layers_never_cross_the_bus(gemma, card):
    clip = gemma(device="gpu")
    conditioning(clip, "now its weights are there")
    card.uploaded = card.downloaded = 0
    [[rows, _]] = conditioning(clip, PROMPT * 3)
    layers = rows.shape[1] * 64 * 7 * 2  # as bf16
    rotations = rows.shape[1] * 2 * 2 * 256 * 4
    assert rows.is_cpu and card.downloaded < layers and card.uploaded < rotations + layers


def test_a_batch_holds_the_layers_of_few_prompts_at_once(gemma, monkeypatch):
    monkeypatch.setattr(gathering, "_GROUP_BYTES", 1024 * 64 * 8 * 4)  # one pass, as when published
    asked, encode = [], Engine.encode_with

    def counting(self, inputs, *others):
        asked.extend([sum(each.length for each in inputs)] * bool(self.weights.identity))
        return encode(self, inputs, *others)

    monkeypatch.setattr(Engine, "encode_with", counting)
    clip, prompts = gemma(), [f"{n} {PROMPT * 8}" for n in range(12)]
    found = GlyphTextEncodeBatch.execute([clip], prompts).result[0]
    assert len(asked) > 1 and 512 < max(asked) <= 1024
    torch.testing.assert_close(found[-1], conditioning(gemma(cache=False), prompts[-1]))


def test_the_same_request_gives_the_same_text_at_once(twins, idle, reports):
    def load(cache=True):
        return twins("QWEN3VL_4B", "krea2", cache=cache)[0]

    def text(clip, prompt="A cat", length=4, image=None, **settings):
        return TextGenerate.execute(clip, prompt, length, SAMPLING | settings, image=image)[0]

    clip, restarted, uncached, image = load(), load(), load(False), torch.rand(1, 64, 64, 3)
    requests = [{}, {"seed": 2}, {"length": 2}, {"prompt": "A dog"}, {"top_k": 2}]
    for each in [*requests, {"image": image}, {"image": 1 - image}]:
        written = text(clip, **each)
        assert not reports[-1].status.cached and written == text(uncached, **each)
        assert idle(text, restarted, **each) == written and reports[-1].status.cached


def test_a_text_that_comfyuis_own_copy_generated_is_cached_too(twins, card, idle):
    first, restarted = (twins(cache=True, device="gpu")[0] for _ in range(2))
    ids = first.generate(first.tokenize("A cat"), False, 2)
    assert first.encoder.builtin is not None
    assert idle(restarted.generate, restarted.tokenize("A cat"), False, 2) == ids
    assert restarted.encoder.builtin is None


def test_an_empty_text_does_not_stick(gemma):
    clip = gemma()
    ids = [clip.generate(clip.tokenize("a fox"), False, length) for length in (3, 0, 3, 2)]
    assert ids[1:] == [[], ids[0], ids[0][:2]] and len(ids[0]) == 3


@pytest.fixture
def clip_l(t5_and_clip_l):
    def load(**options):
        with comfy_standins.told("CLIP_L"):
            name = "cached_clip_l.safetensors"
            return GlyphLoadCLIP.execute(name, type="stable_diffusion", **options).result[0]

    return load


@pytest.mark.parametrize("load", ["gemma", "t5_and_clip_l", "clip_l"])
def test_a_queue_of_any_encoder_has_the_bits_of_single_jobs(load, request, card, reports):
    """LTX keeps its layers on the GPU meanwhile, and ComfyUI's forward runs CLIP-L."""
    load, prompts = request.getfixturevalue(load), ["a fox", "(red:1.3) snow falls", PROMPT]
    graphs = [
        {
            "clip": node("Given", name="clip"),
            "encode": node("CLIPTextEncode", clip=["clip", 0], text=each),
            "kept": node("Keep", value=["encode", 0]),
        }
        for each in prompts
    ]
    with local_queue() as queue:
        queue.given["clip"] = load(device="gpu_streamed")
        found = [each.kept["kept"] for each in queue.run(*graphs)]
    assert [(it.status.ahead, it.status.cached) for it in reports] == [(2, False), *[(0, True)] * 2]
    alone = load(device="gpu_streamed", cache=False)
    assert_equal(found, [conditioning(alone, each) for each in prompts])


def test_a_pack_that_writes_into_a_pictures_features_spoils_no_later_prompt(ours, monkeypatch):
    def load(cache):
        return ours(target="qwen_image", byt5=None, cache=cache)

    monkeypatch.setattr(results, "_SMALL_BYTES", 0)
    written, put = threading.Event(), DiskStore.put
    monkeypatch.setattr(DiskStore, "put", lambda *given: written.wait(60) and put(*given))
    clip, picture = load(True), {"images": [torch.rand(1, 56, 56, 3)]}
    expected, model = conditioning(load(False), **picture), clip.cond_stage_model.qwen25_7b

    def stronger(embed, device):
        features, grid = type(model.transformer).preprocess_embed(model.transformer, embed, device)
        features *= 2
        written.set()
        return features, grid

    model.transformer.preprocess_embed = stronger
    assert_equal(conditioning(clip, **picture), conditioning(clip, **picture))
    del model.transformer.preprocess_embed
    for each in (load(True), clip):
        assert_equal(conditioning(each, **picture), expected)
