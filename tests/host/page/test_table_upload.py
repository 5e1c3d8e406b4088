"""The table node takes a file as Load Image does."""

import pytest

from glyph_encoder.corpus.formats import SUFFIXES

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
                return [left + pos[0] + 100, top + pos[1] + widgets.at(-1).last_y + 9];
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
