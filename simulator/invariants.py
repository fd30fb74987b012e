"""What must hold of a run, whatever has gone wrong."""

import json
import math
from collections import Counter

from msgspec.structs import astuple

from budwood.core.ending import EndCause, EndKind
from budwood.core.interval import Default
from budwood.core.ranking.final import FinalRanking
from budwood.core.ranking.scoreboard import Scoreboard
from budwood.protocol.records import FINISHED


def after_event(core):
    """Check the core's state, which must be whole between any two events."""
    _check_indexes(core.state)
    _check_scoreboard(core.state)
    _check_slots(core)
    _check_budgets(core.state, core.plan)
    _check_checkpoints(core)
    if core.plan.population:
        _check_population(core.state, core.plan)


def _check_indexes(state):
    trials = state.trials
    statuses = Counter(trial.status for trial in trials)
    assert statuses == Counter(state.counts), "the counts are off"

    scored = [trial for trial in trials if trial.scores and trial.status != "failed"]
    ranked = sorted((state.loss(trial), trial.id) for trial in scored)
    assert state.ranking.entries[:] == ranked, "the ranking is off"
    assert all(math.isfinite(loss) for loss, _ in ranked), "a score is not finite"

    for trial in trials:
        lines = [line for line in (state.allocated, state.queue, state.paused) if trial.id in line]
        expected = 0 if trial.status in FINISHED else 1
        assert len(lines) == expected, f"trial {trial.id} is in {len(lines)} lines"


def _check_scoreboard(state):
    """The scoreboard must be what a new driver would make of the same trials."""
    live = state.scoreboard
    plain = state.ranking if state.rankings.pareto is None else state.rankings.pareto
    fresh = Scoreboard(state.settings.goal, state.trials, state.curves, plain)
    for trial in state.trials:
        fresh.add(trial)
    for trial in state.trials:
        fresh.note_status(trial)
    assert live.terms == fresh.terms, "the terms are off"
    if not (live.has_repeats or live.terms.needs_the_end):
        return
    for ranking in (Scoreboard.whole, Scoreboard.reported, Scoreboard.estimated):
        assert ranking(live).entries[:] == ranking(fresh).entries[:], f"{ranking.__name__} is off"


def _check_slots(core):
    state = core.state
    running = {trial.id for trial in state.trials if trial.status == "running"}
    live = {trial_id for trial_id, attempt in core.live.items() if not attempt.is_retraining}
    assert running == live, "the running trials are not those that have an attempt"
    assert live <= state.allocated.keys(), "a process has no resources"
    slots = {trial.slot for trial in state.allocated.values()}
    assert len(slots) == len(state.allocated), "two trials share a slot"
    assert len(slots) <= core.plan.parallel, "more trials run than parallel allows"
    if core.groups:
        assert core.groups.live.keys() <= core.live.keys(), "a group has outlived its attempt"


def _check_budgets(state, plan):
    assert len(state.trials) <= plan.trials, "there are too many trials"
    steps = sum(trial.furthest_step - trial.first_step for trial in state.trials)
    assert state.steps_done == steps, "the count of steps is off"
    assert steps <= plan.total_steps, "too many steps were taken"


def _check_population(state, plan):
    assert len(state.members) <= plan.population, "the population has grown"
    replaced = [trial for trial in state.trials if trial.id not in state.members]
    assert all(trial.status in FINISHED for trial in replaced), "a replaced member goes on"


def _check_checkpoints(core):
    state = core.state
    for trial in state.paused.values():
        assert trial.restart_point.step == trial.step, f"paused trial {trial.id} cannot go on"
        # A group's new leader may bring the checkpoint of a pause that the old leader was told of.
        if not (core.plan.population or core.groups):
            assert not trial.restart_point.unsaved, f"paused trial {trial.id} has lost a variable"
    assert all(trial.offered for trial in state.donors.values()), "an offer has no checkpoint"
    kept = {checkpoint.id for trial in state.trials for checkpoint in trial.checkpoints}
    kept |= {trial.origin.id for trial in state.trials if trial.origin}
    assert len(kept) <= _most_checkpoints(core), f"{len(kept)} checkpoints are kept"


def _most_checkpoints(core):
    """Returns how many checkpoints the rules of retention can keep at this point."""
    state = core.state
    plan = core.plan
    due = len(state.allocated) + len(state.queue)
    if plan.population:
        most = 2 * len(state.members) + due + 2 * plan.parallel + 1
    else:
        most = 3 * due + 2 * len(state.paused) + 4 * plan.keep_checkpoints
        if plan.choose_donor:
            most += 6 * plan.parallel
    most += 3 * len(state.failed)
    most += len(state.rankings.front.ids) if plan.goal.has_front else 0
    most += sum(any(each.is_retraining for each in trial.attempts[-1:]) for trial in state.trials)
    if state.scoreboard.has_repeats:
        most += len({trial.first_repeat for trial in state.trials if trial.confirms})
        most += due + plan.keep_checkpoints
        most += len(state.scoreboard.at_rest().front_ids()) if plan.goal.has_front else 0
    if plan.keep_versions:
        _, versions = plan.keep_versions
        most += versions * len(state.trials)
    if core.groups:
        # A group also has a pending checkpoint, and the checkpoint that its ranks start from.
        most += 2 * len(state.allocated) + len(state.queue)
    return most


def of_record(record, announced):
    """Check what is committed, which must be whole at every instant, as a kill can come at any.

    `announced` has the status, the scores and the step of each trial whose end the user was told.
    """
    assert sorted(record.trials) == list(range(len(record.trials))), "a trial is missing"
    for trial in record.trials.values():
        steps = [report.step for report in record.histories.get(trial.id, [])]
        expected_steps = list(range(trial.first_step + 1, trial.step + 1))
        if trial.returned and steps[-2:] == [trial.step, trial.step]:
            del steps[-1]  # A returned score joins the last step of a loop.
        assert steps == expected_steps, f"trial {trial.id} has reports of the steps {steps}"
        assert not trial.origin or trial.origin.id in record.disk, "a parent's checkpoint is gone"
        for checkpoint in trial.own_checkpoints:
            is_there = checkpoint.id in record.disk
            assert is_there or not checkpoint.committed, f"the checkpoint {checkpoint.id} is gone"
        for checkpoint in trial.checkpoints:
            assert checkpoint.step <= trial.step, f"{checkpoint.id} is ahead of its trial"
    for trial_id, result in announced.items():
        trial = record.trials[trial_id]
        assert (trial.status, trial.scores, trial.step) == result, f"trial {trial_id} has changed"


def at_end(core, record, scenario):
    """Check a run that has come to its own end."""
    state = core.state
    in_memory = [astuple(trial) for trial in state.trials]
    committed = [astuple(trial) for _, trial in sorted(record.trials.items())]
    assert in_memory == committed, "a change of a trial was never committed"
    if core.ending.kind is EndKind.FINISHED:
        assert len(state.paused) <= core.plan.max_paused, "too many trials are paused"
        if state.steps_done < core.plan.total_steps:
            _check_no_work_is_left(core)
    if not core.plan.population:
        _check_no_config_is_repeated(core, scenario.function)
    has_state = scenario.function.style in ("loop", "by hand")
    if has_state and not scenario.faults.damage:
        _check_winners_have_checkpoints(state, record)


def _check_no_work_is_left(core):
    state = core.state
    plan = core.plan
    assert not state.allocated and not state.queue, "the run ended with work to do"
    if not plan.population:
        is_space_used_up = core.ending.cause is EndCause.SPACE_USED_UP
        assert len(state.trials) == plan.trials or is_space_used_up, "the run ended early"
        return

    may_be_smaller = isinstance(plan.population, Default) and plan.total_steps < math.inf
    fewest_members = 4 if may_be_smaller else plan.population
    assert len(state.members) >= fewest_members, "the population lacks a member"
    assert not state.paused, "a member is still paused"
    pbt_gave_up = "no copy gets any further" in core.ending.reason
    if len(state.trials) < plan.trials and not pbt_gave_up:
        for member in state.members.values():
            assert member.status == "completed", f"member {member.id} was not replaced"
    last_step = state.last_step(state.max_steps) or math.inf
    for trial in state.trials:
        assert trial.first_step < last_step, f"trial {trial.id} is a copy with no step to take"


def _check_no_config_is_repeated(core, function):
    # A trial that ended before its call of `bw.suggest` has only a part of a configuration.
    whole = [trial for trial in core.state.trials if trial.suggested or not function.suggests]
    whole = [trial for trial in whole if not trial.confirms]
    configs = Counter(json.dumps(json.loads(trial.config), sort_keys=True) for trial in whole)
    assert max(configs.values(), default=0) <= core.plan.repeats, "a configuration was repeated"


def _check_winners_have_checkpoints(state, record):
    final = FinalRanking(state.trials, state.settings.goal)
    for trial_id in final.winners:
        winner = state.trials[trial_id]
        if final.terms.needs_the_end:
            assert winner.status == "completed", f"the best trial, {winner.id}, is unfinished"
        losses = [each for each in winner.attempts if each.is_retraining and each.outcome == "lost"]
        if winner.at_score is None and len(losses) > state.settings.restarts:
            continue  # Retraining has used up its restarts, and has said so.
        assert winner.at_score, f"the best trial, {winner.id}, has no checkpoint"
        holds = record.disk[winner.at_score.id]
        assert holds == (winner.id, winner.score_step), f"{winner.at_score.id} holds another state"
