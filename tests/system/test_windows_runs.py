"""What works on Windows, from end to end, and what all the rest says there."""

import json
import os
import re
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import pytest

import budwood as bw
from tests.helpers import notes, statuses, wait_for

FOLDER = "my runs/50% é"
SEARCH = f"""
    def fn(config):
        state = {{"total": 0}}
        weights = bw.context().dir / "weights.txt"
        for step in bw.steps(3, state=state, weights=weights):
            state["total"] += config["x"]
            weights.write_text(str(state["total"]))
            if state["total"] == 6 and not os.path.exists("hung"):
                Path("hung").write_text("yes")
                time.sleep(600)
            sys.stderr.write("→ a step\\n")
            bw.report(**{{"loss": -state["total"], "λ": 1}})
        if config["x"] == 1:
            raise ValueError("λ is too large")

    options = dict(minimize="loss", searcher="random", scheduler=None, checkpoint_every=0)
    bw.tune(fn, {{"x": bw.grid([1, 2])}}, backend="inline", path="{FOLDER}", **options)
"""
COMMANDS = f"""
    from budwood.cli.main import main

    for command in ("status", "trials --all", "best", "log 1", "export trials.csv"):
        name, *rest = command.split()
        main([name, "{FOLDER}", *rest], standalone_mode=False)
    checkpoint = bw.load("{FOLDER}").best.checkpoint.load()
    print("loaded", checkpoint["state"], checkpoint["weights"].read_text())
"""


def test_an_inline_search_survives_a_kill_and_its_results_can_be_read(windows):
    driver = windows.start(windows.write(SEARCH))
    wait_for(lambda: notes("hung") or driver.poll() is not None)
    assert "running" in statuses(bw.load(FOLDER))
    driver.kill()
    driver.wait()
    windows.run(SEARCH, encoding="cp1252")
    run = bw.load(FOLDER)
    assert [entry["loss"] for entry in run.best.history] == [-2, -4, -6]
    assert run.best.log == "→ a step\n" * 3
    (failed,) = (trial for trial in run.trials if trial.status == "failed")
    assert "ValueError: λ is too large" in failed.log

    output = windows.run(COMMANDS, encoding="cp1252")
    assert r"\u2192 a step" in output
    assert "loaded {'total': 6} 6" in output
    assert len(Path("trials.csv").read_bytes().splitlines()) == 3


SHARES_A_TUNER = """
    options = dict(minimize="loss", searcher="random", scheduler=None, trials=20, path="run")
    with bw.Tuner({"x": bw.uniform(0, 1)}, **options) as tuner:
        trial = tuner.ask()
        Path(sys.argv[1]).write_text("asked")
        while sys.argv[1] == "doomed" or not os.path.exists("second"):
            time.sleep(0.01)
        while trial is not None:
            tuner.tell(trial, trial.config["x"])
            trial = tuner.ask()
"""


def test_processes_share_a_tuner_and_take_over_from_a_killed_one(windows):
    script = windows.write(SHARES_A_TUNER)
    doomed = windows.start(script, "doomed")
    first = windows.start(script, "first")
    wait_for(lambda: notes("doomed") and notes("first"))
    doomed.kill()
    doomed.wait()
    windows.finish(windows.start(script, "second"))
    windows.finish(first)
    assert statuses(bw.load("run")) == ["completed"] * 20
    assert os.listdir("run/tuners") == ["turn.lock"]


def test_all_that_needs_workers_says_so_before_any_work(windows):
    output = windows.run("""
        import click
        from budwood.cli.main import main

        def fn(config):
            sys.exit("a trial has run")

        def search(**options):
            return lambda: bw.tune(fn, minimize="loss", trials=1, **options)

        def command(line):
            return lambda: main(line.split(), standalone_mode=False)

        calls = [search(), search(backend="ray"), lambda: bw.train(fn), lambda: bw.verify(fn)]
        for option in ({"parallel": 2}, {"timeout": 9}, {"memory": "1GB"}, {"workers": 2}):
            calls.append(search(backend="inline", **option))
        calls += map(command, ["run -- python train.py", "train a:b", "verify a:b"])
        for call in calls:
            try:
                call()
            except (bw.BudwoodError, click.ClickException) as error:
                print(error)
    """)
    lines = output.splitlines()
    assert [line.partition(" needs worker processes")[0] for line in lines] == [
        *('backend="local"', 'backend="ray"', 'backend="local"', "bw.verify"),
        *("parallel=2", "timeout", "memory", "workers"),
        *("budwood run", "budwood train", "budwood verify"),
    ]
    assert all("Run it under WSL" in line for line in lines)
    assert 'or pass backend="inline"' in lines[0]
    assert os.listdir() == ["script.py"]


def test_the_dashboard_serves_its_scripts_and_its_data(windows, tune):
    pytest.importorskip("uvicorn")
    tune(
        lambda config: {"loss": 0.25},
        trials=1,
        backend="inline",
        searcher="random",
        path=FOLDER,
    )
    server = windows.start("-m", "budwood", "dashboard", FOLDER, "--port", 0)
    url = re.search(r"http://\S+", server.stdout.readline())[0]
    open_url = build_opener(ProxyHandler({})).open
    with open_url(f"{url}/app.js") as script:
        assert script.headers.get_content_type() == "text/javascript"
    with open_url(f"{url}/api/trials") as trials:
        table = json.load(trials)
    assert dict(zip(table["columns"], *table["rows"], strict=True))["loss"] == 0.25


@pytest.mark.slow
def test_the_default_algorithms_search_and_a_job_goes_on_with_its_arrays(windows):
    windows.run("""
        import numpy as np
        from budwood.cli.main import main

        def fn(config):
            weights = np.zeros(100_000)
            for step in bw.steps(9, state={}):
                weights += config["x"]
                bw.report(loss=abs(weights[0] / (step + 1) - 0.3) + 1 / (step + 1))

        options = dict(minimize="loss", trials=15, max_steps=9, backend="inline", seed=0)
        run = bw.tune(fn, {"x": bw.uniform(0, 1)}, path="run", **options)
        assert run.best.step == 9
        assert abs(run.best.score - abs(run.best.config["x"] - 0.3) - 1 / 9) < 1e-9
        main(["report", "run"], standalone_mode=False)

        for steps in (3, 6):
            job = bw.train(fn, {"x": 0.3}, max_steps=steps, backend="inline", path="job").best
        assert len(job._record.attempts) == 2
        assert abs(job.history[-1]["loss"] - 1 / 6) < 1e-9
    """)
    assert "failed" not in statuses(bw.load("run"))
    assert "<html" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_search_of_scikit_learn_runs_and_is_continued(windows):
    pytest.importorskip("sklearn")
    windows.run("""
        from sklearn.datasets import load_iris
        from sklearn.model_selection import KFold
        from sklearn.tree import DecisionTreeClassifier
        from budwood.integrations.sklearn import SearchCV

        def best_score(**options):
            folds = KFold(3, shuffle=True, random_state=0)
            tree = DecisionTreeClassifier(random_state=0)
            search = SearchCV(tree, {"max_depth": [1, 2, 3]}, n_iter=3, cv=folds, **options)
            return search.fit(*load_iris(return_X_y=True)).best_score_

        assert best_score(n_jobs=2) == best_score(path="run") == best_score(path="run") > 0.9
    """)
    assert len(bw.load("run").trials) == 3
