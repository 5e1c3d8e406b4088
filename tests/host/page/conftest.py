"""ComfyUI's real page in Chromium. Without a browser these tests fail; they never skip."""

import pytest
from playwright.sync_api import expect, sync_playwright

from glyph_encoder.devtools.locations import NO_CHROMIUM, find_chromium

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def loaded_page(server, qwen_file, byt5_file, hunyuan_image_file):
    """The page, and the errors that name our files. Loading it is slow, so tests share it."""
    chromium = find_chromium() or pytest.fail(NO_CHROMIUM, pytrace=False)
    server.post("/settings", {"Comfy.TutorialCompleted": True, "Comfy.Locale": "en"})
    errors = []

    def note(text):
        if "extensions/glyph-encoder" in text or "GlyphEncoder" in text:
            errors.append(text)

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        page.route(lambda url: not url.startswith(f"{server.url}/"), lambda route: route.abort())
        page.on("pageerror", lambda error: note(f"{error.message}\n{error.stack}"))
        page.on("console", lambda m: m.type == "error" and note(f"{m.text} {m.location['url']}"))
        page.goto(server.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        yield page, errors
        browser.close()


@pytest.fixture
def page(loaded_page):
    page, errors = loaded_page
    yield page
    found, errors[:] = list(errors), []
    assert found == []
