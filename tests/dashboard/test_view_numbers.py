"""The numbers in the figures of means, of two parameters, of a job, and of several runs."""

import os
import signal
from itertools import pairwise

import pytest

import budwood as bw
from budwood.dashboard.job_page import job_page
from budwood.dashboard.runs_page import runs_page
from budwood.results.comparison import name_runs
from budwood.results.plots.clock import RunClock
from budwood.results.selection import Selection
from tests.dashboard import runs
from tests.dashboard.figures import notes_of, points, trace_named
from tests.helpers import first_time

INLINE = {"backend": "inline", "scheduler": None}


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    return runs.folds(tmp_path_factory.mktemp("folds"))


def errors_by_trial(figure):
    traces = [trace for trace in figure.data if trace.error_x.array is not None]
    return {
        trial_id: (mean, error)
        for trace in traces
        for trial_id, mean, error in zip(
            trace.customdata, trace.x, trace.error_x.array, strict=True
        )
    }


def test_the_means_of_folds_are_those_of_the_trials(folds):
    figure = folds.plot("means")
    second, best, _, partial, _ = folds.trials
    assert errors_by_trial(figure) == {
        best.id: (best.mean, best.standard_error),
        second.id: (second.mean, second.standard_error),
        partial.id: (partial.score, partial.standard_error),
    }
    assert [trial_id for *_, trial_id in points(figure, "partial")] == [partial.id]
    singles = [(x, trial_id) for x, _, trial_id in points(figure, "one measurement")]
    in_order = [best, second, partial]
    assert singles == [(entry["accuracy"], each.id) for each in in_order for entry in each.history]
    assert "2 trials that failed or had no score" in notes_of(figure)


def test_the_means_of_repeats_leave_out_the_repeats_that_do_not_count(tune):
    def noisy(config):
        bw.report(loss=config["x"] + bw.context().trial_id / 100)
        if bw.context().trial_id == 1:
            raise ValueError("after its report")

    run = tune(noisy, {"x": bw.grid([1, 2])}, repeats=3, **INLINE)
    figure = run.plot("means")
    drawn = errors_by_trial(figure)
    assert len(drawn) == 2
    assert run.best.id in drawn
    for trial_id, values in drawn.items():
        assert values == (run.trials[trial_id].mean, run.trials[trial_id].standard_error)
    singles = {trial_id: x for x, _, trial_id in points(figure, "one repeat")}
    assert singles == {trial.id: trial.score for trial in run.trials if trial.id != 1}
    assert [trial_id for *_, trial_id in points(figure, "a repeat that does not count")] == [1]


def test_equal_repeats_of_folds_show_the_folds_that_their_error_comes_from(tune):
    def fixed_folds(config):
        for fold in bw.steps(3):
            bw.report(loss=config["x"] + fold)

    run = tune(fixed_folds, {"x": bw.grid([1])}, repeats=2, score="mean", **INLINE)
    figure = run.plot("means")
    assert errors_by_trial(figure) == {run.best.id: (2, run.best.standard_error)}
    assert [x for x, *_ in points(figure, "one measurement")] == [1, 2, 3]


def test_the_older_figures_place_repeats_where_they_belong(tune):
    def noisy(config):
        noise = bw.context().trial_id % 2 / 4
        bw.report(loss=config["x"] + noise, size=noise - config["x"])

    space = {"x": bw.grid([1, 2])}
    run = tune(noisy, space, minimize=["loss", "size"], repeats=2, **INLINE)
    front = run.plot("front")
    assert [(x, y) for x, y, _ in points(front, "front")] == [(-0.875, 1.125), (-1.875, 2.125)]
    assert len(points(front, "one repeat")) == 2
    assert points(front, "dominated") == []
    on_score_axis = [(data[1], y) for x, y, data in points(run.plot("parallel")) if x == 1]
    assert [y for _, y in sorted(on_score_axis)] == pytest.approx([1, 2 / 3, 1 / 3, 0])


def test_a_pair_has_each_trial_at_its_values_and_tells_apart_those_that_cannot_win(folds):
    figure = folds.plot("pair", parameters=["depth", "c"])
    assert figure.layout.xaxis.ticktext == ("2", "10", "None")
    assert figure.layout.yaxis.type == "log"
    assert {trace.name: points(figure, trace.name) for trace in figure.data} == {
        "scored": [(1, 0.01, 0), (0, 0.1, 1)],
        "best": [(0, 0.1, 1)],
        "NaN or infinite": [(2, 1, 2)],
        "partial score": [(0, 10, 3)],
        "failed": [(0, 100, 4)],
    }
    marker = trace_named(figure, "scored").marker
    assert marker.color == (0, 1)
    assert marker.colorbar.ticktext == tuple(f"{folds.trials[n].score:.4g}" for n in (1, 0))


def test_a_pair_hides_no_trial_behind_another_and_counts_those_that_it_lacks(tune):
    inner = bw.grid([None, {"y": bw.grid([1, 2])}])
    run = tune(lambda c: c["z"], {"x": bw.grid([1, 2]), "z": bw.grid([1, 2]), "o": inner}, **INLINE)
    figure = run.plot("pair", parameters=("x", "o.y"))
    assert len({(x, y) for x, y, _ in points(figure, "scored")}) == 8
    assert "moved apart" in notes_of(figure)
    assert "4 trials without x or o.y" in notes_of(figure)


def test_a_few_filtered_trials_get_a_colour_each(folds):
    lines = [t for t in folds.plot("curves", where="trial = 0|1").data if t.mode == "lines"]
    assert {line.name for line in lines} == {"trial 0", "trial 1"}
    assert len({line.line.color for line in lines}) == 2


def test_a_killed_job_shows_its_fault_its_restart_and_each_step_once(train):
    def function(config):
        for step in bw.steps(6, state={}):
            if step == 4 and first_time("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            bw.report(loss=step)

    train(function, path="r", checkpoint_every=0)
    run = bw.load("r")
    page = job_page(Selection(run))
    assert [(event["kind"], event["text"]) for event in page["events"]] == [
        ("start", "started, with 1 worker"),
        ("fault", "its process was killed"),
        ("restart", "restarted from step 4, with 1 worker"),
    ]
    assert ["SIGKILL" in cause.reason for cause in page["causes"]] == [True]
    assert page["checkpoints"][-1]["place"] == str(run.best.checkpoint.path)
    assert [count for _, count, _ in points(run.plot("workers"), "workers", "lines")] == [
        1,
        0,
        1,
        0,
    ]

    figure = run.plot("throughput")
    rates = points(figure, "steps a second", "lines")
    area = sum(rate * (end - start) for (start, rate, _), (end, *_) in pairwise(rates))
    assert area == pytest.approx(6)
    assert {trace.name for trace in figure.data} == {"steps a second", "fault", "restart"}


def test_samples_a_second_are_drawn_as_they_were_reported(train):
    def function(config):
        for step in bw.steps(3):
            bw.report(samples_per_second=100 + step)

    train(function, path="r", backend="inline")
    line = points(bw.load("r").plot("throughput"), "samples a second", "lines+markers")
    assert [rate for _, rate, _ in line] == [100, 101, 102]


def test_jobs_are_compared_by_their_curves():
    first = runs.job("a/job", rate=0.5)
    second = runs.job("b/job", rate=0.25)
    figure = first.plot("runs", metric="loss", others=[second])
    by_step, by_time = (trace for trace in figure.data if trace.name == "b/job")
    assert by_step.y[:5] == by_time.y[:5] == tuple(0.25**step for step in range(1, 6))
    assert by_step.x[:5] == (1, 2, 3, 4, 5)
    assert points(figure, "a/job: NaN or infinite")[0][0] == 6
    assert "not numbers: phase" in notes_of(first.plot("metrics"))


def descending(config):
    for step in bw.steps(2):
        bw.report(loss=config["x"] - step / 2, size=config["x"])


@pytest.mark.parametrize(
    ("score", "by_steps"),
    [
        ("best", [(1, 3), (2, 2.5), (5, 1), (6, 0.5), (8, 0.5)]),
        ("last", [(2, 2.5), (6, 0.5), (8, 0.5)]),
        ("mean", [(2, 2.75), (6, 0.75), (8, 0.75)]),
    ],
)
def test_the_best_score_of_a_run_counts_from_when_the_run_had_it(tune, score, by_steps):
    run = tune(descending, {"x": bw.grid([3, 4, 1, 2])}, score=score, path="a", **INLINE)
    other = tune(descending, {"x": bw.grid([5])}, score=score, path="b", **INLINE)
    figure = run.plot("runs", others=[other])
    lines = [list(zip(t.x[:-1], t.y[:-1], strict=True)) for t in figure.data if t.name == "a"]
    assert lines[0] == [(1, run.trials[0].score), (3, run.best.score), (4, run.best.score)]
    assert lines[1] == by_steps
    assert lines[2][-1][1] == run.best.score
    assert notes_of(figure) == ""


def test_runs_that_differ_in_their_goals_say_so(tune, folds):
    space = {"x": bw.grid([1, 2])}
    low = tune(descending, space, path="low", backend="inline", scheduler=bw.ASHA(min_steps=2))
    high = bw.tune(descending, space, maximize="loss", path="high", **runs.OPTIONS)
    figure = low.plot("runs", others=[high, folds])
    assert {trace.name for trace in figure.data} == {"low (minimize)", "high (maximize)"}
    assert "low minimizes loss; high maximizes loss" in notes_of(figure)
    assert f"{folds.path.name} is not drawn" in notes_of(figure)
    page = runs_page(name_runs([bw.load("low"), bw.load("high")]))
    assert len(page["warnings"]) == 1
    schedulers = [dict(column["settings"])["scheduler"] for column in page["runs"]]
    assert schedulers == ["ASHA(min_steps=2)", "auto"]


def test_the_clock_stands_still_between_two_drivers():
    clock = RunClock([(1000, 1010), (1005, 1020), (5000, 5030)])
    times = [999, 1015, 3000, 5000, 5010]
    assert [clock.seconds_at(time) for time in times] == [0, 15, 20, 20, 30]
    assert "leaves out gaps" in clock.note
    assert RunClock([(1000, 1010), (1050, 1060)]).note == ""


@pytest.mark.parametrize(
    ("view", "options", "message"),
    [
        ("pair", {"parameters": ["c", "dept"]}, "Did you mean 'depth'"),
        ("pair", {"parameters": "cc"}, "two different parameters"),
        ("pair", {"parameters": ["c", "c"]}, "two different parameters"),
        ("best", {"parameters": ["c", "depth"]}, "only the view 'pair'"),
        ("best", {"others": []}, "only the view 'runs'"),
        ("runs", {}, "a list of runs"),
        ("runs", {"others": ["path"]}, "a list of runs"),
        ("runs", {"where": "c > 1"}, "takes no where"),
        ("workers", {}, "needs a job"),
    ],
)
def test_a_choice_that_does_not_fit_its_view_is_refused(folds, view, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        folds.plot(view, **options)


def test_a_run_is_not_compared_with_itself(folds):
    with pytest.raises(ValueError, match="given twice"):
        folds.plot("runs", others=[folds])
