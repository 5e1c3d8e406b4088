"""ComfyUI's real page in Chromium. Without a browser these tests fail; they never skip."""

import pytest
from playwright.sync_api import expect

from glyph_encoder.devtools import browser, standins
from glyph_encoder.text_encoders.families import QWEN3_4B


def pytest_configure(config):
    config.addinivalue_line("markers", "oldest_frontend: also run on the oldest frontend")


class User:
    """What someone does at the page. Nodes are found by their title or type."""

    FIND = "const find = (name) => app.graph.nodes.find((n) => [n.title, n.type].includes(name));"

    def __init__(self, page):
        self.page = page

    def script(self, body, values=None):
        """Runs `body` in the page, with `find` and `values` in scope."""
        return self.page.evaluate(f"async (values) => {{ {self.FIND} {body} }}", values)

    def choose(self, setting, value):
        self.script("await app.extensionManager.setting.set(...values)", [setting, value])

    def choose_language(self, locale):
        """Waits until the page has loaded the open workflow again, which it does a while later."""
        body = """
            const load = app.loadGraphData;
            window.reloaded = false;
            app.loadGraphData = async (...given) => {
                app.loadGraphData = load;
                await load.apply(app, given);
                window.reloaded = true;
            };
        """
        self.script(body)
        self.choose("Comfy.Locale", locale)
        self.page.wait_for_function("window.reloaded", polling=200)

    def command(self, name):
        self.script("await app.extensionManager.command.execute(values)", name)

    def open_template(self, name):
        address = f"/api/workflow_templates/glyph-encoder/{name}.json"
        self.script("await app.loadGraphData(await (await fetch(values)).json())", address)

    def build(self, *types, links=None):
        """A new tab with these nodes in a row. Each feeds the first input of the next."""
        self.command("Comfy.NewBlankWorkflow")
        body = """
            const nodes = values.types.map((type) => LiteGraph.createNode(type));
            nodes.forEach((node, i) => { node.pos = [90 + 420 * i, 260]; app.graph.add(node); });
            for (const [from, to, input] of values.links) nodes[from].connect(0, nodes[to], input);
            Object.assign(app.canvas.ds, { scale: 1, offset: [0, 0] });
        """
        links = [(i, i + 1, 0) for i in range(len(types) - 1)] if links is None else links
        self.script(body, {"types": types, "links": links})

    def set(self, node, **values):
        body = """
            app.canvas.emitBeforeChange();
            for (const [name, value] of Object.entries(values.values))
                find(values.node).widgets.find((widget) => widget.name === name).value = value;
            app.canvas.emitAfterChange();
        """
        self.script(body, {"node": node, "values": values})

    def run(self):
        """Returns the ids of the nodes that ComfyUI skipped."""
        body = """
            let skipped;
            const note = ({ detail }) => (skipped = detail.nodes);
            app.api.addEventListener("execution_cached", note, { once: true });
            const over = new Promise((resolve) => {
                for (const end of ["success", "error"])
                    app.api.addEventListener(`execution_${end}`, resolve, { once: true });
            });
            const queued = await app.queuePrompt(0);
            const errors = JSON.stringify(app.lastNodeErrors);
            if (!queued) throw Error(errors);
            await over;
            while ((await (await fetch("/queue")).json()).queue_running.length); // for the history
            return skipped;
        """
        return self.script(body)

    def graph(self):
        return self.script("return (await app.graphToPrompt()).output")

    def panel(self, node="Prompt"):
        body = """
            for (const old of document.querySelectorAll("#watched")) old.id = "";
            find(values).widgets.at(-1).element.id = "watched";
        """
        self.script(body, node)
        return self.page.locator("#watched")

    def output(self, node):
        """From the server, since the page drops the output of a run that ends at once."""
        body = """
            const [last] = Object.values(await (await fetch("/history?max_items=1")).json());
            return last.outputs[find(values).id].text;
        """
        return self.script(body, node)

    def toast(self):
        return self.page.locator(browser.TOAST).last

    def tidy(self):
        body = """
            const { toast, workflow } = app.extensionManager;
            getSelection().empty();
            (toast.dismissAll ?? toast.removeAll)();
            for (const tab of [...workflow.openWorkflows])
                if (!workflow.isActive(tab)) await workflow.closeWorkflow(tab);
        """
        self.page.keyboard.press("Escape")  # A dialog left open would fail every later test.
        self.script(body)


@pytest.fixture(scope="package")
def anima_file(text_encoders_dir):
    """Qwen3-0.6B, in 340 MB. A twin loader has ComfyUI build the encoder at its published size."""
    size = standins.QwenSize(1024, 28, 16, 8, 3072, 151936, family=QWEN3_4B)
    return standins.write_qwen(text_encoders_dir / "anima.gguf", size, "Q4_K")


@pytest.fixture(scope="package")
def loaded_page(server, qwen_file, byt5_file, hunyuan_image_file):
    """The page, and the errors that name our files. Loading it is slow, so tests share it."""
    errors = []

    def note(text):
        if "extensions/glyph-encoder" in text or "GlyphEncoder" in text:
            errors.append(text)

    expect.set_options(timeout=browser.PATIENCE_MS)
    with browser.blank_page(server) as page:
        page.on("pageerror", lambda error: note(f"{error.message}\n{error.stack}"))
        page.on("console", lambda m: m.type == "error" and note(f"{m.text} {m.location['url']}"))
        browser.load(page, server)
        yield page, errors


@pytest.fixture
def page(loaded_page):
    page, errors = loaded_page
    yield page
    User(page).tidy()
    found, errors[:] = list(errors), []
    assert found == []


@pytest.fixture
def vue():
    """The classic canvas, unless a test has this as a parameter."""
    return False


@pytest.fixture
def user(page, vue):
    user = User(page)
    user.choose("Comfy.VueNodes.Enabled", vue)
    return user
