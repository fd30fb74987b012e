"""A continued run notices changed code and data, marks its trials, and can run them again."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import budwood as bw
from tests.helpers import column, note, notes, statuses

pytestmark = pytest.mark.filterwarnings("ignore:the ranking")
GRID = {"x": bw.grid([1, 2, 3])}


def revisions(run):
    return [trial.revisions for trial in run.trials]


def counting(config, rate):
    note("calls", config["x"])
    state = {"total": 0}
    for _ in bw.steps(3, state=state):
        state["total"] += rate * config["x"]
        bw.report(loss=state["total"])


@pytest.fixture
def count(tune):
    def call(rate, space=GRID, **options):
        defaults = {"path": "run", "backend": "inline", "args": {"rate": rate}}
        return tune(counting, space, **defaults | options)

    return call


def test_each_trial_knows_the_revisions_that_it_ran(count, capsys):
    count(-1, total_steps=4)
    assert revisions(count(1)) == [[1], [1, 2], [2]]
    said = capsys.readouterr().err
    assert "args['rate'] has changed (from revision 1 of the run to 2)" in said
    assert "the ranking mixes revisions 1 and 2" in said and "rerun_outdated=True" in said

    run = bw.load("run")
    with pytest.warns(UserWarning, match="2 of its 3 scores are outdated.*best trial ran revision"):
        assert run.best.id == 0
    assert [trial.outdated for trial in run.trials] == [True, True, False]
    assert list(run.to_pandas()["revisions"]) == ["1", "1+2", "2"]


def test_undoing_an_edit_leads_back_to_the_earlier_revision(count, capsys):
    count(1)
    count(2)
    assert "the ranking is outdated" in capsys.readouterr().err
    assert revisions(count(1, {"x": bw.grid([1, 2, 3, 4])})) == [[1]] * 4
    assert "the ranking" not in capsys.readouterr().err


def test_an_attempt_that_adds_nothing_adds_no_revision(count):
    count(1, total_steps=1)
    with pytest.raises(bw.RunFailed):
        count(None)
    assert revisions(count(1, retry_failed=True)) == [[1]] * 3


def test_changed_data_in_args_or_in_a_variable_is_named(tune, capsys):
    def search(data, labels):
        options = {"args": {"data": data}, "path": "run", "backend": "inline"}
        tune(lambda config, data: data.sum() + labels.sum(), GRID, **options)
        return capsys.readouterr().err

    assert search(np.zeros(5000), np.zeros(9)) == search(np.zeros(5000), np.zeros(9)) == ""
    assert "args['data'] has changed" in search(np.eye(1, 5000, 2500)[0], np.zeros(9))
    assert "the variable labels has changed" in search(np.eye(1, 5000, 2500)[0], np.ones(9))


def total_of_file(config, data=None):
    data = bw.records("data") if data is None else data
    return float(data[:]["a"].sum())


def write_data(value):
    Path("data").mkdir(exist_ok=True)
    Path("data/part.csv").write_text(f"a,b\n{value},0\n")


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("is_in_args", [True, False])
def test_changed_records_are_pointed_out_and_rewritten_ones_are_not(tune, capsys, is_in_args):
    def search(value, trials):
        write_data(value)
        args = {"data": bw.records("data")} if is_in_args else {}
        return tune(total_of_file, GRID, trials=trials, args=args, path="run")

    search(1, trials=1)
    search(1, trials=2)
    assert capsys.readouterr().err == ""
    assert revisions(search(2, trials=3)) == [[1], [1], [2]]
    name = "args['data']" if is_in_args else "the data in data"
    assert f"{name} has changed" in capsys.readouterr().err


def test_records_that_change_while_the_run_goes_on_begin_a_revision(tune, capsys):
    def fn(config):
        write_data(10 if config["x"] > 1 else 1)
        return total_of_file(config)

    run = tune(fn, GRID, parallel=1)
    assert [(trial.score, trial.revisions) for trial in run.trials] == [
        (1, [1]),
        (10, [2]),
        (10, [2]),
    ]
    assert "the data in data has changed" in capsys.readouterr().err


def test_a_project_can_move_and_its_data_is_still_watched(scripts):
    source = """
import os, pathlib
import budwood as bw

HERE = pathlib.Path(__file__).parent
FILE = os.path.join(HERE, "a.csv")
WORDS = {"ash", "elm", "oak", "yew"}

def fn(config, files):
    return len(bw.records(FILE)) + len(WORDS) + len(str(HERE))

bw.tune(fn, minimize="loss", path=HERE / "run", args={"files": [FILE]}, backend="inline")
"""
    Path("here").mkdir()
    Path("here/main.py").write_text(source)
    Path("here/a.csv").write_text("a,b\n1,2\n")
    scripts.finish(scripts.start(os.path.abspath("here/main.py")))
    shutil.move("here", "there")
    assert "changed" not in scripts.finish(scripts.start(os.path.abspath("there/main.py")))
    Path("there/a.csv").write_text("a,b\n1,3\n")
    assert "a.csv has changed" in scripts.finish(scripts.start(os.path.abspath("there/main.py")))


def test_outdated_trials_start_over_within_the_same_budget(count, backend, capsys):
    count(-1, total_steps=7, backend=backend, parallel=1)
    run = count(1, total_steps=9, rerun_outdated=True, backend=backend)
    assert "the ranking" not in capsys.readouterr().err
    for result in (run, bw.load("run")):
        assert [column(trial, "loss") for trial in result.trials] == [
            [1, 2, 3],
            [2, 4, 6],
            [3, 6, 9],
        ]
        assert revisions(result) == [[2]] * 3
    assert run.best.checkpoint.load() == {"state": {"total": 1}}
    kept = {checkpoint.id for trial in run.trials for checkpoint in trial._record.checkpoints}
    assert set(os.listdir("run/checkpoints")) == kept

    calls = len(notes("calls"))
    count(1, rerun_outdated=True, backend=backend)
    assert len(notes("calls")) == calls


def test_a_trial_that_old_scores_stopped_can_win_when_it_is_run_again(count):
    options = {"scheduler": bw.ASHA(), "max_paused": 0, "space": {"x": bw.grid(range(1, 10))}}
    assert statuses(count(1, **options))[8] == "stopped"
    assert count(-1, rerun_outdated=True, **options).best.config == {"x": 9}


def test_a_trial_that_starts_over_finds_neither_old_files_nor_old_weights(tune):
    def fn(config, rate):
        marker = bw.context().dir / "marker"
        assert not marker.exists()
        marker.touch()
        weights = np.zeros(1)
        for _ in bw.steps(1, weights=weights):
            weights += rate
            bw.report(loss=-weights[0])

    options = {"path": "run", "backend": "inline", "warm_start": bw.WarmStart(cold=0)}
    assert tune(fn, GRID, args={"rate": 100}, **options).trials[2].parent is not None
    run = tune(fn, GRID, args={"rate": 1}, rerun_outdated=True, **options)
    assert [(trial.score, trial.parent) for trial in run.trials] == [(-1, None)] * 3
    assert Path("run/trials/0-until-attempt-1/marker").exists()


def test_a_trial_whose_option_is_gone_keeps_its_result(tune, capsys):
    options = {"path": "run", "backend": "inline"}
    tune(lambda c: c["f"](1), {"f": bw.grid([abs, float])}, **options)
    run = tune(lambda c: c["f"](2), {"f": bw.grid([abs])}, rerun_outdated=True, **options)
    assert [(trial.score, trial.outdated) for trial in run.trials] == [(2, False), (1, True)]
    assert "the space no longer holds its values" in capsys.readouterr().err


def test_nothing_is_given_up_for_a_rerun_that_cannot_happen(count):
    count(1)
    with pytest.raises(ValueError, match="leaves no time"):
        count(2, rerun_outdated=True, seconds=1e-6)
    with pytest.raises(ValueError, match="rerun_outdated=True cannot be combined with PBT"):
        count(2, rerun_outdated=True, scheduler=bw.PBT(population=2, interval=1))
    assert [trial.score for trial in bw.load("run").trials] == [1, 2, 3]


def test_a_copy_in_a_population_has_its_parents_revisions(count):
    space = {"x": bw.uniform(1, 2)}
    pbt = bw.PBT(population=2, interval=1, synchronous=True, share=0.5)
    count(1, space, scheduler=pbt, total_steps=2, score="last")
    run = count(2, space, scheduler=pbt, score="last")
    copies = [trial for trial in run.trials if trial.parent is not None and trial.history]
    assert copies and all(trial.revisions == [1, 2] for trial in copies)


def test_the_commands_point_out_outdated_scores_and_run_them_again(scripts):
    def budwood(line):
        return scripts.finish(scripts.start("-m", "budwood", *line.split()))

    search = "run -p x=grid(1,2) --minimize loss --path run {} -- sh train.sh {{x}}"
    Path("train.sh").write_text('echo "{\\"loss\\": -$1}"')
    budwood(search.format("--trials 1"))
    Path("train.sh").write_text('echo "{\\"loss\\": $1}"')
    assert "pass --rerun-outdated" in budwood(search.format(""))
    for command in ("status", "best", "trials", "export"):
        assert "the ranking mixes revisions 1 and 2" in budwood(f"{command} run")
    assert "the ranking" not in budwood(search.format("--rerun-outdated"))
    assert [trial.score for trial in bw.load("run").trials] == [1, 2]
