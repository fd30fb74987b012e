"""Metrics over a whole data set, whichever workers share it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from budwood.errors import whole
from budwood.parallel.sources import Collate, Source
from budwood.torch import replicas
from budwood.torch.weighing import mean_and_weight
from budwood.trial import calls, streams


def evaluate(
    model: Any,
    score: Callable[[Any], Any],
    data: Any,
    *,
    batch_size: int = 512,
    combine: Callable[[Any], Any] | None = None,
    collate: Collate | None = None,
) -> Any:
    """Metrics over all of `data`, each sample once, in eval mode and with no gradients.

    `score(data)` returns a dict, in which each metric is a mean, or `(mean, weight)`. The data is
    cut into the same batches however many workers there are, so the result is the same too.

    For a metric that needs all the outputs, such as AUC, give `combine`. Then `score` returns
    tensors with a row for each sample, alone or in a tuple or dict. They are joined in the data's
    order, and `combine` of that is returned.

    >>> model = torch.nn.Identity()
    >>> evaluate(model, lambda x: {"mean": x.mean()}, torch.tensor([1.0, 2.0, 6.0]), batch_size=2)
    {'mean': 3.0}
    >>> evaluate(model, model, torch.tensor([1, 2, 6]), combine=torch.median)
    tensor(2)
    """
    source, size = Source(data, collate), whole("batch_size", batch_size, least=1)
    _, course, team = calls.stage("evaluate")
    layers = replicas.layers_of(replicas.parts_of(model)[0])
    starts = range(0, source.length, size)

    def operation() -> list[Any]:
        own = []
        with streams.apart(streams.own_seed()) as seed_for, torch.no_grad():
            for start in starts[team.rank :: team.size]:
                seed_for(start)
                ids = np.arange(start, min(start + size, source.length))
                scored = score(source.load(ids))
                own.append(_on_cpu(scored) if combine else _sums(scored, len(ids)))
        by_rank = team.gather(f"evaluate of {source.length} samples", own)
        return [by_rank[n % team.size][n // team.size] for n in range(len(starts))]

    def call() -> Any:
        modes = [layer.training for layer in layers]
        try:
            for module in replicas.parts_of(model)[0]:
                module.eval()
            scored = team.run(operation)
        finally:
            for layer, mode in zip(layers, modes, strict=True):
                if layer.training != mode:  # Parents come first, and set their children too.
                    layer.train(mode)
        return combine(_joined(scored)) if combine else _means(scored)

    return course.recorded(call)


def _sums(scored: Any, count: int) -> dict[str, tuple[float, float]]:
    if not isinstance(scored, Mapping):
        raise TypeError(
            f'score must return a dict such as {{"accuracy": ...}}, not {type(scored).__name__}; '
            "to collect outputs, give combine="
        )
    pairs = {name: mean_and_weight(value, count, repr(name)) for name, value in scored.items()}
    return {name: (float(mean) * w if w else 0, w) for name, (mean, w) in pairs.items()}


def _means(batches: list[dict[str, tuple[float, float]]]) -> dict[str, float]:
    means = {}
    for name in dict.fromkeys(name for sums in batches for name in sums):
        total, weight = map(
            sum, zip(*(sums[name] for sums in batches if name in sums), strict=True)
        )
        means[name] = total / weight if weight else float("nan")
    return means


def _on_cpu(outputs: Any) -> Any:
    if isinstance(outputs, Mapping):
        return {name: _on_cpu(item) for name, item in outputs.items()}
    if isinstance(outputs, tuple | list):
        return tuple(map(_on_cpu, outputs))
    if not getattr(outputs, "shape", None):
        raise TypeError(f"with combine, score must return a row for each sample, not {outputs!r}")
    return torch.as_tensor(outputs).to("cpu", copy=True)  # A view would be sent with all its base.


def _joined(batches: list[Any]) -> Any:
    if isinstance(first := batches[0], dict):
        return {name: _joined([outputs[name] for outputs in batches]) for name in first}
    if isinstance(first, tuple):
        return tuple(_joined(list(column)) for column in zip(*batches, strict=True))
    return torch.cat(batches)
