"""What must hold of a model on parameter servers, beside all that must hold of any run."""

import math

import numpy as np

from simulator.servers.model import Ledger
from simulator.servers.reference import Reference

_TOLERANCE = 1e-9
"""The gradients of an update are added in any order."""


def ledger_in(values):
    """Returns the ledger in the values of a checkpoint."""
    return Ledger(*values["model"]["entries"].numpy())


def of_checkpoint(function, lr, checkpoint, values, restored_ledger):
    """Check a checkpoint as it is written. `restored_ledger` is that of the attempt's start."""
    ledger = ledger_in(values)
    assert ledger.latest_version == checkpoint.version, "a checkpoint has another version's model"
    _check_records(function, ledger, checkpoint.position)
    _check_staleness(function.strategy, ledger)
    _check_weights(values["model"], Reference(function, lr, ledger), checkpoint.version)
    if restored_ledger is not None:
        saved = restored_ledger.times > 0
        is_kept = ledger.version[saved] == restored_ledger.version[saved]
        assert is_kept.all(), "a saved update was lost"


def _check_records(function, ledger, position):
    assert ledger.times.max() <= 1, "a record was trained on twice in one epoch"
    assert ledger.times[: position.step].all(), "a record was left out of its epoch"
    expected = position.step * function.updates_in_a_step + position.batch
    assert ledger.latest_version == expected, f"the model is not that of {position}"
    sizes = np.bincount(ledger.version.astype(int).ravel())
    for version, size in enumerate(sizes[1:], start=1):
        # In async mode, the short batch of a pass may be overtaken by a full one.
        is_short_batch = size == function.records % function.batch_size
        assert size == function.batch_size or is_short_batch, f"update {version} has {size} records"


def _check_staleness(strategy, ledger):
    staleness = (ledger.version - 1 - ledger.version_seen)[ledger.times > 0]
    bound = 0 if strategy.mode == "sync" else strategy.max_staleness
    if bound is not None:
        assert (staleness <= bound).all(), f"a gradient was {staleness.max():g} versions behind"


def _check_weights(model, reference, version):
    rows = dict(zip(model["rows.ids"].tolist(), model["rows.weight"][:, 0].tolist(), strict=True))
    expected = reference.rows
    assert rows.keys() == expected.keys(), f"the rows are not those of an unbroken run: {rows}"
    pairs = [(rows[key], expected[key]) for key in rows]
    pairs.append((model["bias"].item(), reference.bias))
    pairs.append((model["clock.weight"].sum().item(), version))
    for ours, theirs in pairs:
        is_close = math.isclose(ours, theirs, abs_tol=_TOLERANCE)
        assert is_close, f"a weight is {ours}, and {theirs} in an unbroken run"


def of_scores(scores, version):
    """Check the result of `evaluate` or of a monitor, which was to score this version."""
    scored = {scores["first_version"], scores["last_version"]}
    assert scored == {version}, f"the versions {scored} were scored in place of {version}"
    assert scores["error"] < _TOLERANCE, "the scored weights are not those of an unbroken run"


def at_end(record, function):
    """A fault may cost an attempt, but never a trial."""
    for trial in record.trials.values():
        assert trial.status != "failed", f"trial {trial.id} has failed: {trial.reason}"
        if trial.status == "completed":
            assert trial.step == function.steps, f"trial {trial.id} has ended early"
    has_completed = any(trial.status == "completed" for trial in record.trials.values())
    assert has_completed, "no trial has got to its end"
