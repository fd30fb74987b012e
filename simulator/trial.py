"""A virtual attempt. It speaks the workers' protocol, and its scores depend only on its trial."""

import itertools
import json
import math
from random import Random

import budwood as bw
from budwood.protocol.causes import Cause
from budwood.protocol.commands import StepReply
from budwood.protocol.events import AttemptEnded, CheckpointSaved, StepReported, SuggestRequest
from budwood.protocol.records import CheckpointRecord, Position, Report
from budwood.space.suggested import describe

HANG = object()
DEPTH = describe(bw.integer(1, 2))


def refusal(launch, rng):
    """An attempt that cannot take up a checkpoint, although that is whole."""
    outcome = rng.choice(["unreadable checkpoint", "unusable checkpoint"])
    yield AttemptEnded(
        launch.trial, launch.attempt, launch.process_number, 1, outcome, outcome, resumable=True
    )


def attempt(launch, function, plan, disk):
    """Yields events to send, and is sent the replies."""
    sequence, saves = itertools.count(1), itertools.count(1)

    def stamp():
        return launch.trial, launch.attempt, launch.process_number, next(sequence)

    def save():
        name = f"{launch.trial}-{launch.attempt}-{next(saves)}"
        disk[name] = launch.trial, step
        return CheckpointRecord(name, Position(step), "host", 0, True)

    def end(outcome, reason=None, **more):
        return AttemptEnded(*stamp(), outcome, reason, resumable=resumable, **more)

    # A family shares its seed, so the fates of its trials hang on their ids.
    config, fate = json.loads(launch.config), Random(launch.seed + launch.trial)
    mishap = fate.choice([*function.mishaps, None, None, None, None])
    mishap_step = fate.randint(1, function.steps)
    resumable = function.style in ("loop", "by hand")
    loop_end = function.steps if function.style == "loop" else None
    last = min(loop_end, plan.max_steps or math.inf) if loop_end else function.steps
    start, bar, offer_from, holds_until = (
        launch.checkpoint,
        launch.save_threshold,
        launch.offer_from,
        0,
    )
    is_warm = launch.heritage and launch.heritage.what == "weights"
    step = start.step if start and not is_warm else 0

    if start and disk[start.id] is None:
        yield end("damaged checkpoint", "damaged")
    assert not start or disk[start.id][1] == start.step
    assert not start or (disk[start.id][0] == launch.trial) == launch.own_checkpoint
    if function.suggests and "depth" not in config:
        answer = yield SuggestRequest(*stamp(), "depth", DEPTH)
        if answer.value is None:
            yield end("obeyed")

    has_saved = False
    while step < last:
        step = last if function.style == "returns" else step + 1
        struck = mishap if step >= mishap_step else None
        if struck == "hangs":
            yield HANG
        if struck in ("raises", "gives up"):
            yield end("error" if struck == "raises" else "gave up", struck)
        noise = Random(launch.seed + launch.trial + step).random()
        loss = math.nan if struck == "diverges" else config["x"] + noise / step
        scores = {"loss": loss, "cost": noise - config["x"]}
        if function.style == "returns":
            yield end("returned", report=Report(1, scores, 0, 0, 0), returned_score=True)

        metrics = scores if step % function.score_every == 0 else {"other": step}
        can_save = function.style == "loop" or (function.style == "by hand" and "loss" in metrics)
        ranked = plan.goal.loss(plan.goal.scores(metrics))
        is_offer = step >= offer_from and ranked < math.inf
        needed = is_offer or step in (loop_end, plan.max_steps) or noise < 0.3
        wanted = can_save and (needed or ranked < bar)
        can_be_retrained = not launch.offers and (has_saved or not launch.inherited)
        is_too_costly = can_be_retrained and not needed and noise > 0.7
        checkpoint = save() if wanted and not is_too_costly else None
        has_saved = has_saved or checkpoint is not None
        report = Report(step, metrics, 0, 0, 0)
        stepped = StepReported(*stamp(), report, checkpoint, can_save, resumable, loop_end)
        stepped.is_left_unsaved = wanted and is_too_costly
        if step < holds_until and checkpoint is None and noise < 0.8:
            stepped.waits = False
            yield stepped
            continue
        verdict = yield stepped
        assert isinstance(verdict, StepReply), "a reply is to another question"
        bar, offer_from, holds_until = (
            verdict.save_threshold,
            verdict.offer_from,
            verdict.holds_until,
        )
        if verdict.save and can_save and checkpoint is None:
            yield CheckpointSaved(*stamp(), save())
        if not verdict.go_on:
            yield end("obeyed")
    yield end("returned", cause=Cause.REACHED_MAX_STEPS if loop_end and last < loop_end else None)
