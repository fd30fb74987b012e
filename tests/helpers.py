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

PRELUDE = "import os, signal, sys, time\nfrom pathlib import Path\nimport budwood as bw\n"
VARYING = ("step_seconds", "total_seconds", "timestamp", "host", "pid")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the awaited thing never happened"
        time.sleep(0.005)
    return result


def first_time(name):
    """True once for each name, across processes."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def note(name, value):
    with open(name, "a") as file:
        file.write(f"{value}\n")


def notes(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


def column(trial, name):
    return [entry.get(name) for entry in trial.history]


def statuses(run):
    return [trial.status for trial in run.trials]


def essence(run):
    """All of a run but its times and processes."""

    def plain(entry):
        return {key: value for key, value in entry.items() if key not in VARYING}

    trials = [
        (t.id, t.config, t.status, t.score, t.step, [plain(entry) for entry in t.history])
        for t in run.trials
    ]
    return trials, run.best and run.best.id


def query(path, sql):
    with closing(sqlite3.connect(Path(path) / "record.sqlite")) as connection:
        rows = connection.execute(sql).fetchall()
        connection.commit()
        return rows


def trials_at(path):
    try:
        return bw.load(path).trials
    except bw.StorageError:
        return []


def checkpoints_on_disk(path):
    folder = Path(path) / "checkpoints"
    return sorted(os.listdir(folder)) if folder.exists() else []


def checkpoints_kept(path):
    """Those that the record names. Others stay on the disk until their successors are synced."""
    return {c.id for trial in trials_at(path) for c in trial._record.named_checkpoints}


class PauseEveryStep(bw.Scheduler):
    def after_step(self, run, trial):
        return bw.Decision.pause("a test of pausing")

    def on_room(self, run):
        return bw.Decision.resume(run.paused[0], "and of resuming") if run.paused else None


class Scripts:
    """Runs programs as users do, and knows all their descendants by a mark in the environment."""

    def __init__(self, folder):
        self.folder, self.mark = folder, uuid.uuid4().hex
        self.started = []

    def write(self, source, name="script.py"):
        (self.folder / name).write_text(PRELUDE + textwrap.dedent(source))
        return name

    def start(self, *arguments, stdin=subprocess.DEVNULL, prefix=(), env=None, **options):
        process = subprocess.Popen(
            [*prefix, sys.executable, *map(str, arguments)],
            cwd=self.folder,
            env={**os.environ, **(env or {}), "BUDWOOD_TEST_MARK": self.mark},
            **{"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
            text=True,
            start_new_session=True,
        )
        self.started.append(process)
        return process

    def finish(self, process, code=0, text=None):
        """Returns all that it printed."""
        out, err = process.communicate(text, timeout=150)
        assert process.returncode == code, f"exit code {process.returncode}\n{out}\n{err}"
        return out + err

    def run(self, source, *arguments, code=0, **options):
        return self.finish(self.start(self.write(source), *arguments, **options), code)

    def alive(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                marked = process.environ().get("BUDWOOD_TEST_MARK") == self.mark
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
