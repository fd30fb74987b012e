"""`evaluate` and `monitor`: metrics over a whole data set, whichever workers share it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from budwood.data.sources import Collate, Source
from budwood.protocol.records import Scalar
from budwood.torch.inference import make_scorer, run_scorer
from budwood.torch.weighted_means import mean_and_weight
from budwood.trial import calls
from budwood.trial.metrics import to_metrics
from budwood.trial.scorer import Cadence, Monitor, Scorer
from budwood.trial.step_loop import Phase
from budwood.validate import require_float, require_int


def evaluate(
    model: Any,
    score: Callable[[Any], Any],
    data: Any,
    *,
    batch_size: int = 512,
    combine: Callable[[Any], Any] | None = None,
    collate: Collate | None = None,
) -> Any:
    """Compute metrics over all of the data, in eval mode and without gradients, and return them.

    The workers share the work, and each sample is scored once. The data is cut into the same
    batches however many workers there are, so the result does not depend on their number.

    Args:
        model: The module to put into eval mode, or a list of modules.
        score: A function that takes a batch of the data, and returns a dict of metrics. Each metric
            is a mean over the batch, or a pair `(mean, weight)`.
        data: An array or a tensor, a tuple or dict of these, a map-style data set, or the result of
            `bw.records`.
        batch_size: The number of samples in each call of `score`.
        combine: A function for a metric that needs all the outputs at once, such as AUC. `score`
            then returns tensors with a row for each sample, alone or in a tuple or dict. These
            tensors are joined in the data's order and passed to `combine`, whose result is
            returned.
        collate: For a data set, a function that makes a batch from a list of samples.

    >>> model = torch.nn.Identity()
    >>> evaluate(model, lambda x: {"mean": x.mean()}, torch.tensor([1.0, 2.0, 6.0]), batch_size=2)
    {'mean': 3.0}
    >>> evaluate(model, model, torch.tensor([1, 2, 6]), combine=torch.median)
    tensor(2)
    """
    scorer = _metrics_scorer(model, score, Source(data, collate), batch_size, combine)
    return run_scorer("evaluate", scorer)


def monitor(
    model: Any,
    score: Callable[[Any], Any],
    data: Any,
    *,
    versions: int | None = None,
    seconds: float | None = None,
    batch_size: int = 512,
    combine: Callable[[Any], Any] | None = None,
    collate: Collate | None = None,
) -> None:
    """Evaluate the model regularly during training. Call this above the loop over `bw.steps`.

    The results appear in `trial.evaluations`. Under a parameter server, training goes on during an
    evaluation. Outside a run, this call does nothing.

    Args:
        versions: The number of updates between two evaluations.
        seconds: The time between two evaluations. Give either this or `versions`.

    >>> monitor(torch.nn.Identity(), lambda x: {"mean": x.mean()}, torch.ones(9), versions=100)
    """
    if (versions is None) == (seconds is None):
        raise TypeError("monitor needs either versions= or seconds=, to say how often")
    if versions is not None:
        versions = require_int("versions", versions, least=1)
    if seconds is not None:
        seconds = require_float("seconds", seconds, above=0)
    scorer = _metrics_scorer(model, score, Source(data, collate), batch_size, combine)

    def merge_to_metrics(scores: list[Any]) -> dict[str, Scalar]:
        result = scorer.merge(scores)
        if not isinstance(result, Mapping):
            raise TypeError(f"a monitor's combine must return a dict, not {type(result).__name__}")
        return to_metrics(result, goal=None)

    session = calls.running_session("monitor")
    if session is None:
        return
    if session.parts.loop.phase is not Phase.BEFORE_LOOP:
        raise RuntimeError("call monitor once, above the loop over bw.steps")
    cadence = Cadence(versions, seconds)
    session.parts.monitors.add(Monitor(replace(scorer, merge=merge_to_metrics), cadence))


def _metrics_scorer(
    model: Any,
    score: Callable[[Any], Any],
    source: Source,
    batch_size: int,
    combine: Callable[[Any], Any] | None,
) -> Scorer:
    if combine is None:
        return make_scorer(
            model,
            source,
            batch_size,
            score=lambda data, ids: _weighted_sums(score(data), len(ids)),
            merge=_overall_means,
        )
    return make_scorer(
        model,
        source,
        batch_size,
        score=lambda data, ids: _copy_to_cpu(score(data)),
        merge=lambda batches: combine(_concatenate(batches)),
    )


# Without `combine`, the score of a batch is a mean for each metric.


class _WeightedSum(NamedTuple):
    """One metric of one batch."""

    total: float
    """The mean times its weight."""
    weight: float


def _weighted_sums(means: Any, sample_count: int) -> dict[str, _WeightedSum]:
    if not isinstance(means, Mapping):
        raise TypeError(
            f'score must return a dict such as {{"accuracy": ...}}, not {type(means).__name__}; '
            "to collect outputs, give combine="
        )
    sums = {}
    for name, value in means.items():
        mean, weight = mean_and_weight(value, sample_count, repr(name))
        # A mean over no samples is NaN, and must not spoil the other batches' means.
        total = float(mean) * weight if weight > 0 else 0
        sums[name] = _WeightedSum(total, weight)
    return sums


def _overall_means(batches: list[dict[str, _WeightedSum]]) -> dict[str, float]:
    sums_by_name = defaultdict(list)
    for batch in batches:
        for name, weighted_sum in batch.items():
            sums_by_name[name].append(weighted_sum)
    means = {}
    for name, sums in sums_by_name.items():
        total = sum(each.total for each in sums)
        weight = sum(each.weight for each in sums)
        means[name] = total / weight if weight > 0 else math.nan
    return means


# With `combine`, the score of a batch is its outputs.


def _copy_to_cpu(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return {name: _copy_to_cpu(item) for name, item in outputs.items()}
    if isinstance(outputs, tuple | list):
        return tuple(_copy_to_cpu(item) for item in outputs)
    if not getattr(outputs, "shape", None):
        raise TypeError(f"with combine, score must return a row for each sample, not {outputs!r}")
    # Without the copy, a view would be sent with the whole tensor that it is a view of.
    return torch.as_tensor(outputs).to("cpu", copy=True)


def _concatenate(batches: list[Any]) -> Any:
    first = batches[0]
    if isinstance(first, dict):
        return {name: _concatenate([outputs[name] for outputs in batches]) for name in first}
    if isinstance(first, tuple):
        return tuple(_concatenate(list(column)) for column in zip(*batches, strict=True))
    return torch.cat(batches)
