import io
import os
import pty
import re
import shlex
import sys
import termios
from contextlib import suppress

import pytest

import budwood as bw
from budwood.backends.inline import InlineBackend
from tests.helpers import statuses


def test_a_search_prints_each_new_best_the_failures_and_a_short_ending(capsys):
    space = {"x": bw.grid([1, 0, 0.5, 2])}
    run = bw.tune(lambda c: 1 / c["x"], space, minimize="loss", parallel=1, path="it's here")
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [f"Run folder: {run.path}", "New best: trial 0, loss=1  {x=1}"]
    assert re.fullmatch(r"Trial 1 failed: ZeroDivisionError.*  \{x=0}", lines[2])
    assert lines[3] == "New best: trial 3, loss=0.5  {x=2}"
    assert re.fullmatch(r"The search finished after .* s: the space is used up.", lines[4])
    assert lines[5] == "4 trials: 3 completed, 1 failed."
    assert lines[-4:-2] == ["Best: trial 3, loss=0.5", "  {x=2}"]
    assert eval(lines[-2].removeprefix("To load its configuration: ")) == {"x": 2}
    command = lines[-1].rpartition(", or ")[2]
    assert shlex.split(command) == ["budwood", "dashboard", "it's here"]


def shrinks(config):
    state = {"loss": 1.0}
    for _ in bw.steps(9, state=state):
        state["loss"] *= config["x"]
        bw.report(state)


def test_pauses_are_not_printed_and_the_line_that_loads_the_winner_works(tune, capsys):
    options = {"scheduler": "auto", "backend": "inline", "quiet": False, "path": "run"}
    run = tune(shrinks, {"x": bw.uniform(0.1, 1)}, trials=12, **options)
    output = capsys.readouterr().out
    completed = statuses(run).count("completed")
    assert "paused" in statuses(run) and "paused" not in output
    assert f"12 trials: {completed} completed, {12 - completed} stopped early." in output
    announced = [float(loss) for loss in re.findall(r"New best: trial \d+, loss=(\S+)", output)]
    assert announced == sorted(set(announced), reverse=True)
    assert announced[-1] == pytest.approx(run.best.score, rel=1e-5)
    loaded = eval(re.search("To load its checkpoint: (.*)", output)[1])
    assert loaded == {"state": {"loss": run.best.score}}


def test_a_search_that_only_diverges_says_that_it_has_no_winner(tune, capsys):
    def diverges(config):
        for _ in bw.steps(4):
            bw.report(loss=float("nan"))

    tune(
        diverges, {"x": bw.uniform(0, 1)}, trials=2, scheduler="auto", backend="inline", quiet=False
    )
    output = capsys.readouterr().out
    assert "There is no winner, because no trial has a finite score." in output
    assert "Trial 0 is stopped: its score at step 1 was not finite." in output


def test_a_search_that_saved_no_model_says_how_to_save_one(tune, capsys):
    tune(lambda c: ({"loss": n} for n in (2, 1)), {"x": bw.grid([1])}, quiet=False)
    assert (
        "No model was saved. To keep the best one, pass it to bw.steps" in capsys.readouterr().out
    )


def test_a_trial_that_was_cut_short_is_not_counted_as_stopped_early(tune, capsys):
    options = {"backend": "inline", "quiet": False, "path": "run"}
    tune(shrinks, {"x": bw.grid([0.5])}, total_steps=3, **options)
    capsys.readouterr()
    tune(shrinks, {"x": bw.grid([0.5])}, total_steps=9, **options)
    assert "1 trial: 1 to be resumed." in capsys.readouterr().out.splitlines()[0]


def test_the_best_trial_of_an_earlier_call_is_no_news(tune, capsys):
    options = {"backend": "inline", "quiet": False, "path": "run"}
    tune(lambda c: c["x"], {"x": bw.grid([1, 2])}, trials=1, **options)
    capsys.readouterr()
    run = tune(lambda c: c["x"], {"x": bw.grid([1, 2])}, trials=2, **options)
    output = capsys.readouterr().out
    assert output.startswith(f"Continuing the run at {run.path}. 1 trial: 1 completed.")
    assert "New best" not in output


def test_a_new_best_with_repeats_shows_the_mean_by_which_it_leads(tune, capsys):
    losses = iter([0, 10, 3, 5])
    options = {"repeats": 2, "backend": "inline", "quiet": False}
    tune(lambda config: next(losses), {"x": bw.grid([1, 2])}, **options)
    means = re.findall(r"New best: trial \d, mean loss=(\d) over 2", capsys.readouterr().out)
    assert means == ["5", "4"]


def test_progress_lines_grow_rarer_in_a_long_run(tune, capsys, skip):
    space = {"x": bw.grid(range(200))}
    tune(lambda c: skip(10) or c["x"], space, backend="inline", quiet=False)
    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Progress")]
    assert 20 < len(lines) < 50
    assert re.search(r"so far, about .* left. \d+ trials: .* Best so far: loss=0.", lines[5])


def test_a_flood_of_lines_is_thinned_out(tune, capsys):
    tune(lambda c: -c["x"], {"x": bw.grid(range(1000))}, backend="inline", quiet=False)
    output = capsys.readouterr().out
    assert "1000 completed" in output
    assert output.count("\n") < 500


def test_the_time_in_the_summary_includes_the_start_of_the_workers(tune, capsys, monkeypatch, skip):
    monkeypatch.setattr(InlineBackend, "wait_until_ready", lambda self: skip(125))
    tune(lambda config: 1, {"x": bw.grid([1])}, backend="inline", quiet=False)
    assert "The search finished after 2 min" in capsys.readouterr().out


def test_a_job_shows_its_steps_and_says_what_it_leaves_out(train, capsys):
    def fn(config):
        for step in bw.steps(3, state={"a": 1}):
            if step != 1:
                bw.report(dict.fromkeys("abcdefgh"[: 1 + 4 * step], step))

    train(fn, quiet=False)
    output = capsys.readouterr().out
    assert "step 1: a=0\nstep 2\nstep 3: a=2, b=2, c=2, d=2, e=2, f=2, and 2 more\n" in output
    assert re.search(r"The job finished after .* and 3 steps.", output)
    assert eval(re.search("To load its checkpoint: (.*)", output)[1]) == {"state": {"a": 1}}


def test_a_terminal_gets_the_leaders_and_the_time_left(scripts, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    name = scripts.write("""
        def fn(config):
            time.sleep(0.15)
            return config["x"]

        bw.tune(fn, {"x": bw.grid(range(10)), "text": "[/bold]"}, minimize="loss", parallel=2)
    """)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (30, 100))
    process = scripts.start(name, stdout=theirs)
    os.close(theirs)
    screen = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    assert process.wait() == 0
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", screen.decode())
    assert re.search(r"about [\d.]+ s left", text)
    assert re.search(r"0 +completed +1 +loss=0 +x=0, text='\[/bold\]'", text)
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l") >= 0  # The cursor is back.


def test_a_narrow_encoding_escapes_what_it_lacks_only_while_the_run_lasts(tune, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    tune(lambda config: 0, {"x": bw.grid(["größe"])}, quiet=False, backend="inline")
    assert rb"New best: trial 0, loss=0  {x='gr\xf6\xdfe'}" in stdout.buffer.getvalue()
    assert stdout.errors == "strict"
