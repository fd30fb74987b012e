"""Comparing a call with the run that it continues."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from budwood.errors import StorageError
from budwood.identity.options import OptionNames
from budwood.layout import Layout
from budwood.protocol.records import ObjectRecord, TrialRecord
from budwood.store.schema import RunRecord, storage_errors
from budwood.trial.inherit.origins import inherited_from
from budwood.wording import abridged

_MOST_IDS_SHOWN = 10


def require_same_run(old: RunRecord, new: RunRecord, layout: Layout) -> None:
    """Raise a `ValueError` if the call differs from the run in a way that is not allowed."""
    where = f"the run at {layout.root}"
    if old.kind != new.kind and "train" in (old.kind, new.kind):
        raise ValueError(f"{where} was made by bw.{old.kind}, not bw.{new.kind}: choose a new path")
    if old.goal != new.goal:
        raise ValueError(
            f"{where} has {old.goal}, but this call has {new.goal}. "
            "A run's objective cannot change: choose a new path"
        )
    if old.kind == "train" and old.space != new.space:
        edits = "; ".join(_edits(old.space, new.space))
        raise ValueError(
            f"{where} has another configuration ({edits}). To train with the new configuration, "
            "choose a new path and give the job's latest checkpoint as start_from="
        )


def require_same_start(old_id: str, new_id: str, layout: Layout) -> None:
    """Raise a `ValueError` if `inherit` would have no effect, as the run has begun otherwise.

    The arguments are the ids of the run's and the call's copies of `start_from`.
    """
    inherits = {inherited_from(old_id), inherited_from(new_id)}
    if old_id != new_id and not inherits <= {None, "state"}:
        raise ValueError(
            f"the run at {layout.root} did not begin with this call's start_from and inherit, and "
            "would continue as it began: choose a new path for each update"
        )


def files_written_since(layout: Layout, args: Mapping[str, Any]) -> Iterator[str]:
    """Yields a warning for each file that `args` names, and that is newer than the run's record.

    Such a file is no part of a revision, since it may as well be one that the trials write.
    """
    records = (layout.record, f"{layout.record}-wal")
    write_times = [os.path.getmtime(path) for path in records if os.path.isfile(path)]
    for name, value in args.items():
        is_a_file = isinstance(value, str | os.PathLike) and os.path.isfile(value)
        if write_times and is_a_file and os.path.getmtime(value) > max(write_times):
            yield (
                f"args[{name!r}] names {os.fspath(value)}, which was written after this run's last "
                "call. The run keeps the results that it has: if the data is new, use a new path"
            )


def require_fit_for_a_tuner(old: RunRecord, trials: Iterable[TrialRecord], layout: Layout) -> None:
    """Raise a `ValueError` if the run is a search with checkpoints, which a Tuner cannot keep."""
    has_state = (trial.named_checkpoints or trial.resumable for trial in trials)
    if old.kind == "tune" and (old.remote is not None or any(has_state)):
        raise ValueError(
            f"the run at {layout.root} was made by bw.tune and has checkpoints, which bw.Tuner "
            "cannot look after: continue it with bw.tune, or choose a new path"
        )


def untold_trials(old: RunRecord, trials: Iterable[TrialRecord]) -> str | None:
    """Returns a warning if `bw.tune` takes over trials that a Tuner has given out."""
    ids = [trial.id for trial in trials if trial.status == "running"]
    if old.kind != "Tuner" or not ids:
        return None
    listed = abridged(ids, _MOST_IDS_SHOWN)
    return (
        f"bw.Tuner gave out trials that it was never told of ({listed}). "
        "This call runs them from their first step, unless their reports have ended them"
    )


def changes(old: RunRecord, new: RunRecord) -> Iterator[str]:
    """Yields a warning for each way in which the call differs from the run, and is allowed to."""
    for edit in _edits(old.space, new.space):
        yield f"the space has changed: {edit}"
    if old.seed != new.seed:
        yield f"the seed has changed from {old.seed} to {new.seed}; it applies to new trials"


def recorded_objects(
    old: RunRecord | None, names: OptionNames, layout: Layout
) -> dict[str, ObjectRecord] | None:
    """Returns what the run is to keep about the objects of its space, from this call on."""
    if names.earlier is None:  # This call's space has no objects.
        return {} if old is None else old.objects
    if has_outdated_names(old, names):
        raise StorageError(f"another call has just changed the run at {layout.root}: try again")
    return names.records


def has_outdated_names(old: RunRecord | None, names: OptionNames) -> bool:
    """Returns True if another call has changed the run's objects since `names` were given.

    That can happen because the names are given before a call holds the run's lock.
    """
    if old is None or names.earlier is None:
        return False
    return old.objects not in (None, names.earlier.records)


def set_trial_folders_aside(trials: Iterable[TrialRecord], layout: Layout) -> None:
    """A trial that starts over must not find, and go on from, the files of its earlier life."""
    for trial in trials:
        folder = layout.trial_dir(trial.id)
        if folder.exists():
            with storage_errors(layout, "write to"):
                folder.rename(f"{folder}-until-attempt-{len(trial.attempts)}")


def _edits(old_space: dict[str, str], new_space: dict[str, str]) -> Iterator[str]:
    for name in old_space | new_space:
        if name not in old_space:
            yield f"{name} was added: {new_space[name]}"
        elif name not in new_space:
            yield f"{name} was removed"
        elif old_space[name] != new_space[name]:
            yield f"{name} was {old_space[name]}, and is now {new_space[name]}"


def remote_folder(old: RunRecord | None, url: str | None, layout: Layout) -> str | None:
    """Returns the run's folder under `checkpoint_url`, or None if the call gives no URL.

    Each run has a folder of its own, so that several runs can be given the same URL.
    """
    base_url = (url or "").removesuffix("/")
    if old is not None and old.remote is not None:
        recorded_url, _, _ = old.remote.rpartition("/")
        if recorded_url != base_url:
            raise ValueError(
                f"the run at {layout.root} keeps its checkpoints under {recorded_url}, so it needs "
                f"checkpoint_url={recorded_url!r}, not {url!r}"
            )
        return old.remote
    if not url:
        return None
    name = re.sub(r"[^\w.-]", "_", layout.root.name)
    return f"{base_url}/{name}-{os.urandom(4).hex()}"
