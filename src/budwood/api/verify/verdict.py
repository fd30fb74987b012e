"""Comparing the traces of a function, and putting the outcome into words."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from budwood.api.verify.result import Verdict, Verification
from budwood.api.verify.trace import Trace, differing_names, first_difference, names_in
from budwood.wording import plural, quoted

STATELESS = Verification(
    verdict="stateless",
    reason=(
        "the function has no state, so there is no restart to verify. Its trials are never "
        "paused, and start again from the beginning after a kill.\n"
        "To give it state, loop over bw.steps(n, model=model)."
    ),
)
_CURE_FOR_CHANCE = (
    "Restarts cannot be judged until two uninterrupted runs agree. Seed each random number "
    "generator that the function creates, for example from bw.context().seed. If the difference "
    "does not matter, as with a time, pass its name to the option ignore."
)
_CURE_FOR_LOST_STATE = (
    "Something that the loop changes is not restored. If no such variable is named here, look for "
    "a global, a file or a library's own state. Make it inside the function, in a form that can be "
    "saved. If the difference does not matter, pass its name to the option ignore."
)


def judge(
    unbroken: Trace, repeated: Trace, restarted: Trace, ignored: Collection[str]
) -> Verification:
    """`repeated` is the second unbroken run. The names in `ignored` are not compared."""
    noise = differing_names(unbroken.digests, repeated.digests).difference(ignored)
    has_metrics = bool(names_in(unbroken.metrics).difference(ignored))
    metrics_differ = first_difference(unbroken.metrics, repeated.metrics, ignored) is not None
    # Only metrics that agree show that the variables which differ do not matter.
    if metrics_differ or (noise and not has_metrics):
        result = _compare("not deterministic", unbroken, repeated, ignored, ignored)
        assert result is not None
    else:
        result = _judge_restarts(unbroken, restarted, ignored, noise)
        result = replace(result, noise=tuple(sorted(noise)))
    return replace(result, found=restarted.found)


def _judge_restarts(
    unbroken: Trace, restarted: Trace, ignored: Collection[str], noise: set[str]
) -> Verification:
    if restarted.failed_after is not None:
        reason = f"the function fails when it resumes from step {restarted.failed_after}: "
        return Verification(
            verdict="incomplete",
            reason=reason + str(restarted.error),
            step=restarted.failed_after + 1,
        )
    ignored_variables = noise.union(ignored)
    difference = _compare("incomplete", unbroken, restarted, ignored, ignored_variables)
    if difference is not None:
        return difference
    if restarted.inexact is not None:
        reason = f"no difference has shown yet, but {restarted.inexact}."
        return Verification(verdict="incomplete", reason=reason)

    steps = plural(max(unbroken.metrics, default=0), "step")
    if not restarted.restarts:
        reason = (
            f"the function was never restarted in its {steps}, as it saved no step before its "
            "last. Verify more steps, or a configuration that trains for longer."
        )
        return Verification(verdict="untested", reason=reason)

    metrics = names_in(unbroken.metrics).difference(ignored)
    variables = names_in(unbroken.digests).difference(ignored_variables)
    if not (metrics or variables):
        reason = f"there is nothing to compare, as the function reported no metric in {steps}."
        return Verification(verdict="untested", reason=reason)
    compared = [plural(len(metrics), "metric")]
    if variables:
        compared.append(plural(len(variables), "variable"))
    reason = (
        f"{steps} with {plural(restarted.restarts, 'restart')} gave the same values as an "
        f"uninterrupted run, in {' and '.join(compared)}."
    )
    return Verification(verdict="exact", reason=reason)


def _compare(
    verdict: Verdict,
    unbroken: Trace,
    other: Trace,
    ignored_metrics: Collection[str],
    ignored_variables: Collection[str],
) -> Verification | None:
    """Returns the verdict with its evidence, or None if the two traces agree."""
    metrics = first_difference(unbroken.metrics, other.metrics, ignored_metrics)
    variables = first_difference(unbroken.digests, other.digests, ignored_variables)
    steps = [difference.step for difference in (metrics, variables) if difference is not None]
    if not steps:
        return None

    is_restarted = verdict == "incomplete"
    subject = (
        "a restarted run differs from an uninterrupted one"
        if is_restarted
        else "two uninterrupted runs differ"
    )
    lines = [f"{subject}, from step {min(steps)} on."]
    if metrics is not None:
        name = metrics.names[0]
        expected = _value_in_words(unbroken, metrics.step, name)
        seen = _value_in_words(other, metrics.step, name)
        values = f"{seen} in place of {expected}" if is_restarted else f"{expected}, then {seen}"
        lines.append(f"  First metric: {name!r}, at step {metrics.step}: {values}")
    if variables is not None:
        noun = "variable" if len(variables.names) == 1 else "variables"
        lines.append(f"  First {noun}: {quoted(variables.names)}, at step {variables.step}")
    if other.inexact is not None:
        lines.append(f"  Known cause: {other.inexact}")
    lines.append(_CURE_FOR_LOST_STATE if is_restarted else _CURE_FOR_CHANCE)
    return Verification(
        verdict=verdict,
        reason="\n".join(lines),
        step=min(steps),
        metric=None if metrics is None else metrics.names[0],
        variables=() if variables is None else variables.names,
    )


def _value_in_words(trace: Trace, step: int, metric: str) -> str:
    metrics = trace.metrics.get(step, {})
    return repr(metrics[metric]) if metric in metrics else "no value"
