"""What the browser tests do with a page."""

from contextlib import contextmanager

from playwright.sync_api import expect

from benchmarks.browser import settled

_PATIENCE_MILLISECONDS = 90_000
"""On a busy machine, plotly alone can take half a minute to start."""
expect.set_options(timeout=_PATIENCE_MILLISECONDS)
ROWS = "table.trials tbody tr"


@contextmanager
def watched_page(browser):
    """No script may raise, and nothing may be asked of another machine."""
    with browser.new_page(viewport={"width": 1300, "height": 900}) as opened:
        opened.set_default_timeout(_PATIENCE_MILLISECONDS)
        faults, local = [], ("http://127.0.0.1:", "file:", "data:", "blob:")
        opened.on("pageerror", faults.append)
        opened.on("request", lambda r: r.url.startswith(local) or faults.append(r.url))
        opened.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
        yield opened
    assert faults == []


def go(page, tab):
    page.get_by_role("navigation").get_by_role("link", name=tab).click()
    expect(page.locator("nav [aria-current]")).to_have_text(tab)
    settled(page)


def visit(page, hash_text):
    """Change the address as a user may by hand, and wait until the page shows it."""
    script = """hash => new Promise((resolve) => {
        addEventListener("hashchange", () => resolve(), { once: true });
        const before = location.href;
        location.hash = hash;
        if (location.href === before) resolve();
    })"""
    page.evaluate(script, hash_text)
    settled(page)


def drag(page, view, start, end):
    """Drag over a figure's first plot. Both points are shares of the plot's width and height."""
    area = page.locator(f"#{view} .nsewdrag").first
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    start, end = (
        (box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end)
    )
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def drawn(page, view):
    """The ids of the trials that have a dot."""
    script = "f => f.data.filter(t => t.mode == 'markers').flatMap(t => t.customdata)"
    ids = page.locator(f"#{view} .figure").evaluate(script)
    return {number[0] if isinstance(number, list) else number for number in ids}
