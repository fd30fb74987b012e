import shutil
import signal
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import column, essence, note, notes, statuses, trials_at, wait_for

SPACE = {"x": bw.uniform(-5, 5)}


def bowl(config):
    note("calls", config["x"])
    return config["x"] ** 2


def test_the_same_command_finishes_a_grid_after_ctrl_c(scripts):
    name = scripts.write("""
        def fn(config):
            while bw.context().trial_id >= 6 and not os.path.exists("go"):
                time.sleep(0.01)
            print(config["a"], config["b"], file=open("finished", "a"), flush=True)
            return config["a"] * config["b"]

        space = {"a": bw.grid(range(4)), "b": bw.grid(range(6))}
        bw.tune(fn, space, minimize="loss", path="run", grace=0.2)
    """)
    process = scripts.start(name)
    wait_for(lambda: [trial.status for trial in trials_at("run")].count("completed") == 6)
    process.send_signal(signal.SIGINT)
    assert "make the same call again" in scripts.finish(process, code=-signal.SIGINT)
    assert set(statuses(bw.load("run"))) == {"completed", "pending"}
    Path("go").touch()
    scripts.finish(scripts.start(name))
    assert statuses(bw.load("run")) == ["completed"] * 24
    assert len(notes("finished")) == len(set(notes("finished"))) == 24


def test_a_raised_budget_adds_trials_that_build_on_the_old(tune):
    options = {"path": "run", "parallel": 1}
    first = tune(bowl, SPACE, trials=10, **options)
    second = tune(bowl, SPACE, trials=25, **options | {"seed": None})
    third = tune(bowl, SPACE, trials=25, **options)
    assert len(notes("calls")) == 25
    assert essence(second)[0][:10] == essence(first)[0]
    assert essence(third) == essence(second) == essence(tune(bowl, SPACE, trials=25, parallel=1))


@pytest.mark.parametrize("searcher", ["tpe", "random"])
def test_a_new_choice_is_announced_and_soon_tried(tune, capsys, searcher):
    options = {"path": "run", "searcher": searcher, "parallel": 1}
    old = tune(bowl, SPACE | {"k": bw.choice(["a", "b"])}, trials=40, **options)
    new = tune(bowl, SPACE | {"k": bw.choice(["c", "a", "b"])}, trials=46, **options)
    assert essence(new)[0][:40] == essence(old)[0]
    assert "c" in [trial.config["k"] for trial in new.trials[40:]]
    assert "k was choice(['a', 'b']), and is now choice(['c', 'a', 'b'])" in capsys.readouterr().err


def test_a_grown_grid_runs_only_its_new_points(tune):
    tune(bowl, {"x": bw.grid([1, 2])}, path="run")
    tune(bowl, {"x": bw.grid([0, 1, 2, 3])}, path="run", parallel=1)
    assert notes("calls")[2:] == ["0", "3"]


def test_ranges_can_shrink_and_parameters_come_and_go(tune):
    tune(bowl, SPACE | {"old": bw.choice([int, str])}, trials=15, path="run")
    run = tune(bowl, {"x": bw.loguniform(1, 2), "new": bw.integer(0, 9)}, trials=30, path="run")
    assert all(1 <= trial.config["x"] <= 2 and "new" in trial.config for trial in run.trials[15:])
    assert statuses(run) == ["completed"] * 30


@pytest.mark.parametrize("change", [{"maximize": "loss"}, {"minimize": "other"}, {"score": "last"}])
def test_a_changed_objective_is_refused(tune, change):
    before = tune(bowl, SPACE, trials=2, path="run")
    with pytest.raises(ValueError, match="objective cannot change"):
        tune(bowl, SPACE, trials=4, path="run", **change)
    assert essence(bw.load("run")) == essence(before)


def test_a_job_keeps_its_configuration_and_its_kind(train, tune):
    train(bowl, {"x": 1}, path="run")
    assert train(bowl, {"x": 1}, path="run").history[0]["result"] == len(notes("calls")) == 1
    with pytest.raises(ValueError, match="x was 1, and is now 2"):
        train(bowl, {"x": 2}, path="run")
    with pytest.raises(ValueError, match=r"made by bw\.train"):
        tune(bowl, {"x": 1}, path="run")


def test_changed_code_is_pointed_out_and_a_comment_is_not(scripts):
    def output(comment, factor):
        return scripts.run(f"""
            {comment}
            def helper(x):
                return x * {factor}

            bw.tune(lambda c: helper(c["x"]), {{"x": 1}}, minimize="loss", path="run")
        """)

    assert "has changed" not in output("", 2) + output("# a remark", 2)
    assert "the function's code has changed" in output("", 3)


def test_a_moved_folder_continues(tune):
    def fn(config):
        state = {"count": 0}
        for _ in bw.steps(6, state=state):
            state["count"] += 1
            print("count", state["count"])
            bw.report(loss=-state["count"])

    tune(fn, SPACE, total_steps=4, parallel=1, path="first-place")
    shutil.move("first-place", "over there #1?%")
    best = tune(fn, SPACE, total_steps=6, parallel=1, path="over there #1?%").best
    assert column(best, "loss") == [-1, -2, -3, -4, -5, -6]
    assert bw.load("over there #1?%").best.checkpoint.load() == {"state": {"count": 6}}
    assert best.log.count("count") == 6
    assert b"first-place" not in Path("over there #1?%/record.sqlite").read_bytes()


def test_an_edit_of_a_space_written_as_code_is_found(tune):
    tune(lambda c: bw.suggest("a", bw.choice([1, 2])), path="run", parallel=1)
    run = tune(lambda c: bw.suggest("a", bw.choice([1, 2, 3, 4])), path="run", parallel=1)
    assert sorted(trial.config["a"] for trial in run.trials) == [1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore:the ranking is outdated")
def test_a_typo_costs_a_continued_run_nothing(tune):
    def good(config):
        for _ in bw.steps(6, state={"a": 1}):
            bw.report(loss=config["x"])

    space = {"x": bw.grid(range(6))}
    tune(good, space, max_steps=3, path="run")
    with pytest.raises(bw.RunFailed, match="ZeroDivisionError") as caught:
        tune(lambda config: 1 / 0, space, path="run")
    assert caught.value.run.best.id == 0 and caught.value.run.best.checkpoint
    assert len(tune(good, space, path="run").best.history) == 6


def test_changed_args_are_pointed_out(tune, capsys):
    for k in (1, 100):
        tune(lambda config, k: k, trials=1, args={"k": k}, path="run")
    assert "args['k'] has changed" in capsys.readouterr().err
