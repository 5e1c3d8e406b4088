"""The templates and the live preview, as someone at the page meets them."""

import json
import re

import pytest
from playwright.sync_api import expect

from glyph_encoder.devtools.links import ROOT

TEMPLATES = sorted(path.stem for path in (ROOT / "example_workflows").glob("*.json"))
POSTER = "HunyuanImage 2.1 poster"
ROUTE = "**/glyph_encoder/preview"
both_canvases = pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])


def prompt_box(page):
    page.wait_for_function(
        """() => [...document.querySelectorAll("textarea")]
            .find((box) => box.value.includes("BLUE HOUR") && box.checkVisibility())
            ?.toggleAttribute("data-prompt", true)"""
    )
    return page.locator("textarea[data-prompt]")


def test_the_template_browser_offers_a_template_and_its_downloads(page, user):
    page.get_by_role("button", name="Templates").first.click()
    page.get_by_role("dialog").get_by_text("glyph-encoder", exact=True).first.click()
    page.get_by_role("dialog").get_by_text(POSTER).first.click()
    expect(page.get_by_role("button", name="Download byt5_small_glyphxl_fp16")).to_be_visible()
    page.get_by_role("button", name="Just open").click()
    expect(page.locator(".glyph-entry").first).to_have_text("BLUE HOUR")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_opens_whole(page, user, name):
    user.open_template(name)
    saved = json.loads((ROOT / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))
    known = user.script(
        "return app.graph.nodes.map((n) => n.type in LiteGraph.registered_node_types)"
    )
    assert known == [True] * len(saved["nodes"])
    assert user.script("return app.graph.links.size") == len(saved["links"])
    # The page enlarges a node that was saved too small, which would then cover the next.
    heights = user.script("return app.graph.nodes.map((n) => [n.id, n.size[1]])")
    ours = {str(node["id"]): node["size"][1] for node in saved["nodes"] if "Glyph" in node["type"]}
    assert {str(id_): height for id_, height in heights}.items() >= ours.items()
    encodes = sum(node["type"] == "GlyphTextEncode" for node in saved["nodes"])
    expect(page.locator(".glyph-counts")).to_have_count(encodes)
    twins = sum(node["type"] == "GlyphLoadCLIP" for node in saved["nodes"])
    assert twins == ("Hunyuan" not in name)
    expect(page.locator(".glyph-notice, .glyph-error")).to_have_count(0)
    expect(page.get_by_text("target and rules are assumed")).to_have_count(0)


def test_the_nodes_of_a_template_can_be_pasted(page, user):
    user.open_template(POSTER)
    count = user.script("app.canvas.selectItems(app.graph.nodes); return app.graph.nodes.length")
    page.locator("#graph-canvas").focus()
    page.keyboard.press("Control+c")
    page.keyboard.press("Control+v")
    page.wait_for_function("(count) => app.graph.nodes.length === count", arg=2 * count)


@both_canvases
def test_typing_shows_the_lettering_as_text_and_saves_none_of_it(page, user, vue):
    user.open_template(POSTER)
    markup = "<b>Hi</b> &amp; <img src=x>"
    prompt = f"A (sign:1.2) with “{markup}” and “营业中”"
    prompt_box(page).fill(prompt)
    panel = user.panel()
    expect(panel.locator(".glyph-entry")).to_have_text([markup, "营业中"])
    expect(panel.locator(".glyph-notice")).to_contain_text("(sign:1.2)")
    expect(panel).to_be_visible()
    assert panel.locator("b, img").count() == 0
    assert (page.locator("[data-node-id] #watched").count() == 1) == vue

    saved = user.script("return find('Prompt').serialize().widgets_values")
    assert saved == [prompt, "", False, ""]
    queued = user.script("return (await app.graphToPrompt()).output[find('Prompt').id].inputs")
    assert queued.keys() == {"clip", "text", "lettering", "no_lettering", "choices"}


@pytest.mark.oldest_frontend
@both_canvases
def test_a_click_includes_or_excludes_an_entry_and_is_saved(page, user, vue):
    def choices():
        graph = user.script("return (await app.graphToPrompt()).output")
        return graph[str(user.script("return find('Prompt').id"))]["inputs"]["choices"]

    user.open_template(POSTER)
    prompt_box(page).fill('A sign "OPEN", with no "CLOSED" sign')
    sent, left_out = (page.locator(f".glyph-{role}") for role in ("entry", "left-out"))
    expect(left_out.locator("s")).to_have_text(["CLOSED"])
    expect(left_out).to_have_attribute("data-reason", "negated")
    left_out.click()
    expect(sent).to_have_text(["OPEN", "CLOSED"])
    sent.first.click()
    expect(page.locator(".glyph-choices")).to_contain_text("include “CLOSED” · leave out “OPEN”")
    assert choices() == "+CLOSED\n-OPEN"

    user.script("await app.extensionManager.command.execute('Comfy.Undo')")
    expect(sent).to_have_text(["OPEN", "CLOSED"])
    user.script("await app.loadGraphData(JSON.parse(JSON.stringify(app.graph.serialize())))")
    expect(sent).to_have_text(["OPEN", "CLOSED"])
    sent.last.click()
    expect(left_out).to_have_text("CLOSED")
    assert choices() == ""
    user.set("Prompt", no_lettering=True)
    expect(sent).to_have_count(0)


def test_a_workflow_saved_before_there_were_choices_opens_with_none(page, user):
    body = """
        const workflow = await (await fetch(values)).json();
        for (const node of workflow.nodes.filter(({ type }) => type === "GlyphTextEncode"))
            node.widgets_values.length = node.outputs.length = 2;
        await app.loadGraphData(workflow);
        return (await app.graphToPrompt()).output[find("Prompt").id].inputs;
    """
    queued = user.script(body, f"/api/workflow_templates/glyph-encoder/{POSTER}.json")
    assert (queued["no_lettering"], queued["choices"]) == (False, "")


def test_the_preview_follows_the_loader_and_the_lettering_input(page, user):
    user.open_template(POSTER)
    body = """
        const between = LiteGraph.createNode("CLIPSetLastLayer");
        app.graph.add(between);
        find("GlyphCLIPLoader").connect(0, between, 0);
        between.connect(0, find("Prompt"), 0);
    """
    user.script(body)
    panel = user.panel()
    user.set("GlyphCLIPLoader", target="hunyuan_video_15", rules="vendor")
    user.set("Prompt", lettering="ONE\nTWO")
    expect(panel.locator(".glyph-entry")).to_have_text(["ONE", "TWO"])
    expect(panel).to_contain_text("hunyuan_video_15 · vendor")

    user.set("GlyphCLIPLoader", byt5_name="none")
    user.script("app.graph.convertToSubgraph(new Set([find('GlyphCLIPLoader')]))")
    user.set("Prompt", lettering="THREE")
    expect(panel.locator(".glyph-entry")).to_have_text(["THREE"])
    expect(panel).to_contain_text("not sent to ByT5")

    user.script("find('Prompt').disconnectInput(0)")
    expect(panel).to_contain_text("target and rules are assumed")


def test_a_late_answer_is_dropped_and_a_refusal_is_shown(page, user, server):
    user.script("app.graph.clear(); app.graph.add(LiteGraph.createNode('GlyphInspectPrompt'))")
    panel = user.panel("GlyphInspectPrompt")
    held = []
    page.route(ROUTE, lambda r: held.append(r) if "OLD" in r.request.post_data else r.fallback())
    with page.expect_request(lambda request: "OLD" in (request.post_data or "")):
        user.set("GlyphInspectPrompt", text='"OLD"')
    user.set("GlyphInspectPrompt", text='"NEW"')
    expect(panel.locator(".glyph-entry")).to_have_text(["NEW"])
    held[0].fulfill(json=server.post("/glyph_encoder/preview", {"text": '"OLD"'}))
    page.unroute(ROUTE)
    user.script("await (await fetch('/queue')).text()")  # Lets the late answer arrive.
    assert panel.locator(".glyph-entry").all_text_contents() == ["NEW"]

    user.set("GlyphInspectPrompt", text="word " * 9000)
    expect(panel.locator(".glyph-error")).to_contain_text("Shorten the prompt")


@pytest.mark.parametrize("name", [POSTER, "HunyuanImage 2.1 save then load"])
def test_a_template_runs_on_stand_ins(page, user, qwen_file, byt5_file, hunyuan_image_file, name):
    user.open_template(name)
    user.set("GlyphCLIPLoader", qwen_name=qwen_file.name, byt5_name=byt5_file.name)
    user.set("UNETLoader", unet_name=hunyuan_image_file.name)
    user.set("EmptyHunyuanImageLatent", width=128, height=128)
    user.set("KSampler", steps=2)
    # There is no stand-in for the VAE, so the graph ends at the latent.
    body = """
        for (const type of ["SaveImage", "VAEDecode", "VAELoader"]) app.graph.remove(find(type));
        app.graph.add(LiteGraph.createNode("SaveLatent"));
        find("KSampler").connect(0, find("SaveLatent"), 0);
    """
    user.script(body)
    with page.expect_response(lambda r: r.url.endswith("/prompt") and r.request.post_data) as sent:
        page.get_by_test_id("queue-button").click()
    assert sent.value.ok, sent.value.text()
    status = user.panel().locator(".glyph-status")
    for part in ("Device: ", "Time: ", "Cache: miss"):
        expect(status).to_contain_text(part)
    page.wait_for_function("Object.values(app.nodeOutputs).some((output) => output.latents)")


def test_the_sheet_of_labels_gives_a_named_result_for_each_row(
    page, user, server, qwen_file, byt5_file, hunyuan_image_file
):
    user.open_template("HunyuanImage 2.1 labels from a sheet")
    user.set("GlyphCLIPLoader", qwen_name=qwen_file.name, byt5_name=byt5_file.name)
    user.set("UNETLoader", unet_name=hunyuan_image_file.name)
    user.set("EmptyHunyuanImageLatent", width=128, height=128)
    user.set("KSampler", steps=1)
    graph = user.script("return (await app.graphToPrompt()).output")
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


@both_canvases
def test_the_panel_shows_all_that_it_holds_beside_the_properties(page, user):
    user.build("GlyphInspectPrompt")
    user.script("find('GlyphInspectPrompt').setSize([420, 320])")
    panel = user.panel("GlyphInspectPrompt")
    expect(panel.locator(".glyph-counts")).to_be_visible()
    width = panel.bounding_box()["width"]
    quotes = " ".join(f'"THE SIGN NUMBER {number}"' for number in range(6))
    user.set("GlyphInspectPrompt", text=f"A (street:1.2) with {quotes} and a “road")
    saved = user.script("return app.graph.serialize().nodes[0].size")
    user.script("app.canvas.selectItems(app.graph.nodes)")
    user.choose("Comfy.RightSidePanel.IsOpen", True)
    try:
        properties = page.get_by_test_id("properties-panel")
        expect(properties).to_contain_text("target")
        expect(panel.locator(".glyph-notice")).to_have_count(3)
        expect(properties).not_to_contain_text("glyph_preview")
        page.wait_for_function("watched.scrollHeight <= watched.clientHeight + 1")
        assert panel.bounding_box()["width"] == pytest.approx(width, abs=1)
    finally:
        user.choose("Comfy.RightSidePanel.IsOpen", False)
    assert user.script("return app.graph.serialize().nodes[0].size") == saved

    # More than it would grow for by itself.
    user.set("GlyphInspectPrompt", text=" ".join(f'"{"WIDE " * 8}{n}"' for n in range(16)))
    expect(panel.locator(".glyph-entry")).to_have_count(16)
    page.wait_for_function("watched.scrollHeight > watched.clientHeight + 1")
    user.script("find('GlyphInspectPrompt').setSize([420, 1200]); app.canvas.setDirty(true)")
    page.wait_for_function("watched.scrollHeight <= watched.clientHeight + 1")


@both_canvases
def test_a_promoted_prompt_is_previewed_on_each_use_of_its_subgraph(page, user):
    user.build("GlyphTextEncode")
    body = """
        const { subgraph, node } = app.graph.convertToSubgraph(new Set(app.graph.nodes));
        const [inner] = subgraph.nodes;
        const text = inner.inputs.find(({ name }) => name === "text");
        subgraph.addInput("text", "STRING").connect(text, inner);
        const second = LiteGraph.createNode(node.type);
        app.graph.add(second);
        second.pos = [node.pos[0] + 450, node.pos[1]];
        node.widgets[0].value = 'A sign "ONE"';
        second.widgets[0].value = 'A sign "TWO"';
    """
    user.script(body)
    entries = page.locator(".glyph-of-subgraph .glyph-entry")
    expect(entries).to_have_count(2)
    assert sorted(entries.all_inner_texts()) == ["ONE", "TWO"]
    page.get_by_role("button", name="ONE", exact=True).click()
    expect(page.locator(".glyph-of-subgraph .glyph-left-out s")).to_have_text(["ONE"])
    user.command("Comfy.Undo")
    expect(page.locator(".glyph-of-subgraph .glyph-left-out")).to_have_count(0)
    expect(page.locator(".glyph-of-subgraph:visible")).to_have_count(2)


@both_canvases
def test_a_subgraphs_status_takes_no_room_from_its_prompt_and_is_not_saved(page, user, qwen_file):
    user.build("GlyphCLIPLoader", "CLIPTextEncode", "PreviewAny", links=[(0, 1, "clip"), (1, 2, 0)])
    user.set("GlyphCLIPLoader", qwen_name=qwen_file.name, byt5_name="none")
    user.set("CLIPTextEncode", text='A sign "BLUE HOUR"')
    body = """
        const { node } = app.graph.convertToSubgraph(new Set(app.graph.nodes.slice(0, 2)));
        Object.assign(node, { title: "Outer", pos: [100, 150], size: [240, 260] });
    """
    user.script(body)
    page.wait_for_timeout(400)  # two ticks
    height = prompt_box(page).bounding_box()["height"]
    user.run()
    panel = page.locator(".glyph-of-subgraph")
    expect(panel).to_contain_text(re.compile("^Glyph CLIP Loader · hunyuan_image.*Cache: "))
    expect(panel).to_be_visible()
    page.wait_for_timeout(400)
    assert prompt_box(page).bounding_box()["height"] > height - 10
    width, bottom = user.script(
        "const { pos, size } = find('Outer'); return [size[0], pos[1] + size[1]]"
    )
    box = panel.bounding_box()
    assert box["width"] < width and box["y"] + box["height"] < bottom
    saved = user.script("return app.graph.serialize().nodes.find((n) => n.title === 'Outer').size")
    assert saved == [240, 260]


def test_labels_notices_and_status_come_in_chinese(page, user, qwen_file):
    user.choose_language("zh")
    try:
        label = user.script("return LiteGraph.createNode('GlyphInspectPrompt').widgets[1].label")
        assert label == "目标模型"
        user.build("GlyphCLIPLoader", "GlyphTextEncode", "GlyphSaveConditioning")
        user.set("GlyphCLIPLoader", qwen_name=qwen_file.name, byt5_name="none", cache=False)
        user.set("GlyphTextEncode", text="招牌上写着“营业中")
        user.run()
        expect(page.get_by_placeholder("画面文字：每行一条")).to_be_visible()
        for vue in (False, True):
            user.choose("Comfy.VueNodes.Enabled", vue)
            panel = user.panel("GlyphTextEncode")
            expect(panel.locator(".glyph-notice")).to_contain_text("第 6 个字符处的引号 “ 没有配对")
            status = re.compile("^上次编码 · 设备：.*精度：balanced（.*耗时：.*缓存：未命中$")
            expect(panel.locator(".glyph-status")).to_have_text(status)
            expect(panel).to_be_visible()
        user.set("GlyphTextEncode", text="word " * 9000)
        expect(panel.locator(".glyph-error")).to_contain_text("请缩短提示词")
    finally:
        user.choose_language("en")


def test_the_self_check_runs_each_time_and_its_report_can_be_copied(page, user, qwen_file):
    user.build("GlyphCLIPLoader", "GlyphSelfCheck")
    user.set("GlyphCLIPLoader", qwen_name=qwen_file.name, byt5_name="none", precision="exact")
    user.run()
    assert user.run() == [str(user.script("return find('GlyphCLIPLoader').id"))]
    panel = user.panel("GlyphSelfCheck")
    expect(panel.locator(".glyph-result")).to_have_text(re.compile("^Verdict: PASSED"))
    page.context.grant_permissions(["clipboard-read"])
    panel.get_by_role("button", name="Copy").click()
    copied = user.script("return await navigator.clipboard.readText()")
    assert copied.splitlines() == panel.locator(".glyph-result").text_content().splitlines()
