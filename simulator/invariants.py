"""What must hold of a run, whatever has gone wrong."""

import json
import math
from collections import Counter

from budwood.protocol.records import FINISHED


def after_event(core):
    state, plan = core.state, core.plan
    trials = state.trials
    assert Counter(t.status for t in trials) == +Counter(state.counts), "the counts are off"
    live = {n for n, attempt in core.live.items() if not attempt.attempt.is_retraining}
    assert {t.id for t in trials if t.status == "running"} == live, "running is live"
    assert live <= state.seated.keys(), "a process has no resources"
    assert len(state.seated) <= plan.parallel and len(trials) <= plan.trials
    assert state.steps_done == sum(t.reached - t.first_step for t in trials) <= plan.total_steps

    ranked = sorted((state.loss(t), t.id) for t in trials if t.scores and t.status != "failed")
    assert state.ranking.entries == ranked and all(math.isfinite(loss) for loss, _ in ranked)
    for trial in trials:
        places = sum(trial.id in line for line in (state.seated, state.queue, state.paused))
        assert places == (trial.status not in FINISHED), f"trial {trial.id} is in {places} lines"
    for trial in state.paused.values():
        assert trial.restart_point.step == trial.step, f"paused trial {trial.id} cannot go on"
    bound = 3 * (len(state.seated) + len(state.queue)) + 2 * len(state.paused)
    assert len({trial.seat for trial in state.seated.values()}) == len(state.seated)
    assert all(trial.offered for trial in state.donors.values()), "an offer has no checkpoint"
    held = {c.id for trial in trials for c in (*trial.checkpoints, trial.origin) if c}
    if plan.population:
        assert len(state.members) <= plan.population
        assert all(t.status in FINISHED for t in trials if t.id not in state.members)
        bound = (
            2 * len(state.members) + len(state.seated) + len(state.queue) + 2 * plan.parallel + 1
        )
    else:
        bound += 4 * plan.keep_checkpoints + (6 * plan.parallel if plan.choose_donor else 0)
    bound += 3 * len(state.failed)
    if state.finished_pareto:
        bound += sum(not beaten_by for beaten_by, _ in state.finished_pareto.entries)
    if core.groups:
        bound += 2 * len(state.seated) + len(state.queue)  # Pending, and what the ranks start from.
        assert core.groups.live.keys() <= core.live.keys()
    assert len(held) <= bound, f"{len(held)} checkpoints are kept"


def of_record(record, announced):
    """This holds at every instant, because a kill can come at any."""
    assert sorted(record.trials) == list(range(len(record.trials)))
    for trial in record.trials.values():
        steps = [report.step for report in record.histories.get(trial.id, [])]
        assert steps == list(range(trial.first_step + 1, trial.step + 1)), (
            f"trial {trial.id}: {steps}"
        )
        assert not trial.origin or trial.origin.id in record.disk, "a parent's checkpoint is gone"
        for checkpoint in trial.own_checkpoints:
            is_there = checkpoint.id in record.disk
            assert is_there or not checkpoint.committed, f"the checkpoint {checkpoint.id} is gone"
        assert all(checkpoint.step <= trial.step for checkpoint in trial.checkpoints)
    for trial_id, result in announced.items():
        trial = record.trials[trial_id]
        assert (trial.status, trial.scores, trial.step) == result, f"trial {trial_id} has changed"


def _population_at_end(core):
    state, plan = core.state, core.plan
    assert len(state.members) == plan.population and not state.paused
    if len(state.trials) < plan.trials and "no copy gets any further" not in core.ending.reason:
        assert all(t.status == "completed" for t in state.members.values()), "it has shrunk"
    for trial in state.trials:
        assert trial.first_step < (state.capped(state.max_steps) or math.inf), "a copy at the end"


def at_end(core, record, scenario):
    state, plan = core.state, core.plan
    assert state.trials == [trial for _, trial in sorted(record.trials.items())]
    assert len(state.paused) <= plan.max_paused or core.ending.kind != "finished"
    if core.ending.kind == "finished" and state.steps_done < plan.total_steps:
        assert not state.seated and not state.queue, "the run ended with work to do"
        if plan.population:
            _population_at_end(core)
        else:
            assert len(state.trials) == plan.trials or core.ending.reason == "the space is used up"

    whole = [t for t in state.trials if t.suggested or not scenario.function.suggests]
    configs = Counter(json.dumps(json.loads(t.config), sort_keys=True) for t in whole)
    most = max(configs.values(), default=0)
    assert plan.population or most <= plan.repeats, "a configuration was repeated"

    has_state = scenario.function.style in ("loop", "by hand")
    if has_state and state.ranking.entries and not scenario.faults.damage:
        front = (
            [trial for beaten_by, trial in state.pareto.entries if not beaten_by]
            if state.pareto
            else []
        )
        for best in (state.trials[n] for n in [state.ranking.entries[0][1], *front]):
            assert best.at_score, f"the best trial, {best.id}, has no checkpoint"
            assert record.disk[best.at_score.id] == (best.id, best.score_step)
