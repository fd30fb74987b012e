"""A callback for the examples that show that a kill does no harm."""

import os
import random
import signal
import threading
from contextlib import suppress

import budwood as bw


class Killer(bw.Callback):
    """Sends SIGKILL to one of the job's processes, every so many `seconds`.

    A busy machine may lose its processes faster than it starts them. So the kills grow rarer while
    the job starts again and again without reaching a new step.
    """

    def __init__(self, seconds):
        self.seconds = seconds
        self.pids = set()
        self.kills = 0
        self.furthest_step = 0
        self.starts_without_progress = 0
        self.done = threading.Event()
        self.thread = threading.Thread(target=self.kill_until_done, daemon=True)

    def on_worker_start(self, worker):
        self.pids.add(worker.pid)
        if self.thread.ident is None:  # The thread has not been started yet.
            self.thread.start()

    def on_worker_stop(self, worker):
        self.pids.discard(worker.pid)

    def on_trial_start(self, trial):
        self.starts_without_progress += 1

    def on_report(self, trial, metrics):
        if metrics["step"] > self.furthest_step:
            self.furthest_step = metrics["step"]
            self.starts_without_progress = 0

    def on_trial_finish(self, trial):
        self.done.set()

    def kill_until_done(self):
        while not self.done.wait(self.seconds * 2 ** max(self.starts_without_progress - 3, 0)):
            # There may be no process just now, or the chosen process may have just ended.
            with suppress(IndexError, ProcessLookupError):
                os.kill(random.choice(list(self.pids)), signal.SIGKILL)
                self.kills += 1
