import io
import os
import pty
import re
import sys
import termios
from contextlib import suppress

import budwood as bw


def test_plain_lines_off_a_terminal(capsys):
    run = bw.tune(lambda c: 1 / c["x"], {"x": bw.grid([1, 0, 2])}, minimize="loss", parallel=1)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"Run folder: {run.path}"
    assert lines[1] == "trial 0 completed: loss=1, the best so far  {x=1}"
    assert lines[2].startswith("trial 1 failed: ZeroDivisionError")
    assert lines[-1] == "Best: trial 2, loss=0.5  {x=2}"


def test_a_flood_of_trials_is_thinned_out(tune, capsys):
    tune(lambda c: c["x"], {"x": bw.grid(range(3000))}, quiet=False)
    output = capsys.readouterr().out
    assert "3000 completed" in output
    assert output.count("\n") < 1000


def test_a_job_shows_its_steps(train, capsys):
    train(lambda config: ({"loss": n} for n in (3, 2)), quiet=False)
    assert "step 1: loss=3\nstep 2: loss=2\n" in capsys.readouterr().out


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
    assert rb"Best: trial 0, loss=0  {x='gr\xf6\xdfe'}" in stdout.buffer.getvalue()
    assert stdout.errors == "strict"
