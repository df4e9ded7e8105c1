"""Chromium, for opening reports."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_FLAGS = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# Emulating a GPU and starting more renderers would cost time, and change nothing on the page.
_FLAGS += ["--disable-gpu", "--disable-software-rasterizer", "--disable-site-isolation-trials"]


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS)


def new_tab(browser, **device):
    """A page, and a list that collects its errors, dialogs and network requests."""
    page, troubles = browser.new_page(**{"viewport": {"width": 1240, "height": 1000}} | device), []
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(str(error)))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url.startswith("http") and troubles.append(request.url))
    return page, troubles


def opened(tab, report):
    """The tab, once it has drawn the report's charts."""
    page, _ = tab
    page.goto(report.as_uri())
    settle(page)
    return tab


def settle(page):
    """Which charts are near the screen is known a frame later."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    page.wait_for_selector("body[aria-busy=false]", timeout=60_000)


def chart_in(page, section):
    """Scrolled to, and drawn."""
    chart = page.locator(f"#{section} .chart").first
    chart.evaluate("(chart) => chart.scrollIntoView({block: 'start'})")
    settle(page)
    return chart


def place_of(chart, trial_id):
    """Where the trial's last point lies on the screen."""
    return chart.evaluate(
        """(chart, id) => {
            const trace = chart.data.find((each) => each.customdata?.includes(id));
            const index = trace.customdata.findLastIndex((each, n) => each === id && trace.x[n] !== null);
            const { xaxis, yaxis } = chart._fullLayout, box = chart.getBoundingClientRect();
            const along = (axis, values) => axis._offset + axis.d2p(values[index]);
            return [box.x + along(xaxis, trace.x), box.y + along(yaxis, trace.y)];
        }""",
        trial_id,
    )


def place_on_line(chart, trial_id):
    """The middle of the trial's longest straight piece of line, far from any of its points."""
    return chart.evaluate(
        """(chart, id) => {
            const { xaxis, yaxis } = chart._fullLayout, box = chart.getBoundingClientRect();
            const trace = chart.data.find((t) => t.mode.includes("lines") && t.customdata?.includes(id));
            const along = (axis, value) => axis._offset + axis.d2p(value);
            const at = (n) => [box.x + along(xaxis, trace.x[n]), box.y + along(yaxis, trace.y[n])];
            const isOwn = (n) => trace.customdata[n] === id && trace.x[n] !== null;
            const starts = [...trace.x.keys()].filter((n) => isOwn(n) && isOwn(n + 1));
            const pieces = starts.map((n) => [...at(n), ...at(n + 1)]);
            const length = ([a, b, c, d]) => Math.hypot(c - a, d - b);
            const [a, b, c, d] = pieces.sort((p, q) => length(q) - length(p))[0];
            return [(a + c) / 2, (b + d) / 2];
        }""",
        trial_id,
    )


def cut_off(page, selector):
    """The texts of these elements that leave the screen's width, or have a number broken across lines."""
    return page.evaluate(
        """(selector) => [...document.querySelectorAll(selector)].filter((each) => {
            if (!each.checkVisibility()) return false;
            const texts = document.createTreeWalker(each, NodeFilter.SHOW_TEXT), range = new Range();
            while (texts.nextNode()) {
                for (const { 0: number, index } of texts.currentNode.data.matchAll(/\\d\\.\\d+(e-\\d+)?/g)) {
                    range.setStart(texts.currentNode, index);
                    range.setEnd(texts.currentNode, index + number.length);
                    if (range.getClientRects().length > 1) return true;
                }
            }
            return each.getBoundingClientRect().right > innerWidth;
        }).map((each) => each.textContent)""",
        selector,
    )


def highlighted(chart):
    return chart.evaluate("(chart) => chart.data.filter((t) => t.meta === 'highlight').map((t) => t.name)")


def table_of(page):
    """The rows that are shown, by column."""
    columns = page.locator("#table thead th").all_text_contents()
    cells = page.evaluate(
        "[...document.querySelector('#table tbody').rows].map((r) => [...r.cells].map((c) => c.textContent))"
    )
    return [dict(zip(columns, row, strict=True)) for row in cells]
