"""The run folder, in memory. Only what was committed survives a driver."""

import msgspec

from budwood.protocol.commands import Supersede, WriteReport, WriteTrial
from budwood.protocol.records import TrialRecord

_decode = msgspec.json.Decoder(TrialRecord).decode


class Record:
    """Stands in for the store. `maybe_die` is called wherever a kill could fall."""

    def __init__(self, maybe_die):
        self._maybe_die = maybe_die
        self.disk = {}
        """For each checkpoint, the trial and step whose state it holds."""
        self.rows, self.trials, self.histories = {}, {}, {}
        self.seconds = 0
        self._pending, self._run = [], None

    def reopen(self):
        """What a new driver reads."""
        self._pending, self._run = [], None
        known = {c.id for trial in self.trials.values() for c in trial.named_checkpoints}
        for name in self.disk.keys() - known:
            del self.disk[name]
        reports = [
            (trial, report.step, report.metrics)
            for trial, history in self.histories.items()
            for report in history
        ]
        return [_decode(self.rows[trial]) for trial in sorted(self.rows)], reports

    @property
    def has_changes(self):
        return bool(self._pending)

    def write(self, write):
        self._pending.append(write)

    def write_run(self, run):
        self._run = run

    def commit(self):
        self._maybe_die()
        for write in self._pending:
            match write:
                case WriteTrial(trial):
                    self.rows[trial.id] = msgspec.json.encode(trial)
                    self.trials[trial.id] = _decode(self.rows[trial.id])
                case WriteReport(trial, _, _, report, rank=0):
                    self.histories.setdefault(trial, []).append(report)
                case Supersede(trial, from_step, evaluations=False):
                    history = self.histories.get(trial, [])
                    self.histories[trial] = [r for r in history if r.step < from_step]
        self._pending = []
        self.seconds = self._run.seconds if self._run else self.seconds
        self._maybe_die()

    def is_asked_to_stop(self):
        return False

    def take_resize(self):
        return None

    def discard(self, name):
        self.disk.pop(name, None)
        self._maybe_die()

    def essence(self):
        """All that must be the same in two ordered runs.

        A trial that is left with no step to go on from has no result, however far it has got.
        """

        def outcome(t):
            if t.status == "pending" or (t.status == "paused" and t.step == t.first_step):
                return None
            return (
                t.status,
                t.scores,
                t.score_step,
                repr([(r.step, r.metrics) for r in self.histories.get(t.id, [])]),
            )

        return [
            (i, t.parent, t.replaces, t.config, outcome(t)) for i, t in sorted(self.trials.items())
        ]
