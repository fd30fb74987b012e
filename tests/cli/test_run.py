"""`budwood run`: how values reach a program, and how results come back."""

import json
import signal
import sys
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import column, statuses, trials_at, wait_for

RUN = "run --minimize loss --path r"


@pytest.fixture
def python(cli, write):
    """Runs a program over a grid, and gives the trials."""

    def call(source, flags="-p x=1", code=0):
        write("program.py", source)
        call.output = cli(f"{RUN} {flags} program.py", code=code)
        return bw.load("r").trials

    return call


def test_a_shell_script_is_tuned_by_a_pattern(cli, write):
    write("train.sh", 'echo "epoch 1: loss=$(( ($1 - 2) * ($1 - 2) )), size $1."')
    patterns = "--pattern", r"loss=(\S+)", "--pattern", r"size (?P<size>\S+)"
    out = cli(f"{RUN} -p 'x=integer(0, 5)' --json", *patterns, "--", "sh", "train.sh", "{x}")
    assert (json.loads(out)["config"], json.loads(out)["score"]) == ({"x": 2}, 0)
    assert column(bw.load("r").best, "size") == [2]
    assert "epoch 1: loss=0" in bw.load("r").best.log


def test_values_never_pass_through_a_shell(cli, echo):
    nasty = ["a b", "$(touch pwned)", "; touch pwned", "{x}", "'", "*", "é", ":)"]
    cli(f"{RUN} -p", f"x=grid({json.dumps(nasty)})", "--", sys.executable, "echo.py", "", "$HOME")
    assert echo() == [["", "$HOME", f"--x={value}"] for value in nasty]
    assert not Path("pwned").exists()


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ("", ["--lr=0.001", "--net.depth=3"]),
        ("-r{lr} last", ["-r0.001", "last", "--net.depth=3"]),
        ("{args_no_equals} {net.depth}", ["--lr", "0.001", "3"]),
        ("{args_json} {{lr}} {trial_id}", ['{"lr": 0.001, "net": {"depth": 3}}', "{lr}", "0"]),
    ],
)
def test_macros_place_the_values(cli, echo, tokens, expected):
    cli(f"{RUN} -p lr=1e-3 -p 'net={{depth: 3}}' -- echo.py {tokens}")
    assert echo() == [expected]


def test_json_lines_are_steps_and_other_metrics_join_the_right_one(python):
    (trial,) = python(
        """
        import json, sys
        print('{"config": [1, 2], "timestamp": 5}', "{not json", sep="\\n")
        for n in (1, 2, 3):
            print(json.dumps({"train": n, "step": 100 * n}))
            sys.stderr.write("50%|##")
            print(f"\\x1b[1m{json.dumps({'loss': str(9 - n)})}\\x1b[0m", end="\\r\\n")
            print(json.dumps({"valid": {"acc": -n}}), end="\\n" * (n < 3))
        """
    )
    assert column(trial, "loss") == [8, 7, 6]
    assert column(trial, "train") == [1, 2, 3]
    assert column(trial, "valid/acc") == [-1, -2, -3]
    assert column(trial, "program/step") == [100, 200, 300]


def test_lines_as_other_languages_print_them(python):
    (trial,) = python(
        """
        print('{"loss": "mse"}', '{"loss": 3, "ok": true, "g": -nan}', {"loss": 2}, sep="\\n")
        print('{"loss": inf}', '{"loss": null}', '{"loss": 9}\\r{"loss": 1}\\r', sep="\\n")
        """
    )
    assert str(column(trial, "loss")) == "[3, 2, inf, nan, 1]"


def test_a_pattern_may_have_alternatives(python):
    (trial,) = python("print('loss=1 acc=2')", "-p x=1 --pattern 'loss=(?P<loss>.)|c=(?P<acc>.)'")
    assert (trial.score, column(trial, "acc")) == (1, [2])


def test_the_steps_and_the_summary_of_wandb(python):
    (trial,) = python(
        """
        import importlib.metadata, wandb
        assert importlib.metadata.version("wandb") and wandb.util.generate_id().isalnum()
        wandb.log({"loss": 3}, step=1)
        for step, ms in (2, 100), (3, 5):
            wandb.log({"ms": ms}, step=step)
            wandb.log({"loss": step}, step=step)
        wandb.summary.update(loss=2)
        print("the model is saved")
        """,
        "-p x=1 --max-steps 3",
    )
    assert (column(trial, "ms"), column(trial, "loss")) == ([None, 100, 5], [3, 2, 3])
    assert (trial.history[-1]["summary/loss"], trial.reason) == (2, None)


@pytest.mark.parametrize(
    ("ending", "winner"),
    [
        ("wandb.init(id=sweep.id, resume='must').log({'loss': sum(losses) / 2})", "steady"),
        ("sweep.summary['loss'] = sum(losses) / 2", "steady"),
        ("", "lucky"),
    ],
)
def test_the_sweeps_own_wandb_run_has_the_result_of_the_folds(python, ending, winner):
    python(
        f"""
        import wandb
        sweep = wandb.init()
        losses = [2, 2] if sweep.config.kind == "steady" else [1, 7]
        for loss in losses:
            with wandb.init(group="folds", reinit=True):
                wandb.log({{"loss": loss}})
        {ending}
        """,
        "-p kind=grid(steady,lucky)",
    )
    assert bw.load("r").best.config == {"kind": winner}
    assert ("give --score mean" in python.output) == (not ending)


def test_the_calls_of_a_function_work_in_a_program(python):
    first, second = python(
        """
        import sys, budwood as bw
        if bw.context().trial_id:
            bw.stop("hopeless")
        for epoch in bw.steps(range(1, 6), state={}):
            bw.report(loss=9)
            bw.report(loss=1 / epoch, other=epoch - 1)
        (bw.context().dir / "model").write_text("saved")
        """,
        "-p 'x=grid(1, 2)' --max-steps 2",
    )
    assert (column(first, "loss"), column(first, "other")) == ([1, 0.5], [0, 1])
    assert (first.dir / "model").read_text() == "saved"
    assert (second.status, second.reason) == ("stopped", "hopeless")
    assert python.output.count("state is not saved") == 1


def test_wandb_calls_need_no_wandb(python):
    (trial,) = python(
        """
        import argparse, json, numpy, wandb
        from wandb.sdk.lib import RunDisabled

        with wandb.init(project="p", config=argparse.Namespace(x=0, epochs=2)) as run:
            assert not isinstance(run, str) and isinstance(RunDisabled, type)
            wandb.watch(None)
            wandb.config.update({"x": 7, "more": 1})
            assert dict(run.config) == {"x": 3, "epochs": 2, "more": 1}
            for epoch in range(wandb.config.epochs):
                wandb.log({"picture": wandb.Image([[0]]), "epoch": epoch}, commit=False)
                run.log({"loss": numpy.float32(wandb.config["x"] - epoch)}, step=10 * epoch)
                print(json.dumps({"loss": 3 - epoch}))
            run.summary["test"] = 0.5
        wandb.finish()
        """,
        "-p x=3",
    )
    assert (column(trial, "loss"), column(trial, "epoch")) == ([3, 2], [0, 1])
    assert column(trial, "test") == [None, 0.5]


def test_the_stand_in_can_be_left_out(python):
    source = "import os; print('{\"loss\": %d}' % ('stand_ins' in os.getenv('PYTHONPATH', '')))"
    assert python(source, "--real-wandb -p x=1")[0].score == 0


def test_a_poor_program_is_stopped_with_all_its_children(scripts, write):
    write(
        "program.py",
        """
        import signal, subprocess, sys, time
        x = float(sys.argv[1])
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("tidied up")))
        print('{"loss": %s}' % x)
        time.sleep(600 * x)
        """,
    )
    flags = "--scheduler asha --parallel 1 -p x=grid(0,1) -- program.py {x}"
    scripts.finish(scripts.start("-m", "budwood", *f"{RUN} {flags}".split()))
    assert statuses(bw.load("r")) == ["completed", "stopped"]
    assert "tidied up" in bw.load("r").trials[1].log
    assert not scripts.alive()


@pytest.mark.parametrize(("steps", "reason"), [(3, None), (10**9, "reached max_steps")])
def test_a_program_may_finish_after_max_steps_but_not_go_on(python, steps, reason):
    (trial,) = python(
        f"""
        import time
        for step in range({steps}):
            print('{{"loss": 1}}')
        time.sleep(0.2)
        print("the model is saved")
        """,
        "-p x=1 --max-steps 3",
    )
    assert (trial.status, trial.reason, len(trial.history)) == ("completed", reason, 3)
    assert ("the model is saved" in trial.log) == (reason is None)


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("import sys; sys.exit('no data')", "", "exited with code 1"),
        ("import os; os.abort()", "", "killed by SIGABRT"),
        ("print('loss: 1')", "", "--pattern may find"),
        ("print('{\"los\": 1}')", "", "(it reported: los)"),
        ("print('loss=1 val_loss=2')", "--pattern 'loss=(.)'", "finds loss twice"),
        ("print('loss: 1')", "--pattern 'loss=(.)'", "the pattern found no result"),
        ("import time; time.sleep(600)", "--timeout 0.5", "timeout"),
        ("import wandb; wandb.Api()", "", "--real-wandb"),
    ],
)
def test_a_failure_names_its_cause(python, source, flags, message):
    (trial,) = python(source, f"-p x=1 {flags}", code=1)
    assert message in trial.error
    assert message in python.output


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_the_same_command_continues_a_killed_run(scripts, write, number):
    write("train.sh", 'test $1 = 2 && mkdir once && exec sleep 600; echo "{\\"loss\\": $1}"')
    line = f"-m budwood {RUN} -p x=grid(1,2,3) --parallel 1 --grace 0 -- sh train.sh {{x}}".split()
    driver = scripts.start(*line)
    wait_for(Path("once").exists)
    driver.send_signal(number)
    out = scripts.finish(driver, -9 if number == signal.SIGKILL else 130)
    assert ("the same command with --path r" in out) == (number == signal.SIGINT)
    wait_for(lambda: not scripts.alive())
    with open("train.sh", "a") as file:
        file.write("\n# Edited.")
    assert "code has changed" in scripts.finish(scripts.start(*line))
    assert [trial.score for trial in trials_at("r")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-p 'x=unifrom(0, 1)' echo.py", "Did you mean 'uniform'"),
        ("-p 'x=uniform(0, 1)' echo.py", "give --trials, --total-steps or --seconds"),
        ("-p 'x=uniform(1, 0)' echo.py", "--param x=uniform(1, 0): uniform(1.0, 0.0): low is"),
        ("-p 'x=uniform(0)' echo.py", "takes two numbers"),
        ("-p 'x=integer(0, 9, stpe=3)' echo.py", "Did you mean 'step'"),
        ("-p 'x=uniform(0, 1, high=5)' echo.py", "high is given twice"),
        ("-p 'x=choice(a) or choice(b)' echo.py", "'a) or choice(b' is cut off"),
        ("-p 'x=[1, 2]' echo.py", "write choice(1, 2)"),
        ("-p x echo.py", "NAME=VALUE"),
        ("-p x=1 -p x=2 echo.py", "given twice"),
        ("-p rate=1 echo.py {rat}", "Did you mean {rate}"),
        ("-p x=1 echo.py {envvar:NOT_SET_ANYWHERE}", "is not set"),
        ("-p x=1 echo.py --epochs 3", "put -- before the command"),
        ("-p x=1 echo.py --seed 3", "put -- before the command"),
        ("-p 'x=choice((1, 2), (3, 4))' echo.py", "'(1' is cut off"),
        ("-p seed=1,2 echo.py", "--param seed=1,2: write choice(1,2)"),
        ("-p x=1 --pattern 'a(.)' --pattern 'b(.)' echo.py", "needs a named group"),
        ("-p x=1 --pattern loss echo.py", "needs one group"),
        ("-p x=1 --pattern '(' echo.py", "not a valid regular expression"),
        ("-p x=1 --trials 0 echo.py", "--trials must be at least 1"),
        ("-p x=1 no-such-program", "'no-such-program' was not found"),
        ("-p x=1", "no command"),
        ("missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_bad_input_is_refused_before_any_work(cli, echo, line, message):
    assert message in cli(f"{RUN} {line}", code=2)
    assert not Path("r").exists()
