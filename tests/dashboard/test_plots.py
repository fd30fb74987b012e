import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch

import budwood as bw
from budwood.results.plots import VIEWS
from budwood.torch import backward
from tests.dashboard import runs
from tests.dashboard.figures import notes_of, points
from tests.helpers import first_time


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    return runs.search(tmp_path_factory.mktemp("search"))


@pytest.fixture(scope="module")
def population(tmp_path_factory):
    return runs.population(tmp_path_factory.mktemp("population"))


@pytest.fixture(scope="module")
def run_for_view(search, population, tmp_path_factory):
    job = runs.job(tmp_path_factory.mktemp("job"), rate=0.5)
    folds = runs.folds(tmp_path_factory.mktemp("folds"))
    special = {"family": population, "schedule": population, "means": folds}
    special |= dict.fromkeys(["metrics", "throughput", "workers"], job)
    return lambda view: special.get(view, search)


@pytest.mark.parametrize("view", VIEWS)
def test_plotly_accepts_every_view_and_no_text_is_markup(run_for_view, view):
    run = run_for_view(view)
    figure = run.plot(view)
    assert figure.data
    labels = json.dumps([figure.layout.to_plotly_json(), [t.hovertext for t in figure.data]])
    assert "<img" not in labels
    assert "$x" not in labels
    if view != "importance":
        assert not run.plot(view, where="trial < 0").data


def test_best_so_far_follows_the_feasible_records(search):
    line = points(search.plot("best", metric="size"), "best so far", "lines")
    for number, size, _ in line:
        assert size == min(t.scores["size"] for t in search.trials[: number + 1] if t.feasible)


def test_the_front_is_that_of_the_run_or_of_the_filter(search):
    assert [p[2] for p in points(search.plot("front"), "front")] == [t.id for t in search.front]
    ids = [p[2] for p in points(search.plot("front", where="depth = 3"), "front")]
    assert {search.trials[number].config["depth"] for number in ids} == {3}


def test_a_log_scale_follows_the_distribution(search):
    layout = search.plot("parameters").layout
    assert (layout.xaxis.type, layout.xaxis2.type) == ("log", "linear")


def test_the_winners_line_is_its_schedule(population):
    line = points(population.plot("schedule"), "the winner's line")
    assert [p[:2] for p in line] == [(step, c["rate"]) for step, c in population.best.schedule]
    tree = points(population.plot("family"), "the winner's line", "lines")
    assert {p[2] for p in tree} == {p[2] for p in line}
    assert (tree[0][0], tree[-1][0]) == (0, 12)


def test_the_endings_count_every_trial(search):
    counts = {trace.name: sum(trace.x) for trace in search.plot("endings").data}
    assert counts["failed"] == sum(trial.status == "failed" for trial in search.trials)
    assert sum(counts.values()) == 40


def test_the_timeline_shows_kills_joins_and_resizes(two_cores):
    def train(config):
        model, state = torch.nn.Linear(1, 1), {"alone": 0}
        for step in bw.steps(10**6, model=model, state=state):
            for batch in bw.batches(torch.ones(4, 1), batch_size=2):
                backward(model, lambda x: time.sleep(0.01) or model(x).mean(), batch)
            context = bw.context()
            if context.world_rank == 1 and step > 1 and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            elif context.world_rank == 1 and step > 1 and first_time("resized"):
                bw.resize("r", 1)
            state["alone"] += Path("resized").exists() and context.world_size == 1
            if state["alone"] > 80:
                break

    figure = bw.train(train, workers=(1, 2), path="r", quiet=True).plot("timeline")
    assert {trace.name for trace in figure.data} == {"completed", "killed", "joined", "left"}
    assert figure.layout.yaxis.ticktext == ("worker 0", "worker 1")

    figure = bw.load("r").plot("workers")
    counts = [count for _, count, _ in points(figure, "workers", "lines")]
    assert counts[-5:] == [2, 1, 2, 1, 0]
    assert [count for _, count, _ in points(figure, "fault") + points(figure, "left")] == [1, 1]
    assert points(figure, "restart") == []


RECORDS = sorted(Path(__file__).parents[1].glob("store/fixtures/**/record.sqlite"))


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record.parent.name)
def test_the_folders_of_every_format_are_drawn(record):
    run = bw.load(shutil.copytree(record.parent, "copy"))
    assert run.plot("timeline").data
    figure = run.plot("runs", others=[bw.load(shutil.copytree(record.parent, "other"))])
    assert bool(figure.data) == any(trial.history for trial in run.trials)


@pytest.mark.parametrize(
    ("view", "options", "message"),
    [
        ("curvs", {}, "Did you mean 'curves'"),
        ("family", {}, "needs trials that start from others"),
        ("best", {"metric": "odd"}, "takes one of"),
        ("timeline", {"metric": "loss"}, "takes no metric"),
        ("curves", {"where": "lrr < 1"}, "Did you mean 'lr'"),
    ],
)
def test_what_cannot_be_drawn_is_refused(search, view, options, message):
    with pytest.raises(ValueError, match=message):
        search.plot(view, **options)


def test_a_long_curve_keeps_its_spike_and_marks_where_it_diverged(train):
    def function(config):
        for step in bw.steps(2500):
            bw.report(loss={1234: 9.0}.get(step, 1.0 if step < 2400 else float("inf")))

    job = train(function, backend="inline", path="r")
    figure = bw.load("r").plot("curves", metric="loss")
    assert (1235, 9.0, job.id) in points(figure, mode="lines")
    crosses = points(figure, "NaN or infinite")
    assert (crosses[0][0], crosses[-1][0]) == (2401, 2500)
    assert "thinned" in notes_of(figure)
    assert "at most 10" in notes_of(figure)


def test_a_figure_says_that_an_outlier_is_beyond_its_axis(tune):
    run = tune(lambda c: c["x"], {"x": bw.grid([*range(9), 1e9])}, backend="inline")
    assert "beyond the axis" in notes_of(run.plot("best"))
    assert notes_of(run.plot("best", where="x < 100")) == ""


@pytest.mark.parametrize("view", ["front", "family", "schedule"])
def test_a_front_or_a_winner_under_a_filter_says_so(search, population, view):
    run = search if view == "front" else population
    assert run.plot(view).layout.legend.title.text is None
    layout = run.plot(view, where="1 <= trial < 4").layout
    assert layout.legend.title.text == "Of 3 filtered trials:"
    assert layout.title.text.endswith("(filtered)")
