"""Functions and classes that tests of all parts share."""

import os
import sqlite3
import subprocess
import sys
import textwrap
import time
import uuid
from contextlib import closing, suppress
from pathlib import Path

import psutil

import budwood as bw
from budwood.trial import calls

PRELUDE = "import os, signal, sys, time\nfrom pathlib import Path\nimport budwood as bw\n"
VARYING = ("step_seconds", "total_seconds", "timestamp", "host", "pid")
"""The fields of a report that differ between two equal runs."""
INEXACT = "<b>stream</b> was lost"
WITHOUT_COMPILER = {"TEST_WITHOUT_COMPILER": "1"}
"""With this variable, a new interpreter takes half the time to import torch for an optimizer."""
_MARK_VARIABLE = "BUDWOOD_TEST_MARK"
_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def with_quick_startup(python_path):
    """Returns a value for PYTHONPATH that also leads to `startup/sitecustomize.py`."""
    folders = str(python_path).split(os.pathsep) if python_path else []
    return os.pathsep.join(dict.fromkeys([*folders, _STARTUP_FOLDER]))


def wait_for(condition, seconds=60):
    """Returns the first true result of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited thing never happened"
        time.sleep(0.005)
    return result


def first_time(name):
    """Returns True once for each name, across processes."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def note(name, value):
    """Append a line to a file. This is how a trial's process tells the test what has happened."""
    with open(name, "a") as file:
        file.write(f"{value}\n")


def notes(name):
    """Returns the lines that `note` has written."""
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def column(trial, name):
    """Returns a metric's value at each step of a trial."""
    return [entry.get(name) for entry in trial.history]


def statuses(run):
    return [trial.status for trial in run.trials]


def essence(run):
    """Returns all of a run but its times and processes, to compare it with another run."""

    def plain(entry):
        return {key: value for key, value in entry.items() if key not in VARYING}

    trials = []
    for trial in run.trials:
        history = [plain(entry) for entry in trial.history]
        trials.append((trial.id, trial.config, trial.status, trial.score, trial.step, history))
    best_id = None if run.best is None else run.best.id
    return trials, best_id


def query(path, sql):
    """Execute SQL on the record of the run at `path`, and return the rows."""
    with closing(sqlite3.connect(Path(path) / "record.sqlite")) as connection:
        rows = connection.execute(sql).fetchall()
        connection.commit()
        return rows


def trials_at(path):
    """Returns the trials of a run that another process may not have begun yet."""
    try:
        return bw.load(path).trials
    except bw.StorageError:
        return []


def checkpoints_on_disk(path):
    folder = Path(path) / "checkpoints"
    return sorted(os.listdir(folder)) if folder.exists() else []


def checkpoints_kept(path):
    """Returns the ids of the checkpoints that the record names.

    Other checkpoints stay on the disk until their successors are synced.
    """
    return {
        checkpoint.id for trial in trials_at(path) for checkpoint in trial._record.named_checkpoints
    }


def marked_if_x_is_0(config):
    """A trial's function that says, as Budwood would, that it has gone on inexactly."""
    if config["x"] == 0:
        calls.current().parts.driver.report_inexact(INEXACT)
    return config["x"]


class PauseEveryStep(bw.Scheduler):
    """Pauses each trial after each step, so that every step starts from a checkpoint."""

    def after_step(self, run, trial):
        return bw.Decision.pause("a test of pausing")

    def on_room(self, run):
        if not run.paused:
            return None
        return bw.Decision.resume(run.paused[0], "and of resuming")


class Scripts:
    """Runs programs as users do, and knows all their descendants by a mark in the environment."""

    def __init__(self, folder):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        self.started = []

    def write(self, source, name="script.py"):
        """Write a script that begins with the common imports, and return its name."""
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source), encoding="utf-8")
        return name

    def start(self, *arguments, stdin=subprocess.DEVNULL, prefix=(), env=None, **options):
        """Start Python with these arguments. `prefix` is a command that is to run Python."""
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        env = {**os.environ, **(env or {}), _MARK_VARIABLE: self.mark}
        env["PYTHONPATH"] = with_quick_startup(env.get("PYTHONPATH"))
        process = subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env=env,
            **(streams | options),
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, code=0, text=None):
        """Send `text` to a process, wait for its exit with `code`, and return all its output."""
        out, err = process.communicate(text, timeout=500)
        assert process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
        return out + err

    def run(self, source, *arguments, code=0, **options):
        """Write a script, run it to its end, and return all its output."""
        return self.finish(self.start(self.write(source), *arguments, **options), code)

    def alive(self):
        """Returns the started processes, and their descendants, that are still running."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                marked = process.environ().get(_MARK_VARIABLE) == self.mark
                if marked and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def end_all(self):
        for process in self.alive():
            with suppress(psutil.Error):
                process.kill()
        for process in self.started:
            process.wait()
            for pipe in (process.stdout, process.stderr):
                if pipe:
                    pipe.close()
