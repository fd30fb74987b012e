"""For the examples that show that a kill does no harm."""

import os
import random
import signal
import threading
from contextlib import suppress

import budwood as bw


class Killer(bw.Callback):
    """Sends SIGKILL to one of the job's processes, now and then."""

    def __init__(self, seconds):
        self.seconds, self.pids, self.kills = seconds, set(), 0
        self.done, self.thread = threading.Event(), threading.Thread(target=self.kill, daemon=True)

    def on_worker_start(self, worker):
        self.pids.add(worker.pid)
        if self.thread.ident is None:
            self.thread.start()

    def on_worker_stop(self, worker):
        self.pids.discard(worker.pid)

    def on_trial_finish(self, trial):
        self.done.set()

    def kill(self):
        while not self.done.wait(self.seconds):
            with suppress(IndexError, ProcessLookupError):
                os.kill(random.choice(list(self.pids)), signal.SIGKILL)
                self.kills += 1
