"""The dashboard drops nothing in silence, and keeps what the user has set, in Chromium."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

import budwood as bw
from benchmarks.browser import dashboard, settled
from budwood.dashboard import report, server
from tests.dashboard import runs
from tests.dashboard.actions import ROWS, drag, drawn, visit, watched_page
from tests.helpers import trials_at, wait_for

ODD_FOLDER = """it's "odd" \\n {x} é"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return runs.awkward(tmp_path_factory.mktemp("awkward") / ODD_FOLDER)


@pytest.fixture(scope="module")
def served(browser, run):
    """The tests share their pages, as plotly takes a second to start."""
    with dashboard(run.path) as url, watched_page(browser) as page:
        page.goto(f"{url}/#trials")
        yield page


@pytest.fixture(scope="module")
def reported(browser, run, tmp_path_factory):
    file = tmp_path_factory.mktemp("report") / "report.html"
    file.write_text(report.to_html(run, None), "utf-8")
    with watched_page(browser) as page:
        page.goto(f"{file.as_uri()}#trials")
        yield page


@pytest.fixture(params=["served", pytest.param("reported", marks=pytest.mark.slow)])
def either(request):
    return request.getfixturevalue(request.param)


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title, exact=True))


def cell(page, trial, column):
    index = page.locator("thead tr > *").all_inner_texts().index(column)
    return page.locator(ROWS, has=page.locator(f"a:text-is('{trial}')")).locator("td").nth(index)


def axis(page, view, name):
    return page.locator(f"#{view} .figure").evaluate(f"frame => frame.layout.{name}")


def test_the_page_of_a_trial_shows_how_to_load_its_model(either, run):
    visit(either, "trial/0")
    checkpoint = card(either, "Checkpoint")
    expect(checkpoint.locator("code")).to_have_text(str(run.best.checkpoint.path))
    variables = {}
    exec(checkpoint.locator("pre").inner_text(), variables)
    assert variables["model"] == {"steps": 210}
    expect(card(either, "Files")).to_contain_text(str(run.best.dir))
    expect(card(either, "Files").locator("li")).to_have_count(100)
    expect(card(either, "Files")).to_contain_text("The folder has more")
    expect(card(either, "Notes")).to_contain_text(runs.HTML)
    expect(card(either, "Log").locator(".note")).to_contain_text("only the end of the log")


def test_the_page_of_a_trial_has_a_curve_for_every_metric(either):
    visit(either, "trial/0")
    titles = either.locator("#trial0 .infolayer text[class$=title][class^=y]")
    seen = titles.all_text_contents()
    either.get_by_role("button", name="Next").click()
    settled(either)
    seen += titles.all_text_contents()
    assert sorted(seen) == sorted(["loss", "rare", "step_seconds", *runs.MANY_METRICS])


def test_the_menu_has_every_metric_however_rare(either):
    visit(either, "overview")
    menu = either.locator("#curves").get_by_label("Metric")
    offered = menu.locator("option").all_inner_texts()
    assert sorted(offered) == sorted(["loss", "rare", "norm", "step_seconds", *runs.MANY_METRICS])
    menu.select_option("rare")
    settled(either)
    assert drawn(either, "curves") == {0}
    expect(either.locator("#best .note")).to_contain_text("58 trials that failed or had no score")
    expect(either.locator("#leaders")).to_contain_text("The first 8 of 60 trials")


def test_nan_and_infinity_are_told_apart_from_no_value(either):
    visit(either, "trials")
    either.get_by_role("button", name="21 more columns").click()
    settled(either)
    expect(cell(either, 2, "loss")).to_have_text("NaN")
    expect(cell(either, 3, "loss")).to_have_text("\N{EN DASH}")
    expect(cell(either, 1, "norm")).to_have_text("Infinity")
    expect(cell(either, 0, "step_of.rare")).to_have_text("101")
    expect(cell(either, 1, "decay")).to_have_text("None")
    expect(cell(either, 1, "seed")).to_have_text(str(2**60 + 1))
    visit(either, "trial/1")
    loss = card(either, "Metrics").locator("tr", has_text="loss").locator("td")
    expect(loss).to_have_text(["loss", "1.5", "NaN"])
    expect(either.locator("#trial1 .legend")).to_contain_text("NaN or infinite")


def test_a_report_has_every_metric_and_a_page_for_every_failed_trial(reported):
    visit(reported, "overview;curves.metric=m13")
    assert axis(reported, "curves", "yaxis.title.text") == "m13"
    visit(reported, "trial/59")
    expect(reported.locator("pre.error")).to_contain_text("no luck with 59")
    expect(card(reported, "Checkpoint")).to_contain_text("This trial has no checkpoint")


@pytest.mark.slow
def test_a_report_says_what_it_leaves_out(page, run, monkeypatch):
    monkeypatch.setattr(report, "_BEST_TRIAL_PAGES", 1)
    monkeypatch.setattr(report, "_MAX_BYTES_OF_FURTHER_FIGURES", 0)
    Path("report.html").write_text(report.to_html(run, "0 < x < 5"), "utf-8")
    page.goto(f"{Path('report.html').absolute().as_uri()}#trial/5")
    expect(card(page, "Trial 5")).to_contain_text("pages for")
    expect(card(page, "Trial 5")).to_contain_text("of the run's 60 trials")
    visit(page, "trial/0")
    expect(card(page, "Learning curves")).to_contain_text("This report leaves that out")
    visit(page, "trials")
    expect(page.locator("#trials .filtered")).to_have_text("Filtered: 4 of 60 trials")


def test_every_label_under_a_filter_says_so(served):
    visit(served, "overview?0.5 < x < 4")
    expect(served.locator("#best .legend")).to_contain_text("Of 3 filtered trials:")
    expect(served.locator(".filtered")).to_have_text(["Filtered: 3 of 60 trials"] * 3)
    expect(served.locator(".facts")).to_contain_text("describe the whole run")


@pytest.mark.slow_except("los > 1-Did you mean 'loss'")
@pytest.mark.parametrize(
    ("where", "hint"),
    [("x <", "Write it like"), ("los > 1", "Did you mean 'loss'"), ("x < 5%", "one number")],
)
def test_a_bad_filter_gives_a_hint_beside_a_page_that_works(served, where, hint):
    visit(served, f"trials?{where}")
    expect(served.get_by_role("alert")).to_contain_text(hint)
    expect(served.get_by_label("Filter")).to_have_value(where)
    expect(served.locator(ROWS)).to_have_count(60)
    expect(served.locator(".filtered")).to_have_count(0)


def test_back_undoes_a_drag_and_all_of_one_typing(served):
    visit(served, "parameters")
    box = served.get_by_label("Filter")
    drag(served, "parallel", (0.02, 0.01), (0.5, 0.99))
    expect(served.locator("#matching")).to_have_text("2 of 60 trials")
    served.go_back()
    expect(box).to_have_value("")
    visit(served, "trials")
    for where, count in ("x < 4", 4), ("x < 40", 40):
        box.fill(where)
        expect(served.locator(ROWS)).to_have_count(count)
    served.go_back()
    expect(box).to_have_value("")
    expect(served.locator(ROWS)).to_have_count(60)


def test_a_reload_keeps_the_sort_and_the_filter(page, served):
    page.route("**/plotly.js", lambda route: route.abort())  # The table needs no figure.
    page.goto(served.url.partition("#")[0] + "#trials?x<4")
    for order in ("ascending", "descending"):
        page.locator("th[title='config.x'] button").click()
        expect(page.locator(f"th[aria-sort={order}]")).to_have_text("x")
    page.reload()
    expect(page.locator(f"{ROWS} a")).to_have_text(["3", "2", "1", "0"])


@pytest.mark.slow
def test_a_reload_keeps_all_that_the_user_has_set(served):
    visit(served, "overview")
    for _ in range(2):
        served.locator("th[title='config.x'] button").click()
        settled(served)
    curves = served.locator("#curves")
    curves.get_by_label("Metric").select_option("m3")
    curves.get_by_role("button", name="log y").click()
    served.get_by_label("Light or dark").click()
    settled(served)
    curves.locator(".legendtoggle").first.click()
    expect(served).to_have_url(re.compile("curves.hide"))
    settled(served)
    whole_range = axis(served, "best", "xaxis.range")
    drag(served, "best", (0.2, 0.2), (0.7, 0.7))
    expect(served.get_by_role("button", name="Reset zoom")).to_be_visible()
    zoomed_range = axis(served, "best", "xaxis.range")
    assert zoomed_range != whole_range

    served.reload()
    settled(served)
    expect(served.locator("th[aria-sort=descending]")).to_have_text("x")
    expect(curves.get_by_label("Metric")).to_have_value("m3")
    expect(curves.locator(".note")).to_contain_text("zero or negative")
    expect(served.locator("html")).to_have_attribute("data-theme", "dark")
    assert axis(served, "curves", "yaxis.type") == "log"
    assert curves.locator(".figure").evaluate("f => f.data.some(t => t.visible == 'legendonly')")
    assert axis(served, "best", "xaxis.range") == zoomed_range
    served.go_back()
    expect(served.get_by_role("button", name="Reset zoom")).to_be_hidden()
    settled(served)
    assert axis(served, "best", "xaxis.range") == whole_range


LIVE_RUN = """
    def train(config):
        x = config["x"]
        print("".join(f"line {number}\\n" for number in range(100)), flush=True)
        while not Path(f"go-{x}").exists():
            if Path("print").exists():
                Path("print").unlink()
                print("one more", flush=True)
            time.sleep(0.02)
        for _ in bw.steps(2):
            bw.report({f"only_in_{x}": 1}, loss=-x)

    options = {"path": "r", "scheduler": None, "backend": "inline", "quiet": True}
    first = [{"x": x} for x in range(8)]
    bw.tune(train, {"x": bw.grid(range(8))}, minimize="loss", first=first, **options)
"""


@pytest.fixture
def live(scripts):
    """A run in which each trial waits for a file, and then beats all the trials before it."""
    Path("go-0").touch()
    Path("go-1").touch()
    scripts.start(scripts.write(LIVE_RUN))
    wait_for(lambda: len(trials_at("r")) >= 3)
    with dashboard("r") as url:
        yield url


def test_updates_go_on_after_a_slow_first_drawing(page, live):
    def take_ten_minutes(route):
        page.clock.fast_forward("10:00")
        route.continue_()

    page.route("**/plotly.js", lambda route: route.abort())  # The table needs no figure.
    page.clock.install()
    page.route("**/api/trials?*", take_ten_minutes, times=1)
    page.goto(f"{live}/#trials")
    settled(page)
    Path("go-2").touch()
    expect(page.locator(f"{ROWS} a").first).to_have_text("2")


def test_one_slow_load_does_not_hold_up_the_server(tune, monkeypatch):
    times = iter([0, 600])
    monkeypatch.setattr(server, "time", SimpleNamespace(monotonic=lambda: next(times, 600)))
    tune(lambda c: 1, {"x": bw.grid([0])}, path="r", backend="inline")
    cache = server._RunCache("r")
    assert len(cache.select(None, may_reload=True).trials) == 1
    tune(lambda c: 1, {"x": bw.grid([0, 1])}, path="r", backend="inline")
    assert len(cache.select(None, may_reload=True).trials) == 2


def test_no_poll_undoes_what_the_user_is_doing(page, live):
    def finish(trial):
        Path(f"go-{trial}").touch()
        expect(page.locator(f"{ROWS} a").first).to_have_text(str(trial))

    page.set_viewport_size({"width": 1300, "height": 700})
    page.goto(live)
    expect(page.locator("#best .point")).to_have_count(2)
    settled(page)
    drag(page, "best", (0.2, 0.2), (0.7, 0.7))
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    zoomed_range = axis(page, "best", "xaxis.range")

    # This row moves to the top, and its trial also adds a metric to the menu.
    link = page.get_by_role("link", name="2", exact=True)
    cell(page, 0, "status").select_text()
    link.evaluate("link => link.focus()")
    page.evaluate("scrollTo(0, 20)")
    selected = page.evaluate("getSelection().toString()")
    scroll = page.evaluate("scrollY")
    assert "completed" in selected
    assert scroll > 0
    finish(2)
    expect(page.locator("#curves option", has_text="only_in_2")).to_have_count(1)
    expect(link).to_be_focused()
    assert page.evaluate("[getSelection().toString(), scrollY]") == [selected, scroll]
    assert axis(page, "best", "xaxis.range") == zoomed_range

    # The run changes between the press and the release of a click.
    page.get_by_role("link", name="3", exact=True).hover()
    page.mouse.down()
    Path("go-3").touch()
    wait_for(lambda: bw.load("r").best.id == 3)
    page.evaluate("() => new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS + 200))")
    page.mouse.up()
    expect(page.locator("h2").first).to_have_text("Trial 3")

    visit(page, "trial/4")
    log = page.locator("pre.log")
    expect(log).to_contain_text("line 99")
    log.evaluate("""log => {
        getSelection().setBaseAndExtent(log.firstChild, 7, log.firstChild, 13);
        log.scrollTop = 10;
    }""")
    Path("print").touch()
    expect(log).to_contain_text("one more")
    assert log.evaluate("log => [getSelection().toString(), log.scrollTop]") == ["line 1", 10]
