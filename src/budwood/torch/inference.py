"""Running a model over a whole data set, for `evaluate`, `monitor` and `predict`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from budwood.data.sources import Source
from budwood.torch.model_parts import layers_of, parts_of
from budwood.transport.communicator import Communicator
from budwood.trial import calls
from budwood.trial.scorer import Scorer
from budwood.trial.state import rng
from budwood.validate import require_int


def make_scorer(
    model: Any,
    source: Source,
    batch_size: int,
    *,
    score: Callable[[Any, range], Any],
    merge: Callable[[list[Any]], Any],
) -> Scorer:
    """`score` is called with each batch's data and ids, in eval mode and with no gradients."""
    modules = parts_of(model).modules
    batch_size = require_int("batch_size", batch_size, least=1)

    def score_batches(numbers: Iterable[int]) -> list[Any]:
        scores = []
        with _eval_mode(modules), rng.apart(rng.own_seed()) as reseed, torch.no_grad():
            for number in numbers:
                ids = range(source.length)[number * batch_size : (number + 1) * batch_size]
                reseed(ids.start)
                data = source.load(np.arange(ids.start, ids.stop))
                scores.append(score(data, ids))
        return scores

    return Scorer(source, batch_size, score_batches, merge)


def run_scorer(call: str, scorer: Scorer) -> Any:
    """Share the batches among the trial's workers. Outside a run, this process scores them all."""
    session = calls.running_session(call)
    if session is None:
        return scorer.together(Communicator())
    return session.strategy.evaluate(scorer)


@contextmanager
def _eval_mode(modules: list[Any]) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in layers_of(modules)]
    try:
        for module in modules:
            module.eval()
        yield
    finally:
        # Parents come first, since `train` also sets the mode of a layer's children.
        for layer, was_training in modes:
            if layer.training != was_training:
                layer.train(was_training)
