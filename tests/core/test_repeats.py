"""Configurations are ranked by the mean of their repeats, and `confirm` races the leaders."""

import random
from collections import Counter

import pytest

import budwood as bw
from budwood.search.grid import GridSearch
from tests.helpers import essence, statuses

INLINE = {"backend": "inline"}
RACE = INLINE | {"searcher": "random", "confirm": 0.4}
SPACE = {"x": bw.uniform(0, 1)}


def by_script(config, losses):
    """Each repeat of a configuration takes the next of its losses."""
    loss = next(losses[config["kind"]])
    for step in bw.steps(2, state={"loss": loss}):
        bw.report(loss=loss + 100 * step)


def scripted(tune, losses, **options):
    args = {"losses": {kind: iter(values) for kind, values in losses.items()}}
    space = {"kind": bw.grid(list(losses))}
    return tune(by_script, space, args=args, find_state=False, **INLINE | options)


def test_the_best_mean_wins_and_keeps_its_checkpoint(tune, capsys):
    losses = {"wild": [0, 1, 20], "steady": [4, 3, 5]}
    run = scripted(tune, losses, repeats=3, keep_checkpoints=1, quiet=False)
    for best in (run.best, bw.load(run.path).best):
        assert (best.id, best.score, best.mean, best.repeats) == (4, 3, 4, 3)
        assert best.standard_error == pytest.approx(3**-0.5)
        assert best.checkpoint.load() == {"state": {"loss": 3}}
    assert len(run.best._record.attempts) == 1
    assert [row["score.mean"] for row in run._rows] == [7, 7, 7, 4, 4, 4]
    assert run._rows[run.best.id]["score.standard_error"] == run.best.standard_error
    printed = capsys.readouterr().out
    assert "Best: trial 4, loss=3 at step 1; mean 4 ± 0.58 over 3 repeats" in printed


def test_a_configuration_that_ran_once_does_not_win_by_luck(tune):
    run = scripted(tune, {"known": [4, 2, 6, 4], "lucky": [3.5]}, repeats=4, trials=5)
    assert run.best.config == {"kind": "known"}
    assert run.findings[0].startswith("Trial 4 has a better mean (3.5) than the winner, but from")
    run = scripted(tune, {"known": [4, 2, 6, 4], "better": [0]}, repeats=4, trials=5)
    assert run.best.config == {"kind": "better"}


def test_a_target_must_be_reached_by_the_mean(tune):
    losses = {"wild": [0, 9], "good": [1, 1], "never run": []}
    run = scripted(tune, losses, repeats=2, scheduler=bw.Target(1))
    assert (len(run.trials), run.best.mean) == (4, 1)


def test_the_front_is_that_of_the_means(tune):
    def fn(config):
        spike = 10 * (bw.context().trial_id % 2) - 2 if config["kind"] == "wild" else 0
        return {"a": 1 + spike, "b": 1 + spike}

    space = {"kind": bw.grid(["wild", "steady"])}
    run = tune(fn, space, minimize=["a", "b"], repeats=2, **INLINE)
    assert [trial.config for trial in run.front] == [{"kind": "steady"}]


def noisy_curve(config):
    offset = random.gauss(0, 0.1)
    for step in bw.steps(4, state={}):
        bw.report(loss=config["x"] + offset + 1 / (step + 1))


def test_the_default_scheduler_finishes_all_repeats_of_the_winner(tune):
    options = {"scheduler": "auto", "searcher": "random", "ordered": True}
    run = tune(noisy_curve, SPACE, trials=12, repeats=3, **INLINE | options)
    repeats = [trial for trial in run.trials if trial.config == run.best.config]
    assert [trial.status for trial in repeats] == ["completed"] * 3
    assert any(trial.status != "completed" for trial in run.trials)


def noisy(config):
    return config["x"] + random.gauss(0, 0.2)


def test_the_last_share_of_the_trials_goes_to_the_leaders(tune):
    run = tune(noisy, SPACE, trials=40, **RACE)
    searched = sorted(run.trials[:24], key=lambda trial: trial.score)
    counts = Counter(trial.config["x"] for trial in run.trials)
    assert len({trial.config["x"] for trial in searched}) == 24
    assert all(counts[trial.config["x"]] == 1 for trial in searched[12:])
    assert run.best.repeats == counts[run.best.config["x"]] >= 3
    assert len({trial.score for trial in run.trials}) == 40


def test_a_lucky_score_does_not_win_from_outside_the_searchers_race(tune):
    class Knowing(GridSearch):
        def favourites(self, run):
            return [1, 2]

    losses = {"lucky": [3.6], "good": [4, 5] * 3, "rival": [4.5, 5.5] * 3}
    run = scripted(tune, losses, searcher=Knowing(), trials=9, confirm=0.5)
    assert Counter(trial.config["kind"] for trial in run.trials)["lucky"] == 1
    assert run.best.config == {"kind": "good"}


def test_the_default_searcher_races_good_configurations_and_not_lucky_ones(tune):
    def fn(config):
        return -0.5 if bw.context().trial_id == 30 else noisy(config)

    first = [{"x": x / 60} for x in range(60)]
    run = tune(fn, SPACE, first=first, trials=62, confirm=0.03, **INLINE)
    assert min(run.trials[:60], key=lambda trial: trial.score).id == 30
    assert run.trials[60].config["x"] < 0.2


def test_a_race_that_is_decided_gives_the_budget_back(tune):
    run = tune(lambda config: config["x"], SPACE, trials=30, **RACE)
    assert len({trial.config["x"] for trial in run.trials}) == 27


def test_a_space_that_is_used_up_leaves_its_budget_to_the_race(tune):
    losses = {"lucky": [0] + [5, 6] * 20, "good": [2, 3] * 20, "poor": [90] * 40}
    run = scripted(tune, losses, trials=40, confirm=0.1)
    counts = Counter(trial.config["kind"] for trial in run.trials)
    assert run.best.config == {"kind": "good"}
    assert counts["poor"] <= 2 < counts["good"]
    assert len(run.trials) < 40


def test_repeats_run_to_their_end_within_a_budget_of_steps(tune):
    options = RACE | {"scheduler": "auto", "ordered": True, "total_steps": 60}
    run = tune(noisy_curve, SPACE, **options)
    repeats = [trial for trial in run.trials if trial._record.confirms]
    assert [trial.status for trial in repeats] == ["completed"] * 6
    assert run.best.checkpoint.step == 4
    assert essence(tune(noisy_curve, SPACE, **options)) == essence(run)


def test_a_repeat_gets_the_values_of_bw_suggest(tune):
    def fn(config):
        return noisy({"x": bw.suggest("x", bw.uniform(0, 1))})

    run = tune(fn, trials=10, **RACE)
    assert len({trial.config["x"] for trial in run.trials}) == 6


def test_a_tuner_hands_out_the_repeats():
    options = {"trials": 8, "confirm": 0.25, "searcher": "random", "path": "run"}
    with bw.Tuner(SPACE, minimize="loss", **options) as tuner:
        while trial := tuner.ask():
            tuner.tell(trial, trial.id)
    assert [t.config for t in tuner.run.trials[6:]] == [t.config for t in tuner.run.trials[:2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confirm": 5}, "such as 0.1, not 5"),
        ({"confirm": True}, "such as 0.1, not True"),
        ({"trials": None}, "is a share of the budget"),
        ({"minimize": ["a", "b"]}, "give repeats= instead"),
        ({"warm_start": bw.WarmStart()}, "cannot be combined with warm_start"),
        ({"scheduler": "pbt"}, "cannot be combined with PBT"),
        ({"scheduler": bw.Target(0)}, "cannot be combined with bw.Target"),
        ({"total_steps": 50, "max_steps": 20}, "is 10 steps, too few for one repeat"),
    ],
)
def test_a_race_that_cannot_be_run_is_refused(tune, options, message):
    with pytest.raises(ValueError, match=message):
        tune(noisy, SPACE, **{"trials": 50, "confirm": 0.2} | options)


def test_a_continued_run_adds_the_repeats_that_are_missing(tune, capsys):
    def counts(**options):
        run = tune(noisy, SPACE, path="run", searcher="random", **INLINE | options)
        return list(Counter(trial.config["x"] for trial in run.trials).values())

    assert counts(repeats=2, trials=3) == [2, 1]
    assert counts(repeats=2, trials=6) == [2, 2, 2]
    assert not capsys.readouterr().err
    assert counts(repeats=3, trials=6) == [2, 2, 2]
    assert "give trials=9" in capsys.readouterr().err
    assert counts(repeats=3, trials=10) == [3, 3, 3, 1]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "options", [{}, {"max_paused": 6}, {"total_steps": 60}, {"state": None}, {"score": "mean"}]
)
def test_the_default_scheduler_finishes_the_best_mean_and_not_the_lucky_seeds(tune, options, order):
    losses = {"wild": [4, 4, 10], "poor": [19, 20, 21], "steady": [5, 5, 5], "worse": [30, 31, 32]}
    state = options.get("state", {})

    def fn(config):
        loss = losses[config["kind"]][bw.context().trial_id % 3]
        for step in bw.steps(8, **({} if state is None else {"state": state})):
            bw.report(loss=loss + 1 / (step + 1))

    options = {name: value for name, value in options.items() if name != "state"}
    options |= {"scheduler": "auto", "ordered": True, "find_state": False, "trials": 12}
    first = [{"kind": kind} for kind in losses][::order]
    run = tune(fn, {"kind": bw.choice(list(losses))}, first=first, repeats=3, **INLINE | options)
    assert (run.best.config, run.best.repeats) == ({"kind": "steady"}, 3)
    assert {trial.status for trial in run.trials if trial.config == run.best.config} == {
        "completed"
    }
    assert sum(len(trial.history) for trial in run.trials) < 12 * 8 or order == -1


@pytest.mark.parametrize("score", ["best", "mean"])
@pytest.mark.parametrize("slow_starts", [1, 2])
def test_one_poor_start_does_not_cost_a_configuration_that_cannot_pause(tune, score, slow_starts):
    def fn(config):
        repeat = bw.context().trial_id % 3
        loss = {"steady": 5, "fair": 6, "good": 4, "poor": 9}[config["kind"]] + 0.01 * repeat
        starts_slowly = config["kind"] == "good" and repeat < slow_starts
        for step in bw.steps(8):
            bw.report(loss=loss + (5 if starts_slowly and step < 2 else 0))

    first = [{"kind": kind} for kind in ("steady", "fair", "good", "poor")]
    space = {"kind": bw.choice(["steady", "fair", "good", "poor"]), "idle": bw.uniform(0, 1)}
    options = {"scheduler": "auto", "score": score, "first": first, "searcher": "random"}
    run = tune(fn, space, trials=12, total_steps=1000, repeats=3, **INLINE | options)
    assert statuses(run)[6] == "stopped"
    assert statuses(run)[9:] == ["stopped"] * 3
    if slow_starts == 1:
        assert (run.best.config["kind"], run.best.repeats) == ("good", 2)
        assert "leaves out 1 of its 3 repeats, which were stopped early" in run.findings[0]
    else:
        assert run.best.config["kind"] == "steady"


def test_a_race_may_not_take_the_trials_that_a_grid_needs(tune):
    with pytest.raises(ValueError, match="the grid needs 8: give trials=11"):
        tune(noisy, {"x": bw.grid(range(8))}, trials=8, confirm=0.25)


def test_a_share_that_is_too_small_for_a_repeat_goes_to_the_search(tune):
    options = RACE | {"scheduler": "auto", "ordered": True, "total_steps": 20, "confirm": 0.15}
    run = tune(noisy_curve, SPACE, **options)
    assert (run.best.status, run.best.repeats) == ("completed", 1)
    assert run.findings[0].startswith("The winner was not run again")


def test_equal_repeats_of_a_mean_have_the_error_of_its_steps(tune, capsys):
    def fn(config):
        for fold in bw.steps(2):
            bw.report(loss=fold)

    assert (
        tune(fn, trials=2, repeats=2, score="mean", quiet=False, **INLINE).best.standard_error
        == 0.5
    )
    assert "the same in all 2 repeats" in capsys.readouterr().out


def test_a_repeat_does_not_begin_with_the_steps_that_a_paused_leader_needs(tune):
    def fn(config):
        for _ in bw.steps(6, state={}):
            bw.report(loss=config["x"])

    class PausesUntilTheEnd(bw.Scheduler):
        def after_step(self, run, trial):
            return bw.Decision.pause("later") if trial.step == 1 else None

        def on_room(self, run):
            return bw.Decision.resume(run.paused[0], "now") if len(run.paused) > 1 else None

    options = {"scheduler": PausesUntilTheEnd(), "total_steps": 8, "confirm": 0.75}
    run = tune(fn, {"x": bw.grid([0, 1])}, **INLINE | options)
    assert (len(run.trials), run.best.status) == (2, "completed")
