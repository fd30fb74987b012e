"""Checking the arguments of a call, and sorting them into the request that the driver executes."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from budwood.api.algorithms import check_callbacks
from budwood.api.call import Call
from budwood.api.function import check_function, check_wrap, unwrap_partial
from budwood.api.option_texts import describe_options
from budwood.api.options import Options
from budwood.api.placement import RunPlacement
from budwood.api.plan import make_plan
from budwood.core.plan import Plan
from budwood.driver.earlier_objects import read_earlier_objects
from budwood.driver.origin import Origin
from budwood.driver.resume import files_written_since
from budwood.driver.run import RunRequest
from budwood.errors import BudwoodError, about_argument
from budwood.files import AnyPath
from budwood.identity.options import OptionNames
from budwood.layout import Layout
from budwood.space.oversights import nothing_to_search, oversights_in
from budwood.trial.inherit.origins import Inherit, as_origin
from budwood.trial.job import Job
from budwood.trial.model import Adapter
from budwood.validate import require_bool, require_float, require_int, require_one_of

if TYPE_CHECKING:
    from budwood.api.replay import ScheduleEntries


def search_request(
    fn: Callable[..., Any],
    space: Mapping[str, Any] | None,
    options: Options,
    needs_objective: bool = True,
) -> RunRequest:
    """Returns the request for a search, as `bw.tune` and `budwood run` start it."""
    call = Call(kind="tune", fn=fn, space=space, options=options, needs_objective=needs_objective)
    return make_request(call)


def job_request(
    fn: Callable[..., Any],
    config: Mapping[str, Any] | None,
    options: Options,
    schedule: ScheduleEntries | None = None,
) -> RunRequest:
    """Returns the request for one job, as `bw.train` and `budwood train` start it."""
    # A job is a run of one trial, and the next call retries that trial if it has failed.
    options = replace(options, trials=1, parallel=1, searcher="random", retry_failed=True)
    replay = None
    if schedule is not None:
        from budwood.api.replay import ScheduleReplay  # Other runs skip this import.

        replay = ScheduleReplay(schedule, config, options)
        config = replay.entries[0].config
        options = replay.options
    return make_request(
        Call(
            kind="train", fn=fn, space=config, options=options, needs_objective=False, replay=replay
        )
    )


def make_request(call: Call) -> RunRequest:
    """Check every argument of a call. Nothing is written, and no process is started."""
    options = call.options
    _refuse_reimported_script()
    args = check_function(call.fn, options.args)
    check_wrap(options.wrap)

    placement = RunPlacement(call.fn, options)
    layout = Layout(_run_folder(options.path, call.fn))
    option_names = OptionNames(partial(read_earlier_objects, layout))
    plan = make_plan(call, placement, option_names)
    notes = placement.notes
    warnings = [
        *oversights_in(plan.space),
        *_repeats_in_first(plan),
        *files_written_since(layout, args),
        *_in_a_folder_that_ray_removes(layout),
    ]
    if options.known_results is not None or options.related_results is not None:
        # Other runs skip this import.
        from budwood.api.elsewhere.arguments import with_results_from_elsewhere

        extended = with_results_from_elsewhere(plan, options, layout.root)
        plan = extended.plan
        notes = [*notes, *extended.notes]
        warnings = [*warnings, *extended.warnings]
    job = _make_job(call, args, plan, placement, layout)
    if options.backend == "local":
        _require_enough_open_files(plan, placement)

    origin = _check_origin(options, plan)
    space_description = plan.space.describe()
    if call.replay is not None:
        space_description |= call.replay.describe(plan.space)
        call.replay.check_entries(first_step=origin.record.step if origin else 0)

    return RunRequest(
        kind=call.kind,
        plan=plan,
        job=job,
        make_backend=partial(placement.backend_factory.make, job, placement.has_groups),
        inline=placement.is_inline,
        seed=_check_seed(options.seed),
        origin=origin,
        callbacks=check_callbacks(options.callbacks),
        quiet=require_bool("quiet", options.quiet),
        notes=notes,
        space=space_description,
        most_workers=placement.most_workers,
        checkpoint_url=placement.backend_factory.checkpoint_url,
        warnings=warnings,
        warning_without_suggest=_warning_without_suggest(call, plan),
        option_names=option_names,
        options=describe_options(options, is_job=call.kind == "train"),
    )


def _repeats_in_first(plan: Plan) -> Iterator[str]:
    indexes: dict[str, int] = {}
    for index, config in enumerate(plan.first):
        earlier = indexes.setdefault(plan.space.codec.key(config), index)
        if earlier != index:
            yield (
                f"first[{index}] equals first[{earlier}], and gets no trial of its own. To try it "
                "again, give repeats=; to bring in old scores, give known_results="
            )


def _warning_without_suggest(call: Call, plan: Plan) -> str | None:
    if call.kind == "train" or plan.population:
        return None
    return nothing_to_search(plan.space, expects_more=plan.repeats < plan.trials < math.inf)


def _make_job(
    call: Call, args: dict[str, Any], plan: Plan, placement: RunPlacement, layout: Layout
) -> Job:
    """Collect what every worker needs to know."""
    fn = call.fn
    close_worker = None
    if isinstance(call.fn, type):  # The function is a subclass of `bw.Model`.
        fn = Adapter(call.fn, plan.max_steps)
        close_worker = getattr(call.fn, "close_worker", None)
    options = call.options
    return Job(
        fn=fn,
        args=args,
        wrap=options.wrap,
        objects=plan.space.codec.objects,
        goal=plan.goal,
        layout=layout,
        max_steps=plan.max_steps,
        checkpoint_every=require_float("checkpoint_every", options.checkpoint_every, least=0),
        strategy=placement.strategy,
        defers_saves=not placement.is_inline,
        saves_step_before_last=call.kind == "train",
        needs_state=plan.population is not None,
        finds_state=require_bool("find_state", options.find_state),
        close_worker=close_worker,
    )


def _refuse_reimported_script() -> None:
    """Raise if multiprocessing is importing the user's script in a process that it has spawned."""
    module = sys.modules.get("multiprocessing.process")
    if module is not None and getattr(module.current_process(), "_inheriting", False):
        raise BudwoodError(
            "multiprocessing is importing this script again in a new process, which would start "
            'the run again: put the call under `if __name__ == "__main__":`'
        )


def _require_enough_open_files(plan: Plan, placement: RunPlacement) -> None:
    from budwood.system.open_files import require_room_for

    most_trials = min(plan.trials, plan.population or math.inf)
    require_room_for(placement.most_processes(most_trials))


def _check_origin(options: Options, plan: Plan) -> Origin | None:
    """Returns the checkpoint from which every trial starts, if there is such a checkpoint."""
    require_one_of("inherit", options.inherit, get_args(Inherit))
    if options.start_from is None:
        if options.inherit != "state":
            raise ValueError(
                f"inherit={options.inherit!r} says what to take from a checkpoint, but there is "
                "none: give start_from=, or leave inherit out to train from scratch"
            )
        return None
    origin = Origin(options.start_from)
    origin.record = as_origin(origin.record, options.inherit)
    if plan.max_steps is not None and origin.record.step >= plan.max_steps:
        raise ValueError(
            f"start_from is at step {origin.record.step}, so max_steps={plan.max_steps} leaves "
            "nothing to run: the count of steps starts at the checkpoint's step. To count from 0 "
            'again, give inherit="weights+optimizer"'
        )
    return origin


def _check_seed(seed: int | None) -> int | None:
    if seed is None:
        return None
    return require_int("seed", seed, least=0) % 2**63


def _run_folder(path: AnyPath | None, fn: Callable[..., Any]) -> Path:
    if path is None:
        return _new_run_folder(fn)
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be the path of a folder, not {path!r}")
    if not str(path) or "://" in str(path):
        problem = f"path must name a folder on this machine, not {path!r}"
        raise about_argument("path", ValueError(problem))
    return Path(path).expanduser().absolute()


def _in_a_folder_that_ray_removes(layout: Layout) -> list[str]:
    """A job that is submitted to Ray runs in a copy of its `working_dir`, in Ray's cache."""
    if not {"runtime_resources", "working_dir_files"} <= set(layout.root.parts):
        return []
    return [
        f"the run folder {layout.root} is in Ray's copy of the job's working_dir, which Ray may "
        "remove once the job has ended. Give an absolute path to a folder that lasts"
    ]


def _new_run_folder(fn: Callable[..., Any]) -> Path:
    """Returns a path that no other run has, named after the function and the time."""
    name = getattr(unwrap_partial(fn), "__name__", "run")
    if not name.isidentifier():  # A lambda is called "<lambda>".
        name = "run"
    timestamp = time.strftime("%Y%m%d-%H%M%S")
    return Path("budwood-runs", f"{name}-{timestamp}-{os.urandom(2).hex()}").absolute()
