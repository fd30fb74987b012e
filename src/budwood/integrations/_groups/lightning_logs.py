"""Giving what a Lightning module logs in a training batch the value of the whole batch."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_max, dim_zero_min, dim_zero_sum

from budwood.integrations._groups.step import Notes, weighted_mean
from budwood.torch.model_parts import layers_of

_Key = tuple[str, str, int]
"""The hook, the name, and how often the hook has logged that name before in this batch."""
_Reduce = Callable[[list[float]], float]
_REDUCTIONS: dict[Any, _Reduce] = {
    "sum": sum,
    "max": max,
    "min": min,
    torch.sum: sum,
    torch.max: max,
    torch.min: min,
}
"""Any other `reduce_fx` is a mean."""
_CANNOT_MERGE = (
    "the workers' states of {name} cannot be added up, so in training it covers only the slices "
    "of rank 0. In validation it covers all the data"
)


class _Call(NamedTuple):
    """A call of the `log` of Lightning's collection of results, which has been held back."""

    log: Callable[..., None]
    value: Any
    options: dict[str, Any]


class _Logged(NamedTuple):
    """One worker's value for one call."""

    value: float | None
    batch_size: int | None


class _SliceLogs(NamedTuple):
    """What one worker sends to its peers."""

    logged: dict[_Key, _Logged]
    updates: dict[int, bytes]
    """What the slice has added to each metric of torchmetrics, by the metric's index."""
    results: dict[int, float | None]
    """What a call of each such metric has returned for the slice."""


class _WholeResult(NamedTuple):
    """What a call of a metric has returned for each slice, and would for the whole batch."""

    metric: Any
    of_slices: list[float | None]
    of_batch: float | None


class BatchLogs:
    """Holds back the logs and the metrics' updates of a slice, until the workers share them."""

    def __init__(self, module: Any, warn: Callable[[str], None]) -> None:
        self._module = module
        self._warn = warn
        self._calls: dict[_Key, _Call] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._metrics: list[_MetricUpdates] = []

    def begin(self) -> None:
        """Call this as the step begins, and again if it is redone."""
        self._calls.clear()
        self._counts.clear()
        layers = layers_of([self._module])
        self._metrics = [_MetricUpdates(each) for each in layers if isinstance(each, Metric)]

    def hold_back(
        self, log: Callable[..., None], hook: str, name: str, value: Any, **options: Any
    ) -> None:
        self._calls[hook, name, self._counts[hook, name]] = _Call(log, value, options)
        self._counts[hook, name] += 1

    def of_the_slice(self) -> _SliceLogs:
        logged = {
            key: _Logged(_as_number(call.value), call.options.get("batch_size"))
            for key, call in self._calls.items()
        }
        changed = [(index, each) for index, each in enumerate(self._metrics) if each.has_changed]
        return _SliceLogs(
            logged,
            updates={index: pickle.dumps(each.added()) for index, each in changed},
            results={index: _as_number(each.metric) for index, each in changed if each.was_called},
        )

    def apply(self, notes: list[Notes]) -> None:
        """Log the values of the whole batch. `notes` has each worker's `of_the_slice`."""
        whole_results: list[_WholeResult] = []
        for index, metric in enumerate(self._metrics):
            having = [each.value for each in notes if index in each.value.updates]
            updates = [pickle.loads(each.updates[index]) for each in having]
            results = [each.results.get(index) for each in having]
            if len(having) > 1 and None not in results and metric.only_adds_up:
                result = metric.result_for(updates)
                whole_results.append(_WholeResult(metric.metric, results, result))
            if updates and not metric.merge(updates):
                self._warn(_CANNOT_MERGE.format(name=type(metric.metric).__name__))
        for key, call in self._calls.items():
            having_logged = [each for each in notes if key in each.value.logged]
            self._log_whole(key, call, having_logged, whole_results)
        self._calls.clear()

    def _log_whole(
        self, key: _Key, call: _Call, notes: list[Notes], whole_results: list[_WholeResult]
    ) -> None:
        hook, name, _ = key
        logged: list[_Logged] = [each.value.logged[key] for each in notes]
        sizes = [own.batch_size or each.samples for own, each in zip(logged, notes, strict=True)]
        batch_size = sum(sizes)
        samples = [each.samples for each in notes]
        if len(set(sizes)) == 1 and sizes != samples:
            batch_size = sizes[0]  # The module gives a constant, and not the size of its slice.
            sizes = samples

        value = call.value
        numbers = [each.value for each in logged if each.value is not None]
        if numbers and len(numbers) == len(notes):
            is_the_loss = repr(numbers) == repr([each.loss for each in notes])
            weights = [each.weight for each in notes] if is_the_loss else list(map(float, sizes))
            number = _combine(numbers, weights, call.options.get("reduce_fx"))
            whole_result = _whole_result_of(value, numbers, whole_results)
            if whole_result is not None and not is_the_loss:
                number = whole_result
            value = _with_number(value, number)
        call.log(hook, name, value, **call.options | {"batch_size": batch_size or 1})


class _MetricUpdates:
    """Knows what a metric of torchmetrics held when the workers' copies were last the same."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self._note_state()

    def _note_state(self) -> None:
        self._update_count = self.metric.update_count
        self._result = self.metric._forward_cache
        self._state = {name: _copy(value) for name, value in self.metric.metric_state.items()}

    @property
    def has_changed(self) -> bool:
        return bool(self.metric.update_count > self._update_count)

    @property
    def was_called(self) -> bool:
        """Unlike `update`, a call of the metric also gives a result for the batch."""
        return self.metric._forward_cache is not self._result

    @property
    def only_adds_up(self) -> bool:
        return all(
            isinstance(value, list) or self.metric._reductions[name] in (dim_zero_sum, dim_zero_cat)
            for name, value in self._state.items()
        )

    def added(self) -> dict[str, Any]:
        added = {}
        for name, value in self.metric.metric_state.items():
            before = self._state[name]
            reduction = self.metric._reductions[name]
            if isinstance(value, list):
                added[name] = [_on_cpu(item) for item in value[len(before) :]]
            elif reduction is dim_zero_sum:
                added[name] = _on_cpu(value - before)
            elif reduction is dim_zero_cat:
                added[name] = _on_cpu(value[len(before) :])
            else:
                added[name] = _on_cpu(value)
        return added

    def result_for(self, updates: list[dict[str, Any]]) -> float | None:
        """Returns what a call with the whole batch would give. `merge` must follow this."""
        self._set_state(self.metric._defaults, updates)
        return _as_number(self.metric.compute())

    def merge(self, updates: list[dict[str, Any]]) -> bool:
        """Give the metric the updates of all slices. Returns False if it got only the first."""
        is_whole = self._set_state(self._state, updates)
        self._note_state()
        return is_whole

    def _set_state(self, state: dict[str, Any], updates: list[dict[str, Any]]) -> bool:
        metric = self.metric
        is_whole = True
        for name, before in state.items():
            reduction = metric._reductions[name]
            parts = [_on_device(update[name], metric.device) for update in updates]
            if isinstance(before, list):
                merged = before + [item for part in parts for item in part]
            elif reduction is dim_zero_sum:
                merged = before + sum(parts)
            elif reduction is dim_zero_cat:
                merged = torch.cat([before, *parts])
            elif reduction in (dim_zero_max, dim_zero_min):
                merged = reduction(torch.stack(parts))
            else:
                merged = parts[0]
                is_whole = len(parts) == 1
            setattr(metric, name, merged)
        metric._computed = None
        return is_whole


def _whole_result_of(value: Any, numbers: list[float], results: list[_WholeResult]) -> float | None:
    """Lightning copies a logged tensor, so only its numbers show which metric it is from."""
    if isinstance(value, Metric):
        return next((each.of_batch for each in results if each.metric is value), None)
    matches = [index for index, each in enumerate(results) if each.of_slices == numbers]
    if not matches:
        return None
    # Metrics with equal numbers are taken in turn, which is the order of a `MetricCollection`.
    results.append(results.pop(matches[0]))
    return results[-1].of_batch


def _copy(state: Any) -> Any:
    return list(state) if isinstance(state, list) else state.clone()


def _on_cpu(value: Any) -> Any:
    """A view is cloned, as its pickle would hold all the memory that it is a view of."""
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def _on_device(value: Any, device: Any) -> Any:
    if isinstance(value, list):
        return [_on_device(item, device) for item in value]
    return value.to(device) if torch.is_tensor(value) else value


def _as_number(value: Any) -> float | None:
    """For a metric, Lightning logs as the batch's value what the metric's `forward` returned."""
    if isinstance(value, Metric):
        value = value._forward_cache
    return float(value.detach()) if torch.is_tensor(value) and value.numel() == 1 else None


def _with_number(value: Any, number: float) -> Any:
    if isinstance(value, Metric):
        value._forward_cache = _with_number(value._forward_cache, number)
        return value
    dtype = value.dtype if value.is_floating_point() else torch.get_default_dtype()
    return torch.full_like(value, number, dtype=dtype)


def _combine(numbers: list[float], weights: list[float], reduce_fx: Any) -> float:
    reduce = _REDUCTIONS.get(reduce_fx.lower() if isinstance(reduce_fx, str) else reduce_fx)
    if reduce is not None:
        return reduce(numbers)
    return weighted_mean(zip(numbers, weights, strict=True))
