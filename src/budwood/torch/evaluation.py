"""Metrics over a whole data set, whichever workers share it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from budwood.data.sources import Collate, Source
from budwood.torch import replicas
from budwood.torch.weighing import mean_and_weight
from budwood.transport.communicator import Communicator
from budwood.trial import calls
from budwood.trial.metrics import to_metrics
from budwood.trial.scorer import Cadence, Monitor, Scorer
from budwood.trial.state import rng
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
    return run("evaluate", _for_metrics(model, score, Source(data, collate), batch_size, combine))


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
    """Evaluate every so many `versions` of the model, or `seconds`. Call it above `bw.steps`.

    The other arguments are those of `evaluate`, and the results are `trial.evaluations`. Under a
    parameter server, training goes on meanwhile. Outside a run, this does nothing.

    >>> monitor(torch.nn.Identity(), lambda x: {"mean": x.mean()}, torch.ones(9), versions=100)
    """
    if (versions is None) == (seconds is None):
        raise TypeError("monitor needs either versions= or seconds=, to say how often")
    cadence = Cadence(
        None if versions is None else require_int("versions", versions, least=1),
        None if seconds is None else require_float("seconds", seconds, above=0),
    )
    scorer = _for_metrics(model, score, Source(data, collate), batch_size, combine)

    def merge(parts: list[Any]) -> Any:
        if not isinstance(result := scorer.merge(parts), Mapping):
            raise TypeError(f"a monitor's combine must return a dict, not {type(result).__name__}")
        return to_metrics(result, None)

    if (session := calls.running_session("monitor")) is not None:
        if session.parts.loop.phase is not Phase.BEFORE_LOOP:
            raise RuntimeError("call monitor once, above the loop over bw.steps")
        session.parts.monitors.add(Monitor(replace(scorer, merge=merge), cadence))


def run(call: str, scorer: Scorer) -> Any:
    session = calls.running_session(call)
    if session is None:
        return scorer.together(Communicator())
    return session.strategy.evaluate(scorer)


def scorer_for(
    model: Any,
    source: Source,
    batch_size: int,
    score: Callable[[Any, range], Any],
    merge: Callable[[list[Any]], Any],
) -> Scorer:
    """`score` gets a batch and its ids, in eval mode and with no gradients."""
    modules, size = replicas.parts_of(model)[0], require_int("batch_size", batch_size, least=1)

    def score_batches(numbers: Iterable[int]) -> list[Any]:
        parts = []
        with _eval_mode(modules), rng.apart(rng.own_seed()) as seed_for, torch.no_grad():
            for number in numbers:
                ids = range(source.length)[number * size : (number + 1) * size]
                seed_for(ids.start)
                parts.append(score(source.load(np.arange(ids.start, ids.stop)), ids))
        return parts

    return Scorer(source, size, score_batches, merge)


@contextmanager
def _eval_mode(modules: list[Any]) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in replicas.layers_of(modules)]
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        for layer, mode in modes:
            if layer.training != mode:  # Parents come first, and set their children too.
                layer.train(mode)


def _for_metrics(
    model: Any,
    score: Callable[[Any], Any],
    source: Source,
    size: int,
    combine: Callable[[Any], Any] | None,
) -> Scorer:
    if combine is None:
        return scorer_for(model, source, size, lambda d, ids: _sums(score(d), len(ids)), _means)
    return scorer_for(
        model, source, size, lambda d, _: _on_cpu(score(d)), lambda parts: combine(_joined(parts))
    )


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
