"""Trials as a pandas table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from budwood.results.trial import Trial

if TYPE_CHECKING:
    import pandas


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{name}.{key}" if name else str(key))
    else:
        yield name, value


def _rows(trial: Trial, history: bool) -> Iterator[dict[str, Any]]:
    own: dict[str, Any] = {"trial": trial.id}
    entries = trial.history
    if not history:
        own |= {"status": trial.status, "score": trial.score, "step": trial.step}
        own |= {"reason": trial.reason, "parent": trial.parent}
        entries = [entry for entry in entries if entry["step"] == trial.step] or [{}]
        entries = [trial.scores | entry for entry in entries]
    own.update(flatten(trial.config, "config"))
    for entry in entries:
        # A metric may share a column's name, as "score" often does.
        clashes = (entry.keys() & own.keys()) - {"step"}
        yield own | {f"metric.{key}" if key in clashes else key: entry[key] for key in entry}


def to_pandas(trials: list[Trial], history: bool) -> pandas.DataFrame:
    try:
        import pandas
    except ImportError:
        raise ImportError("run.to_pandas() needs pandas: pip install pandas") from None
    return pandas.DataFrame([row for trial in trials for row in _rows(trial, history)])
