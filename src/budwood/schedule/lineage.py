"""Facts about a member's forebears, known without a walk through all the generations."""

from __future__ import annotations

from budwood.core.view import RunView, TrialView


class Lineage:
    """A cache of the view. What it holds is about trials that can no longer change."""

    def __init__(self) -> None:
        self._first_ancestor_ids: dict[int, int] = {}
        self._furthest_steps: dict[int, int] = {}

    def first_ancestor(self, run: RunView, trial: TrialView) -> TrialView:
        """Return the ancestor that has no parent, which may be the trial itself."""
        known = self._first_ancestor_ids
        descendants = []
        while trial.id not in known and (parent := trial.parent) is not None:
            descendants.append(trial.id)
            trial = parent
        first_id = known.get(trial.id, trial.id)
        known.update(dict.fromkeys(descendants, first_id))
        return run.trials[first_id]

    def furthest_step_before(self, member: TrialView) -> int:
        """Return the most steps of any trial that held the member's place before, or else 0."""
        known = self._furthest_steps
        holders = []
        holder = member.replaces
        while holder is not None and holder.id not in known:
            holders.append(holder)
            holder = holder.replaces
        furthest = 0 if holder is None else known[holder.id]
        for holder in reversed(holders):
            furthest = max(furthest, holder.step)
            known[holder.id] = furthest
        return furthest
