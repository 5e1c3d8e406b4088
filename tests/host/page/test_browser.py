"""The templates and the live preview, as someone at the page meets them."""

import json

import pytest
from playwright.sync_api import expect

from glyph_encoder.devtools.links import ROOT

TEMPLATES = sorted(path.stem for path in (ROOT / "example_workflows").glob("*.json"))
POSTER = "HunyuanImage 2.1 poster"
ROUTE = "**/glyph_encoder/preview"
FIND = "const find = (name) => app.graph.nodes.find((n) => [n.title, n.type].includes(name));"


def script(page, body, values=None):
    """Runs `body` in the page, with `find(title or type)` and `values` in scope."""
    return page.evaluate(f"async (values) => {{ {FIND} {body} }}", values)


def open_template(page, name, vue=False):
    body = """
        await app.extensionManager.setting.set("Comfy.VueNodes.Enabled", values.vue);
        const address = `/api/workflow_templates/glyph-encoder/${values.name}.json`;
        await app.loadGraphData(await (await fetch(address)).json());
    """
    script(page, body, {"name": name, "vue": vue})


def set_widgets(page, node, **values):
    body = """
        for (const [name, value] of Object.entries(values.values))
            find(values.node).widgets.find((widget) => widget.name === name).value = value;
    """
    script(page, body, {"node": node, "values": values})


def panel_of(page, node="Prompt"):
    body = """
        for (const old of document.querySelectorAll("#watched")) old.id = "";
        find(values).widgets.at(-1).element.id = "watched";
    """
    script(page, body, node)
    return page.locator("#watched")


def prompt_box(page):
    page.wait_for_function(
        """() => [...document.querySelectorAll("textarea")]
            .find((box) => box.value.includes("BLUE HOUR") && box.checkVisibility())
            ?.toggleAttribute("data-prompt", true)"""
    )
    return page.locator("textarea[data-prompt]")


def test_the_template_browser_offers_a_template_and_its_downloads(page):
    page.get_by_role("button", name="Templates").first.click()
    page.get_by_role("dialog").get_by_text("glyph-encoder", exact=True).first.click()
    page.get_by_role("dialog").get_by_text(POSTER).first.click()
    expect(page.locator(".glyph-entry").first).to_have_text("BLUE HOUR")
    page.get_by_test_id("error-overlay-see-errors").click()
    expect(page.get_by_role("button", name="Download byt5_small_glyphxl_fp16")).to_be_visible()


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_opens_whole(page, name):
    open_template(page, name)
    saved = json.loads((ROOT / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))
    known = script(
        page, "return app.graph.nodes.map((n) => n.type in LiteGraph.registered_node_types)"
    )
    assert known == [True] * len(saved["nodes"])
    assert script(page, "return app.graph.links.size") == len(saved["links"])
    encodes = sum(node["type"] == "GlyphTextEncode" for node in saved["nodes"])
    expect(page.locator(".glyph-counts")).to_have_count(encodes)
    expect(page.locator(".glyph-notice, .glyph-hint, .glyph-error")).to_have_count(0)


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
def test_typing_shows_the_lettering_as_text_and_saves_none_of_it(page, vue):
    open_template(page, POSTER, vue)
    markup = "<b>Hi</b> &amp; <img src=x>"
    prompt = f"A (sign:1.2) with “{markup}” and “营业中”"
    prompt_box(page).fill(prompt)
    panel = panel_of(page)
    expect(panel.locator(".glyph-entry")).to_have_text([markup, "营业中"])
    expect(panel.locator(".glyph-notice")).to_contain_text("(sign:1.2)")
    expect(panel).to_be_visible()
    assert panel.locator("b, img").count() == 0
    assert (page.locator("[data-node-id] #watched").count() == 1) == vue

    saved = script(page, "return find('Prompt').serialize().widgets_values")
    assert saved == [prompt, "", False, ""]
    queued = script(page, "return (await app.graphToPrompt()).output[find('Prompt').id].inputs")
    assert queued.keys() == {"clip", "text", "lettering", "no_lettering", "choices"}


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
def test_a_click_includes_or_excludes_an_entry_and_is_saved(page, vue):
    def choices():
        graph = script(page, "return (await app.graphToPrompt()).output")
        return graph[str(script(page, "return find('Prompt').id"))]["inputs"]["choices"]

    open_template(page, POSTER, vue)
    prompt_box(page).fill('A sign "OPEN", with no "CLOSED" sign')
    sent, left_out = (page.locator(f".glyph-{role}") for role in ("entry", "left-out"))
    expect(left_out.locator("s")).to_have_text(["CLOSED"])
    expect(left_out).to_contain_text("negated")
    left_out.click()
    expect(sent).to_have_text(["OPEN", "CLOSED"])
    sent.first.click()
    expect(left_out).to_contain_text("your choice")
    assert choices() == "+CLOSED\n-OPEN"

    script(page, "await app.extensionManager.command.execute('Comfy.Undo')")
    expect(sent).to_have_text(["OPEN", "CLOSED"])
    script(page, "await app.loadGraphData(JSON.parse(JSON.stringify(app.graph.serialize())))")
    expect(sent).to_have_text(["OPEN", "CLOSED"])
    sent.last.click()
    expect(left_out).to_contain_text("negated")
    assert choices() == ""
    set_widgets(page, "Prompt", no_lettering=True)
    expect(sent).to_have_count(0)


def test_a_workflow_saved_before_there_were_choices_opens_with_none(page):
    body = """
        const workflow = await (await fetch(values)).json();
        for (const node of workflow.nodes.filter(({ type }) => type === "GlyphTextEncode"))
            node.widgets_values.length = node.outputs.length = 2;
        await app.loadGraphData(workflow);
        return (await app.graphToPrompt()).output[find("Prompt").id].inputs;
    """
    queued = script(page, body, f"/api/workflow_templates/glyph-encoder/{POSTER}.json")
    assert (queued["no_lettering"], queued["choices"]) == (False, "")


def test_the_preview_follows_the_loader_and_the_lettering_input(page):
    open_template(page, POSTER)
    body = """
        const between = LiteGraph.createNode("CLIPSetLastLayer");
        app.graph.add(between);
        find("GlyphCLIPLoader").connect(0, between, 0);
        between.connect(0, find("Prompt"), 0);
    """
    script(page, body)
    panel = panel_of(page)
    set_widgets(page, "GlyphCLIPLoader", target="hunyuan_video_15", rules="vendor")
    set_widgets(page, "Prompt", lettering="ONE\nTWO")
    expect(panel.locator(".glyph-entry")).to_have_text(["ONE", "TWO"])
    expect(panel).to_contain_text("hunyuan_video_15 · vendor")

    set_widgets(page, "GlyphCLIPLoader", byt5_name="none")
    script(page, "app.graph.convertToSubgraph(new Set([find('GlyphCLIPLoader')]))")
    set_widgets(page, "Prompt", lettering="THREE")
    expect(panel.locator(".glyph-entry")).to_have_text(["THREE"])
    expect(panel).to_contain_text("not sent to ByT5")

    script(page, "find('Prompt').disconnectInput(0)")
    expect(panel).to_contain_text("target and rules are assumed")


def test_a_late_answer_is_dropped_and_a_refusal_is_shown(page, server):
    script(page, "app.graph.clear(); app.graph.add(LiteGraph.createNode('GlyphInspectPrompt'))")
    panel = panel_of(page, "GlyphInspectPrompt")
    held = []
    page.route(ROUTE, lambda r: held.append(r) if "OLD" in r.request.post_data else r.fallback())
    with page.expect_request(lambda request: "OLD" in (request.post_data or "")):
        set_widgets(page, "GlyphInspectPrompt", text='"OLD"')
    set_widgets(page, "GlyphInspectPrompt", text='"NEW"')
    expect(panel.locator(".glyph-entry")).to_have_text(["NEW"])
    held[0].fulfill(json=server.post("/glyph_encoder/preview", {"text": '"OLD"'}))
    page.unroute(ROUTE)
    script(page, "await (await fetch('/queue')).text()")  # Lets the late answer arrive.
    assert panel.locator(".glyph-entry").all_text_contents() == ["NEW"]

    set_widgets(page, "GlyphInspectPrompt", text="word " * 9000)
    expect(panel.locator(".glyph-error")).to_contain_text("Shorten the prompt")


@pytest.mark.parametrize("name", [POSTER, "HunyuanImage 2.1 save then load"])
def test_a_template_runs_on_stand_ins(page, qwen_file, byt5_file, hunyuan_image_file, name):
    open_template(page, name)
    set_widgets(page, "GlyphCLIPLoader", qwen_name=qwen_file.name, byt5_name=byt5_file.name)
    set_widgets(page, "UNETLoader", unet_name=hunyuan_image_file.name)
    set_widgets(page, "EmptyHunyuanImageLatent", width=128, height=128)
    set_widgets(page, "KSampler", steps=2)
    # There is no stand-in for the VAE, so the graph ends at the latent.
    body = """
        for (const type of ["SaveImage", "VAEDecode", "VAELoader"]) app.graph.remove(find(type));
        app.graph.add(LiteGraph.createNode("SaveLatent"));
        find("KSampler").connect(0, find("SaveLatent"), 0);
    """
    script(page, body)
    with page.expect_response(lambda r: r.url.endswith("/prompt") and r.request.post_data) as sent:
        page.get_by_test_id("queue-button").click()
    assert sent.value.ok, sent.value.text()
    status = panel_of(page).locator(".glyph-status")
    for part in ("Device: ", "Time: ", "Cache: miss"):
        expect(status).to_contain_text(part)
    page.wait_for_function("Object.values(app.nodeOutputs).some((output) => output.latents)")


def test_the_sheet_of_labels_gives_a_named_result_for_each_row(
    page, server, qwen_file, byt5_file, hunyuan_image_file
):
    open_template(page, "HunyuanImage 2.1 labels from a sheet")
    set_widgets(page, "GlyphCLIPLoader", qwen_name=qwen_file.name, byt5_name=byt5_file.name)
    set_widgets(page, "UNETLoader", unet_name=hunyuan_image_file.name)
    set_widgets(page, "EmptyHunyuanImageLatent", width=128, height=128)
    set_widgets(page, "KSampler", steps=1)
    graph = script(page, "return (await app.graphToPrompt()).output")
    ids = {node["class_type"]: id_ for id_, node in graph.items()}
    del graph[ids["VAEDecode"]], graph[ids["VAELoader"]]
    saving = graph[ids["SaveImage"]]
    saving["class_type"] = "SaveLatent"
    saving["inputs"] = {
        "samples": [ids["KSampler"], 0],
        "filename_prefix": saving["inputs"]["filename_prefix"],
    }
    saved = server.run(graph).outputs[ids["SaveImage"]]["latents"]
    assert [each["filename"].partition("_")[0] for each in saved] == ["tomato", "carrot", "basil"]


def test_a_computed_prompt_shows_after_a_run(page):
    body = """
        app.graph.clear();
        for (const type of ["StringConcatenate", "GlyphInspectPrompt"])
            app.graph.add(LiteGraph.createNode(type));
        find("StringConcatenate").connect(0, find("GlyphInspectPrompt"), "text");
    """
    script(page, body)
    set_widgets(page, "StringConcatenate", string_a='"OP', string_b='EN"')
    panel = panel_of(page, "GlyphInspectPrompt")
    expect(panel).to_contain_text("comes from another node")
    page.get_by_test_id("queue-button").click()
    expect(panel.locator(".glyph-entry")).to_have_text(["OPEN"])
    panel.locator(".glyph-entry").click()
    expect(panel.locator(".glyph-left-out s")).to_have_text(["OPEN"])


def test_the_labels_and_the_panel_come_in_chinese(page):
    choose = "await app.extensionManager.setting.set('Comfy.Locale', values)"
    script(page, choose, "zh")
    try:
        page.wait_for_function(
            "LiteGraph.createNode('GlyphInspectPrompt').widgets[1].label === '目标模型'",
            polling=200,
        )
        open_template(page, POSTER)
        expect(panel_of(page)).to_contain_text("画面文字")
    finally:
        script(page, choose, "en")
