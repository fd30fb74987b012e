"""Adding `known_results` to a run, as trials that have finished."""

from __future__ import annotations

from budwood.core.elsewhere import KnownResult
from budwood.core.state import RunState
from budwood.core.trials.trial_state import TrialState
from budwood.protocol.causes import Reason
from budwood.protocol.commands import WriteReport
from budwood.protocol.records import Report, TrialRecord
from budwood.space.values import with_value


def add_known_results(state: RunState, now: float) -> None:
    """Add the results that the run lacks. One commit takes them all into the record."""
    settings = state.settings
    if not settings.known_results:
        return
    codec = settings.space.codec
    imported = {trial.imported for trial in state.trials}
    _warn_of_withdrawn_results(state)
    # A trial that began from a checkpoint is another experiment, and so has no repeats.
    first_repeats = {
        codec.key(state.config(trial)): trial.first_repeat
        for trial in state.trials
        if trial.parent is None
    }
    # A source may have this run's own results, as an export of the run does.
    own_results = {
        (codec.key(state.config(trial)), trial.scores)
        for trial in state.trials
        if not trial.is_known_result and trial.status != "failed"
    }
    own_configs = {config_key for config_key, _ in own_results}
    for result in settings.known_results:
        if result.key in imported:
            continue
        record = _record_of(result, state)
        config_key = codec.key(state.config(record))
        if result.metrics:
            scores = tuple(result.metrics[metric] for metric in settings.goal.metrics)
            is_own_result = (config_key, scores) in own_results
        else:
            is_own_result = config_key in own_configs
        if is_own_result:
            continue
        first_id = first_repeats.setdefault(config_key, record.id)
        if first_id != record.id:
            record.repeat_of = first_id
        _finish(state.add(record, codec.key(result.config)), result, state, now)


def _warn_of_withdrawn_results(state: RunState) -> None:
    given = {result.key for result in state.settings.known_results}
    withdrawn = [
        each for each in state.trials if each.is_known_result and each.imported not in given
    ]
    if withdrawn:
        state.outbox.warn(
            withdrawn[0],
            f"its result was changed in known_results, or taken out ({len(withdrawn)} in all). "
            "The run keeps the earlier results, and they can still win: to be rid of them, use a "
            "new path",
        )


def _record_of(result: KnownResult, state: RunState) -> TrialRecord:
    config = state.settings.space.codec.dumps(result.config)
    for suggested in result.suggested:
        config = with_value(config, suggested.name, suggested.value)
    trial_id = len(state.trials)
    return TrialRecord(
        trial_id,
        config,
        seed=state.settings.derive_seed("trial", trial_id),
        imported=result.key,
        suggested=result.suggested,
        revisions=(state.revision,),
    )


def _finish(trial: TrialState, result: KnownResult, state: RunState, now: float) -> None:
    """Record the result as the one thing that the trial's function has returned."""
    attempt = trial.begin_attempt()
    trial.add_notes(result.notes)
    if result.metrics:
        state.outbox.emit(WriteReport(trial.id, attempt, 0, Report(1, result.metrics, 0, 0, now)))
        state.add_known_score(trial, result.metrics)
    reason = f"known from {result.label}"
    state.outbox.log_decision(trial, "create", reason)
    state.lines.take_out(trial)
    state.set_status(trial, result.status, Reason(reason))
