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
def test_promoted_widgets_stay(user):
    user.build("CLIPLoader", "CLIPTextEncode", "DualCLIPLoader", links=[(0, 1, "clip")])
    user.set("DualCLIPLoader", clip_name1="clip_l.safetensors", clip_name2="clip_g.safetensors")
    user.script(PROMOTE, {"type": "CLIPLoader", "inputs": ["clip_name", "type", "device"]})
    user.set("Outer", clip_name="qwen_3_4b.safetensors", type="lumina2")
    before = user.graph()
    user.command(TO_GLYPH)
    expect(user.toast()).to_contain_text("Switched 2 of 2")
    promoted = (
        "return find('Outer').widgets.map((w) => [w.value, w.options.values.includes('gpu')])"
    )
    values = [["qwen_3_4b.safetensors", False], ["lumina2", False], ["default", True]]
    assert user.script(promoted) == values
    assert by_type(user.graph())["GlyphLoadCLIP"]["type"] == "lumina2"
    user.set("Outer", device="gpu")
    user.command(TO_STOCK)
    expect(user.toast()).to_contain_text("no input for: device")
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
    for told in ("Switched 5 of 5", "no input for: lettering", "Taken out", "showed its text"):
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


MODE = "for (const node of [find('Outer'), ...find('Outer').subgraph.nodes]) node.mode = values"
SAVED = "return JSON.parse(JSON.stringify(app.graph.serialize()))"


@pytest.mark.parametrize("mode", [2, 4], ids=["muted", "bypassed"])
def test_a_subgraph_that_is_off_switches_as_one_that_is_on(user, qwen_file, byt5_file, mode):
    def switch(command):
        user.script(MODE, mode)
        user.command(command)
        expect(user.toast()).to_contain_text("Switched 1 of 1")
        user.script(MODE, 0)
        return by_type(user.graph())

    user.build("DualCLIPLoader", "CLIPTextEncode", links=[(0, 1, "clip")])
    user.script(PROMOTE, {"type": "DualCLIPLoader", "inputs": ["clip_name1", "clip_name2", "type"]})
    user.set("Outer", clip_name1=byt5_file.name, clip_name2=qwen_file.name, type="hunyuan_image")
    loader = switch(TO_GLYPH)["GlyphCLIPLoader"]
    chosen = [loader[name] for name in ("qwen_name", "byt5_name", "target")]
    assert chosen == [qwen_file.name, byt5_file.name, "hunyuan_image"]

    user.set("Outer", clip_name2="Qwen2.5-VL-7B-Q8_0.gguf", type="hunyuan_image_refiner")
    loader = switch(TO_STOCK)["DualCLIPLoader"]
    chosen = [loader[name] for name in ("clip_name1", "clip_name2", "type")]
    assert chosen == ["qwen_2.5_vl_7b.safetensors", byt5_file.name, "hunyuan_image"]
    expect(user.toast()).to_contain_text("no type for hunyuan_image_refiner")


def test_a_widget_behind_a_link_keeps_its_own_value(user):
    user.build("CLIPLoader", "PrimitiveNode", links=[])
    user.set("CLIPLoader", clip_name="qwen_3_4b.safetensors", type="lumina2")
    user.script("""
        const [loader, primitive] = app.graph.nodes;
        primitive.connect(0, loader, "type");
        primitive.mode = 2;
    """)
    user.command(TO_GLYPH)
    assert user.script("return find('GlyphLoadCLIP').widgets[1].value") == "lumina2"


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "vue"])
def test_the_reverse_puts_back_the_layout_except_what_the_user_moved(page, user):
    def layout():
        page.wait_for_timeout(400)  # two ticks
        saved = user.script(SAVED)
        nodes = {each["id"]: [*each["pos"], *each["size"]] for each in saved["nodes"]}
        return [*map(nodes.get, sorted(nodes)), *(each["bounding"] for each in saved["groups"])]

    user.build("CLIPLoader", "CLIPLoader", "VAELoader", "UNETLoader", links=[])
    user.script("""
        app.graph.nodes.forEach((node, i) => (node.pos = [100, 150 + 190 * i]));
        const group = new LiteGraph.LGraphGroup("Models");
        app.graph.add(group);
        Object.assign(group, { pos: [80, 80], size: [400, 800] });
        const tab = app.extensionManager.workflow.activeWorkflow;
        const saved = JSON.parse(JSON.stringify(app.graph.serialize()));
        await app.loadGraphData(saved, true, false, tab);
    """)
    before = layout()
    user.command(TO_GLYPH)
    assert all(new != old for new, old in zip(layout(), before, strict=True))
    user.script("find('UNETLoader').pos = [700, 200]")
    user.command(TO_STOCK)
    before[3][:2] = 700, 200
    assert layout() == before
    assert "glyph" not in json.dumps(user.script(SAVED)).lower()


@pytest.mark.oldest_frontend
def test_the_reverse_leaves_no_dead_socket(user):
    user.build("GlyphLoadCLIP")
    user.script(PROMOTE, {"type": "GlyphLoadCLIP", "inputs": ["type", "precision", "cache"]})
    user.set("Outer", type="lumina2")
    user.script(PROMOTE, {"type": "Outer", "inputs": ["precision"]})
    user.command(TO_STOCK)
    expect(user.toast()).to_contain_text("Switched 1 of 1")
    graphs = user.script(SAVED)["definitions"]["subgraphs"]
    assert {each["name"] for graph in graphs for each in graph["inputs"]} == {"type"}
    assert by_type(user.graph())["CLIPLoader"]["type"] == "lumina2"
