"""The call `bw.verify`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from budwood.api.options import Amount, Options, as_list
from budwood.api.verify.jobs import TraceMaker
from budwood.api.verify.result import Verification
from budwood.api.verify.trace import Trace, names_in
from budwood.api.verify.verdict import STATELESS, judge
from budwood.errors import did_you_mean
from budwood.system.forks import require_worker_processes
from budwood.terminal import unencodable_text_escaped
from budwood.trial.job import Wrap
from budwood.validate import require_bool, require_int


def verify(
    fn: Callable[..., Any],
    config: Any = None,
    *,
    steps: int = 3,
    ignore: str | Sequence[str] = (),
    args: Mapping[str, Any] | None = None,
    wrap: Wrap | None = None,
    find_state: bool = True,
    cpus: Amount = 1,
    gpus: Amount = 0,
    seed: int = 0,
    quiet: bool = False,
) -> Verification:
    """Test whether a training function gives the same numbers after a restart.

    The function's first steps are run three times: twice without interruption, and once with a
    restart in a fresh process after each step. The call prints what it found, and returns a
    `Verification`, which is true only if all three runs agree.

    Args:
        config: The configuration that is passed to `fn`.
        steps: The number of steps to run, which must be at least 2.
        ignore: The names of the metrics and variables that may differ, such as a reported time.
        seed: The seed that all three runs share.
        quiet: If True, nothing is printed.

    Raises:
        RunFailed: The function fails even without a restart.

    >>> import budwood as bw
    >>> def count(config):
    ...     state = {"total": 0}
    ...     for step in bw.steps(10, state=state):
    ...         state["total"] += config["by"]
    ...         bw.report(total=state["total"])
    >>> bw.verify(count, {"by": 2}, quiet=True)
    Verification('exact')
    """
    require_worker_processes("bw.verify")
    ignored = _check_names(ignore)
    require_bool("quiet", quiet)
    options = Options(
        max_steps=require_int("steps", steps, least=2),
        args=args,
        wrap=wrap,
        find_state=find_state,
        cpus=cpus,
        gpus=gpus,
        seed=require_int("seed", seed, least=0),
    )
    maker = TraceMaker(fn, config, options)
    result = replace(_run_and_judge(maker, ignored), warnings=maker.warnings)
    if not quiet:
        with unencodable_text_escaped():
            print(result, flush=True)
    return result


def _run_and_judge(maker: TraceMaker, ignored: list[str]) -> Verification:
    unbroken = maker.unbroken()
    if not unbroken.has_state:
        return STATELESS
    _require_known(ignored, unbroken)
    # The restarted run comes between the other two. If a coarse clock has moved on for that run,
    # it has also moved on for the last, and so is known to be noise.
    restarted = maker.restarted()
    return judge(unbroken, maker.unbroken(), restarted, ignored)


def _check_names(ignore: str | Sequence[str]) -> list[str]:
    names = as_list(ignore)
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"ignore must be a name or a list of names, not {ignore!r}")
    return names


def _require_known(ignored: list[str], trace: Trace) -> None:
    known = sorted(names_in(trace.metrics) | names_in(trace.digests))
    for name in ignored:
        if name not in known:
            raise ValueError(
                f"{name!r} cannot be ignored, as the function has no such metric or variable "
                f"(it has: {', '.join(known) or 'none'}).{did_you_mean(name, known)}"
            )
