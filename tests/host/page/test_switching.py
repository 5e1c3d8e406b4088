"""Switching a workflow to the pack and back, in the page."""

import json
import re

import pytest
from playwright.sync_api import expect

TO_GLYPH, TO_STOCK = "GlyphEncoder.SwitchToGlyph", "GlyphEncoder.SwitchToStock"
PROMOTE = """
    const { subgraph, node } = app.graph.convertToSubgraph(new Set([find(values.type)]));
    const [inner] = subgraph.nodes;
    for (const input of inner.inputs.filter(({ name }) => values.inputs.includes(name)))
        subgraph.addInput(input.name, input.type).connect(input, inner);
    node.title = "Outer";
"""


def by_type(graph):
    return {node["class_type"]: node["inputs"] for node in graph.values()}


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
@pytest.mark.oldest_frontend
def test_the_menu_replaces_a_loader_which_then_runs(page, user, qwen_file, byt5_file):
    types = "DualCLIPLoader", "CLIPTextEncode", "GlyphSaveConditioning"
    user.build(*types, links=[(0, 1, "clip"), (1, 2, 0)])
    files = {"clip_name1": byt5_file.name, "clip_name2": qwen_file.name}  # in the unusual order
    user.set("DualCLIPLoader", **files, type="hunyuan_video_15", device="cpu")
    user.set("CLIPTextEncode", text='A sign "SWITCHED"')
    before = user.graph()
    page.mouse.click(200, 282, button="right")  # on the loader's title
    page.get_by_text("Switch to Glyph Encoder", exact=True).click()
    expect(user.toast()).to_contain_text("Switched 1 of 1")
    loader = by_type(user.graph())["GlyphCLIPLoader"]
    chosen = [loader[name] for name in ("qwen_name", "byt5_name", "target", "device")]
    assert chosen == [qwen_file.name, byt5_file.name, "hunyuan_video_15", "cpu"]
    user.run()
    expect(user.panel("GlyphCLIPLoader").locator(".glyph-entry")).to_have_text(["SWITCHED"])
    page.mouse.click(700, 800)  # A click must find nothing more to put on the undo stack.
    user.command("Comfy.Undo")
    assert user.graph() == before


@pytest.mark.oldest_frontend
def test_promoted_widgets_stay_and_a_loader_that_gains_nothing_says_so(user):
    user.build("CLIPLoader", "CLIPTextEncode", "DualCLIPLoader", links=[(0, 1, "clip")])
    user.set("DualCLIPLoader", clip_name1="clip_l.safetensors", clip_name2="clip_g.safetensors")
    user.script(PROMOTE, {"type": "CLIPLoader", "inputs": ["clip_name", "type", "device"]})
    user.set("Outer", clip_name="qwen_3_4b.safetensors", type="lumina2")
    before = user.graph()
    user.command(TO_GLYPH)
    expect(user.toast()).to_contain_text("Switched 2 of 2")
    expect(user.toast()).to_contain_text("Load Dual CLIP (Glyph). It gains nothing")
    assert user.toast().inner_text().count("gains nothing") == 1
    promoted = (
        "return find('Outer').widgets.map((w) => [w.value, w.options.values.includes('gpu')])"
    )
    values = [["qwen_3_4b.safetensors", False], ["lumina2", False], ["default", True]]
    assert user.script(promoted) == values
    assert by_type(user.graph())["GlyphLoadCLIP"]["type"] == "lumina2"
    user.set("Outer", device="gpu")
    user.command(TO_STOCK)
    expect(user.toast()).to_contain_text("nothing for: device")
    assert user.graph() == before


def test_a_loader_with_a_wrong_file_is_left_with_the_reason(user, byt5_file):
    user.build("CLIPLoader")
    user.set("CLIPLoader", clip_name=byt5_file.name, type="hunyuan_image")
    user.command(TO_GLYPH)
    expect(user.toast()).to_contain_text(
        re.compile("Switched 0 of 1.*left alone.*Qwen2.5-VL", re.S)
    )


def test_a_switch_that_the_page_spoils_is_undone_and_says_so(user):
    user.build("CLIPLoader", "CLIPTextEncode", links=[(0, 1, "clip")])
    user.set("CLIPLoader", clip_name="qwen_3_4b.safetensors", type="lumina2")
    before = user.graph()
    steps = "return app.extensionManager.workflow.activeWorkflow.changeTracker.undoQueue.length"
    steps_before = user.script(steps)
    body = """
        const { prototype } = LiteGraph.getNodeType("GlyphLoadCLIP");
        const own = prototype.onConfigure;
        prototype.onConfigure = function () { this.widgets[1].value = "krea2"; };
        await app.extensionManager.command.execute(values);
        prototype.onConfigure = own;
    """
    user.script(body, TO_GLYPH)
    expect(user.toast()).to_contain_text("was undone")
    expect(user.toast()).to_contain_text("became krea2 instead of lumina2")
    assert (user.graph(), user.script(steps)) == (before, steps_before)


@pytest.mark.parametrize("type_", ["qwen_image", "hunyuan_image"])  # only the second renames it
def test_app_mode_keeps_its_file_picker(user, type_):
    user.build("CLIPLoader", "CLIPTextEncode", links=[(0, 1, "clip")])
    user.set("CLIPLoader", clip_name="qwen_2.5_vl_7b.safetensors", type=type_)
    body = """
        const workflow = JSON.parse(JSON.stringify(app.graph.serialize()));
        const { id, widgets } = find("CLIPLoader");
        const inputs = [[widgets[0].widgetId, "clip_name"], [id, "type"]];
        workflow.extra.linearData = { inputs, outputs: [] };
        const tab = app.extensionManager.workflow.activeWorkflow;
        await app.loadGraphData(workflow, true, false, tab);
    """
    user.script(body)
    offered = """
        const pinia = document.querySelector("#vue-app").__vue_app__.config.globalProperties.$pinia;
        return pinia._s.get("appMode").selectedInputs
            .map(([id]) => app.graph.nodes[0].widgets.find((each) => each.widgetId === id)?.value);
    """
    for command in (TO_GLYPH, TO_STOCK):
        user.command(command)
        expect(user.toast()).to_contain_text("Switched 1 of 1")
        assert user.script(offered) == ["qwen_2.5_vl_7b.safetensors", type_]


def test_the_reverse_runs_without_the_pack_and_names_what_is_lost(user, server):
    user.open_template("HunyuanImage 2.1 poster")
    body = """
        const types = ["GlyphMergeConditioning", "GlyphRemoveLettering", "PreviewAny"];
        for (const type of types) app.graph.add(LiteGraph.createNode(type));
        const [merge, remove, show] = types.map(find);
        find("Prompt").connect(1, show, 0);
        for (const slot of [0, 1]) find("Prompt").connect(0, merge, slot);
        merge.connect(0, remove, 0);
        remove.connect(0, find("KSampler"), "positive");
    """
    user.script(body)
    user.set("GlyphMergeConditioning", mode="average", blend=0.25)
    user.set("Prompt", text='A sign "A"', lettering="B")
    before = user.graph()
    user.command(TO_STOCK)
    for told in ("Switched 5 of 5", "nothing for: lettering", "Taken out", "showed its text"):
        expect(user.toast()).to_contain_text(told)
    graph = user.graph()
    assert "Glyph" not in user.script(
        "return JSON.stringify(app.graph.serialize().nodes.map((n) => [n.type, n.properties]))"
    )
    stock = by_type(graph)
    assert stock["DualCLIPLoader"]["type"] == "hunyuan_image"
    assert stock["ConditioningAverage"]["conditioning_to_strength"] == 0.75
    assert graph[stock["KSampler"]["positive"][0]]["class_type"] == "ConditioningAverage"
    assert (
        graph[stock["ConditioningAverage"]["conditioning_from"][0]]["inputs"]["text"]
        == 'A sign "A"'
    )
    # ComfyUI finds nothing wrong but the files, which are not here.
    refusal = json.loads(server.run(graph).error)["node_errors"].values()
    assert {error["type"] for each in refusal for error in each["errors"]} == {"value_not_in_list"}
    user.command("Comfy.Undo")
    assert user.graph() == before
