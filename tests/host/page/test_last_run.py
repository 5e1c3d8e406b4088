"""The panels tell the truth about a run, whatever the user does in between."""

import datetime
import re

import pytest
import torch
from playwright.sync_api import expect

from glyph_encoder.text_encoders.conditioning_file import save_conditioning

both_canvases = pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])

LOADER, SAVE = "GlyphCLIPLoader", "GlyphSaveConditioning"
ENCODE, BATCH = "GlyphTextEncode", "GlyphTextEncodeBatch"


@both_canvases
def test_a_run_stays_with_its_tab_through_undo_and_skipped_nodes(user, qwen_file, byt5_file, vue):
    def open_tab(word):
        links = [(0, 1, "clip"), (1, 2, 0), (3, 1, "text")]
        user.build(LOADER, ENCODE, SAVE, "StringConcatenate", links=links)
        user.set(LOADER, qwen_name=qwen_file.name, byt5_name=byt5_file.name)
        user.set("StringConcatenate", string_a='A sign "', string_b=f'{word} {vue}"')

    def expect_run(status):
        panel = user.panel(ENCODE)
        expect(panel.locator(".glyph-entry")).to_have_text([f"FIRST {vue}"])
        expect(panel.locator(".glyph-status")).to_contain_text(status)

    open_tab("OTHER")
    open_tab("FIRST")
    # The server gets the run only when the other tab, with the same ids, is in front.
    held = []
    user.page.route("**/api/prompt", lambda route: held.append(route), times=1)
    with user.page.expect_request("**/api/prompt"):
        user.script("app.queuePrompt(0)")
    user.command("Workspace.PreviousOpenedWorkflow")
    with user.page.expect_response(lambda r: r.url.endswith("/encodes") and r.json()):
        held[0].continue_()
    user.page.wait_for_timeout(400)  # two ticks
    expect(user.panel(ENCODE)).to_have_text(re.compile("^An input comes from another node[^·]*$"))

    user.command("Workspace.NextOpenedWorkflow")
    expect_run("Last encode · Device: ")
    user.panel(ENCODE).locator(".glyph-entry").click()
    expect(user.page.locator(".glyph-left-out")).to_have_text(f"FIRST {vue}")
    user.command("Comfy.Undo")
    expect_run("Last encode · Device: ")

    open_tab("FIRST")  # It knows as little of that run as a page that was loaded again.
    user.run()
    expect_run("Reused from an earlier run · Device: ")


@pytest.mark.oldest_frontend
@both_canvases
def test_the_loader_shows_what_a_stock_node_encoded_and_a_wrong_file(
    user, qwen_file, byt5_file, vue
):
    user.build(LOADER, "CLIPTextEncode", SAVE, links=[(0, 1, "clip"), (1, 2, 0)])
    user.set(LOADER, qwen_name=byt5_file.name, byt5_name="none")
    user.set("CLIPTextEncode", text=f'A sign "STOCK {vue}"')
    panel = user.panel(LOADER)
    expect(panel.locator(".glyph-error")).to_contain_text("Qwen2.5-VL-7B")
    user.run()
    expect(user.toast()).to_contain_text("Qwen2.5-VL-7B")

    user.set(LOADER, qwen_name=qwen_file.name)
    expect(panel).to_contain_text("After a run")
    user.script("app.graph.convertToSubgraph(new Set([find(values)]))", LOADER)
    user.run()
    outside = user.page.locator(".glyph-of-subgraph")
    expect(outside.locator(".glyph-entry")).to_have_text([f"STOCK {vue}"])
    expect(outside.locator(".glyph-notice")).to_contain_text("no ByT5 model is loaded")
    expect(outside).to_contain_text(re.compile("Device: .*Time: .*Cache: miss"))
    expect(outside).to_be_visible()


@both_canvases
def test_saving_fills_in_the_prefix_and_follows_the_files(user, server, qwen_file, vue):
    user.build(LOADER, ENCODE, SAVE, "EmptyLatentImage", links=[(0, 1, "clip"), (1, 2, 0)])
    user.set(LOADER, qwen_name=qwen_file.name, byt5_name="none")
    user.set("EmptyLatentImage", batch_size=7 + vue)
    user.set(SAVE, filename_prefix="%date:yyyy%/p%EmptyLatentImage.batch_size%")
    name = f"{datetime.date.today().year}/p{7 + vue}_00001_.safetensors"
    path = server.base_dir / "output" / name
    user.run()
    expect(user.panel(SAVE)).to_have_text(f"{name} [output]")
    path.unlink()
    user.run()
    assert path.is_file()

    user.set(SAVE, filename_prefix="a?b")
    assert not user.script("return await app.queuePrompt(0)")
    expect(user.toast()).to_contain_text("cannot contain '?'")


def test_a_file_under_a_linked_name_is_read_again_when_it_is_replaced(user, server):
    nodes = "PrimitiveString", "GlyphLoadConditioning", "PreviewAny"
    user.build(*nodes, links=[(0, 1, "typed_name"), (1, 2, 0)])
    user.set("PrimitiveString", value="linked.safetensors")
    for strength in (0.25, 0.75):
        conditioning = [[torch.zeros(1, 1, 2), {"strength": strength}]]
        save_conditioning(
            server.base_dir / "input/linked.safetensors", conditioning, overwrite=True
        )
        user.run()
        assert str(strength) in user.output("PreviewAny")[0]


def test_a_saved_batch_loads_in_order_with_its_names(user, qwen_file):
    table, load = "GlyphPromptsFromTable", "GlyphLoadConditioning"
    user.build(LOADER, BATCH, SAVE, table, links=[(0, 1, "clip"), (1, 2, 0), (3, 1, "text")])
    user.script("find(values[0]).connect(1, find(values[1]), 'prompt_name')", [table, SAVE])
    user.set(LOADER, qwen_name=qwen_file.name, byt5_name="none")
    user.set(table, text="id,prompt\ntomato,A tomato\nbasil,Some basil")
    user.set(SAVE, filename_prefix="batch/seed")
    user.run()
    user.build(load, "PreviewAny", links=[])
    user.script("find(values).connect(1, find('PreviewAny'), 0)", load)
    user.set(load, typed_name="batch")
    user.run()
    assert user.output("PreviewAny") == ["tomato", "basil"]


def test_a_batch_shows_each_lines_notice_and_can_keep_one_prompt_whole(user, qwen_file, byt5_file):
    links = [(0, 1, "clip"), (1, 2, 0)]
    user.build(LOADER, BATCH, SAVE, "StringConcatenate", links=links)
    user.set(LOADER, qwen_name=qwen_file.name, byt5_name=byt5_file.name)
    text = 'A mug "TEA"\n\nA banner "WELCOME\nA cat'
    user.set(BATCH, text=text)
    panel = user.panel(BATCH)
    expect(panel).to_contain_text(re.compile("Prompts: 3Prompt 1TEAPrompt 2The unpaired"))

    user.script("find('StringConcatenate').connect(0, find(values), 'text')", BATCH)
    user.set("StringConcatenate", string_a=text)
    user.set(BATCH, split_lines=False)
    user.run()
    expect(panel).to_have_text(re.compile("^LetteringTEAThe unpaired.*another node.*Cache: "))
    assert len(user.output(SAVE)) == 1
