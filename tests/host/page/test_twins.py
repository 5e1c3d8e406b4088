"""The panels of a twin loader, and of the prompts behind it."""

import re

import pytest
import safetensors.torch
import torch
from playwright.sync_api import expect

TWIN, ENCODE = "GlyphLoadCLIP", "GlyphTextEncode"
LINKS = [(0, 1, "clip"), (1, 2, 0)]
STATUS = "Last encode · Device: .*Time: .*Cache: [^·]*$"


@pytest.fixture
def other_file(text_encoders_dir):
    path = text_encoders_dir / "other.safetensors"
    yield path
    path.unlink()


def test_a_twin_shows_its_status_also_under_a_subgraph(user, anima_file):
    user.build(TWIN, ENCODE, "GlyphSaveConditioning", links=LINKS)
    user.set(TWIN, clip_name=anima_file.name)
    user.set(ENCODE, text='A sign "TWIN"')
    expect(user.panel(TWIN)).to_have_text(re.compile("^After a run"))
    user.run()
    expect(user.panel(TWIN)).to_have_text(re.compile(f"^Glyph Text Encode{STATUS}"))
    panel = user.panel(ENCODE)
    expect(panel).to_have_text(re.compile(f"^ComfyUI's own tokenizer.*{STATUS}"))
    user.set(ENCODE, lettering="SHUT")
    expect(panel.locator(".glyph-notice")).to_contain_text("not used with this loader")

    user.script("app.graph.convertToSubgraph(new Set(app.graph.nodes.slice(0, 2)))")
    user.run()
    outside = user.page.locator(".glyph-of-subgraph")
    expect(outside).to_contain_text(re.compile(r"Load CLIP \(Glyph\) · stable_d.*Cache: hit"))
    expect(outside).to_be_visible()


@pytest.mark.oldest_frontend
def test_a_twin_tells_of_a_bad_file_and_of_an_encoder_that_we_lack(user, qwen_file, other_file):
    other_file.write_bytes(qwen_file.read_bytes()[:100_000])
    user.build(TWIN, ENCODE, "GlyphSaveConditioning", links=LINKS)
    user.set(TWIN, clip_name=other_file.name)
    expect(user.panel(TWIN).locator(".glyph-error")).to_contain_text("was cut off")

    # ComfyUI takes it for a CLIP-L.
    safetensors.torch.save_file({"other.weight": torch.zeros(2)}, other_file)
    user.run()
    expect(user.panel(TWIN)).to_have_text(re.compile("^ComfyUI's own encoder is used, since other"))
    expect(user.panel(ENCODE).locator(".glyph-status")).to_contain_text("own encoder is used")

    user.script("""
        app.graph.add(LiteGraph.createNode("CLIPLoader"));
        find("CLIPLoader").connect(0, find("GlyphTextEncode"), 0);
    """)
    expect(user.panel(ENCODE)).to_contain_text("ComfyUI's own tokenizer")
