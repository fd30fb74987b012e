"""Every metric, the notes and the files of a trial, in the table and the commands."""

import csv
import io
import json
import math
import sys

import pytest

import budwood as bw
from budwood.dashboard.trial_page import trial_page
from budwood.results.selection import Selection


@pytest.fixture
def run(tune):
    def fn(config):
        best = config["best"]
        bw.note(data="=v7\x1b[2J", features=["age"] * best, sizes={str(best): 1}, best=-best)
        for step in bw.steps(range(1, 4), state={}):
            bw.report(loss=abs(step - best), accuracy=step / 10, rare=0.5 if step == 2 else None)
        bw.report({"note.data": math.nan}, test_auc=best / 10)
        if best == 1:
            (bw.context().dir / "plots").mkdir()
            (bw.context().dir / "plots/roc.txt").write_text("curve")

    return tune(fn, {"best": bw.grid([1, 3])}, path="r", backend="inline")


def test_the_table_has_every_metric_and_says_which_are_from_another_step(cli, run):
    early, late = json.loads(cli("export r --format json"))
    names = ["accuracy", "test_auc", "step_of.test_auc", "rare", "step_of.rare"]
    assert [early[name] for name in names] == [0.1, 0.1, 3, 0.5, 2]
    assert [late.get(name) for name in names] == [0.3, 0.3, None, 0.5, 2]
    assert "step_of.accuracy" not in early
    assert (early["note.best"], early["config.best"]) == (-1, 1)
    assert (early["note.data"][:3], early["metric.note.data"]) == ("=v7", None)
    assert (early["note.features"], early["trial.files"]) == (["age"], ["plots/roc.txt"])
    assert run.trials[0].files["plots/roc.txt"].read_text() == "curve"
    assert run.trials[1].files == {}


def test_reports_around_a_plain_loop_show_in_the_table(cli, tune):
    def fn(config):
        bw.report(data_version="v7")
        for loss in 2, 1, 3:
            bw.report(loss=loss)
        bw.report(test_auc=0.9)

    tune(fn, trials=1, path="r", backend="inline")
    (row,) = json.loads(cli("export r --format json"))
    assert (row["step"], row["data_version"], row["step_of.data_version"]) == (3, "v7", 1)
    assert (row["test_auc"], row["step_of.test_auc"]) == (0.9, 5)


def test_trials_are_filtered_and_sorted_by_notes_and_late_metrics(cli, run):
    def ids(flags):
        return [trial["id"] for trial in json.loads(cli(f"trials r --json {flags}"))]

    assert ids("--where 'test_auc < 0.2'") == ids("--where 'step_of.test_auc = 3'") == [0]
    assert ids("--where 'note.best < -2'") == ids("--where 'best = 3'") == [1]
    assert ids("--sort note.best") == ids("--sort sizes --reverse") == [1, 0]
    assert "Did you mean 'features'" in cli("trials r --sort feature", code=2)


def test_the_commands_mark_a_value_from_another_step_and_keep_text_as_text(cli, run):
    for output in cli("trials r"), cli("best r"):
        for text in "0.1 (step 3)", r"=v7\x1b[2J", "note.features", "plots/roc.txt":
            assert text in output
    best = json.loads(cli("best r --json"))
    assert (best["metrics"]["test_auc"], best["step_of"]["test_auc"]) == (0.1, 3)
    assert (best["notes"]["features"], best["files"]) == (["age"], ["plots/roc.txt"])
    row = next(csv.DictReader(io.StringIO(cli("export r"))))
    assert (row["note.data"][:4], row["note.features"]) == ("'=v7", '["age"]')


def test_a_list_with_too_many_columns_says_how_to_see_them(cli, tune):
    tune(lambda c: dict.fromkeys(["loss", *"abcdefghijklmn"], 1), path="r", backend="inline")
    assert "--all adds 2 more columns" in cli("trials r")
    assert cli("trials r --all").splitlines()[0].split()[-3:] == ["m", "n", "reason"]


def test_the_page_of_a_trial_has_its_notes_and_files(run):
    page = trial_page(Selection(run), 0, log_characters=10)
    assert ["test_auc", 0.1, 3] in page["metrics"]
    assert ["features", "['age']"] in page["notes"]
    assert page["files"] == ["plots/roc.txt"]


def test_a_program_makes_notes(cli, write):
    write("main.py", "import budwood as bw; bw.note(features=['age']); bw.report(loss=1)")
    cli("run -p 'x=grid([1])' --minimize loss --path r --", sys.executable, "main.py")
    trial = bw.load("r").best
    assert (trial.notes, len(trial.history)) == ({"features": ["age"]}, 1)
