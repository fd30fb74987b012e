"""`RunState`, through which the rest of the core reads and changes a run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from budwood.core.changes import ChangeFeed
from budwood.core.ending import Ending
from budwood.core.interval import Default, fit_interval
from budwood.core.outbox import Outbox
from budwood.core.ranking.curves import Curve
from budwood.core.ranking.seen_configs import SeenConfigs
from budwood.core.settings import RunSettings
from budwood.core.state.histories import Histories, PastReport
from budwood.core.state.lines import Lines
from budwood.core.state.progress import DueProgress
from budwood.core.state.rankings import Rankings
from budwood.core.trials.pause_cost import PauseCost
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.causes import Reason, steps_spent
from budwood.protocol.records import FINISHED, MOVES, Offer, Resources, Scalar, Status, TrialRecord


class RunState:
    """The trials of a run, with indexes that keep each decision quick however many there are.

    Every change of a trial's status, score, offer or place in line passes through this class or
    one of its parts, so that the indexes stay true.
    """

    def __init__(
        self,
        settings: RunSettings,
        outbox: Outbox,
        trials: Iterable[TrialState] = (),
        reports: Iterable[PastReport] = (),
    ) -> None:
        self.settings = settings
        self.outbox = outbox
        self.ending: Ending | None = None
        """Once this is set, no attempt is launched, and the running attempts are wound down."""
        self.seconds = settings.seconds_spent
        """How long the run has lasted, under this driver and all earlier drivers."""
        self.now = 0.0
        """When the latest event came, by the clock of the attempts' records."""
        self.pause_cost = PauseCost()
        self.has_incomplete_state = False
        """A pause was called off, because the function has a variable that cannot be saved."""
        self.revision = settings.revision
        """The number of the code and data that attempts run now."""

        self.trials: list[TrialState] = []
        is_open_ended = not settings.space and settings.has_budget
        self.seen_configs = SeenConfigs(settings.space, open_ended=is_open_ended)
        self.counts = dict.fromkeys(MOVES, 0)
        """The number of trials that have each status."""
        self.steps_done = 0
        self.configurations = 0
        """How many configurations the searcher has given."""
        self.max_steps: int | None = None
        """The length of the longest `bw.steps` loop so far."""
        self.hand_picked: list[TrialState] = []
        """The trials whose configurations come from `first` or from `related_results`."""
        self.members: dict[int, TrialState] = {}
        """If the run has a population: the trials that no other trial has replaced."""
        self.donors: dict[int, TrialState] = {}
        """The trials that have an offer."""

        self.curves: list[Curve] = []
        """Each trial's scores over its steps."""
        self.lines = Lines()
        self.rankings = Rankings(settings.goal, self.trials, self.curves)
        self.histories = Histories(settings.goal, outbox, self.trials, self.curves, self.rankings)
        self.progress = DueProgress(self.new_feed, self.lines, self.curves, self.rankings)

        # Short names for what the core reads most often.
        self.paused = self.lines.paused
        self.queue = self.lines.queue
        self.allocated = self.lines.allocated
        self.ranking = self.rankings.by_score
        self.scoreboard = self.rankings.scoreboard
        self.by_step = self.rankings.by_step
        self.failed = self.rankings.failed
        self.metrics = self.histories.metrics
        """Each trial's newest value of every metric."""

        self._load(list(trials), reports)

    def _load(self, trials: list[TrialState], reports: Iterable[PastReport]) -> None:
        """Build the indexes over what earlier drivers recorded."""
        for trial in trials:
            self._register(trial, self.config_key(trial))
            if not trial.is_known_result:
                self.steps_done += max(trial.furthest_step - trial.first_step, 0)
            if trial.max_steps is not None:
                self.max_steps = max(self.max_steps or 0, trial.max_steps)
            if trial.could_not_pause and self.settings.code_changed:
                trial.set_could_not_pause(False)  # The function may have been mended.
            if trial.could_not_pause:
                self.has_incomplete_state = True
        self.histories.load(reports)
        for trial in trials:
            self._index(trial)
        self.lines.load(trials)
        if self.settings.code_changed:
            self.seen_configs.note_code_change()

    def follow(self, record: TrialRecord, new_reports: Sequence[PastReport]) -> None:
        """Take in what another `bw.Tuner` has recorded of a trial. Nothing is written for this.

        New trials must come in order. A new attempt has begun from the trial's first step.
        """
        if record.id == len(self.trials):
            trial = TrialState.from_record(record, self.outbox)
            self._register(trial, self.config_key(trial))
            self.steps_done += trial.furthest_step - trial.first_step
        trial = self.trials[record.id]
        old_status = trial.status
        if len(record.attempts) > len(trial.attempts):
            self.histories.clear(trial.id)
        self.steps_done += record.furthest_step - trial.furthest_step
        trial.copy_from(record)
        self.histories.follow(trial, new_reports)
        self.lines.put_in_recorded_line(trial)
        self._index_anew(trial, old_status)

    def new_feed(self) -> ChangeFeed[TrialState]:
        """Returns a feed of the changed trials, for a part of the core with its own index."""
        return ChangeFeed(self.outbox.changes, self.trials)

    # The run as a whole.

    def set_time(self, now: float, seconds: float) -> None:
        self.now = now
        self.seconds = seconds

    def note_pause_called_off(self, trial: TrialState) -> None:
        trial.set_could_not_pause(True)
        self.has_incomplete_state = True

    def end_run(self, ending: Ending) -> None:
        """Begin to wind the run down, unless it is ending already for as strong a reason."""
        if self.ending is None or ending.outranks(self.ending):
            self.ending = ending
            self.outbox.log_decision(None, "end", ending.reason)

    @property
    def halt_reason(self) -> str:
        """Why a trial that could go on is not allowed to."""
        if self.ending is not None:
            return self.ending.reason
        return steps_spent(self.settings.total_steps).text

    # Facts about one trial.

    def config(self, trial: TrialRecord) -> dict[str, Any]:
        config: dict[str, Any] = self.settings.space.codec.loads(trial.config)
        return config

    def config_key(self, trial: TrialRecord) -> str:
        """Returns the key of the trial's configuration, without what `bw.suggest` has added."""
        config = self.config(trial)
        for suggested in trial.suggested:
            del config[suggested.name]
        return self.settings.space.codec.key(config)

    def need(self, trial: TrialRecord) -> Resources:
        """Returns what each of the trial's workers needs."""
        resources = self.settings.resources
        return resources(self.config(trial)) if callable(resources) else resources

    def loss(self, trial: TrialRecord) -> float:
        return self.settings.goal.loss(trial.scores)

    def last_step(self, end_of_loop: int | None) -> int | None:
        """Returns the end of a `bw.steps` loop or the run's `max_steps`, whichever comes first."""
        cap = self.settings.max_steps
        if end_of_loop and cap:
            return min(end_of_loop, cap)
        return end_of_loop or cap

    def interval(self, end_of_loop: int | None) -> int | None:
        """Returns the steps of a population's round, for a `bw.steps` loop with the given end."""
        settings = self.settings
        length = self.last_step(end_of_loop)
        if not (isinstance(settings.interval, Default) and settings.population and length):
            return settings.interval
        return fit_interval(length, settings.total_steps / settings.population, settings.seconds)

    def loop_is_over(self, trial: TrialRecord) -> bool:
        """Returns True if the trial has no step left, but may run the code after its loop."""
        return trial.furthest_step >= (self.last_step(trial.max_steps) or math.inf)

    # New trials, and changes of status.

    def add(self, record: TrialRecord, config_key: str) -> TrialState:
        """Add a new trial at the end of the queue."""
        trial = TrialState.from_record(record, self.outbox)
        self._register(trial, config_key)
        self.enqueue(trial)
        self._index(trial)
        return trial

    def _register(self, trial: TrialState, config_key: str) -> None:
        assert trial.id == len(self.trials)
        self.trials.append(trial)
        self.histories.begin_next()
        self.counts[trial.status] += 1
        if trial.repeat_of is None:
            self.seen_configs.add(trial.id, config_key, trial.suggested)
            if trial.hand_picked is None:
                self.configurations += 1
        if trial.hand_picked is not None:
            self.hand_picked.append(trial)
        if self.settings.population:
            self.members[trial.id] = trial
            if trial.replaces is not None:
                self.members.pop(trial.replaces, None)
                self.trials[trial.replaces].touch()
        if trial.offer:
            self.donors[trial.id] = trial
        self.scoreboard.add(trial)

    def set_status(self, trial: TrialState, status: Status, reason: Reason | None = None) -> None:
        old_status = trial.status
        trial.set_status(status, reason)
        self._index_anew(trial, old_status)

    def _index_anew(self, trial: TrialState, old_status: Status) -> None:
        self.counts[old_status] -= 1
        self.counts[trial.status] += 1
        self._index(trial, had_finished=old_status in FINISHED)

    def _index(self, trial: TrialState, *, had_finished: bool = False) -> None:
        """Enter the trial in the indexes that go with its status."""
        self.rankings.note_status(trial, had_finished=had_finished)
        self.lines.note_status(trial)
        if trial.status in FINISHED:
            self.seen_configs.finish(trial.id)

    def reopen(self, trial: TrialState, reason: str) -> None:
        """Queue a finished trial again. The steps after its last checkpoint count as not done."""
        start = trial.restart_point
        step = start.step if start else trial.first_step
        self.steps_done -= trial.furthest_step - step
        trial.reopen(step)
        self.enqueue(trial)
        self.set_status(trial, "pending", Reason(reason))
        self.outbox.log_decision(trial, "reopen", reason)

    def set_offer(self, trial: TrialState, offer: Offer | None) -> None:
        trial.set_offer(offer)
        if offer is None:
            del self.donors[trial.id]
        else:
            self.donors[trial.id] = trial

    # The lines in which trials wait for their turn.

    def enqueue(self, trial: TrialState) -> None:
        """Put the trial last among the trials that wait for a slot."""
        was_at_rest = trial.turn is None and bool(trial.attempts)
        self.lines.put_last(trial, self.queue)
        if was_at_rest:
            self.rankings.note_terms(trial)

    def put_last_among_allocated(self, trial: TrialState) -> None:
        """Call this when the trial gets a slot, or has used its turn in an ordered run."""
        self.lines.put_last(trial, self.allocated)

    def free_slot(self, preferred: int = 0, skip: int = 0) -> int:
        return self.lines.free_slot(preferred, skip)

    # Steps and scores.

    def note_revision(self, trial: TrialState, adds_work: bool) -> None:
        """Call this before a report, a checkpoint or the end of an attempt is recorded.

        An attempt that adds nothing, as one with a typo, leaves a trial's earlier work as it was.
        """
        if trial.revisions == (self.revision,):
            return
        has_inherited_steps = trial.parent is not None and trial.first_step > 0
        has_own_steps = trial.step > trial.first_step or bool(self.curves[trial.id].steps)
        if not (has_inherited_steps or has_own_steps or trial.latest):
            trial.set_revisions((self.revision,))
        elif adds_work and self.revision not in trial.revisions:
            trial.set_revisions((*trial.revisions, self.revision))

    def note_end_of_loop(self, trial: TrialState, max_steps: int) -> None:
        trial.set_max_steps(max_steps)
        self.max_steps = max(self.max_steps or 0, max_steps)

    def add_step(self, trial: TrialState, step: int, metrics: dict[str, Scalar]) -> bool:
        """Take in a report. Returns True if the report gives the step a score."""
        if step > trial.furthest_step:
            self.steps_done += step - trial.furthest_step
        return self.histories.add_step(trial, step, metrics)

    def add_known_score(self, trial: TrialState, metrics: dict[str, Scalar]) -> None:
        """Take in a result from elsewhere. It counts as a returned score, and costs no step."""
        trial.set_returned(True)
        self.add_step(trial, 1, metrics)
        self.steps_done -= 1

    def withdraw_closing_report(self, trial: TrialState) -> None:
        self.histories.withdraw_closing_report(trial)
