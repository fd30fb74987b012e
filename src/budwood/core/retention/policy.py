"""Which checkpoints are worth writing and keeping.

A run holds at most three checkpoints for each running or failed trial, two for each paused trial,
and two for each of the `keep_checkpoints` best finished trials. Beyond those it keeps:

- the checkpoints of the Pareto front, and the offers;
- with repeats, that of the best trial of each configuration that is or may be among the best;
- the checkpoint that retraining has made for a winner;
- the versions that a parameter server is to keep;
- a parent's checkpoint, for as long as its child has none of its own;
- a skipped checkpoint, until its trial has got as far again.
"""

from __future__ import annotations

import math
from collections import Counter

from msgspec.structs import replace

from budwood.core.interval import Default
from budwood.core.retention.donors import Donors
from budwood.core.retention.merit import Merit
from budwood.core.state import RunState
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.commands import Discard
from budwood.protocol.records import FINISHED, CheckpointRecord, Offer, Position


class Retention:
    """Counts the references to each checkpoint, and has it removed when none is left."""

    def __init__(self, state: RunState) -> None:
        self._state = state
        self._settings = state.settings
        self._donors = Donors(state)
        self._merit = Merit(state)
        self._feed = state.new_feed()
        self._references: Counter[str] = Counter()
        """The number of trials and groups that need each checkpoint, by its id."""
        self._holders: dict[int, TrialState] = {}
        """The trials that may yet give up a checkpoint. A sweep looks at no others."""
        self._offers_at_last_trim: dict[int, Offer] = {}
        for trial in state.trials:
            self.hold_origin(trial)
            for checkpoint in trial.own_checkpoints:
                self._hold(trial, checkpoint)

    # What is worth writing.

    def save_threshold(self, trial: TrialState) -> float:
        """Returns the loss below which the trial's next step must be saved."""
        goal = self._settings.goal
        # No single step tells how good a mean will be, be it the mean of steps or of repeats.
        is_part_of_a_mean = goal.score == "mean" or trial.confirms or self._settings.repeats > 1
        if trial.offers or goal.has_front or is_part_of_a_mean:
            threshold = math.inf
        else:
            # Ties go to the lower id, so a loss that equals the cutoff may still take the place.
            threshold = math.nextafter(self._merit.cutoff(), math.inf)
        if goal.score == "best":
            return min(threshold, self._state.ranking.losses.get(trial.id, math.inf))
        return threshold

    def next_offer_from(self, trial: TrialState) -> float:
        """Returns the step from which a population member is to save and offer its next score."""
        # Only the member's own length counts, which comes with its first report. What other trials
        # report meanwhile would change the answer after the worker has been told it.
        interval = self._state.interval(trial.max_steps)
        awaits_length = (
            isinstance(self._settings.interval, Default) and trial.step == trial.first_step
        )
        if interval is None or awaits_length:
            return math.inf
        scored_steps = self._state.curves[trial.id].steps
        last_step = scored_steps[-1] if scored_steps else trial.first_step
        return (last_step // interval + 1) * interval

    def is_in_contention(self, trial: TrialState) -> bool:
        """Returns True if the trial's best checkpoint would be kept, were the trial to end now."""
        if trial.offers or self._state.loss(trial) <= self._merit.cutoff():
            return True
        return self._merit.may_win_otherwise(trial)

    # References.

    def hold_origin(self, trial: TrialState) -> None:
        """Keep the parent's checkpoint for the trial. That of `start_from` is always kept."""
        if trial.parent is not None and trial.origin is not None:
            self._hold(trial, trial.origin)

    def drop_origin(self, trial: TrialState) -> None:
        if trial.parent is not None and trial.origin is not None:
            self.release(trial.origin)
            trial.set_origin(None)

    def pin(self, checkpoint: CheckpointRecord) -> None:
        """Keep one of the run's checkpoints until a call of `release`, whatever its trial does."""
        self._references[checkpoint.id] += 1

    def release(self, checkpoint: CheckpointRecord) -> None:
        self._references[checkpoint.id] -= 1
        if not self._references[checkpoint.id]:
            del self._references[checkpoint.id]
            self._state.outbox.emit(Discard(checkpoint.id))

    def _hold(self, trial: TrialState, checkpoint: CheckpointRecord) -> None:
        self.pin(checkpoint)
        self._holders[trial.id] = trial

    def _drop(self, trial: TrialState, unwanted: list[CheckpointRecord]) -> None:
        """Take these of the trial's own checkpoints away from it."""
        if unwanted:
            for checkpoint in unwanted:
                self.release(checkpoint)
            trial.remove_checkpoints(unwanted)

    # What happens to a trial's checkpoints.

    def add(self, trial: TrialState, checkpoint: CheckpointRecord) -> None:
        """Add a checkpoint. It replaces a pending one, and if committed, any at its position."""
        replaced = [
            old
            for old in trial.checkpoints
            if not old.committed or (checkpoint.committed and old.position == checkpoint.position)
        ]
        for old in replaced:
            # The worker gives a caveat with the step's report, and not again with the files.
            if old.id == checkpoint.id and old.caveat is not None:
                checkpoint = replace(checkpoint, caveat=old.caveat)
        # A pending checkpoint has the same id when it is committed, and must not be removed.
        self._hold(trial, checkpoint)
        self._drop(trial, replaced)
        trial.add_checkpoint(checkpoint)
        if checkpoint.committed:
            trial.forget_restarts()
        self._trim(trial)

    def drop_pending(self, trial: TrialState) -> None:
        """Give up the checkpoint that the trial's worker did not finish, if there is one."""
        if (pending := trial.pending) is not None:
            self._drop(trial, [pending])

    def skip_later_than(self, trial: TrialState, start: CheckpointRecord | None) -> None:
        """The trial goes back to `start`. Its later checkpoints stay until they are replaced."""
        self.drop_pending(trial)
        trial.skip_checkpoints_after(start)
        self._donors.withdraw_if_checkpoint_is_gone(trial)

    def drop_damaged(self, trial: TrialState, start: CheckpointRecord | None) -> None:
        """`start` is the trial's own checkpoint that was damaged. With None it was the parent's."""
        if start is not None or trial.parent is None:
            self._drop_own_damaged(trial, start)
            return
        parent = self._state.trials[trial.parent]
        damaged = trial.origin
        self.drop_origin(trial)
        if parent.status in FINISHED:
            self._drop_own_damaged(parent, damaged)
        elif parent.offered == damaged:
            # If the parent is to go on from that checkpoint, it finds the damage for itself.
            self._donors.withdraw(parent)

    def _drop_own_damaged(self, trial: TrialState, damaged: CheckpointRecord | None) -> None:
        trial.note_missing_checkpoint()
        self._drop(trial, [each for each in trial.checkpoints if each == damaged])
        self._donors.withdraw_if_checkpoint_is_gone(trial)

    def offer_current_state(self, member: TrialState) -> None:
        """Let other trials start from a population member as it is now."""
        self._donors.offer_current_state(member)
        self.sweep()

    def trial_settled(self, trial: TrialState) -> None:
        """Call this when the trial has finished or paused."""
        if trial.named_checkpoints:
            self._holders[trial.id] = trial
        self._donors.trial_settled(trial)
        self.sweep()

    # What is worth keeping.

    def keep_for_winners(self, trial_ids: set[int]) -> None:
        """Keep the best checkpoints of these trials, until a later call names other winners."""
        self._merit.set_winners(trial_ids)
        self.sweep()

    def sweep(self) -> None:
        """Apply the rules to the trials that have changed, and to any that those push out."""
        if not self._holders:
            return
        if self._state.donors:
            self._donors.thin_out()
        changed = self._feed.take()
        ids = self._merit.take_overtaken(changed, self._holders)
        for trial in changed:
            # A running trial is trimmed at each save. In between, only its offer matters.
            if trial.status != "running" or trial.offer != self._offers_at_last_trim.get(trial.id):
                ids.add(trial.id)
        for trial_id in sorted(ids):
            if trial_id in self._holders:
                self._trim(self._holders[trial_id])

    def _trim(self, trial: TrialState) -> None:
        """Drop the checkpoints that the trial has no more use for."""
        if trial.pending:
            return  # If the pending checkpoint is never finished, all the others are needed.
        if trial.offer is None:
            self._offers_at_last_trim.pop(trial.id, None)
        else:
            self._offers_at_last_trim[trial.id] = trial.offer
        wanted = self._wanted(trial)
        if self._settings.keep_versions and trial.latest in wanted:
            wanted += _versions_to_keep(trial, *self._settings.keep_versions)
        wanted.append(trial.offered)
        self._drop(trial, [each for each in trial.checkpoints if each not in wanted])
        if trial.skipped:
            self._drop(trial, _obsolete_skipped(trial))
        if trial.origin is not None and not self._needs_origin(trial):
            self.drop_origin(trial)

        holds_origin = trial.origin is not None and trial.parent is not None
        holds_any = bool(trial.own_checkpoints) or holds_origin
        if not holds_any or trial.status == "failed":  # What a failed trial keeps never changes.
            self._holders.pop(trial.id, None)

    def _wanted(self, trial: TrialState) -> list[CheckpointRecord | None]:
        """Returns the checkpoints that the trial's status and rank call for.

        An item is None if the trial has no such checkpoint.
        """
        best = _for_the_best_step(trial)
        if trial.status == "failed":  # An error of the function must not cost the trial its work.
            return [trial.latest, _spare(trial), best]

        merit = self._merit
        is_member = trial.id in self._state.members
        if self._settings.population and not is_member:
            is_best = merit.is_among_best_finished(trial, places=1) or merit.is_winner(trial)
            return [best] if is_best else []

        wanted: list[CheckpointRecord | None] = []
        if trial.status in FINISHED:
            is_among_best = merit.is_among_best_finished(trial, self._settings.keep_checkpoints)
            if is_among_best or is_member:  # A later call may raise max_steps.
                wanted.append(trial.latest)
            if is_among_best or merit.may_win_otherwise(trial):
                wanted.append(best)
            return wanted

        wanted.append(trial.latest)
        # In case the latest checkpoint is of no use, a trial that is due to run keeps an earlier
        # one too. A population member's offer serves as that.
        if trial.turn is not None and not (is_member and trial.offer):
            wanted.append(_spare(trial))
        if self.is_in_contention(trial):
            wanted.append(best)
        return wanted

    def _needs_origin(self, trial: TrialState) -> bool:
        """Returns True if the trial may run again, and has no step's end to go on from."""
        if trial.resumable and any(not each.position.call for each in trial.checkpoints):
            return False
        if trial.status == "failed":
            return not self._settings.population or trial.id in self._state.members
        return trial.status not in FINISHED


def _spare(trial: TrialState) -> CheckpointRecord | None:
    """Returns a checkpoint before the latest, and by preference one from the end of a step."""

    def preference(checkpoint: CheckpointRecord) -> tuple[bool, Position]:
        is_from_a_step_end = checkpoint.position.call == 0
        return is_from_a_step_end, checkpoint.position

    earlier = trial.checkpoints[:-1]
    return max(earlier, key=preference) if earlier else None


def _for_the_best_step(trial: TrialState) -> CheckpointRecord | None:
    """Returns the checkpoint of the step that gave the score, or one to retrain that step from."""
    if trial.scores is None:
        return None
    checkpoint = trial.at_score
    if checkpoint is None and trial.may_lack_checkpoint:
        return trial.checkpoint_before(Position(trial.score_step))
    return checkpoint


def _versions_to_keep(trial: TrialState, every: int, count: int) -> list[CheckpointRecord]:
    """Returns the checkpoints of the last `count` versions that are multiples of `every`."""
    multiples = [
        checkpoint
        for version, checkpoint in trial.by_version.items()
        if version > 0 and version % every == 0
    ]
    return multiples[-count:]


def _obsolete_skipped(trial: TrialState) -> list[CheckpointRecord]:
    """Returns the skipped checkpoints that the trial has caught up with, or will never reach."""
    if trial.status in ("completed", "stopped"):
        return list(trial.skipped)
    latest = trial.latest
    if latest is None:
        return []
    return [each for each in trial.skipped if each.position <= latest.position]
