"""Whole graphs through a real server, from our loader to stock KSampler."""

import pytest
import torch

from glyph_encoder.devtools.graphs import encoding, node, read_latent, sampling
from glyph_encoder.text_encoders.conditioning_file import load_conditioning, save_conditioning

PROMPT = 'A poster that says "Doors open (7:30)"'
GLYPHS = "conditioning_byt5small"


@pytest.fixture
def encode(qwen_file, byt5_file):
    return lambda **options: encoding(qwen_file.name, byt5_file.name, PROMPT, **options)


@pytest.fixture(params=["hunyuan_image"])
def target(request):
    return request.param


@pytest.fixture
def sample(server, target, hunyuan_image_file, hunyuan_video_file):
    unet = hunyuan_image_file if target == "hunyuan_image" else hunyuan_video_file

    def sample(graph, positive="positive"):
        run = server.run({**graph, **sampling(unet.name, positive, "negative", target)})
        latent = read_latent(server, run)
        assert latent.isfinite().all()
        return latent

    return sample


def saving(source, prefix):
    return node("GlyphSaveConditioning", conditioning=[source, 0], filename_prefix=prefix)


def saved_name(server, graph, source):
    run = server.run({**graph, "save": saving(source, f"conditioning/{source}")})
    assert run.error is None
    return run.outputs["save"]["text"][0]


def saved_conditioning(server, graph, source):
    name = saved_name(server, graph, source).removesuffix(" [output]")
    return load_conditioning(server.base_dir / "output" / name)


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


def test_the_pack_loads_from_custom_nodes(server):
    promised = (
        "GlyphCLIPLoader GlyphTextEncode GlyphInspectPrompt GlyphTextEncodeBatch "
        "GlyphMergeConditioning GlyphRemoveLettering GlyphSaveConditioning GlyphLoadConditioning"
    )
    assert set(promised.split()) - set(server.get("/object_info")) == set(), server.log


def test_the_stock_encode_node_and_ours_give_the_same_latent(encode, sample):
    assert torch.equal(sample(encode(encode_node="CLIPTextEncode")), sample(encode()))


def test_the_report_shows_the_lettering(server, encode):
    previews = {f"show{slot}": node("PreviewAny", source=["positive", slot]) for slot in (1, 2)}
    run = server.run({**encode(), **previews})
    assert run.error is None
    assert "Doors open (7:30)" in run.outputs["show1"]["text"][0]
    assert run.outputs["show2"]["text"] == ["True"]


@pytest.mark.parametrize("target", ["hunyuan_image", "hunyuan_video_15"], indirect=True)
def test_changing_only_byt5s_output_changes_the_latent(server, encode, sample, target):
    graph = encode(target=target)
    graph["other"] = node("GlyphTextEncode", clip=["clip", 0], text=PROMPT, lettering="CLOSED")
    graph["bare"] = node("GlyphRemoveLettering", conditioning=["positive", 0])
    [[text, options]] = saved_conditioning(server, graph, "positive")
    [[other_text, other_options]] = saved_conditioning(server, graph, "other")
    assert torch.equal(text, other_text)
    assert options[GLYPHS].shape != other_options[GLYPHS].shape

    latent = sample(graph)
    assert distance(sample(graph, "other"), latent) > 1e-3
    assert distance(sample(graph, "bare"), latent) > 1e-3


def test_merged_prompts_sample(encode, sample):
    graph = encode()
    graph["second"] = node("GlyphTextEncode", clip=["clip", 0], text='and "SALE"')
    graph["stock"] = node(
        "ConditioningConcat", conditioning_to=["positive", 0], conditioning_from=["second", 0]
    )
    graph["ours"] = node(
        "GlyphMergeConditioning",
        conditioning_a=["positive", 0],
        conditioning_b=["second", 0],
        mode="concatenate",
    )
    assert distance(sample(graph, "ours"), sample(graph, "stock")) > 1e-3


def test_saved_conditioning_gives_the_same_latent_with_no_encoder(server, encode, sample):
    loading = {
        source: node("GlyphLoadConditioning", name=saved_name(server, encode(), source))
        for source in ("positive", "negative")
    }
    assert torch.equal(sample(loading), sample(encode()))


def test_load_takes_its_name_from_save(server, encode, sample):
    graph = {**encode(), "save": saving("positive", "linked")}
    graph["loaded"] = node("GlyphLoadConditioning", typed_name=["save", 0])
    assert torch.equal(sample(graph, "loaded"), sample(encode()))


@pytest.mark.parametrize("unset", [{}, {"name": ""}, {"name": None}])
def test_load_asks_for_a_file_while_its_list_is_empty(server, unset):
    graph = {"load": node("GlyphLoadConditioning", **unset), "save": saving("load", "unset")}
    assert "No file is chosen" in server.run(graph).error


def test_a_file_is_read_again_only_when_it_was_replaced(server):
    path = server.base_dir / "input" / "replaced.safetensors"
    graph = {"load": node("GlyphLoadConditioning", name=path.name), "save": saving("load", "copy")}
    assert "There is no" in server.run(graph).error
    for rows in (1, 2):
        save_conditioning(path, [[torch.ones(1, rows, 4), {}]], overwrite=True)
        assert saved_conditioning(server, graph, "load")[0][0].shape[1] == rows
    assert "load" in server.run(graph).cached


def test_a_wrong_file_fails_the_graph_by_name(server, byt5_file):
    graph = encoding(byt5_file.name, "none", PROMPT)
    run = server.run({**graph, "save": saving("positive", "wrong")})
    assert byt5_file.name in run.error
