"""Load CLIP (Glyph) and its dual twin against the stock loaders, over ComfyUI's own types."""

import enum
import gc
import weakref

import comfy.clip_model
import comfy.sd
import comfy.sd1_clip
import pytest
import safetensors.torch
import torch
from comfy.text_encoders import llama, z_image
from comfy_extras.nodes_model_merging import CLIPMergeSimple

import glyph_encoder as ge
import nodes
from glyph_encoder.devtools import standins
from glyph_encoder.devtools.oracles import relative_error
from glyph_encoder.nodes.adapter.builtin import clip_type
from glyph_encoder.nodes.adapter.clip import GlyphCLIP
from glyph_encoder.nodes.adapter.loading.outline import published_outline, state_of
from glyph_encoder.nodes.encode import GlyphTextEncode, GlyphTextEncodeBatch
from glyph_encoder.nodes.self_check import GlyphSelfCheck
from glyph_encoder.nodes.twin_loaders import GlyphDualLoadCLIP, GlyphLoadCLIP
from glyph_encoder.text_encoders import families
from glyph_encoder.text_encoders.models.decoder import Decoder
from glyph_encoder.text_encoders.weights import open_encoders, open_for_host

PROMPT = 'A (red:1.3) shop sign that says "OPEN", and it is raining on “夜市”'
KINDS = [
    name
    for name in comfy.sd.TEModel.__members__
    if name.startswith(("QWEN25", "QWEN3_", "QWEN3VL"))
]


def types_of(loader):
    return loader.INPUT_TYPES()["required"]["type"][0]


def distinct_builds(loader, kinds, files):
    """One kind and type for each pair of classes that ComfyUI would build."""
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy.sd, "CLIP", lambda target, **_: target)
        for kind in kinds:
            patch.setattr(comfy.sd, "detect_te_model", lambda _, kind=kind: comfy.sd.TEModel[kind])
            for type in types_of(loader):
                chosen = clip_type(type)
                target = comfy.sd.load_text_encoder_state_dicts([{}] * files, None, chosen)
                bases = [
                    each.__name__ for each in (*target.clip.__mro__, *target.tokenizer.__mro__)
                ]
                found.setdefault((kind, *bases), (kind, type))
    return found


def conditioning(clip, prompt=PROMPT, **options):
    return clip.encode_from_tokens_scheduled(clip.tokenize(prompt, **options))


def picture(height=64, width=96):
    return torch.rand(1, height, width, 3, generator=torch.Generator().manual_seed(height))


@pytest.mark.parametrize(
    ("twin", "loader"),
    [(GlyphLoadCLIP, nodes.CLIPLoader), (GlyphDualLoadCLIP, nodes.DualCLIPLoader)],
)
def test_the_inputs_are_the_stock_loaders_and_then_ours(twin, loader, narrow_file):
    gguf = narrow_file("QWEN3_06B", "F32").name
    ours, theirs = (
        {**each["required"], **each["optional"]}
        for each in (twin.INPUT_TYPES(), loader.INPUT_TYPES())
    )
    assert list(ours) == [*theirs, "precision", "cache"]
    for name, (options, *_) in theirs.items():
        assert set(options) <= set(ours[name][1]["options"])
    assert ours["type"][1]["options"] == theirs["type"][0]
    assert ours["device"][1]["options"][0] == "default"
    assert gguf in next(iter(ours.values()))[1]["options"]


@pytest.mark.parametrize(("kind", "type"), distinct_builds(nodes.CLIPLoader, KINDS, 1).values())
def test_every_type_equals_load_clip(twins, assert_same, kind, type):
    clips = twins(kind, type)
    cases = [(PROMPT, {}), ("", {}), (PROMPT, {"images": [picture(), picture(32, 64)]})]
    for prompt, options in cases[: 3 if "VL" in kind or kind == "QWEN25_7B" else 2]:
        assert_same(*(conditioning(clip, prompt, **options) for clip in clips))


@pytest.mark.parametrize(
    "family", [families.QWEN25_VL, *families.QWEN3_FAMILIES], ids=lambda f: f.name
)
def test_comfyui_knows_each_published_encoder_by_its_outline(family, narrow_file):
    kind = family.comfy_name.upper()
    target = next(
        name for name, each in ge.text_encoders.prompt.TARGETS.items() if family in each.families
    )
    weights = open_encoders([narrow_file(kind)], target)[0]
    weights = type(weights)(family, family.architecture, weights.size, "", weights.tensors)
    outline = published_outline(weights)
    assert comfy.sd.detect_te_model(outline) == comfy.sd.TEModel[kind]


@pytest.mark.parametrize(
    ("width", "kv_heads", "family", "kind"),
    [
        (1024, 1, families.QWEN3_4B, "QWEN3_06B"),
        (2048, 1, families.QWEN3_4B, "QWEN3_2B"),
        (2048, 2, families.QWEN25_VL, "QWEN25_3B"),
    ],
)
def test_sizes_that_no_target_reads_are_opened_and_known(tmp_path, width, kv_heads, family, kind):
    size = standins.QwenSize(width, 1, 2, kv_heads, 64, vocabulary=64, family=family)
    for storage in ("bf16", "F16"):
        weights = open_for_host(standins.write_qwen(tmp_path / storage, size, storage))
        assert comfy.sd.detect_te_model(state_of(weights)) == comfy.sd.TEModel[kind]


@pytest.fixture
def second_file(text_encoders_dir, byt5_file, monkeypatch):
    """A narrow CLIP-L or a shallow ByT5, and a ComfyUI that builds them so."""

    def resized(model, sizes):
        build = model.__init__
        monkeypatch.setattr(
            model, "__init__", lambda self, given, *a: build(self, given | sizes, *a)
        )

    resized(
        comfy.clip_model.CLIPTextModel,
        {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "projection_dim": 48},
    )
    resized(comfy.text_encoders.t5.T5, {"num_layers": 2, "d_ff": 128})
    random, path = torch.Generator().manual_seed(0), text_encoders_dir / "narrow_clip_l.safetensors"
    if not path.exists():
        state = comfy.sd1_clip.SDClipModel().transformer.state_dict()
        safetensors.torch.save_file(
            {k: torch.randn(v.shape, generator=random) / 7 for k, v in state.items()}, path
        )
    return lambda type: (byt5_file if "hunyuan" in type else path).name


@pytest.fixture
def dual_twins(narrow_file, narrow_host, second_file):
    def dual_twins(type, **options):
        narrow_host("QWEN25_7B")
        names = narrow_file("QWEN25_7B").name, second_file(type)
        options = {"precision": "exact", "cache": False, "device": "cpu", **options}
        [clip] = GlyphDualLoadCLIP.execute(*names, type=type, **options).result
        assert isinstance(clip, GlyphCLIP)
        # On a card the stock one would round a weight to fp16 after adding a LoRA.
        return clip, nodes.DualCLIPLoader().load_clip(*names, type, "cpu")[0]

    return dual_twins


@pytest.mark.parametrize(
    "type",
    [
        type
        for names, (_, type) in distinct_builds(nodes.DualCLIPLoader, ["QWEN25_7B"], 2).items()
        if "QwenImageTEModel" in names
    ],
)
def test_every_dual_type_with_a_qwen_equals_the_stock_loader(dual_twins, assert_same, type):
    clips = dual_twins(type)
    for options in ({}, {"images": [picture()]}):
        assert_same(*(conditioning(clip, **options) for clip in clips))


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_the_other_encoder_runs_on_the_card_and_takes_loras(
    dual_twins, assert_same, write_lora, with_lora, card
):
    name = write_lora({"lora_te1_text_model_encoder_layers_0_mlp_fc1": (48, 48)})
    clip, stock = dual_twins("kandinsky5", device="default")
    plain = conditioning(clip)
    patched = conditioning(with_lora(clip, name))
    clip_l = clip.encoder.matrices["clip_l.transformer.text_model.encoder.layers.0.mlp.fc1"]
    assert any(clip_l in runner.wanted for runner in clip.encoder.gpu_runners)
    assert_same(patched, conditioning(with_lora(stock, name)))
    assert relative_error(patched[0][1]["pooled_output"], plain[0][1]["pooled_output"]) > 0.01
    assert_same(conditioning(clip), conditioning(stock))


def test_a_type_that_comfyui_adds_next_month_needs_no_change(twins, assert_same, monkeypatch):
    class Tokenizer(z_image.ZImageTokenizer):
        def tokenize_with_weights(self, text, return_word_ids=False, mood="calm", **others):
            template = f"<|im_start|>system\nBe {mood}.<|im_end|>\n{{}}"
            return super().tokenize_with_weights(text, return_word_ids, template, min_length=40)

    class Transformer(llama.Qwen3_4B):
        def __init__(self, config, *others):
            super().__init__(config | {"rope_theta": 2e4, "rms_norm_eps": 0.01}, *others)

        def forward(self, ids, attention_mask, **others):
            positions = (attention_mask.cumsum(-1) - 1).masked_fill(attention_mask == 0, 1)
            return super().forward(ids, attention_mask, position_ids=positions, **others)

    class Wrapper(comfy.sd1_clip.SDClipModel):
        def __init__(self, **given):
            settings = {"textmodel_json_config": {}, "special_tokens": {"pad": 151643}}
            settings |= {"layer_norm_hidden_state": False, "enable_attention_masks": True}
            super().__init__(layer=[0, 7, 36], model_class=Transformer, **settings, **given)

    class Model(comfy.sd1_clip.SD1ClipModel):
        def __init__(self, **given):
            super().__init__(
                name="qwen3_4b", clip_model=Wrapper, **given | {"dtype": torch.float32}
            )

        def encode_token_weights(self, pairs):
            rows, pooled = super().encode_token_weights(pairs)
            return rows.movedim(1, 2).flatten(2)[:, 3:], pooled, {"novelty": rows.mean(dim=2) > 0}

    members = {name: each.value for name, each in comfy.sd.CLIPType.__members__.items()}
    inputs = nodes.CLIPLoader.INPUT_TYPES()
    inputs["required"]["type"][0].append("next_month")
    monkeypatch.setattr(nodes.CLIPLoader, "INPUT_TYPES", lambda: inputs)
    monkeypatch.setattr(comfy.sd, "CLIPType", enum.Enum("CLIPType", members | {"NEXT_MONTH": 999}))
    monkeypatch.setattr(z_image, "te", lambda **_: Model)  # what an unknown type gets for this file
    monkeypatch.setattr(z_image, "ZImageTokenizer", Tokenizer)
    assert "next_month" in GlyphLoadCLIP.INPUT_TYPES()["required"]["type"][1]["options"]
    assert_same(*(conditioning(clip, mood="wild") for clip in twins(type="next_month")))


def test_embeddings_are_loaded(twins, ours, narrow_file, assert_same, base_dir):
    (folder := base_dir / "models" / "embeddings").mkdir(exist_ok=True)
    safetensors.torch.save_file({"qwen3_4b": torch.randn(3, 64)}, folder / "fox.safetensors")
    by_target = ours(qwen=narrow_file("QWEN3_4B"), byt5=None, target="z_image")
    clip, stock = twins()
    expected = conditioning(stock, "A embedding:fox in snow")
    assert expected[0][0].shape[1] == conditioning(stock, "A in snow")[0][0].shape[1] + 3
    for each in (clip, by_target):
        [found, report, *_] = GlyphTextEncode.execute(each, "A embedding:fox in snow").result
        assert_same(found, expected)
        assert "plain text" not in report


@pytest.mark.parametrize("layer", [-1, -5])
def test_clip_skip_a_lora_and_a_merge_equal_load_clip(
    twins, assert_same, write_lora, with_lora, layer
):
    name = write_lora(
        {
            "lora_te_layers_1_mlp_down_proj": (64, 64),
            "text_encoders.transformer.model.embed_tokens": (151936, 64),
        }
    )
    changed = [
        nodes.CLIPSetLastLayer().set_last_layer(
            CLIPMergeSimple().merge(clip, with_lora(clip, name), 0.3)[0], layer
        )[0]
        for clip in twins("QWEN3_06B", "stable_diffusion")
    ]
    assert_same(*map(conditioning, changed))


def test_gguf_files_and_files_without_their_unread_blocks_load(
    twins, assert_same, narrow_file, text_encoders_dir
):
    state = safetensors.torch.load_file(narrow_file("QWEN3_4B"))
    read = {k: v for k, v in state.items() if not k.startswith(("model.layers.35", "model.norm"))}
    safetensors.torch.save_file(read, text_encoders_dir / "pruned.safetensors")
    for name in (narrow_file("QWEN3_4B", "F32").name, "pruned.safetensors"):
        clip, stock = twins(name=name)
        assert_same(conditioning(clip), conditioning(stock))
    with pytest.raises(ge.GlyphEncoderError, match=r"pruned\.safetensors is incomplete.*block 36"):
        conditioning(nodes.CLIPSetLastLayer().set_last_layer(clip, -1)[0])


@pytest.fixture
def passes(monkeypatch):
    """The rows and the blocks of each."""
    seen, forward = [], Decoder.forward

    def counting(self, spans, taps, runner):
        if self.weights.identity:  # not the trial at loading
            seen.append((sum(len(span.embeddings) for span in spans), taps.blocks[-1]))
        return forward(self, spans, taps, runner)

    monkeypatch.setattr(Decoder, "forward", counting)
    return seen


def test_neither_unread_blocks_nor_zeroed_padding_nor_a_known_template_is_computed(twins, passes):
    conditioning(twins()[0], "A cat")
    ovis, _ = twins("QWEN3_2B", "ovis")
    for prompt in ("A cat", "One dog"):
        assert conditioning(ovis, prompt)[0][0].shape[1] == 256
    assert passes == [(10, 35), (29 + 2 + 9, 28), (2 + 9, 28)]


def test_our_nodes_work_behind_it(twins, assert_same, passes):
    clip, stock = twins("QWEN3VL_4B", "mage", cache=True)
    prompts = ["A cat", "", "Two dogs", "A cat"]
    conditionings, _, report = GlyphTextEncodeBatch.execute([clip], prompts).result
    assert len(passes) == 1 and report.count("Cache: miss") == 4
    for prompt, found in zip(prompts, conditionings, strict=True):
        assert_same(found, conditioning(stock, prompt))
    reports = [GlyphTextEncode.execute(clip, "A fox").result[1] for _ in range(2)]
    assert "Device: cpu" in reports[0] and "Cache: hit, in" in reports[1]
    assert GlyphSelfCheck.execute(clip).result[0].startswith("Verdict: PASSED")


@pytest.mark.parametrize("driver", ["plain", "dynamic"], indirect=True)
def test_it_runs_on_a_card_and_a_hit_moves_nothing(twins, assert_same, card, reports):
    clip, stock = twins("QWEN3VL_4B", "mage", device="default", cache=True)
    options = {"images": [picture()]}
    assert_same(conditioning(clip, **options), conditioning(stock, **options))
    card.uploaded = 0
    conditioning(clip, **options)
    assert (reports[0].status.placement.mode, reports[1].status.cached) == ("gpu", True)
    assert card.uploaded == 0


def test_dropping_it_lets_go_of_the_file_without_a_search_for_cycles(twins):
    """Windows cannot delete a file that is still mapped."""
    gc.disable()
    try:
        clip, _ = twins("QWEN3VL_4B", "mage")
        conditioning(clip, images=[picture()])
        weights = [weakref.ref(each) for each in clip.encoder.prefixes]
        del clip
        assert [each() for each in weights] == [None, None]
    finally:
        gc.enable()
