"""ComfyUI's real page in Chromium, which reaches nothing but the server."""

import contextlib
from collections.abc import Iterator

from playwright.sync_api import Page, sync_playwright

from .locations import NO_CHROMIUM, find_chromium
from .server import Server

PATIENCE_MS = 60_000
TOAST = "[data-testid=toast], .p-toast-message"  # in newer pages, and in older
_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Locale": "en",
    # Without a GPU, drawing takes most of the page's time.
    "Comfy.Appearance.DisableAnimations": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.Graph.CanvasInfo": False,
}


@contextlib.contextmanager
def blank_page(server: Server) -> Iterator[Page]:
    chromium = find_chromium()
    if not chromium:
        raise RuntimeError(NO_CHROMIUM)
    server.post("/settings", _SETTINGS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=_OFFLINE)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(PATIENCE_MS)
        yield page
        browser.close()


def load(page: Page, server: Server) -> None:
    page.goto(server.url)
    page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
