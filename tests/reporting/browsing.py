"""Chromium, for opening reports."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)


def opened(browser, report):
    """The page once its charts are drawn, and a list that collects errors, dialogs and network requests."""
    page, troubles = browser.new_page(viewport={"width": 1240, "height": 1000}), []
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(str(error)))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
    page.goto(report.as_uri())
    page.wait_for_selector("body.drawn", timeout=120_000)
    return page, troubles
