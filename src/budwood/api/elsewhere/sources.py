"""Telling the kinds of source apart: an Optuna study, a run of Budwood's, or a table."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from budwood.api.elsewhere.past_result import PastResult
from budwood.api.elsewhere.runs import results_of_run
from budwood.api.elsewhere.tables import results_of_table
from budwood.protocol.goal import Goal
from budwood.results.run import Run, load

_TEXT_TABLES = (".csv", ".tsv", ".txt")


def list_sources(given: Any) -> list[Any]:
    """Returns the sources in an argument that takes one source, or a list of them."""
    if given is None:
        return []
    is_list = isinstance(given, list | tuple)
    if is_list and not any(isinstance(item, Mapping) for item in given):
        return list(given)
    return [given]


def read_source(source: Any, goal: Goal, *, is_same_problem: bool) -> list[PastResult]:
    """Returns the source's results, with their scores under the names of `goal`.

    A study or a run of a related problem may have other objectives. Each of its results then has
    its rank in that source in place of a score.
    """
    if isinstance(source, str | os.PathLike):
        return _read_path(os.fspath(source), goal, is_same_problem)
    if isinstance(source, Run):
        return results_of_run(source, goal, is_same_problem)
    optuna = sys.modules.get("optuna")
    if optuna is not None and isinstance(source, optuna.Study):
        from budwood.api.elsewhere.studies import results_of_study

        return results_of_study(source, goal, is_same_problem)
    is_from_python = isinstance(source, list | tuple)
    return results_of_table(_rows_of(source), "the table", goal, keeps_types=is_from_python)


def _read_path(given: str, goal: Goal, is_same_problem: bool) -> list[PastResult]:
    path = Path(given).expanduser()
    if path.is_dir():
        return results_of_run(load(path), goal, is_same_problem)
    if "://" in given or path.suffix.lower() not in (*_TEXT_TABLES, ""):
        raise ValueError(
            f"{given} is neither a CSV file nor a run folder. Open a study with "
            "optuna.load_study, or another kind of table with pandas, and pass that"
        )
    if not path.exists():
        raise ValueError(f"there is no file or run folder at {path.absolute()}")
    from budwood.data.files.delimited import read_rows  # It needs numpy, which is slow to import.

    return results_of_table(read_rows(path), path.name, goal, keeps_types=False)


def _rows_of(table: Any) -> list[Mapping[Any, Any]]:
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return list(table)
    if isinstance(table, Mapping) and all(map(_is_a_column, table.values())):
        return [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
    if hasattr(table, "to_dicts"):  # This is a data frame of Polars.
        return list(table.to_dicts())
    if hasattr(table, "to_dict") and hasattr(table, "columns"):
        return list(table.to_dict("records"))
    if isinstance(table, Mapping):
        raise TypeError(
            "it is one dict of values. Give a list of dicts, each with a result, or else give a "
            "configuration to try as first=[...]"
        )
    raise TypeError(
        "it must be an Optuna study, a Budwood run or its folder, a data frame, a CSV file or a "
        f"list of dicts, not a {type(table).__name__}"
    )


def _is_a_column(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | Mapping)
