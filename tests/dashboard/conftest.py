"""The fixtures of the tests that use Chromium."""

import pytest


@pytest.fixture(scope="module")
def browser():
    from benchmarks.browser import chromium  # The tests of the figures need no Playwright.

    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    from tests.dashboard.actions import watched_page

    with watched_page(browser) as opened:
        yield opened
