"""ComfyUI's own loader nodes under the setting, as someone at the page meets them."""

import re

import pytest
from playwright.sync_api import expect

from glyph_encoder.nodes.stock_loaders import SETTING

LOADER, ENCODE = "CLIPLoader", "CLIPTextEncode"
SAVED = "return JSON.stringify(app.graph.serialize().nodes)"


@pytest.fixture(autouse=True)
def turned_off_afterwards(user):
    yield
    user.choose(SETTING, False)


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
@pytest.mark.oldest_frontend
def test_a_stock_loader_shows_our_status_and_the_workflow_stays_the_same(
    page, user, anima_file, byt5_file, vue
):
    user.build(LOADER, ENCODE, "PreviewAny", links=[(0, 1, "clip"), (1, 2, 0)])
    user.set(LOADER, clip_name=byt5_file.name, type="wan")
    user.set(ENCODE, text=f"A stock prompt {vue}")
    panel = page.locator(".glyph-of-stock:visible")
    page.wait_for_timeout(400)  # two ticks
    expect(panel).to_have_count(0)
    saved, graph = user.script(SAVED), user.graph()

    user.choose(SETTING, True)
    expect(panel.locator(".glyph-error")).to_contain_text("encoder of the type wan")
    assert (user.script(SAVED), user.graph()) == (saved, graph)
    user.run()
    expect(user.toast()).to_contain_text("encoder of the type wan")

    user.set(LOADER, clip_name=anima_file.name)
    user.run()
    expect(panel).to_have_text(re.compile("^Glyph EncoderLast encode · Device: .*for: anima$"))
    user.choose(SETTING, False)
    expect(panel).to_have_count(0)


def test_it_is_turned_on_in_the_settings_dialog(page, user, server):
    assert not server.get(f"/settings/{SETTING}")
    user.command("Comfy.ShowSettingsDialog")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("Glyph Encoder", exact=True).click()
    expect(dialog).to_contain_text("Use Glyph Encoder for ComfyUI's loaders")
    with page.expect_response(f"**/settings/{SETTING}"):
        dialog.get_by_role("switch").click()
    assert server.get(f"/settings/{SETTING}") is True


def test_a_hunyuan_loader_says_that_lettering_needs_a_switch(page, user):
    user.choose(SETTING, True)
    user.build("DualCLIPLoader")
    user.set("DualCLIPLoader", clip_name1="absent.safetensors", type="hunyuan_image")
    expect(page.locator(".glyph-of-stock")).to_contain_text("rules need Glyph CLIP Loader")
