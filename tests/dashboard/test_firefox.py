"""A short pass through the dashboard and a report in Firefox."""

from pathlib import Path

import pytest

from benchmarks.browser import dashboard
from budwood.dashboard.report import to_html
from tests.dashboard import firefox, runs
from tests.dashboard.actions import ROWS
from tests.helpers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not firefox.PROGRAM, reason="needs Firefox")]


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return runs.search(tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with firefox.firefox(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


def settle(tab):
    wait_for(lambda: tab.texts("main[aria-busy=false]"), seconds=180)


def go(tab, route):
    tab.click(f'nav a[href^="#{route}"]')
    wait_for(lambda: tab.texts(f'nav a[aria-current][href^="#{route}"]'))
    settle(tab)


def look_at_the_main_tabs(tab):
    settle(tab)
    figure_counts = {}
    for route in ("parameters", "front", "timeline", "overview"):
        go(tab, route)
        figure_counts[route] = len(tab.texts(".figure.js-plotly-plot"))
        assert tab.texts("#problem") == [""]
    assert min(figure_counts.values()) > 0, figure_counts


def test_the_dashboard_works(tab, search):
    with dashboard(search.path) as url:
        tab.open(url)
        look_at_the_main_tabs(tab)
        go(tab, "parameters")
        tab.drag("#parallel .nsewdrag", (0.01, 0.01), (0.17, 0.5))
        wait_for(lambda: tab.texts("#matching")[0].endswith("of 40 trials"))
        tab.evaluate("history.back()")
        wait_for(lambda: tab.texts("#matching") == [""])

        go(tab, "trials")
        tab.click("#where")
        tab.type("0.001 < lr < 0.1")
        wanted = [trial for trial in search.trials if 0.001 < trial.config["lr"] < 0.1]
        wait_for(lambda: len(tab.texts(ROWS)) == len(wanted) and not tab.texts("#problem")[0])
        tab.click('th[title="config.lr"] button')
        wait_for(lambda: tab.texts("th[aria-sort]"))
        tab.reload()
        settle(tab)
        wanted.sort(key=lambda trial: trial.config["lr"])
        assert tab.texts(f"{ROWS} a") == [str(trial.id) for trial in wanted]
        tab.click(f"{ROWS} .status")
        wait_for(lambda: f"Trial {wanted[0].id}" in tab.texts("h2"))
        settle(tab)
        assert tab.errors == []


def test_a_report_works(tab, search):
    file = Path("report.html").absolute()
    file.write_text(to_html(search, None), "utf-8")
    tab.open(file.as_uri())
    look_at_the_main_tabs(tab)
    tab.click(".facts a")
    [snippet] = wait_for(lambda: tab.texts(".snippet pre"))
    assert f"trials[{search.best.id}]" in snippet
    assert "NaN" in tab.texts(".not-finite")
    assert tab.errors == []
