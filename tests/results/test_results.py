from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import essence, statuses, trials_at, wait_for


def fn(config):
    for loss in (3, 1, 2):
        bw.report(loss=loss * config["a"]["b"], score=7)


SPACE = {"a": {"b": bw.grid([2, 1])}, "note": "<b>"}


def test_load_gives_what_tune_returned(tune):
    run = tune(fn, SPACE)
    loaded = bw.load(str(run.path))
    assert essence(loaded) == essence(run)
    assert (loaded.best.parent, loaded.best.schedule) == (None, [(0, loaded.best.config)])
    assert (loaded.best.checkpoint, loaded.best.error, loaded.best.log) == (None, None, "")


def test_reprs(tune):
    run = tune(fn, SPACE)
    best = "Trial(1, completed, loss=1, step=2, config={a={b=1}, note='<b>'})"
    assert repr(run) == f"Run({str(run.path)!r}, 2 trials (2 completed), best={best})"
    assert "&lt;b&gt;" in run._repr_html_()


def test_tables(tune):
    run = tune(fn, SPACE)
    table = run.to_pandas()
    columns = ["trial", "status", "score", "step", "config.a.b", "loss", "metric.score"]
    assert table[columns].values.tolist() == [
        [0, "completed", 2, 2, 2, 2, 7],
        [1, "completed", 1, 2, 1, 1, 7],
    ]
    steps = run.to_pandas(history=True)
    assert steps[steps.trial == 1][["step", "loss"]].values.tolist() == [[1, 3], [2, 1], [3, 2]]


def test_load_is_safe_during_a_live_run(scripts):
    name = scripts.write("""
        def fn(config):
            for step in bw.steps(5, state={}):
                bw.report(loss=config["x"] - step)

        class Until(bw.Scheduler):
            def end_reason(self, run):
                return os.path.exists("enough") and "enough"

        space = {"x": bw.uniform(0, 1)}
        bw.tune(fn, space, minimize="loss", seconds=100, scheduler=Until(), path="run", quiet=True)
    """)
    process = scripts.start(name)
    wait_for(lambda: trials_at("run"))
    seen = set()
    while len((run := bw.load("run")).trials) < 100 or "running" not in seen:
        seen.update(statuses(run))
        for trial in run.trials:
            assert trial.score == min((entry["loss"] for entry in trial.history), default=None)
            assert trial.status != "completed" or len(trial.history) == 5
    Path("enough").touch()
    scripts.finish(process)


def test_load_imports_and_unpickles_nothing(scripts):
    Path("mine.py").write_text("class Model:\n    pass\n")
    scripts.run("""
        import mine

        def fn(config):
            bw.report(loss=0, checkpoint={"model": config["kind"]()})

        bw.tune(fn, {"kind": bw.choice([mine.Model])}, minimize="loss", path="run")
    """)
    output = scripts.run("""
        best = bw.load("run").best
        print(best.config, best.checkpoint.step, best.history[0]["loss"])
        print({"mine", "numpy", "torch", "cloudpickle"} & set(sys.modules))
    """)
    assert output == "{'kind': 'mine.Model'} 1 0\nset()\n"


def test_load_says_when_there_is_no_run(tmp_path):
    with pytest.raises(bw.StorageError, match="does not exist"):
        bw.load("nowhere")
    with pytest.raises(bw.StorageError, match="is not a run folder"):
        bw.load(tmp_path)
    assert not list(tmp_path.iterdir())
