"""Comparisons, two parameters, means and the page of a job, in Chromium."""

import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from benchmarks.browser import dashboard, settled
from tests.dashboard import runs
from tests.dashboard.actions import drawn, visit, watched_page


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    return runs.folds(root / "folds").path, runs.job(root / "job", rate=0.5).path


def open_dashboard(page, folders):
    with dashboard(*folders) as url:
        page.goto(url)
        expect(page.locator("nav [aria-current]")).to_have_text("Runs")
        yield page


def open_report(page, folders):
    file = Path(folders[0]).with_name("report.html")
    command = ["report", folders[0], file, "--compare", folders[1]]
    subprocess.run([sys.executable, "-m", "budwood", *command], check=True)
    page.goto(file.as_uri())
    yield page


@pytest.fixture(
    scope="module", params=[open_dashboard, pytest.param(open_report, marks=pytest.mark.slow)]
)
def shown(request, browser, folders):
    """The tests share one page, as loading plotly is most of what they cost."""
    with watched_page(browser) as page:
        for _ in request.param(page, folders):
            settled(page)
            yield page


def figure_of(page, view, expression):
    return page.locator(f"#{view} .figure").evaluate(f"figure => figure.{expression}")


def test_ticked_trials_are_shown_side_by_side(shown):
    visit(shown, "trials")
    for trial_id in (1, 2):
        shown.get_by_label(f"Compare trial {trial_id}").check()
    shown.get_by_role("link", name="Compare 2 trials").click()
    expect(shown.locator("nav [aria-current]")).to_have_text("Compare")
    settled(shown)
    names = figure_of(shown, "compare", "data.map((trace) => trace.name)")
    assert names == ["trial 1", "trial 2: NaN or infinite"]
    differing = shown.locator("tr.differs th").all_inner_texts()
    assert {"c", "depth", "accuracy"} <= set(differing)
    assert "remark" not in differing
    expect(shown.locator("tr", has_text="remark").locator("td")).to_have_text([runs.HTML] * 2)
    expect(shown.locator("tr.differs .not-finite")).to_have_text("NaN")

    shown.get_by_label("Metric").select_option(runs.HTML)
    settled(shown)
    assert figure_of(shown, "compare", "data.map((trace) => trace.y[2])") == [2, 2]
    assert "compare.trials=1%202;compare.metric=" in shown.url
    shown.get_by_role("button", name="Only differences").click()
    expect(shown.locator("tr", has_text="remark")).to_have_count(0)
    assert shown.locator("main img").count() == 0


def test_the_two_parameters_are_in_the_address(shown):
    visit(shown, "parameters;pair.x=depth;pair.y=c")
    assert figure_of(shown, "pair", "layout.yaxis.type") == "log"
    assert drawn(shown, "pair") == set(range(5))
    shown.get_by_label("Parameter on x").select_option("c")
    expect(shown.locator("#pair .ytitle")).to_have_text("depth")
    assert shown.url.endswith("pair.x=c;pair.y=depth")


def test_the_means_have_their_error_bars(shown):
    visit(shown, "means")
    expect(shown.locator("#means .errorbar path")).to_have_count(3)


def test_runs_are_compared_and_a_job_has_its_own_front_page(shown):
    visit(shown, "runs")
    expect(shown.locator(".card.warning")).to_contain_text("job has no objective")
    expect(shown.locator("tr.differs", has_text="started by")).to_contain_text("bw.train")
    expect(shown.locator("#runs .xtitle, #runs .x2title")).to_have_text(["trials", "steps"])
    if shown.url.startswith("file:"):
        return  # A report has the pages of its first run only.

    shown.get_by_role("link", name="job", exact=True).click()
    expect(shown.locator(".facts")).to_contain_text("6 of 6")
    settled(shown)
    titles = shown.locator(".card:has(.main-svg) h2").all_inner_texts()
    assert titles == ["Metrics", "Throughput", "Workers"]
    expect(shown.locator("#metrics .legendtext")).to_have_text("NaN or infinite")
    expect(shown.locator("#events .event").first).to_contain_text("Restarted from step 3")
    expect(shown.locator("#checkpoints")).to_contain_text("the latest")
    expect(shown.get_by_text(f"ValueError: {runs.HTML}")).to_be_visible()
