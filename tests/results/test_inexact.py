"""Where the mark of an inexact trial shows."""

import csv
import io
import json

import pytest
from click.testing import CliRunner

import budwood as bw
from budwood.cli.main import main
from tests.helpers import INEXACT, marked_if_x_is_0


def command(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False).output


def test_the_mark_is_in_the_results_the_tables_and_the_exports(tune):
    tune(marked_if_x_is_0, {"x": bw.grid([0, 1])}, path="run")
    assert [trial.inexact for trial in bw.load("run").trials] == [INEXACT, None]
    assert INEXACT in command("trials", "run")
    assert f"inexact: {INEXACT}" in command("best", "run")
    rows = csv.DictReader(io.StringIO(command("export", "run")))
    assert [row["inexact"] for row in rows] == [INEXACT, ""]
    [marked] = json.loads(command("trials", "run", "--where", "inexact", "--json"))
    assert (marked["id"], marked["inexact"]) == (0, INEXACT)


@pytest.mark.parametrize("direction", ["minimize", "maximize"])
def test_even_a_quiet_run_warns_if_its_winner_is_inexact(tune, capsys, direction):
    tune(marked_if_x_is_0, {"x": bw.grid([0, 1])}, **{direction: "loss"})
    is_warned = f"the result, trial 0, is inexact: {INEXACT}" in capsys.readouterr().err
    assert is_warned == (direction == "minimize")
