"""Running the user's function for one attempt, and saying how it ended."""

from __future__ import annotations

import shutil
import traceback
from collections.abc import Generator, Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from types import GeneratorType
from typing import Any

from budwood.errors import RemoteError, TrialEnded
from budwood.protocol.events import AttemptEnded, Outcome
from budwood.protocol.goal import Goal
from budwood.protocol.records import Scalar
from budwood.space.values import ObjectName
from budwood.trial import calls
from budwood.trial.checkpointing.storage_faults import DISK_FAULTS
from budwood.trial.metrics import NO_OBJECTIVE, clean, to_metrics
from budwood.trial.session import Session
from budwood.trial.state import rng
from budwood.validate import require_int

PACKAGE = str(Path(__file__).parent.parent)
_NEARLY_FULL = 1 << 20


def as_report(goal: Goal, value: Any, verb: str) -> dict[str, Any]:
    if value is None or isinstance(value, Mapping):
        return dict(value or {})
    objectives, given = goal.objectives, f"{verb} a {type(value).__name__}"
    if len(objectives) > 1:
        example = ", ".join(f"{objective.metric!r}: ..." for objective in objectives)
        raise TypeError(f"{given}, but several objectives need a dict: {{{example}}}")
    if isinstance(value, str) or not (hasattr(value, "__float__") or hasattr(value, "shape")):
        advice = ". Keep a model by giving it to bw.steps or bw.report(checkpoint=...)"
        advice = "" if isinstance(value, str) else advice
        raise TypeError(f"{given}; a result is a number, a dict of metrics, or None{advice}")
    return {objectives[0].metric if objectives else NO_OBJECTIVE: value}


def _exhaust(session: Session, generator: Generator[Any, None, Any]) -> Any:
    try:
        while True:
            try:
                value = next(generator)
            except StopIteration as stop:
                return stop.value
            if report := as_report(session.job.goal, value, "the function yielded"):
                calls.report(report)
    except BaseException as error:
        # Raised at the `yield`, it runs the function's clean-up and shows the user's line.
        if generator.gi_frame is not None:  # type: ignore[attr-defined]
            with suppress(StopIteration):
                generator.throw(error)
            generator.close()
        raise


def _require_known(value: Any) -> None:
    if isinstance(value, ObjectName):
        raise ValueError(f"the trial's configuration has {value}, which the space no longer holds")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _require_known(item)


def _call(session: Session) -> dict[str, Scalar]:
    job, config = session.job, session.config
    for name in session.suggested:
        del config[name]  # They join again as the function asks for them, as they did at first.
    if '"$"' in session.launch.config:
        _require_known(config)
    returned: dict[str, Scalar] = {}
    with job.wrap(config) if job.wrap else nullcontext():
        value = job.fn(config, **job.args)
        if isinstance(value, GeneratorType):
            value = _exhaust(session, value)
        while session.at_return:
            session.at_return.pop(0)()
        report = as_report(job.goal, value, "the function returned")
        step = report.pop("step", None)
        returned = to_metrics(report, job.goal)
        with session.lock:
            session.finish(returned, None if step is None else require_int("step", step, least=0))
    return returned


def describe(error: BaseException) -> tuple[str, str]:
    """One line, and the traceback without Budwood's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link is not None:
        link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(PACKAGE)]
        link = link.__cause__ or link.__context__
    if isinstance(error, SystemExit):
        line = f"the function called sys.exit({error.code!r})"
    else:
        line = f"{type(error).__name__}: {str(summary).strip()}".partition("\n")[0].removesuffix(
            ": "
        )
    text = "".join(summary.format()).rstrip() if summary.stack or summary.__cause__ else ""
    return clean(line[:1000]), clean(
        text if len(text) < 20_000 else f"{text[:5000]}\n...\n{text[-15_000:]}"
    )


def _blame(session: Session, error: BaseException) -> tuple[Outcome, str, str | None]:
    if isinstance(error, RemoteError):
        return "error", str(error), error.details
    reason, text = describe(error)
    if excuse := session.excuses(error, reason, text):
        return "lost", excuse, text
    if isinstance(error, UnboundLocalError) and session.resumed_at_the_end:
        cause = f"it may need a variable that only its last step sets ({reason})"
        return "unusable checkpoint", cause, text
    if session.course.is_reentering and session.launch.own_checkpoint:
        return "unusable checkpoint", f"its step cannot be entered midway ({reason})", text
    if session.course.is_reentering and session.launch.place and session.launch.place.joining:
        return "misfit", f"it could not enter the step midway ({reason})", text
    if session.restorer.took_weights and session.has_ended_no_step:
        return "misfit", f"it failed with its donor's weights ({reason})", None
    if session.has_just_started and (cure := session.restorer.cure(error)):
        return "error", f"{cure} ({reason})", text or str(error)
    if isinstance(error, OSError) and error.errno in DISK_FAULTS:
        with suppress(OSError):
            if shutil.disk_usage(session.job.layout.root).free < _NEARLY_FULL:
                return "storage", f"the disk is full ({reason})", None
    return "error", reason, text


def run_attempt(
    session: Session, passes: tuple[type[BaseException], ...] = ()
) -> tuple[AttemptEnded, BaseException | None]:
    """Run the function. Whatever it raises fails the trial, except what `passes`."""
    launch, saver = session.launch, session.saver
    outcome: Outcome = "returned"
    reason = text = raised = None
    returned: dict[str, Scalar] = {}
    rng.seed(launch.seed, gpus=bool(launch.gpus))
    with calls.entered(session):
        try:
            returned = _call(session)
        except passes:
            session.close()
            raise
        except TrialEnded:
            outcome = "obeyed"
        except BaseException as error:
            raised = error
            outcome, reason, text = _blame(session, error)
    saver.wait()
    if saver.fault:
        outcome, reason = saver.fault
    elif outcome == "obeyed" and session.gave_up is not None:
        outcome, reason = "gave up", session.gave_up
        session.leave_loop()
    well = outcome in ("returned", "gave up")
    report = session.last_report(well) if well or outcome == "error" else None
    session.close()
    if session.unsent is not None and not well:
        shutil.rmtree(session.job.layout.checkpoint(session.unsent.id), ignore_errors=True)
    checkpoint = session.unsent if well else None
    scored = any(returned.get(o.metric) is not None for o in session.job.goal.objectives[:1])
    facts = scored, session.resumable, session.watch.read(), returned if launch.place else None
    ended = AttemptEnded(*session.stamp(), outcome, reason, text, report, checkpoint, *facts)
    if outcome == "returned":
        ended.cause = session.cause
    return ended, raised
