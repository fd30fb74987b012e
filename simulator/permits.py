"""Checking that a step which has not waited for a reply would have been told to go on."""

from budwood.core.scheduler_chain import SchedulerChain
from budwood.core.view import ViewProvider
from budwood.protocol.commands import Recall, StepReply, WriteReport
from budwood.protocol.events import StepReported


class PermitCheck:
    """Follows the commands of one core, and asks the schedulers about each step that it has not."""

    def __init__(self, core):
        self._state = core.state
        self._schedulers = SchedulerChain(core.plan, core.state, ViewProvider(core.state))
        self._recalled = set()
        """The ids of the trials whose workers may be running ahead of a recall."""

    def after_event(self, event, commands):
        is_recorded = any(isinstance(command, WriteReport) for command in commands)
        if isinstance(event, StepReported) and not event.waits:
            assert event.checkpoint is None, "a worker has not waited for a checkpoint's commit"
            assert not self._state.settings.ordered, "a step has not waited for its turn"
            is_recalled_now = any(isinstance(command, Recall) for command in commands)
            if is_recorded and not (is_recalled_now or event.trial in self._recalled):
                self._check_step(self._state.trials[event.trial])
        for command in commands:
            if isinstance(command, Recall):
                self._recalled.add(command.trial)
            elif isinstance(command, StepReply):
                self._recalled.discard(command.trial)

    def _check_step(self, trial):
        state = self._state
        assert state.ending is None, f"trial {trial.id} is not told that the run is ending"
        if trial.step < trial.furthest_step or state.loop_is_over(trial):
            return
        is_scored = state.curves[trial.id].steps[-1:] == [trial.step]
        decision = self._schedulers.after_step(trial, is_scored)
        assert decision is None, f"trial {trial.id} has gone on against {decision}"
