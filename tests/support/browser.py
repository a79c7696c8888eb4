"""The system's Chromium, headless, driven by Playwright. Nothing is downloaded.

with chromium() as browser, visit(browser, path.as_uri()) as seen:
    assert seen.page.title() and not seen.errors
"""

import contextlib
import importlib.util
import shutil
from typing import Any, NamedTuple

from support.components import require

# Chromium calls its makers unasked. With these, no name resolves but loopback's.
_OFFLINE = ("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")


class Visit(NamedTuple):
    page: Any  # Playwright's
    requests: list[str]  # each URL that was asked for, the page's own first
    errors: list[str]  # the console's errors and warnings, uncaught exceptions, and dialogs


@contextlib.contextmanager
def chromium():
    """Playwright runs an event loop in this thread meanwhile, so make in-process Firedamp runs before or after."""
    binary = require(shutil.which("chromium") or shutil.which("chromium-browser"), "chromium")
    require(importlib.util.find_spec("playwright"), "playwright")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=binary, args=_OFFLINE)) as browser,
    ):
        yield browser


@contextlib.contextmanager
def visit(browser, url, *, width=1200, height=900, **options):
    """Loads the page in a context of its own. The options are those of Playwright's `new_context`."""
    with contextlib.closing(browser.new_context(viewport={"width": width, "height": height}, **options)) as context:
        context.set_default_timeout(90_000)  # the machine may be busy
        seen = Visit(context.new_page(), [], [])

        def on_console(message):
            if message.type in ("error", "warning"):
                seen.errors.append(message.text)

        def on_dialog(dialog):
            seen.errors.append(f"dialog: {dialog.message}")
            dialog.dismiss()

        seen.page.on("request", lambda request: seen.requests.append(request.url))
        seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
        seen.page.on("console", on_console)
        seen.page.on("dialog", on_dialog)
        seen.page.goto(url)
        yield seen
