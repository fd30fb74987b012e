"""One run, with faults thrown at it until it has had its share or has ended."""

import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path
from random import Random

import psutil

import budwood as bw
from benchmarks.chaos import injected
from benchmarks.chaos.audit import BROKEN, DIFFER, PROCESSES, Audit
from benchmarks.chaos.workloads import WORKLOADS
from benchmarks.disk import Disk, NoDisk
from benchmarks.launch import ROOT
from budwood.files import sync_file
from budwood.system.processes import adopt_orphans

_WEIGHTS = {
    "killed drivers": 3,
    "killed fork servers": 1,
    "killed workers": 4,
    "errors in the user's code": 3,
    "I/O errors": 3,
    "power cuts": 3,
}
FAULTS = tuple(_WEIGHTS)
DRIVER, FORK_SERVER, WORKER, TYPO, IO, POWER = FAULTS
_FAULTS_IN_A_RUN = 50
_SECONDS_TO_END = 240
_EXPECTED_ERROR = 3
"""The exit code of a call that raised because of an injected fault."""


class Ordeal:
    """The calling process adopts every orphan, so that it sees all that a run leaves behind."""

    def __init__(self, workload, seed):
        self._workload = workload
        self._seed = seed
        self._rng = Random(seed)
        self._folder = Path(tempfile.mkdtemp(prefix="chaos"))
        (self._folder / "tokens").mkdir()
        (self._folder / "diary").touch()
        self._weights = dict(_WEIGHTS)
        try:
            self._disk = Disk(self._folder)
        except NoDisk as error:
            self._tell(f"there will be no power cuts: {error}")
            self._disk = None
            del self._weights[POWER]
        if workload == "ordered_search":
            del self._weights[TYPO]  # A trial that fails changes the course of a search.
        self._path = self._folder / "disk" / "run"
        self._audit = Audit(self._path, self._tell)
        self._faults = Counter()
        self._driver = None
        self._errors_at_start = 0

    def _tell(self, text):
        print(f"{self._workload}, seed {self._seed}, in {self._folder}: {text}", flush=True)

    def run(self):
        """Returns the faults and the harms. If there was a harm, the run's folder is kept."""
        adopt_orphans()
        try:
            while self._faults.total() < _FAULTS_IN_A_RUN and not self._has_ended():
                self._strike(*self._rng.choices(list(self._weights), self._weights.values()))
            self._let_it_end()
            self._faults[IO] = self._noted("io")
        finally:
            self._kill_everything()
            if self._audit.harms and self._path.exists():
                shutil.copytree(self._path, self._folder / "run")
            if self._disk is not None:
                self._disk.close()
        if not self._audit.harms:
            shutil.rmtree(self._folder)
        return self._faults, self._audit.harms

    def _start(self, path, **more):
        self._started = time.monotonic()
        self._driver = os.fork()
        if self._driver == 0:
            os._exit(self._drive(path, more))

    def _drive(self, path, more):
        """In the forked process: make the user's call, and return the exit code."""
        log = os.open(self._folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ[injected.FOLDER] = str(self._folder)
        os.environ["CHAOS_DRIVER"] = str(os.getpid())
        sys.path.insert(0, str(ROOT))
        injected.allow_io_errors()
        options = {"path": path, "seed": self._seed, "quiet": True}
        options |= {"checkpoint_every": 0.05, "restarts": 1000}
        try:
            WORKLOADS[self._workload](options, **more)
        except BaseException as error:
            traceback.print_exc()
            cause = "Typo" if isinstance(error, bw.RunFailed) else injected.IO_ERROR
            is_expected = isinstance(error, bw.RunFailed | bw.StorageError) and cause in str(error)
            return _EXPECTED_ERROR if is_expected else 1
        return 0

    def _noted(self, kind):
        return (self._folder / "diary").read_text().split().count(kind)

    def _errors(self):
        return self._noted("typo") + self._noted("io")

    def _look(self):
        self._audit.look(may_skip=lambda: self._errors() > self._errors_at_start)

    def _note_if_running(self):
        if psutil.Process(self._driver).status() != psutil.STATUS_ZOMBIE:
            self._audit.driver_is_running(since=self._started)

    def _reap(self, wait=False):
        """Returns the driver's exit code, if the driver has ended."""
        self._note_if_running()
        pid, status = os.waitpid(self._driver, 0 if wait else os.WNOHANG)
        if pid == 0:
            return None
        self._driver = None
        code = os.waitstatus_to_exitcode(status)
        if code not in (0, _EXPECTED_ERROR, -signal.SIGKILL):
            self._audit.harm(BROKEN, (self._folder / "output").read_text()[-1500:])
        if code == 0:
            self._audit.driver_has_ended_well()
        if left := self._wait_for_descendants():
            self._audit.harm(
                PROCESSES, [process.as_dict(["cmdline", "cpu_times"]) for process in left]
            )
            self._kill_everything()
        self._look()
        self._audit.check_disk()
        return code

    def _has_ended(self):
        """Whether the run is done. If its driver has ended for another cause, a new one starts."""
        if self._driver is not None and self._reap() == 0 and not self._has_failed_trials():
            return True
        if self._driver is None:
            self._errors_at_start = self._errors()
            self._start(self._path)
        return False

    def _has_failed_trials(self):
        """A population does not run its failed trials again: it has replaced them."""
        has_failed = any(trial.status == "failed" for trial in self._audit.trials())
        return has_failed and self._workload != "population"

    def _descendants(self):
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def _wait_for_descendants(self):
        deadline = time.monotonic() + 10
        while (left := self._descendants()) and time.monotonic() < deadline:
            time.sleep(0.01)
        with suppress(ChildProcessError):
            while not left and os.waitpid(-1, 0):
                pass
        return left

    def _kill_everything(self):
        while processes := self._descendants():
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def _strike(self, fault):
        time.sleep(self._rng.uniform(0, 2.5 if fault == POWER else 0.6))
        self._look()
        if fault == IO:
            self._ask_for_io_errors()
        elif fault == TYPO:
            self._faults[TYPO] += self._make_a_mistake()
        elif fault == POWER:
            self._cut_power()
            self._faults[POWER] += 1
        else:
            self._faults[fault] += self._kill(generation=FAULTS.index(fault))
        self._faults[IO] = self._noted("io")

    def _kill(self, generation):
        """The driver's child is the fork server, whose children are the workers."""
        with suppress(psutil.NoSuchProcess):
            family = [psutil.Process(self._driver)]
            for _ in range(generation):
                family = [child for parent in family for child in parent.children()]
            alive = [process for process in family if process.status() != psutil.STATUS_ZOMBIE]
            if alive:
                self._rng.choice(alive).kill()
                if generation == 0:
                    self._reap(wait=True)
                return True
        return False

    def _ask_for_io_errors(self):
        kind = self._rng.choice(["read", "read", "write", "driver"])
        for number in range(self._rng.choice([1, 1, 1, 4])):
            (self._folder / "tokens" / f"{kind}-{number}").touch()

    def _make_a_mistake(self):
        """The user's code has a mistake for a while. Returns whether that was raised."""
        place = self._rng.choice(injected.PLACES)
        before = self._noted("typo")
        (self._folder / f"typo-{place}").touch()
        if place == "at-the-top" or self._rng.random() < 0.5:  # It is an edit between two calls.
            os.kill(self._driver, signal.SIGKILL)
            self._reap(wait=True)
            self._has_ended()
        deadline = time.monotonic() + 1
        while self._noted("typo") < before + 2 and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(self._rng.uniform(0, 0.2))
        (self._folder / f"typo-{place}").unlink()
        return self._noted("typo") > before

    def _cut_power(self):
        self._note_if_running()
        self._kill_everything()
        self._wait_for_descendants()
        self._driver = None
        self._audit.before_power_cut()
        if self._rng.random() < 0.5:  # The system may write the record out ahead of a checkpoint.
            with suppress(FileNotFoundError):
                sync_file(self._path / "record.sqlite-wal")
        self._disk.cut_power()
        self._audit.after_power_cut()
        self._audit.check_disk()

    def _let_it_end(self):
        for token in (self._folder / "tokens").iterdir():
            token.unlink(missing_ok=True)
        deadline = time.monotonic() + _SECONDS_TO_END
        while not self._has_ended():
            if time.monotonic() > deadline or self._audit.harms[BROKEN] > 3:
                self._audit.harm(BROKEN, "the run does not end")
                return
            time.sleep(0.1)
        self._audit.check_results()
        if self._workload == "ordered_search":
            unbroken = self._folder / "unbroken"
            self._start(unbroken, pace=0)
            self._reap(wait=True)
            if _outcome(unbroken) != _outcome(self._path):
                self._audit.harm(DIFFER, unbroken)


def _outcome(path):
    trials = bw.load(path).trials
    return [(t.config, t.status, [entry["loss"] for entry in t.history]) for t in trials]
