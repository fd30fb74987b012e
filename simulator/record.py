"""The run folder, in memory. Only what was committed survives a driver."""

import msgspec

from budwood.protocol.commands import Supersede, SupersedeLastReport, WriteReport, WriteTrial
from budwood.protocol.records import TrialRecord

_decode_trial = msgspec.json.Decoder(TrialRecord).decode


class Record:
    """Stands in for the store. It calls `maybe_kill_driver` wherever a kill could fall."""

    def __init__(self, maybe_kill_driver):
        self._maybe_kill_driver = maybe_kill_driver
        self.disk = {}
        """The trial and the step whose state each checkpoint holds, by its id."""
        self.trials = {}
        """The committed trials, by id."""
        self.histories = {}
        """The committed reports of each trial's leader, by the trial's id."""
        self.seconds = 0
        """The committed time that the run has taken."""
        self._rows = {}
        """The committed trials as JSON, from which each driver gets copies of its own."""
        self._uncommitted = []
        self._run = None

    def reopen(self):
        """Clear up as a new driver does, and return the trials and the reports that it reads."""
        self._uncommitted = []
        self._run = None
        known = {each.id for trial in self.trials.values() for each in trial.named_checkpoints}
        for checkpoint_id in self.disk.keys() - known:
            del self.disk[checkpoint_id]
        trials = [_decode_trial(self._rows[trial_id]) for trial_id in sorted(self._rows)]
        reports = [
            (trial_id, report.step, report.metrics)
            for trial_id, history in self.histories.items()
            for report in history
        ]
        return trials, reports

    def essence(self):
        """Returns all that must be the same in two ordered runs."""
        return [
            (trial.id, trial.parent, trial.replaces, trial.config, self._result_of(trial))
            for _, trial in sorted(self.trials.items())
        ]

    def _result_of(self, trial):
        """A trial that is left with no step to go on from has no result, however far it has got."""
        is_paused_at_its_start = trial.status == "paused" and trial.step == trial.first_step
        if trial.status == "pending" or is_paused_at_its_start:
            return None
        history = [(report.step, report.metrics) for report in self.histories.get(trial.id, [])]
        # As text, a history that holds NaN is equal to itself.
        return trial.status, trial.scores, trial.score_step, repr(history)

    # What the driver calls on its store.

    @property
    def has_changes(self):
        return bool(self._uncommitted)

    def write(self, write):
        self._uncommitted.append(write)

    def write_run(self, run):
        self._run = run

    def commit(self):
        self._maybe_kill_driver()
        for write in self._uncommitted:
            self._apply(write)
        self._uncommitted = []
        if self._run is not None:
            self.seconds = self._run.seconds
        self._maybe_kill_driver()

    def _apply(self, write):
        match write:
            case WriteTrial(trial=trial):
                self._rows[trial.id] = msgspec.json.encode(trial)
                self.trials[trial.id] = _decode_trial(self._rows[trial.id])
            case WriteReport(trial=trial_id, report=report, rank=0):
                self.histories.setdefault(trial_id, []).append(report)
            case Supersede(trial=trial_id, from_step=from_step, evaluations=False):
                history = self.histories.get(trial_id, [])
                self.histories[trial_id] = [each for each in history if each.step < from_step]
            case SupersedeLastReport(trial=trial_id):
                self.histories[trial_id].pop()

    def discard(self, checkpoint_id):
        self.disk.pop(checkpoint_id, None)
        self._maybe_kill_driver()

    def is_asked_to_stop(self):
        return False

    def take_resize(self):
        return None
