"""What a run says that it has learned, and when it keeps quiet."""

import math
import random

import pytest

import budwood as bw

INLINE = {"backend": "inline"}


@pytest.mark.parametrize(
    ("values", "loss", "expected"),
    [
        (bw.grid([1e-3, 1e-2, 1e-1]), lambda x: -x, "x=0.1 (the highest is 0.1)"),
        (bw.integer(2, 5), lambda x: x, "x=2 (the lowest is 2)"),
        (bw.grid([1e-3, 1e-2, 1e-1]), lambda x: abs(x - 0.01), None),
        (bw.grid([0, 0.1, 0.2]), lambda x: x, None),
        (bw.integer(1, 4), lambda x: x, None),
        (bw.grid([0.5, 0.75, 1]), lambda x: -x, None),
        (bw.integer(2, 5), lambda x: 1, None),
    ],
)
def test_a_best_value_at_an_edge_that_could_move_is_named(tune, values, loss, expected):
    run = tune(lambda config: loss(config["x"]), {"x": values}, **INLINE)
    assert [expected in finding for finding in bw.load(run.path).findings] == [True] * bool(
        expected
    )


def test_a_parameter_that_makes_no_difference_is_not_named(tune):
    space = {"model": bw.choice([{"lr": bw.loguniform(1e-4, 1e-1)}]), "idle": bw.uniform(2, 3)}
    first = [{"model": {"lr": lr}, "idle": 3} for lr in (1e-4, 1.1e-4, 1.2e-4)]
    options = {"first": first, "trials": 25, "searcher": "random"}
    run = tune(lambda config: math.log(config["model"]["lr"]), space, **INLINE | options)
    (finding,) = run.findings
    assert "model.lr=0.0001 (the lowest is 0.0001)" in finding
    assert "idle" not in finding


@pytest.mark.parametrize("max_steps", [None, 6])
def test_a_default_scheduler_that_could_do_nothing_says_so(tune, capsys, max_steps):
    def fn(config):
        for step in range(6):
            bw.report(loss=abs(config["x"]) + 1 / (step + 1))

    options = {"scheduler": "auto", "searcher": "random", "trials": 5, "quiet": False}
    tune(fn, {"x": bw.normal(0, 1)}, max_steps=max_steps, **INLINE | options)
    assert ("as in max_steps=6, or loop" in capsys.readouterr().out) == (max_steps is None)


@pytest.mark.parametrize("gap", [0.1, 10])
@pytest.mark.parametrize("source", ["repeats", "steps"])
def test_a_lead_within_the_noise_is_said_to_be(tune, gap, source):
    def measure(kind, number):
        return [1, -1, 1, -1][number] * (1 if kind == "a" else -1) + (gap if kind == "b" else 0)

    def fn(config):
        if source == "repeats":
            return measure(config["kind"], bw.context().trial_id % 4)
        for fold in bw.steps(4):
            bw.report(loss=100 * fold + measure(config["kind"], fold))
        return None

    options = {"repeats": 4} if source == "repeats" else {"score": "mean"}
    findings = tune(fn, {"kind": bw.grid(["a", "b"])}, **INLINE | options).findings
    assert [f"within the noise of their {source}" in each for each in findings] == [True] * (
        gap < 1
    )


@pytest.mark.parametrize("is_wild", [True, False])
def test_a_winner_whose_best_step_is_a_spike_gets_a_warning(tune, capsys, is_wild):
    def fn(config):
        for step in bw.steps(30):
            if config["kind"] == "steady":
                bw.report(loss=random.gauss(0.1, 0.002))
            elif is_wild:
                bw.report(loss=random.gauss(0.15, 0.06))
            else:
                bw.report(loss=0.05 + 0.01 * (step - 20) ** 2)

    run = tune(fn, {"kind": bw.grid(["steady", "other"])}, **INLINE)
    assert run.best.config == {"kind": "other"}
    assert ['Give score="mean"' in finding for finding in run.findings] == [True] * is_wild
    assert ("best step may be luck" in capsys.readouterr().err) == is_wild


def test_a_winner_that_sometimes_diverges_is_said_to(tune, capsys):
    def fn(config):
        return math.nan if bw.context().trial_id == 1 else config["x"]

    run = tune(fn, {"x": bw.grid([0, 1])}, repeats=3, **INLINE)
    assert "leaves out 1 of its 3 repeats" in run.findings[0]
    assert "leaves out 1 of its 3 repeats" in capsys.readouterr().err


@pytest.mark.parametrize("misleads", [True, False])
def test_early_steps_that_mislead_are_named(tune, misleads):
    def fn(config):
        for step in bw.steps(8):
            is_reversed = misleads and step >= 2
            bw.report(loss=10 / (step + 1) + (-config["x"] if is_reversed else config["x"]))

    class StopsEveryThird(bw.Scheduler):
        def after_step(self, run, trial):
            return bw.Decision.stop("early") if trial.step == 2 and trial.id % 3 == 0 else None

    options = {"scheduler": StopsEveryThird(), "searcher": "random", "trials": 15}
    findings = tune(fn, {"x": bw.normal(0, 0.1)}, **INLINE | options).findings
    assert ["bw.ASHA(min_steps=4)" in finding for finding in findings] == [True] * misleads


def test_a_tuner_with_max_steps_knows_the_length_of_its_trials():
    space = {"x": bw.normal(0, 1)}
    with bw.Tuner(space, minimize="loss", trials=5, max_steps=4, seed=0, path="run") as tuner:
        while trial := tuner.ask():
            for _ in range(4):
                tuner.report(trial, -trial.id)
            tuner.tell(trial)
    assert tuner.run.findings == []


@pytest.mark.parametrize("score", ["mean", "last"])
@pytest.mark.parametrize("differ", [True, False])
def test_a_winner_that_skips_other_steps_than_its_rival_gets_a_warning(tune, capsys, score, differ):
    def fn(config):
        skipped = 0 if differ and config["x"] else 2
        for step in range(3):
            bw.report(loss=None if step == skipped else config["x"])

    tune(fn, {"x": bw.grid([0, 1])}, score=score, **INLINE)
    assert ("trial 0 reported loss=None at step 3" in capsys.readouterr().err) == differ


@pytest.mark.parametrize("max_steps", [2, 3])
def test_a_max_steps_that_keeps_all_trials_from_returning_gets_a_warning(tune, capsys, max_steps):
    def returns(config):
        for _ in range(3):
            bw.report(loss=config["x"])
        return 5 - config["x"]

    def only_reports(config):
        for _ in range(3):
            bw.report(loss=config["x"])

    for fn in (returns, only_reports):
        tune(fn, {"x": bw.grid([0, 1])}, max_steps=max_steps, **INLINE)
        is_warned = "No trial got to the function's return" in capsys.readouterr().err
        assert is_warned == (fn is returns and max_steps == 2)


def test_a_max_steps_far_beyond_the_trials_is_named(tune):
    def fn(config):
        for _ in range(4):
            bw.report(loss=abs(config["x"]))

    options = {"scheduler": "auto", "searcher": "random", "trials": 5, "max_steps": 1000}
    assert "Give max_steps=4," in tune(fn, {"x": bw.normal(0, 1)}, **INLINE | options).findings[0]


@pytest.mark.parametrize(("x", "is_named"), [(1, True), (3, False)])
def test_a_report_is_compared_with_the_winners_reports_alone(tune, x, is_named):
    def fn(config):
        for _ in range(2):
            bw.report(loss=config["x"])
            if config["x"] != 2:
                bw.stop("enough")
        return 100

    findings = tune(fn, {"x": bw.grid([2, x])}, **INLINE).findings
    assert ["loss=1, where the winner's best report is 2" in each for each in findings] == [
        True
    ] * is_named


def test_a_spike_on_a_learning_curve_is_no_warning(tune, capsys):
    def fn(config):
        for step in bw.steps(40):
            noise = random.gauss(0.05, 0.06) if config["kind"] == "wild" else 0
            bw.report(loss=max(1 - step / 15, 0) + noise)

    run = tune(fn, {"kind": bw.grid(["steady", "wild"])}, **INLINE)
    assert "best step may be luck" in run.findings[0]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("seed", range(3, 7))
def test_ordinary_learning_curves_are_not_called_lucky(tune, seed):
    def fn(config):
        for step in bw.steps(15):
            level = 0.1 * config["floor"] + math.exp(-(step + 1) / 15 * (2 + 8 * config["speed"]))
            bw.report(loss=random.gauss(level, 0.01 + 0.04 * config["speed"]))

    space = {"floor": bw.uniform(0, 1), "speed": bw.uniform(0, 1)}
    run = tune(fn, space, trials=6, searcher="random", seed=seed, **INLINE)
    assert not [finding for finding in run.findings if "luck" in finding]


def test_an_inner_optimum_near_an_edge_is_not_named(tune):
    first = [{"x": x} for x in (1, 1.019, 1.02, 1.022, 1.5)]
    options = INLINE | {"first": first, "trials": 5}
    assert not tune(
        lambda config: abs(config["x"] - 1.02), {"x": bw.uniform(1, 2)}, **options
    ).findings


def test_no_trial_is_called_the_best_before_it_is_known_what_can_win(tune, capsys):
    def fn(config):
        for _ in range(2):
            bw.report(loss=config["x"])
            if config["x"] == 0:
                bw.stop("enough")
        return config["x"]

    tune(fn, {"x": bw.grid([0, 1])}, quiet=False, **INLINE)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:17] for line in lines if "New best" in line] == ["New best: trial 1"]
