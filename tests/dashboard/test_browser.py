"""The dashboard and the report, in Chromium."""

import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

import budwood as bw
from benchmarks.browser import dashboard, settled
from tests.dashboard import runs
from tests.dashboard.actions import ROWS, drawn, go
from tests.helpers import INEXACT, marked_if_x_is_0, trials_at, wait_for


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return runs.search(tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="module")
def url(search):
    with dashboard(search.path) as address:
        yield address


def look_at_everything(page, search):
    titles = []
    for tab in page.locator("nav a").all_inner_texts():
        go(page, tab)
        titles += page.locator(".card:has(.main-svg) h2").all_inner_texts()
        assert page.locator("main img, .figure a").count() == 0
    assert len(titles) == 9
    go(page, "Trials")
    expect(page.locator("th", has_text=runs.HTML).first).to_be_visible()
    failed = next(t for t in search.trials if t.error and t.config[runs.HTML] == runs.HTML)
    page.get_by_role("link", name=str(failed.id), exact=True).click()
    expect(page.locator("pre.error")).to_contain_text(f"ValueError: {runs.HTML}")
    expect(page.locator("pre").last).to_contain_text(f"the log says {runs.HTML}")
    expect(page.locator(".pairs tr", has_text=runs.HTML * 2)).to_have_count(1)
    assert page.locator("main img").count() == 0
    assert page.title().endswith("Budwood")


def test_every_view_is_drawn_and_html_stays_text(page, url, search):
    page.goto(url)
    settled(page)
    look_at_everything(page, search)


@pytest.mark.slow
def test_a_report_has_the_same_in_one_file(page, search):
    subprocess.run([sys.executable, "-m", "budwood", "report", search.path], check=True)
    page.goto(Path("report.html").absolute().as_uri())
    settled(page)
    look_at_everything(page, search)


@pytest.mark.slow
def test_one_filter_holds_across_the_views(page, url, search):
    page.goto(url)
    page.get_by_label("Filter").fill("depth = 1|2, lr < 0.01")
    wanted = {t.id for t in search.trials if t.config["depth"] < 3 and t.config["lr"] < 0.01}
    expect(page.locator("#matching")).to_have_text(f"{len(wanted)} of 40 trials")
    settled(page)
    assert drawn(page, "curves") == drawn(page, "best") == wanted
    for tab, view in (
        ("Parameters", "parallel"),
        ("Pareto front", "front"),
        ("Timeline", "timeline"),
    ):
        go(page, tab)
        assert drawn(page, view) == wanted
    go(page, "Trials")
    page.reload()
    expect(page.locator(ROWS)).to_have_count(len(wanted))
    page.get_by_label("Filter").fill("deth = 1")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'depth'")
    page.get_by_label("Filter").fill("")
    expect(page.locator(ROWS)).to_have_count(40)
    expect(page.get_by_role("alert")).to_be_hidden()


@pytest.mark.slow
def test_dragging_along_an_axis_filters(page, url):
    page.goto(f"{url}/#parameters")
    settled(page)
    box = page.locator("#parallel .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 2)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 6, box["y"] + box["height"] / 2, steps=5)
    page.mouse.up()
    expect(page.locator("#matching")).to_contain_text("of 40 trials")
    assert page.get_by_label("Filter").input_value().startswith("lr >= ")
    settled(page)
    assert 0 < len(drawn(page, "parameters")) < 30


@pytest.mark.slow
def test_sorting_log_axes_metrics_themes_and_clicks(page, url, search):
    page.goto(f"{url}/#trials")
    for _ in range(2):
        page.get_by_role("button", name="lr").click()
    largest = max(search.trials, key=lambda trial: trial.config["lr"])
    expect(page.locator(f"{ROWS} a").first).to_have_text(str(largest.id))
    go(page, "Overview")
    page.locator("#curves").get_by_role("button", name="log y").click()
    page.locator("#curves").get_by_label("Metric").select_option(runs.HTML)
    expect(page.locator("#curves .ytitle")).to_contain_text("$x$</a></script>")
    assert page.locator("#curves .figure").evaluate("f => f.layout.yaxis.type") == "log"
    dot = page.locator("#best .point").last.bounding_box()
    page.mouse.move(dot["x"] + dot["width"] / 2, dot["y"] + dot["height"] / 2)
    expect(page.locator("#best .hovertext")).to_contain_text(f"trial {search.best.id}")
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("h2").first).to_have_text(f"Trial {search.best.id}")
    page.get_by_label("Light or dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(16, 21, 20)")


def test_a_population_has_its_own_views(page):
    run = runs.population("r")
    with dashboard("r") as address:
        page.goto(f"{address}/#population")
        settled(page)
        assert len(drawn(page, "family")) == len(run.trials)
        assert len(drawn(page, "schedule")) == len(run.best.schedule)


def test_it_keeps_up_with_a_run(page, scripts):
    source = """
        def train(config):
            print("waiting")
            while not Path(f"go-{config['x']}").exists():
                time.sleep(0.01)
            return config["x"]

        bw.tune(train, {"x": bw.grid([7, 5, 3])}, minimize="loss", path="r", parallel=1)
    """
    driver = scripts.start(scripts.write(source))
    wait_for(lambda: trials_at("r"))
    with dashboard("r") as address:
        page.goto(address)
        expect(page.get_by_role("status")).to_have_text("Running")
        for count, x in enumerate((7, 5), 1):
            Path(f"go-{x}").touch()
            expect(page.locator(".facts b").first).to_have_text(str(x))
            expect(page.locator("#best .point")).to_have_count(count)
        page.get_by_role("link", name="2", exact=True).click()
        expect(page.locator("pre")).to_have_text("waiting")
        driver.kill()
        expect(page.get_by_role("status")).to_contain_text("its driver was killed")
    expect(page.get_by_role("alert")).to_contain_text("no longer running")


def test_it_serves_this_machine_alone_and_changes_nothing(url, search):
    def status(method, path, host):
        connection = HTTPConnection("127.0.0.1", port)
        connection.request(method, path, headers={"Host": host})
        return connection.getresponse().status

    port, before = int(url.rpartition(":")[2]), (search.path / "record.sqlite").read_bytes()
    sockets = (c for p in psutil.Process().children() for c in p.net_connections())
    assert {c.laddr.ip for c in sockets if c.laddr.port == port} == {"127.0.0.1"}
    assert status("GET", "/api/run", f"localhost:{port}") == 200
    assert status("GET", "/api/run", f"other.invalid:{port}") == 400
    assert status("GET", "/", "localhost.other.invalid") == 400
    assert status("POST", "/api/run", "localhost") == 405
    assert status("GET", "/../record.sqlite", "localhost") == 404
    assert (search.path / "record.sqlite").read_bytes() == before
    assert len(bw.load(search.path).trials) == 40


def test_an_inexact_trial_is_marked_wherever_it_shows(page, tune):
    run = tune(marked_if_x_is_0, {"x": bw.grid([0, 1])}, backend="inline")
    with dashboard(run.path) as address:
        page.goto(address)
        expect(page.locator(".facts .mark")).to_have_attribute("title", INEXACT)
        expect(page.locator(ROWS)).to_have_count(2)
        expect(page.locator(f"{ROWS} .mark")).to_have_count(1)
        page.locator(f"{ROWS} .mark").click()
        expect(page.locator("table.pairs tr:has(.mark)")).to_contain_text(INEXACT)


@pytest.mark.slow
def test_an_outdated_trial_is_marked_and_a_mixed_ranking_says_so(page, tune):
    def noting(config):
        bw.note(features=["<b>age</b>"])
        (bw.context().dir / "<i>.txt").touch()
        bw.report(loss=-1)
        bw.report(test_auc=0.9)

    options = {"path": "run", "backend": "inline"}
    tune(noting, {"x": bw.grid([0])}, **options)
    run = tune(lambda c: 1, {"x": bw.grid([0, 1])}, **options)
    with dashboard(run.path) as address:
        page.goto(address)
        expect(page.locator(".facts")).to_contain_text("The ranking mixes revisions 1 and 2")
        expect(page.locator(".facts .mark")).to_have_text("outdated")
        expect(page.locator(ROWS)).to_have_count(2)
        page.locator(f"{ROWS} .mark").click()
        expect(page.locator("table.pairs tr:has(.mark)")).to_contain_text("revision 1")
        # The trial's page also has its notes, files and late metrics, all as plain text.
        for text in "['<b>age</b>']", "<i>.txt", "0.9 (step 2)":
            expect(page.get_by_text(text, exact=True)).to_be_visible()
