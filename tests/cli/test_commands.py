"""The commands other than `run`."""

import csv
import json
import math
import os
import pty
import signal
from pathlib import Path

import pytest

import budwood as bw
from budwood.cli.main import main
from budwood.cli.params import to_config
from tests.helpers import WITHOUT_COMPILER, statuses, trials_at, wait_for

TEXTS = ["=cmd()", "two\nlines, \x1b[2J", "plain", None]
ELASTIC = """
    import torch
    from budwood.torch import backward

    def train(config):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=config["x"])
        for step in bw.steps(10**9, model=model, optimizer=optimizer):
            for batch in bw.batches(torch.ones(4, 1), batch_size=2):
                backward(model, lambda x: time.sleep(0.01) or model(x).square().mean(), batch)
                optimizer.step()
            print("step", step)
            bw.report(loss=config["x"], size=bw.context().world_size)
"""


@pytest.fixture
def folder(tune):
    def fn(config):
        index = TEXTS.index(config["text"])
        print("hello from", index)
        if config["text"] is None:
            raise KeyError("oops")
        bw.note(names=["a"] * index, sizes=dict.fromkeys("ab"[:index], 1), odd=[True, 0.5])
        for step in bw.steps(2, state={}):
            bw.report(loss=-index - step, odd=math.nan, mixed=[1, "a", 2.5][index])

    tune(fn, {"text": bw.grid(TEXTS), "net": {"depth": 2}}, path="r", backend="inline")


@pytest.mark.parametrize("command", ["", *main.commands])
def test_help_has_an_example(cli, command):
    assert f"  budwood {command}" in cli(f"{command} --help").partition("Example")[2]


@pytest.mark.parametrize("command", ["status", "trials", "best", "log", "export", "stop", "report"])
def test_a_folder_that_is_no_run(cli, command):
    assert "there is no run at" in cli(f"{command} nowhere", code=1)


@pytest.mark.parametrize("command", ["status", "trials", "best", "log", "export", "stop", "report"])
def test_a_folder_of_runs_has_its_runs_listed(cli, train, command):
    for name in ("second", "first"):
        train(lambda config: 0, path=f"all/{name}", backend="inline")
    assert "runs inside it: first, second" in cli(f"{command} all", code=1)


def test_status(cli, folder):
    assert "3 completed, 1 failed; 6 steps" in cli("status r")
    facts = json.loads(cli("status r --json"))
    assert (facts["running"], facts["reason"]) == (False, "the space is used up")
    assert facts["best"]["id"] == 2


def test_trials_are_filtered_and_sorted(cli, folder):
    def ids(flags):
        return [trial["id"] for trial in json.loads(cli(f"trials r --json {flags}"))]

    assert ids("") == [2, 1, 0, 3]
    assert ids("--sort loss --reverse") == [0, 1, 2, 3]
    assert ids("--sort trial -n 2") == [0, 1]
    assert ids("--where 'loss < -1 and net.depth = 2'") == [2, 1]
    assert ids("--where 'text = plain|\"=cmd()\"'") == [2, 0]
    assert ids("--where 'OOPS, status != completed'") == [3]
    assert "Did you mean 'loss'" in cli("trials r --where 'los < 1'", code=2)
    assert ids("--where 'id = 1'") == [1]
    assert ids("--where '0 < id <= 2'") == ids("--where '3 > id > 0'") == [2, 1]
    assert "Write it like" in cli("trials r --where '0 < id < 2 < 3'", code=2)
    assert ids("--where 'text = null'") == [3]
    assert "Did you mean 'completed'" in cli("trials r --where 'status = complete'", code=2)
    assert "cannot be read from '&&" in cli("trials r --where 'loss < 1 && step = 2'", code=2)
    assert "cannot be read from '<" in cli("trials r --where 'loss << 1'", code=2)
    table = cli("trials r")
    assert len(table.splitlines()) == 5
    assert r"two\nlines, \x1b[2J" in table


def test_a_parameter_is_not_hidden_by_a_metric_of_its_name(cli, tune):
    tune(lambda c: {"loss": 1, "lr": 5}, {"lr": bw.grid([1, 9])}, path="r", backend="inline")
    for where, count in ("lr < 2", 1), ("metric.lr < 2", 0), ("metric.lr = 5", 2):
        assert len(json.loads(cli("trials r --json --where", where))) == count


def test_the_values_of_a_job():
    config = to_config(["net.sizes=(1, 2)", "net.bias=None", "lr=1e-3", "kind=uniform", "a=[b]"])
    assert config.pop("net") == {"sizes": (1, 2), "bias": None}
    assert config == {"lr": 0.001, "kind": "uniform", "a": ["b"]}


def test_best(cli, folder):
    assert "loss: -3.0\nstep: 2\nconfig.text: plain\n" in cli("best r")
    assert Path(json.loads(cli("best r --json"))["checkpoint"]) == bw.load("r").best.checkpoint.path


def test_best_with_a_front_or_with_none(cli, tune):
    space, options = {"x": bw.grid([1, 2])}, {"minimize": "a", "backend": "inline"}
    tune(lambda c: {"a": c["x"], "b": c["x"]}, space, maximize="b", path="two", **options)
    assert len(cli("best two").splitlines()) == 3
    assert [trial["id"] for trial in json.loads(cli("best two --json"))["front"]] == [1, 0]
    tune(lambda c: {"a": c["x"]}, space, constraints="a < 0", path="none", **options)
    assert "has no winner" in cli("best none", code=1)


def test_the_list_of_trials_does_not_cut_an_ordinary_reason(cli, tune):
    message = "the batch does not fit, " * 4 + "so make it smaller"

    def fn(config):
        if config["x"]:
            raise MemoryError(message)
        return 1

    tune(fn, {"x": bw.grid([0, 1])}, path="long", backend="inline")
    assert message in cli("trials long")


def test_log(cli, folder):
    assert cli("log r") == "hello from 2\n"
    assert "KeyError: 'oops'" in cli("log r 3")
    assert "they are 0 to 3" in cli("log r 4", code=2)


@pytest.mark.leaves_threads
def test_export(cli, folder):
    import pandas  # Only this test pays for the import, and for the threads that it starts.

    for name in ("t.CSV", "t.json", "t.parquet"):
        assert cli(f"export r {name}") == f"Wrote 4 rows to {name}.\n"
    with open("t.CSV", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["config.text"] for row in rows] == ["'=cmd()", *TEXTS[1:3], ""]
    assert rows[2]["loss"] == "-3"
    rows = json.loads(Path("t.json").read_text(), parse_constant=pytest.fail)
    assert [row["config.text"] for row in rows] == TEXTS
    table = pandas.read_parquet("t.parquet")
    assert list(table["mixed"][:3]) == ["1", "a", "2.5"]
    assert list(table["score"][:3]) == [-1, -2, -3]
    assert list(table["note.names"][2]) == ["a", "a"]
    assert (table["note.sizes"][1], table["note.odd"][1]) == ('{"a": 1}', "[true, 0.5]")
    assert len(json.loads(cli("export r --history --format json --where 'trial < 2'"))) == 4
    assert "give --format" in cli("export r t.xlsx", code=2)
    assert "No such file" in cli("export r gone/t.csv", code=1)


@pytest.mark.slow
def test_a_job_is_watched_resized_stopped_and_continued(cli, scripts, two_cores):
    def sizes():
        return [entry["size"] for trial in trials_at("r") for entry in trial.history]

    scripts.write(ELASTIC, "model.py")
    line = "-m budwood train model:train -p x=1e-3 --workers 1:2 --minimize loss --path r".split()
    driver = scripts.start(*line, env=WITHOUT_COMPILER)
    wait_for(lambda: 2 in sizes())
    follower = scripts.start("-m", "budwood", "log", "r", "0", "--follow")
    terminal, other_end = pty.openpty()
    watcher = scripts.start("-m", "budwood", "status", "r", stdout=other_end, env={"TERM": "xterm"})
    os.close(other_end)
    shown = b""
    while shown.count(b"1 running") < 2:
        shown += os.read(terminal, 4096)
    watcher.send_signal(signal.SIGINT)
    assert watcher.wait() == 130
    os.close(terminal)
    assert "room for 1 to 2" in cli("resize r 3", code=2)
    cli("resize r 1")
    wait_for(lambda: sizes()[-1] == 1)
    cli("stop r")
    run = bw.load("r")
    assert (statuses(run), run.reason) == (["paused"], "it was asked to stop")
    assert "paused" in scripts.finish(driver)
    assert f"step {len(sizes()) - 1}\n" in scripts.finish(follower)
    assert "is not running" in cli("stop r", code=1)
    steps = len(sizes()) + 2
    scripts.finish(scripts.start(*line, "--max-steps", steps, env=WITHOUT_COMPILER))
    assert [entry["step"] for entry in bw.load("r").best.history] == [*range(1, steps + 1)]
    assert bw.load("r").best.score == 0.001


@pytest.mark.parametrize("backend", ["local", "inline"])
def test_a_search_that_is_stopped_returns_its_results(cli, scripts, backend):
    source = f"""
        def train(config):
            for step in bw.steps(10**9, state=dict()):
                bw.report(loss=config["x"])

        run = bw.tune(train, dict(x=bw.grid([1, 2, 3])), minimize="loss", path="r", {backend=})
        print("got", run.best.score)
    """
    driver = scripts.start(scripts.write(source))
    wait_for(lambda: any(trial.score for trial in trials_at("r")))
    cli("stop r --no-wait")
    assert "got 1" in scripts.finish(driver)


@pytest.mark.parametrize(("flag", "finds_state"), [("", True), ("--no-find-state", False)])
def test_train_tells_its_workers_whether_to_find_state(scripts, flag, finds_state):
    source = """
        from budwood.trial import calls

        def train(config):
            bw.report(finds_state=calls.current().job.finds_state)
    """
    scripts.write(source, "job.py")
    scripts.finish(scripts.start(*f"-m budwood train job:train --path r {flag}".split()))
    assert bw.load("r").best.history[0]["finds_state"] == finds_state


def test_train_with_a_parameter_server(scripts):
    Path("code").mkdir()
    scripts.write(ELASTIC, "code/net.py")
    line = "-m budwood train code/net.py:train -p x=0.1 --strategy async --max-steps 2 --path r"
    line += " --json"
    facts = json.loads(scripts.start(*line.split(), env=WITHOUT_COMPILER).communicate()[0])
    assert (facts["status"], facts["step"]) == ("completed", 2)
    assert any(member.is_server for member in bw.load("r").best._record.attempts[0].members)


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("job", 2, "MODULE:FUNCTION"),
        ("nowhere:train", 2, "no module 'nowhere'"),
        ("job:trian", 2, "Did you mean 'train'"),
        ("broken:train", 1, "ZeroDivisionError"),
        ("job:train", 1, "KeyError: 'lr'"),
        ("job:train --servers 2", 2, "--strategy sync"),
        ("job:train --workers some", 2, "such as 1:4"),
    ],
)
def test_train_names_what_is_wrong(scripts, write, line, code, message):
    write("job.py", "def train(config): return config['lr']")
    write("broken.py", "1 / 0")
    assert message in scripts.finish(scripts.start("-m", "budwood", "train", *line.split()), code)


def test_a_log_is_shown_without_its_escape_codes(cli, tune):
    def fn(config):
        print("\x1b[31mred\x1b[0m 10%\r20% \x1b]0;title\x07")
        return 0

    tune(fn, path="r", backend="inline")
    assert cli("log r 0") == "red 10%\r20% \\x1b]0;title\\x07\n"
