"""The panels of a twin loader, and of the prompts behind it."""

import re

import pytest
from playwright.sync_api import expect

TWIN, ENCODE = "GlyphLoadCLIP", "GlyphTextEncode"
LINKS = [(0, 1, "clip"), (1, 2, 0)]
STATUS = "Last encode · Device: .*Time: .*Cache: [^·]* · Encoder for: anima$"


@pytest.fixture
def other_file(text_encoders_dir):
    path = text_encoders_dir / "other.gguf"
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
    expect(panel).to_have_text(re.compile(f"^ComfyUI reads this prompt.*{STATUS}"))
    user.set(ENCODE, lettering="SHUT")
    expect(panel.locator(".glyph-notice")).to_contain_text("not used with this loader")

    user.script("app.graph.convertToSubgraph(new Set(app.graph.nodes.slice(0, 2)))")
    user.run()
    outside = user.page.locator(".glyph-of-subgraph")
    expect(outside).to_contain_text(re.compile(r"Load CLIP \(Glyph\) · stable_d.*Cache: hit"))
    expect(outside).to_be_visible()


@pytest.mark.oldest_frontend
def test_a_twins_panel_describes_what_is_chosen_now(user, anima_file, byt5_file, other_file):
    other_file.write_bytes(byt5_file.read_bytes()[:100_000])
    user.build(TWIN, ENCODE, "GlyphSaveConditioning", links=LINKS)
    user.set(TWIN, clip_name=other_file.name)
    panel = user.panel(TWIN)
    expect(panel.locator(".glyph-error")).to_contain_text("was cut off")
    user.run()

    # The download is repeated, and the run's error is as old as the check's.
    other_file.unlink()
    other_file.hardlink_to(anima_file)
    user.command("Comfy.RefreshNodeDefinitions")
    expect(panel).to_have_text(re.compile("^After a run"))
    user.run()
    expect(panel).to_contain_text("Last encode")
    user.set(TWIN, type="wan")
    expect(panel).to_have_text(re.compile("^After a run"))
    user.set(TWIN, clip_name=byt5_file.name)
    expect(panel.locator(".glyph-error")).to_contain_text("encoder of the type wan")


def test_ltxs_checkpoint_is_checked_before_a_run(user, server, anima_file, byt5_file):
    (folder := server.base_dir / "models" / "checkpoints").mkdir(exist_ok=True)
    (checkpoint := folder / "ltx_cut.safetensors").write_bytes(byt5_file.read_bytes()[:100_000])
    user.build("GlyphLTXTextEncoderLoader")
    user.set("GlyphLTXTextEncoderLoader", text_encoder=anima_file.name, ckpt_name=checkpoint.name)
    panel = user.panel("GlyphLTXTextEncoderLoader")
    expect(panel.locator(".glyph-error")).to_contain_text("ltx_cut.safetensors is an incomplete")
    checkpoint.unlink()
