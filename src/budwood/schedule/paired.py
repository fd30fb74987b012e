"""What `scheduler="auto"` does if a score is the mean of a trial's steps.

Some folds are easy for every configuration, so a trial's mean so far says little. Its gaps to the
leader on the same folds say much more. A trial is stopped once those gaps make it unlikely that its
remaining steps could bring its mean up to the leader's.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from itertools import islice

from budwood.core.algorithms import Decision, Scheduler
from budwood.core.view import RunView, TrialView
from budwood.protocol.goal import INFEASIBLE

_LEAST_MARGIN = 0.3
_MARGIN_PER_LOG_STEPS = 0.45
"""A trial is stopped if it is behind by more standard errors than `_LEAST_MARGIN`, plus this much
times log(all steps / steps done). An early stop needs more proof, as many more looks will follow,
and as waiting for them is cheap beside a whole trial."""
_PRIOR_WEIGHT = 3
"""What the whole trials show about the scatter of gaps counts like so many of a trial's steps."""
_MOST_PEERS = 8
"""So many of the best whole trials are compared with the leader, or are leaders on a front."""
_MOST_WITNESSES = 32
"""So many of the newest trials show, with the peers, how much of an early gap lasts."""
_TRUSTED_SHARE = 0.5
"""An early gap counts in full if other trials have kept this share of theirs."""
_WIDEST_UNSEEN_GAP = 8
"""One step is not enough to stop a trial whose gap is so many times as wide as any of theirs."""
_STEPS_TO_FORGIVE_ONE = 20
_STEPS_TO_FORGIVE_TWO = 60
"""A trial of so many steps is judged without its widest gap, or without its two widest gaps."""
_LOOKS_PER_DOUBLING = 8
"""A long trial is not judged after every step, as each look goes through all its steps."""

Points = Sequence[tuple[float, ...]]


class PairedScheduler(Scheduler):
    """Stops a trial that is worse than the leader on the steps that both have done.

    With several objectives, the trial must be worse in all of them than one trial of the front.
    """

    def after_step(self, run: RunView, trial: TrialView) -> Decision | None:
        if trial.losses[-1] == math.inf:
            return Decision.stop(f"its score at step {trial.step} was not finite")
        count = len(trial.losses)
        if count % max(1, (1 << (count.bit_length() - 1)) // _LOOKS_PER_DOUBLING):
            return None

        peers = _best_whole_trials(run)
        objectives = range(len(run.directions))
        own = trial.reported_points[:]
        for leader in _leaders_among(peers, run):
            ahead = leader.reported_points[:]
            others = [peer.reported_points[:] for peer in peers if peer != leader]
            if not all(_is_behind(own, ahead, others, each, trust=1) for each in objectives):
                continue
            witnesses = _witnesses(run, peers, count)
            trusts = {each: _trust_in_gap(own, ahead, witnesses, each) for each in objectives}
            if all(_is_behind(own, ahead, others, each, trusts[each]) for each in objectives):
                steps = "its first step" if count == 1 else f"the same {count} steps"
                return Decision.stop(f"worse than trial {leader.id} on {steps}")
        return None


def _best_whole_trials(run: RunView) -> list[TrialView]:
    """Return the best trials that meet the constraints and did not leave their loops early."""
    ranked = (run.trials[trial_id] for _, trial_id in run.ranking())
    best = islice((trial for trial in ranked if not trial.is_known_result), _MOST_PEERS)
    return [
        trial for trial in best if trial.loss < INFEASIBLE and trial.step >= (trial.max_steps or 0)
    ]


def _leaders_among(peers: list[TrialView], run: RunView) -> list[TrialView]:
    if len(run.directions) == 1:
        return peers[:1]
    ranking = run.ranking()
    return [peer for peer in peers if ranking.place(peer) == 0]


def _is_behind(
    own: Points, leader: Points, others: list[Points], objective: int, trust: float
) -> bool:
    """Return whether the trial's mean of one objective will probably end above the leader's."""
    count = len(own)
    total = len(leader)
    if count >= total:
        return False
    gaps = _gaps(own, leader, objective)
    usual_variance = _usual_variance(leader, others, objective)
    variance = (_PRIOR_WEIGHT * usual_variance + _squares(gaps)) / (_PRIOR_WEIGHT + count - 1)
    # The steps that are done are part of the final mean, so the doubt ends with the last step.
    standard_error = math.sqrt(variance * (1 / count - 1 / total))
    margin = _LEAST_MARGIN + _MARGIN_PER_LOG_STEPS * math.log(total / count)
    mean_gap = (sum(gaps) - _forgiven(gaps, leader, objective)) / count
    return trust * mean_gap > margin * standard_error


def _forgiven(gaps: list[float], leader: Points, objective: int) -> float:
    """Return the sum of the gaps that are put down to bad luck.

    On single questions, the gap between two trials is mostly 0 and now and then huge. A standard
    error does not allow for that, and one wrong answer would stop even the best trial. Steps are
    taken to be such questions if there are many, or if the leader scores only 0 or 1 on them.
    """
    if len(leader) >= _STEPS_TO_FORGIVE_TWO:
        count = 2
    elif len(leader) >= _STEPS_TO_FORGIVE_ONE or _is_yes_or_no(leader, objective):
        count = 1
    else:
        return 0
    return sum(max(gap, 0) for gap in heapq.nlargest(count, gaps))


def _is_yes_or_no(points: Points, objective: int) -> bool:
    return {abs(point[objective]) for point in points} == {0, 1}


def _witnesses(run: RunView, peers: list[TrialView], count: int) -> list[Points]:
    """Return the points of some trials that have done more than `count` steps, all finite."""
    trials = dict.fromkeys([*peers, *run.trials[-_MOST_WITNESSES:]])
    longer = [trial for trial in trials if len(trial.reported_points) > count]
    return [trial.reported_points[:] for trial in longer if trial.loss < math.inf]


def _trust_in_gap(own: Points, leader: Points, witnesses: list[Points], objective: int) -> float:
    """Return how far to trust the trial's gap to the leader so far, from 0 to 1.

    The best trials lie close together, so the scatter of their gaps cannot show that the first
    steps favour other configurations than the rest do. Trials with wide early gaps show it.
    """
    count = len(own)
    widest = 0.0
    products = 0.0
    squares = 0.0
    for points in witnesses:
        gaps = _gaps(points, leader, objective)
        early_gap = sum(gaps[:count]) / count
        later_gap = sum(gaps[count:]) / (len(gaps) - count)
        products += early_gap * later_gap
        squares += early_gap * early_gap
        widest = max(widest, abs(early_gap))
    if count == 1 and _gaps(own, leader, objective)[0] > _WIDEST_UNSEEN_GAP * widest:
        return 0
    if not 0 < squares < math.inf:
        return 1
    share_done = count / len(leader)
    share_kept = share_done + (1 - share_done) * products / squares
    return min(max(share_kept / _TRUSTED_SHARE, 0), 1)


def _usual_variance(leader: Points, others: list[Points], objective: int) -> float:
    """Return by how much the gap between two good trials varies from step to step."""
    gap_lists = [_gaps(other, leader, objective) for other in others if len(other) > 1]
    # A trial that has all of the leader's scores is the leader's model by another name.
    gap_lists = [gaps for gaps in gap_lists if any(gaps)]
    if not gap_lists:
        # Until a second trial is whole, pairing is taken to remove none of the scatter.
        losses = [point[objective] for point in leader]
        return 2 * _squares(losses) / (len(losses) - 1)
    variances = sorted(_squares(gaps) / (len(gaps) - 1) for gaps in gap_lists)
    return variances[len(variances) // 2]


def _gaps(points: Points, leader: Points, objective: int) -> list[float]:
    pairs = zip(points, leader, strict=False)
    return [point[objective] - leaders[objective] for point, leaders in pairs]


def _squares(values: Sequence[float]) -> float:
    """Return the sum of the squared distances of the values from their mean."""
    mean = sum(values) / len(values)
    return sum((value - mean) * (value - mean) for value in values)
