"""Headless Chromium, for pages that must work with no network."""

import contextlib

import pytest

from support.installing import program_installed_by_apt

_QUIET = (
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextlib.contextmanager
def chromium():
    """One tab with no network. A new one would cost more than most tests do."""
    sync_api = pytest.importorskip("playwright.sync_api")
    executable = program_installed_by_apt("chromium", "chromium", "fonts-liberation")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_QUIET).new_page(offline=True)


@contextlib.contextmanager
def offline_page(tab, path, fragment="", viewport=None, color_scheme="light"):
    """Open a file afresh. A console error, an exception, a dialog or a request for anything else fails the test."""
    faults = []
    listeners = {
        "console": lambda message: message.type in ("error", "warning") and faults.append(message.text),
        "pageerror": lambda error: faults.append(error.stack),
        "dialog": lambda dialog: (faults.append(f"dialog: {dialog.message}"), dialog.dismiss()),
        "request": lambda request: request.url.partition("#")[0] == path.as_uri() or faults.append(request.url),
    }
    tab.goto("about:blank")  # or an address that differs only after its # would not be loaded
    tab.mouse.move(0, 0)
    tab.set_viewport_size(viewport or {"width": 1280, "height": 900})
    tab.emulate_media(color_scheme=color_scheme)
    with contextlib.ExitStack() as listening:
        for event, listener in listeners.items():
            tab.on(event, listener)
            listening.callback(tab.remove_listener, event, listener)
        tab.goto(path.as_uri() + f"#{fragment}" * bool(fragment))
        yield tab
        settle(tab)
    assert not faults, "\n".join(faults)


def resize(page, viewport):
    """Change the window's size, and wait until the charts have followed."""
    page.set_viewport_size(viewport)
    while page.evaluate("innerWidth") != viewport["width"]:
        settle(page)
    settle(page)


def settle(page):
    """Wait until what is pending has been drawn."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
