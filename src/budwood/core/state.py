"""The state of a run: its trials, and the indexes over them."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from typing import Any

from budwood.core.ending import Ending
from budwood.core.interval import Default, fit_interval
from budwood.core.outbox import Outbox
from budwood.core.ranking.curves import Curve, Ranking, StepRankings, pareto_ranking
from budwood.core.ranking.scoreboard import Scoreboard
from budwood.core.ranking.seen_configs import SeenConfigs
from budwood.core.settings import RunSettings
from budwood.core.trials.pause_cost import PauseCost
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.causes import Cause, Reason, steps_spent
from budwood.protocol.commands import Supersede, SupersedeLastReport
from budwood.protocol.records import (
    FINISHED,
    MOVES,
    Offer,
    Resources,
    Scalar,
    Scores,
    Status,
    TrialRecord,
)

PastReport = tuple[int, int, dict[str, Scalar]]
"""A report as the record has it: a trial's id, a step, and the metrics."""


class RunState:
    """The trials of a run, with indexes that keep each decision quick however many there are.

    Every change of a trial's status, score, offer or place in line passes through this class, so
    that the indexes stay true. A trial that has not finished is in exactly one of `paused`,
    `queue` and `allocated`.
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
        self.curves: list[Curve] = []
        """Each trial's scores over its steps."""
        self.metrics: list[dict[str, Scalar]] = []
        """Each trial's newest value of every metric."""
        is_open_ended = not settings.space and settings.has_budget
        self.seen_configs = SeenConfigs(settings.space, open_ended=is_open_ended)
        self.counts = dict.fromkeys(MOVES, 0)
        """The number of trials that have each status."""
        self.steps_done = 0
        self.configurations = 0
        """How many configurations the searcher has given."""
        self.max_steps: int | None = None
        """The length of the longest `bw.steps` loop so far."""

        goal = settings.goal
        self.ranking = Ranking(goal)
        """The trials that have not failed, by their own scores, even if those are partial."""
        self.finished = Ranking(goal)
        """The completed and stopped trials. A partial score counts as no score here."""
        self.pareto = pareto_ranking(goal) if goal.has_front else None
        """The trials of `ranking` by all the objectives, if there are several."""
        self.finished_pareto = pareto_ranking(goal) if goal.has_front else None
        """The trials of `finished` by all the objectives, if there are several."""
        plain = self.ranking if self.pareto is None else self.pareto
        self.scoreboard = Scoreboard(goal, self.trials, self.curves, plain)
        self.by_step = StepRankings(goal, self.curves, self.scoreboard.repeat_ids)
        self.scoreless: list[int] = []
        """The sorted ids of the trials that failed, or ended without a score that they needed."""
        self.failed: list[int] = []
        """The sorted ids of the trials that failed."""

        self.paused: dict[int, TrialState] = {}
        """The trials that only a scheduler can resume."""
        self.queue: dict[int, TrialState] = {}
        """The trials that are due to run and wait for a slot, in turn."""
        self.allocated: dict[int, TrialState] = {}
        """The trials that hold a slot, in turn."""
        self.members: dict[int, TrialState] = {}
        """If the run has a population: the trials that no other trial has replaced."""
        self.donors: dict[int, TrialState] = {}
        """The trials that have an offer."""
        self._last_turn = 0
        self._before_closing_report: dict[int, list[PastReport]] = {}
        """The other reports of the last step, for each loaded trial that has a *closing report*.
        That is the report of the code after a trial's loop, such as the score that it returned."""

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
        self._load_curves(reports)
        for trial in trials:
            self._index(trial)
        # No trial holds resources under a new driver. Those that had a slot go first in the queue.
        due = [trial for trial in trials if trial.turn is not None]
        for trial in sorted(due, key=lambda trial: (not trial.has_slot, trial.turn)):
            self.queue[trial.id] = trial
            self._last_turn = max(self._last_turn, trial.turn or 0)
        if self.settings.code_changed:
            self.seen_configs.note_code_change()

    def _load_curves(self, reports: Iterable[PastReport]) -> None:
        """Rebuild the curves, and note which trials end with a closing report."""
        of_last_step: dict[int, list[PastReport]] = {}
        for report in reports:
            trial_id, step, _ = report
            if step < self.trials[trial_id].step:
                self._extend_curve(*report)
            else:
                of_last_step.setdefault(trial_id, []).append(report)
        for trial_id, (*others, last) in of_last_step.items():
            trial = self.trials[trial_id]
            for report in others:
                self._extend_curve(*report)
            self._extend_curve(*last, is_returned=trial.returned)
            if trial.returned or (others and self._is_mean_of_a_loop_cut_short(trial)):
                self._before_closing_report[trial_id] = others

    def _is_mean_of_a_loop_cut_short(self, trial: TrialRecord) -> bool:
        """Returns True if the score is a mean, and `max_steps` has cut a `bw.steps` loop short.

        A second report of such a trial's last step is a closing report, even if it has no score.
        """
        if self.settings.goal.score != "mean" or trial.max_steps is None:
            return False
        return trial.cause is Cause.REACHED_MAX_STEPS or trial.step == trial.reopened_at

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
            self.curves[trial.id].roll_back(0)
            self.metrics[trial.id].clear()
        self.steps_done += record.furthest_step - trial.furthest_step
        trial.copy_from(record)
        for report in new_reports:
            self._extend_curve(*report, is_returned=trial.returned and report is new_reports[-1])
        self.by_step.refresh(trial.id)
        self.scoreboard.note_progress(trial)
        self.put_in_recorded_line(trial)
        self._index_anew(trial, old_status)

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
        self.curves.append(Curve())
        self.metrics.append({})
        self.counts[trial.status] += 1
        if trial.repeat_of is None:
            self.seen_configs.add(trial.id, config_key, trial.suggested)
            if trial.hand_picked is None:
                self.configurations += 1
        if self.settings.population:
            self.members[trial.id] = trial
            if trial.replaces is not None:
                self.members.pop(trial.replaces, None)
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
        if old_status in FINISHED:
            _remove_from_sorted(self.scoreless, trial.id)
            _remove_from_sorted(self.failed, trial.id)
            self._rank_among_finished(trial, None)
        self._index(trial)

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

    def _index(self, trial: TrialState) -> None:
        """Enter the trial in the indexes that go with its status."""
        self._rank(trial)
        if self.scoreboard.note_status(trial):
            self._follow_new_terms()
        self.paused.pop(trial.id, None)
        if trial.status == "paused" and trial.turn is None:
            self.paused[trial.id] = trial
        elif trial.status == "failed":
            self.seen_configs.finish(trial.id)
            insort(self.scoreless, trial.id)
            insort(self.failed, trial.id)
        elif trial.status in FINISHED:
            self.seen_configs.finish(trial.id)
            if trial.needs_score and trial.scores is None:
                insort(self.scoreless, trial.id)
            self._rank_among_finished(trial, self._scores_once_finished(trial))

    def _scores_once_finished(self, trial: TrialState) -> Scores:
        if trial.scores is None or self.scoreboard.terms.is_partial(trial):
            return (math.inf,)
        return trial.scores

    def _follow_new_terms(self) -> None:
        for trial_id in list(self.finished.losses):
            trial = self.trials[trial_id]
            self._rank_among_finished(trial, self._scores_once_finished(trial))

    def _rank(self, trial: TrialState) -> None:
        scores = None if trial.status == "failed" else trial.scores
        self.ranking.set(trial.id, scores)
        if self.pareto is not None:
            self.pareto.set(trial.id, scores)

    def _rank_among_finished(self, trial: TrialState, scores: Scores | None) -> None:
        self.finished.set(trial.id, scores)
        if self.finished_pareto is not None:
            self.finished_pareto.set(trial.id, scores)

    # The lines in which trials wait for their turn.

    def enqueue(self, trial: TrialState) -> None:
        """Put the trial last among the trials that wait for a slot."""
        was_at_rest = trial.turn is None and bool(trial.attempts)
        self._move_to_line(trial, self.queue)
        if was_at_rest and self.scoreboard.note_status(trial, has_left_its_rest=True):
            self._follow_new_terms()

    def put_last_among_allocated(self, trial: TrialState) -> None:
        """Call this when the trial gets a slot, or has used its turn in an ordered run."""
        self._move_to_line(trial, self.allocated)

    def take_out_of_line(self, trial: TrialState) -> None:
        """Note that the trial is not due to run any more."""
        self._move_to_line(trial, None)

    def put_in_recorded_line(self, trial: TrialState) -> None:
        """Put the trial where its record has it. Only a `bw.Tuner`'s trials outlive a process."""
        line = self.allocated if trial.has_slot else self.queue
        for other_line in (self.queue, self.allocated):
            if other_line is not line or trial.turn is None:
                other_line.pop(trial.id, None)
        if trial.turn is not None:
            line[trial.id] = trial
            self._last_turn = max(self._last_turn, trial.turn)

    def _move_to_line(self, trial: TrialState, line: dict[int, TrialState] | None) -> None:
        for old_line in (self.paused, self.queue, self.allocated):
            old_line.pop(trial.id, None)
        self._last_turn += 1
        if line is None:
            trial.set_turn(None, has_slot=False)
        else:
            trial.set_turn(self._last_turn, has_slot=line is self.allocated)
            line[trial.id] = trial

    def free_slot(self, preferred: int = 0, skip: int = 0) -> int:
        """Returns `preferred` if it is free, or else the lowest free slot after `skip` others."""
        taken = {trial.slot for trial in self.allocated.values()}
        if preferred not in taken and not skip:
            return preferred
        free = [slot for slot in range(len(taken) + skip + 1) if slot not in taken]
        return free[skip]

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
        trial.advance_to(step)
        scored = self._extend_curve(trial.id, step, metrics, is_returned=trial.returned)
        goal = self.settings.goal
        if goal.score == "mean" and not goal.is_plain:
            # A report of any one metric changes its mean, and may give earlier steps their scores.
            self.by_step.refresh(trial.id)
            self._rescore(trial)
            return scored
        if not scored:
            self.scoreboard.note_progress(trial)
            return False
        scored_steps = self.curves[trial.id].steps
        previous_step = scored_steps[-2] if len(scored_steps) > 1 else -1
        self.by_step.refresh(trial.id, previous_step, step)
        self._rescore(trial)
        return True

    def add_known_score(self, trial: TrialState, metrics: dict[str, Scalar]) -> None:
        """Take in a result from elsewhere. It counts as a returned score, and costs no step."""
        trial.set_returned(True)
        self.add_step(trial, 1, metrics)
        self.steps_done -= 1

    def _extend_curve(
        self, trial_id: int, step: int, metrics: dict[str, Scalar], is_returned: bool = False
    ) -> bool:
        self.metrics[trial_id].update(metrics)
        return self.curves[trial_id].extend(self.settings.goal, step, metrics, is_returned)

    def roll_back(
        self, trial: TrialState, step: int | None, before_attempt: int | None = None
    ) -> None:
        """Forget what the trial reported after `step`, or with None all that it reported."""
        if step == trial.step and trial.id in self._before_closing_report:
            return  # The trial has reported nothing since it was reopened.
        self._before_closing_report.pop(trial.id, None)
        from_step = 0 if step is None else step + 1
        trial.roll_back_to(step)
        self.outbox.emit(Supersede(trial.id, from_step, before_attempt=before_attempt))
        self.curves[trial.id].roll_back(from_step)
        self.by_step.refresh(trial.id)
        self._rescore(trial)

    def forget_reports(self, trial: TrialState) -> None:
        """Let the trial begin again with no trace of its earlier attempts' metrics."""
        self.roll_back(trial, None)
        self.metrics[trial.id].clear()

    def withdraw_closing_report(self, trial: TrialState) -> None:
        """Take back the closing report of a reopened trial. Call this before any new report.

        Otherwise the score that the function had returned would be taken for that of a step. Until
        then the trial keeps that score, as it may fail to get any further.
        """
        other_reports = self._before_closing_report.pop(trial.id, None)
        if other_reports is None:
            return
        trial.set_returned(False)
        self.outbox.emit(SupersedeLastReport(trial.id))
        self.curves[trial.id].roll_back(trial.step)
        for report in other_reports:
            self._extend_curve(*report)
        self.by_step.refresh(trial.id)
        self._rescore(trial)

    def _rescore(self, trial: TrialState) -> None:
        """Give the trial the scores of the step that counts, after a change of its curve."""
        curve = self.curves[trial.id]
        goal = self.settings.goal
        index = curve.best if goal.score == "best" and not trial.returned else -1
        scores: Scores | None = None
        if goal.score == "mean" and not trial.returned:
            scores = curve.scores_by(goal)
        elif curve.steps and curve.losses[index] < math.inf:
            scores = curve.scores[index]
        step = 0 if scores is None else curve.steps[index]
        if goal.score == "mean":
            trial.set_measurements(len(curve.reported.steps))
        self.scoreboard.note_progress(trial)
        if scores != trial.scores:
            trial.set_score(scores, step)
            self._rank(trial)
        elif step != trial.score_step:
            trial.set_score(scores, step)


def _remove_from_sorted(ids: list[int], trial_id: int) -> None:
    index = bisect_left(ids, trial_id)
    if index < len(ids) and ids[index] == trial_id:
        del ids[index]
