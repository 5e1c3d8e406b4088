"""The table node takes a file as Load Image does, and its panel shows what it reads."""

import pytest
from playwright.sync_api import expect

from glyph_encoder.corpus.formats import SUFFIXES
from glyph_encoder.corpus.sources.regions import own_region

NODE = "GlyphPromptsFromTable"


def wait_for_file(user, name):
    chosen = "(name) => app.graph.nodes[0].widgets[0].value === name"
    user.page.wait_for_function(chosen, arg=name, polling=100)
    [node] = user.graph().values()
    assert (node["inputs"]["file"], "upload" in node["inputs"]) == (name, False)


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "nodes 2"])
def test_the_button_uploads_and_chooses_a_file(user, server, tmp_path, vue):
    (path := tmp_path / f"价格 {vue}.csv").write_bytes(b"name\n\xa34.50\n")
    user.build(NODE)
    with user.page.expect_file_chooser() as chooser:
        if vue:
            user.page.get_by_role("button", name="choose file to upload").click()
        else:
            place = """
                const { left, top } = app.canvas.canvas.getBoundingClientRect();
                const { pos, widgets } = find(values);
                app.canvas.draw(true, true);
                return [left + pos[0] + 100, top + pos[1] + widgets.at(-2).last_y + 9];
            """
            user.page.mouse.click(*user.script(place, NODE))
    assert chooser.value.element.get_attribute("accept").split(",") == list(SUFFIXES)
    chooser.value.set_files(path)
    wait_for_file(user, path.name)
    assert (server.base_dir / "input" / path.name).read_bytes() == path.read_bytes()


def test_a_dropped_file_does_not_replace_another_of_its_name(user, server):
    (old := server.base_dir / "input" / "dropped.csv").write_text("old")
    user.build(NODE)
    drop = """
        const dataTransfer = new DataTransfer(), { canvas } = app.canvas;
        dataTransfer.items.add(new File(["new"], "dropped.csv"));
        const { left, top } = canvas.getBoundingClientRect(), [x, y] = find(values).pos;
        const event = { dataTransfer, clientX: left + x + 9, clientY: top + y + 9, bubbles: true };
        for (const kind of ["dragover", "drop"]) canvas.dispatchEvent(new DragEvent(kind, event));
    """
    user.script(drop, NODE)
    wait_for_file(user, "dropped (1).csv")
    assert (old.read_text(), old.with_stem("dropped (1)").read_text()) == ("old", "new")


@pytest.mark.parametrize("vue", [False, True], ids=["canvas", "nodes 2"])
def test_a_sheet_dropped_on_a_text_box_is_uploaded_and_previewed(user, vue):
    user.build(NODE)
    panel = user.panel(NODE)
    expect(panel).to_contain_text("Choose a file")
    user.set(NODE, text="name\nPasted", template='A jar "{name}"')
    expect(panel).to_contain_text('1. A jar "Pasted"')
    files = """(name) => {
        const files = new DataTransfer();
        files.items.add(new File(["name\\n<b>Jam</b>\\nFig\\nPlum\\nPear"], name));
        return files;
    }"""
    dropped = {"dataTransfer": user.page.evaluate_handle(files, name := f"box {vue}.csv")}
    box = user.page.locator("textarea:visible").first
    for kind in ("dragover", "drop"):
        box.dispatch_event(kind, dropped)
    wait_for_file(user, name)
    for text in ("Prompts: 4", '1. A jar "<b>Jam</b>"', "The pasted text is not used"):
        expect(panel).to_contain_text(text)
    expect(user.toast()).to_have_count(0)


@pytest.mark.skipif(own_region() is not None, reason="the server has this computer's region")
def test_a_server_with_no_region_offers_the_browsers(user, server):
    (server.base_dir / "input" / "pate.csv").write_bytes("prompt\nDuck Pâté\n".encode("cp1252"))
    user.build(NODE)
    user.set(NODE, file="pate.csv")
    panel = user.panel(NODE)
    expect(panel).to_contain_text("no region")
    panel.get_by_role("button", name="region, US").click()
    expect(panel).to_contain_text("read as cp1252, which gives: 'Pâté'")
    [node] = user.graph().values()
    assert node["inputs"]["region"] == "US"


def test_the_batch_panel_counts_what_it_does_not_list(user):
    user.build(batch := "GlyphTextEncodeBatch")
    user.set(batch, text="\n".join(["A cat", *(f'A sign "{n}"' for n in range(24))]))
    expect(user.panel(batch)).to_contain_text("not listed here: 16")
    expect(user.panel(batch).locator(".glyph-lettering")).to_have_count(9)
