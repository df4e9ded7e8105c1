"""Chromium starts only for a test that asks for a tab."""

import pytest

from tests.reporting.browsing import chromium, new_tab


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def shared_tab(browser):
    """A new window costs several times as much as loading a report in a warm one."""
    return new_tab(browser)


@pytest.fixture
def tab(shared_tab, tmp_path):
    page, troubles = shared_tab
    troubles.clear()
    yield shared_tab
    # An open report would go on polling. Another local file keeps the renderer warm.
    (tmp_path / "empty.html").touch()
    page.goto((tmp_path / "empty.html").as_uri())


@pytest.fixture
def phone(browser):
    screen = {"width": 390, "height": 800}
    page, troubles = new_tab(browser, viewport=screen, has_touch=True, is_mobile=True, color_scheme="dark")
    yield page, troubles
    page.context.close()
