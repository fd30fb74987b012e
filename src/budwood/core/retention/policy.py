"""Which checkpoints are worth writing and keeping.

With k = `keep_checkpoints`, a run holds at most: three for each running or failed trial, two for
each paused one, and two for each of the k best finished trials. To these come the Pareto front's,
the offers, the versions that a parameter server is to keep, a parent's checkpoint for as long as
its child has none of its own, and a skipped checkpoint until its trial has got as far again.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

from budwood.core.retention.donors import Donors
from budwood.core.state import RunState
from budwood.protocol.commands import Discard
from budwood.protocol.records import FINISHED, CheckpointRecord, Offer, Position, TrialRecord


class Retention:
    def __init__(self, state: RunState) -> None:
        self._state = state
        self._keep = state.plan.keep_checkpoints
        self.offers = Donors(state)
        self._holders: dict[int, TrialRecord] = {}
        self._references: Counter[str] = Counter()
        self._swept_at, self._swept_offers = math.inf, dict[int, Offer | None]()
        for trial in state.trials:
            self.hold_origin(trial)
            self._hold(trial, *trial.own_checkpoints)

    def hold_origin(self, trial: TrialRecord) -> None:
        if trial.parent is not None and trial.origin is not None:
            self._hold(trial, trial.origin)

    def _hold(self, trial: TrialRecord, *checkpoints: CheckpointRecord) -> None:
        for checkpoint in checkpoints:
            self._references[checkpoint.id] += 1
            self._holders[trial.id] = trial

    def _let_go(self, trial: TrialRecord, checkpoint: CheckpointRecord) -> None:
        self._state.touch(trial)
        self._references[checkpoint.id] -= 1
        if not self._references[checkpoint.id]:
            del self._references[checkpoint.id]
            self._state.emit(Discard(checkpoint.id))

    def drop_origin(self, trial: TrialRecord) -> None:
        if trial.parent is not None and trial.origin is not None:
            origin, trial.origin = trial.origin, None
            self._let_go(trial, origin)

    def _cutoff(self) -> float:
        """The loss to beat for a place among the best.

        Only finished trials count: one that may still fail or be rolled back cannot be relied on
        to hold the best checkpoint.
        """
        entries = self._state.finished.entries
        return entries[self._keep - 1][0] if len(entries) >= self._keep else math.inf

    def save_threshold(self, trial: TrialRecord) -> float:
        """The trial's next step must be saved if its loss is below this."""
        # Ties go to the lower id, so an equal loss may still take the place.
        any_may_count = trial.offers or self._state.plan.goal.has_front
        cutoff = math.inf if any_may_count else math.nextafter(self._cutoff(), math.inf)
        own = self._state.ranking.losses.get(trial.id, math.inf)
        return own if own < cutoff and self._state.plan.goal.score == "best" else cutoff

    def in_contention(self, trial: TrialRecord) -> bool:
        return trial.offers or self._state.loss(trial) <= self._cutoff() or self._on_front(trial)

    def _on_front(self, trial: TrialRecord) -> bool:
        finished, scores = self._state.finished_pareto, trial.scores
        if finished is None or scores is None:
            return False
        return not finished.is_dominated(trial.id, scores)

    def add(self, trial: TrialRecord, checkpoint: CheckpointRecord) -> None:
        others = [c for c in trial.checkpoints if c.committed]
        if checkpoint.committed:
            others = [c for c in others if c.position != checkpoint.position]
            trial.restarts = 0
        trial.checkpoints += (checkpoint,)
        self._hold(trial, checkpoint)
        self._state.touch(trial)
        self.keep_only(trial, [*others, checkpoint])
        trial.checkpoints = tuple(sorted(trial.checkpoints, key=lambda c: c.position))
        self._trim(trial)

    def drop_pending(self, trial: TrialRecord) -> None:
        if trial.checkpoints:
            self.keep_only(trial, [c for c in trial.checkpoints if c.committed])

    def pin(self, trial: TrialRecord, checkpoint: CheckpointRecord) -> Callable[[], None]:
        """Keep one of the run's checkpoints until the function that is returned is called."""
        self._references[checkpoint.id] += 1
        return lambda: self._let_go(trial, checkpoint)

    def skip_later_than(self, trial: TrialRecord, start: CheckpointRecord | None) -> None:
        """The trial goes back to `start`. Its later checkpoints stay until they are replaced."""
        self.drop_pending(trial)
        earlier = tuple(c for c in trial.checkpoints if start and c.position <= start.position)
        trial.skipped += trial.checkpoints[len(earlier) :]
        trial.checkpoints = earlier
        self._state.touch(trial)
        if trial.offered is None:
            self.offers.withdraw(trial)

    def drop_damaged(self, trial: TrialRecord, start: CheckpointRecord | None) -> None:
        """`start` is the trial's own checkpoint that was damaged. With None it was the parent's."""
        owner, damaged = trial, start
        if damaged is None and trial.parent is not None:
            owner, damaged = self._state.trials[trial.parent], trial.origin
            self.drop_origin(trial)
        if owner is trial or owner.status in FINISHED:
            owner.may_lack_checkpoint = True
            self._state.touch(owner)
            self.keep_only(owner, [c for c in owner.checkpoints if c != damaged])
        elif owner.offered == damaged:  # If it is to go on from there, it finds out for itself.
            self.offers.withdraw(owner)

    def sweep(self) -> None:
        """Apply the rules to every trial: one that has ended may have pushed another out."""
        if self._state.donors:
            self.offers.thin_out()
        if (cutoff := self._cutoff()) != self._swept_at:
            self._swept_at, self._swept_offers = cutoff, {}
        # A running trial is trimmed at each save. In between, only the cutoff and its offer matter.
        seen = self._swept_offers
        for trial in list(self._holders.values()):
            if trial.status != "running":
                self._trim(trial)
                seen.pop(trial.id, None)
            elif trial.id not in seen or seen[trial.id] != trial.offer:
                self._trim(trial)
                seen[trial.id] = trial.offer

    def keep_only(self, trial: TrialRecord, wanted: list[CheckpointRecord]) -> None:
        if len(wanted) == len(trial.checkpoints):
            return
        for checkpoint in trial.checkpoints:
            if checkpoint not in wanted:
                self._let_go(trial, checkpoint)
        trial.checkpoints = tuple(wanted)
        if trial.offered is None:
            self.offers.withdraw(trial)

    def settled(self, trial: TrialRecord) -> None:
        """The trial has finished or paused."""
        if trial.named_checkpoints:
            self._holders[trial.id] = trial
        self.offers.settled(trial)
        self.sweep()

    def _trim(self, trial: TrialRecord) -> None:
        if trial.pending:
            return  # If that one is never finished, the others are needed as they are.
        wanted = self._wanted(trial)
        if self._state.plan.keep_versions and trial.latest in wanted:
            every, count = self._state.plan.keep_versions
            wanted += [c for v, c in trial.by_version.items() if v and v % every == 0][-count:]
        wanted.append(trial.offered)
        self.keep_only(trial, [c for c in trial.checkpoints if c in wanted])
        if trial.skipped:
            self._drop_replaced(trial)
        has_whole_step = trial.resumable and any(not c.position.call for c in trial.checkpoints)
        if has_whole_step or not self._may_run_again(trial):
            self.drop_origin(trial)
        holds_any = trial.own_checkpoints or (trial.origin and trial.parent is not None)
        if not holds_any or trial.status == "failed":  # What a failed trial keeps never changes.
            self._holders.pop(trial.id, None)

    def _may_run_again(self, trial: TrialRecord) -> bool:
        if trial.status == "failed":
            return not self._state.plan.population or trial.id in self._state.members
        return trial.status not in FINISHED

    def _wanted(self, trial: TrialRecord) -> list[CheckpointRecord | None]:
        state = self._state
        best = _for_the_best_step(trial)
        if trial.status == "failed":  # An error of the function must not cost its work.
            return [trial.latest, _spare(trial), best]
        leaders = [trial_id for _, trial_id in state.finished.entries[: self._keep]]
        is_member = trial.id in state.members
        if state.plan.population and not is_member:
            return [best] if trial.id in leaders[:1] else []
        if trial.status in FINISHED:
            wanted = [trial.latest, best] if trial.id in leaders else []
            wanted.append(trial.latest if is_member else None)  # max_steps may be raised.
            wanted.append(best if self._on_front(trial) else None)
            return wanted
        # In case the latest is of no use, a trial that is due to run also keeps an earlier one.
        needs_spare = trial.turn is not None and not (is_member and trial.offer)
        return [
            trial.latest,
            _spare(trial) if needs_spare else None,
            best if self.in_contention(trial) else None,
        ]

    def _drop_replaced(self, trial: TrialRecord) -> None:
        latest = trial.latest
        is_over = trial.status in ("completed", "stopped")
        for checkpoint in trial.skipped:
            if is_over or (latest is not None and latest.position >= checkpoint.position):
                trial.skipped = tuple(c for c in trial.skipped if c is not checkpoint)
                self._let_go(trial, checkpoint)

    def least_promising(self) -> TrialRecord | None:
        """The paused trial to give up, if there are too many: the one most others beat."""
        state = self._state
        if len(state.paused) <= state.plan.max_paused:
            return None

        def hopelessness(trial: TrialRecord) -> tuple[float, int, int]:
            steps = state.curves[trial.id].steps
            ranking = state.by_step.at(steps[-1] if steps else trial.step)
            return ranking.place(trial.id) / max(len(ranking), 1), -trial.step, trial.id

        return max(state.paused.values(), key=hopelessness)


def _spare(trial: TrialRecord) -> CheckpointRecord | None:
    """A checkpoint before the latest. One from a step's end needs no step to be entered midway."""
    earlier = trial.checkpoints[:-1]
    return max(earlier, key=lambda c: (not c.position.call, c.position), default=None)


def _for_the_best_step(trial: TrialRecord) -> CheckpointRecord | None:
    """The checkpoint of the step that gave the score, or else the one to retrain that step from."""
    if trial.scores is None:
        return None
    if trial.at_score is None and trial.may_lack_checkpoint:
        return trial.checkpoint_before(Position(trial.score_step))
    return trial.at_score
