"""Comparing a call with the run that it continues."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from budwood.driver.fingerprint import has_changed
from budwood.layout import Layout
from budwood.store.schema import RunRecord


def _edits(old: dict[str, str], new: dict[str, str]) -> Iterator[str]:
    for name in old | new:
        if name not in old:
            yield f"{name} was added: {new[name]}"
        elif name not in new:
            yield f"{name} was removed"
        elif old[name] != new[name]:
            yield f"{name} was {old[name]}, and is now {new[name]}"


def require_same_run(old: RunRecord, new: RunRecord, layout: Layout) -> None:
    where = f"the run at {layout.root}"
    if old.kind != new.kind:
        raise ValueError(f"{where} was made by bw.{old.kind}, not bw.{new.kind}: choose a new path")
    if old.goal != new.goal:
        raise ValueError(
            f"{where} has {old.goal}, but this call has {new.goal}. "
            "A run's objective cannot change: choose a new path"
        )
    if old.kind == "train" and (edits := list(_edits(old.space, new.space))):
        raise ValueError(
            f"{where} has another configuration ({'; '.join(edits)}). To go on with this one, "
            "choose a new path and give the job's latest checkpoint as start_from="
        )


def remote_folder(old: RunRecord | None, url: str | None, layout: Layout) -> str | None:
    """Each run has a folder of its own under the URL, so that several can be given the same."""
    if old is None or old.remote is None:
        name = re.sub(r"[^\w.-]", "_", layout.root.name)
        return url and f"{url.removesuffix('/')}/{name}-{os.urandom(4).hex()}"
    if (recorded := old.remote.rpartition("/")[0]) != (url or "").removesuffix("/"):
        raise ValueError(
            f"the run at {layout.root} keeps its checkpoints under {recorded}, so it needs "
            f"checkpoint_url={recorded!r}, not {url!r}"
        )
    return old.remote


def changes(old: RunRecord, new: RunRecord) -> Iterator[str]:
    for edit in _edits(old.space, new.space):
        yield f"the space has changed: {edit}"
    if has_changed(old.code, new.code):
        yield (
            "the function's code has changed; the earlier trials ran the old code. Finished ones "
            "are not run again: to train one further, use a new path and start_from"
        )
    if old.seed != new.seed:
        yield f"the seed has changed from {old.seed} to {new.seed}; it applies to new trials"
