"""Running an attempt to its end, and telling the driver how it ended and why."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import NamedTuple, Protocol

from budwood.errors import RemoteError, TrialEnded
from budwood.protocol.causes import Cause
from budwood.protocol.events import AttemptEnded, Outcome
from budwood.protocol.records import Report, Scalar
from budwood.trial.checkpointing.storage_faults import DISK_FAULTS
from budwood.trial.inherit.misfits import why_untrained
from budwood.trial.parts import AttemptParts
from budwood.trial.process import AttemptResult
from budwood.trial.state import rng
from budwood.trial.step_loop import Phase
from budwood.trial.tracebacks import describe_error

_NEARLY_FULL_BYTES = 1 << 20


class EndHooks(Protocol):
    """The methods of `Strategy` that end an attempt. The coordinator has them too."""

    def leave_loop(self) -> None: ...

    def excuse(self, error: BaseException, reason: str, traceback: str) -> str | None: ...

    def last_report(self, ended_well: bool) -> Report | None: ...

    def close(self) -> None: ...


class _Ending(NamedTuple):
    """How an attempt ended, and why."""

    outcome: Outcome
    reason: str | None = None
    traceback: str | None = None


def run_to_end(
    parts: AttemptParts,
    work: Callable[[], dict[str, Scalar]],
    hooks: EndHooks,
    passes: tuple[type[BaseException], ...] = (),
) -> AttemptResult:
    """`work` returns the trial's metrics. Any exception ends the attempt, but `passes` get out."""
    returned: dict[str, Scalar] = {}
    raised = None
    rng.seed(parts.launch.seed, gpus=bool(parts.launch.gpus))
    try:
        returned = work()
        ending = _ending_by_return(parts, returned)
    except passes:
        _close(parts, hooks)
        raise
    except TrialEnded:
        ending = _Ending("obeyed")
    except BaseException as error:
        raised = error
        ending = _ending_by_error(parts, hooks, error)

    parts.storage.wait()
    exit_state = parts.exit_state
    if exit_state.fault is not None:
        ending = _Ending(exit_state.fault.outcome, exit_state.fault.reason, ending.traceback)
    elif ending.outcome == "obeyed" and exit_state.stop_reason is not None:
        ending = _Ending("gave up", exit_state.stop_reason)
        hooks.leave_loop()
    return AttemptResult(_last_event(parts, hooks, ending, returned), raised)


def _close(parts: AttemptParts, hooks: EndHooks) -> None:
    hooks.close()
    parts.close()


def _last_event(
    parts: AttemptParts, hooks: EndHooks, ending: _Ending, returned: dict[str, Scalar]
) -> AttemptEnded:
    ended_well = ending.outcome in ("returned", "gave up")
    report = None
    if ended_well or ending.outcome == "error":
        report = hooks.last_report(ended_well)
    _close(parts, hooks)

    checkpoint = parts.policy.final_checkpoint
    if checkpoint is not None and not ended_well:
        parts.storage.remove(checkpoint)
        checkpoint = None
    objectives = parts.job.goal.objectives
    was_cut_short = ending.outcome == "returned" and parts.loop.is_cut_by_max_steps
    return AttemptEnded(
        *parts.driver.next_header(),
        outcome=ending.outcome,
        reason=ending.reason,
        error=ending.traceback,
        report=report,
        checkpoint=checkpoint,
        returned_score=bool(objectives) and returned.get(objectives[0].metric) is not None,
        resumable=parts.checkpointer.is_resumable,
        spent=parts.stopwatch.read(),
        value=returned if parts.launch.place else None,
        cause=Cause.REACHED_MAX_STEPS if was_cut_short else None,
    )


def _ending_by_return(parts: AttemptParts, returned: dict[str, Scalar]) -> _Ending:
    """A trial that has neither trained nor evaluated its `start_from` does not count as completed.

    If the run has an objective, the core fails such a trial for its lack of a score.
    """
    has_results = bool(returned or parts.loop.metrics)
    reason = why_untrained(parts.launch, parts.loop, has_results)
    if reason is None:
        return _Ending("returned")
    parts.driver.warn(reason)
    if has_results or parts.job.goal.objectives:
        return _Ending("returned")
    return _Ending("gave up", reason)


def _ending_by_error(parts: AttemptParts, hooks: EndHooks, error: BaseException) -> _Ending:
    """An exception is the user's error, unless the way that the attempt began may explain it."""
    if isinstance(error, RemoteError):
        return _Ending("error", str(error), error.details)
    launch = parts.launch
    reason, traceback = describe_error(error)
    if excuse := hooks.excuse(error, reason, traceback):
        return _Ending("lost", excuse, traceback)
    if isinstance(error, UnboundLocalError) and _has_resumed_after_its_last_step(parts):
        reason = f"it may need a variable that only its last step sets ({reason})"
        return _Ending("unusable checkpoint", reason, traceback)
    if parts.replay.is_replaying and launch.own_checkpoint:
        reason = f"its step cannot be entered midway ({reason})"
        return _Ending("unusable checkpoint", reason, traceback)
    if parts.replay.is_replaying and launch.place and launch.place.joining:
        return _Ending("misfit", f"it could not enter the step midway ({reason})", traceback)
    if parts.restorer.may_start_again_cold and parts.loop.has_ended_no_step:
        return _Ending("misfit", f"it failed with its donor's weights ({reason})")
    if parts.checkpointer.has_just_resumed:
        advice = parts.restorer.advice_for(error)
        if advice:
            return _Ending("error", f"{advice} ({reason})", traceback or str(error))
    if _is_from_a_full_disk(parts, error):
        return _Ending("storage", f"the disk is full ({reason})")
    return _Ending("error", reason, traceback)


def _has_resumed_after_its_last_step(parts: AttemptParts) -> bool:
    start = parts.launch.continues_from
    if start is None or not (parts.launch.own_checkpoint and parts.checkpointer.is_resumable):
        return False
    return start.step == parts.loop.step and parts.loop.phase is not Phase.IN_LOOP


def _is_from_a_full_disk(parts: AttemptParts, error: BaseException) -> bool:
    if not (isinstance(error, OSError) and error.errno in DISK_FAULTS):
        return False
    try:
        return shutil.disk_usage(parts.job.layout.root).free < _NEARLY_FULL_BYTES
    except OSError:
        return False
