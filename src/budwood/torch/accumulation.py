"""Telling whether an update has used the gradients that the last call of `backward` left.

A loop over `backward` need not call `zero_grad`. So a used gradient is replaced, and an unused one
is added to, as in a loop that steps its optimizer at every fourth batch.

What depends on the values of tensors is kept as a *flag*, a boolean tensor on their device, since
reading a flag waits for a GPU.
"""

from __future__ import annotations

import warnings
import weakref
import zlib
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from budwood.tables.table import sum_gradients
from budwood.torch.embedding import embeddings_in
from budwood.trial.session import Session
from budwood.trial.state.samples import sample_of

_NO_UPDATE = "backward was called again, and no update had used the gradients of its last call. "
_ADDED = _NO_UPDATE + (
    "It adds to them, as a loop needs that steps its optimizer every few batches. Pass "
    "accumulate=True to confirm that, or accumulate=False if the loop means to skip such a batch"
)
_REPLACED = _NO_UPDATE + (
    "It replaces them, since {reason}. Pass accumulate=False to confirm that, or accumulate=True "
    "to add to them"
)
_trackers: weakref.WeakSet[GradientTracker] = weakref.WeakSet()


class _Mark:
    """How some parameters were when `backward` had given them their gradients."""

    def __init__(self, parameters: list[Any], scaler: Any, batch_index: int) -> None:
        self.parameter_ids = set(map(id, parameters))
        self.batch_index = batch_index
        self._references = list(map(weakref.ref, parameters))
        """The references are weak, as a loop may drop a model that it has never updated."""
        self._scaler = scaler
        self._scale = _scale_of(scaler, parameters[-1])
        self._versions = [parameter._version for parameter in parameters]
        # torch does not count a change through `.data`, so some values are kept too.
        self._samples = [sample_of(parameter).clone() for parameter in self._witnesses]
        self._gradient = weakref.ref(parameters[-1].grad)

    @property
    def _witnesses(self) -> list[Any]:
        return [self._references[0](), self._references[-1]()]

    @property
    def is_stale(self) -> bool:
        """The gradients have been dropped, or their model has."""
        return self._gradient() is None

    def may_be_unused(self) -> bool:
        """Returns False if an update shows without a look at any values."""
        parameters: list[Any] = [reference() for reference in self._references]
        if self.is_stale or any(parameter is None for parameter in parameters):
            return False
        if parameters[-1].grad is not self._gradient():
            return False
        return self._versions == [parameter._version for parameter in parameters]

    def flags_of_no_update(self) -> list[Any]:
        """If `may_be_unused`, the gradients are unused if all these flags are set."""
        pairs = list(zip(map(sample_of, self._witnesses), self._samples, strict=True))
        if self._scaler is not None:  # A scaler lowers its scale when it skips an update.
            pairs.append((_scale_of(self._scaler, self._witnesses[-1]), self._scale))
        return [_are_equal(now, then) for now, then in pairs]

    def is_unused(self) -> bool:
        return self.may_be_unused() and all(self.flags_of_no_update())

    def checksum(self) -> int:
        """Identifies the parameters and their gradients in another process too."""
        gradients = [parameter.grad for parameter in self._witnesses]
        dense = [each for each in gradients if each is not None and not each.is_sparse]
        values = [sample_of(tensor).tolist() for tensor in self._witnesses + dense]
        scale = None if self._scale is None else float(self._scale)
        return zlib.crc32(repr([values, scale]).encode())


class KeptGradients(NamedTuple):
    """Gradients that the parameters still have from an earlier call of `backward`."""

    batch_index: int
    is_wanted: Any
    """A flag: no update has used the gradients, and they are worth adding to."""


class GradientTracker:
    """Knows the unused gradients of one process. Iterating gives their checksums, to be saved."""

    def __init__(self, restored: list[int]) -> None:
        self._restored = restored
        """The checksums of the gradients that were unused when the state was saved."""
        self._marks: list[_Mark] = []
        self._has_warned = False
        _trackers.add(self)
        _install_step_hook()

    def __iter__(self) -> Iterator[int]:
        yield from self._restored
        yield from (mark.checksum() for mark in self._marks if mark.is_unused())

    def mark(self, parameters: list[Any], scaler: Any, batch_index: int) -> None:
        """`backward` has given these parameters their gradients."""
        self._marks = [mark for mark in self._marks if not mark.is_stale]
        if with_gradients := _with_gradients(parameters):
            self._marks.append(_Mark(with_gradients, scaler, batch_index))

    def forget(self, parameters: list[Any]) -> list[_Mark]:
        """Drop the marks that cover any of these parameters, and return them."""
        ids = set(map(id, parameters))
        dropped = [mark for mark in self._marks if not ids.isdisjoint(mark.parameter_ids)]
        self._marks = [mark for mark in self._marks if mark not in dropped]
        return dropped

    def take_unused(self, parameters: list[Any], scaler: Any) -> KeptGradients | None:
        """Returns None if an update has plainly used the gradients of these parameters."""
        marks = self.forget(parameters) if self._marks else []
        marks = marks or self._take_restored(parameters, scaler)
        if not (marks and all(mark.may_be_unused() for mark in marks)):
            return None
        values = [_values_of(each.grad) for each in _with_gradients(parameters)]
        if not values:
            return None
        flags = [flag for mark in marks for flag in mark.flags_of_no_update()]
        # Zeroed gradients are not wanted, nor those for which a loop has skipped an update.
        flags.append(_stack([each.any() for each in values]).any())
        # But a scaler must see an overflow in any of the batches, in order to lower its scale.
        if scaler is None or not scaler.is_enabled():
            flags += [each.isfinite().all() for each in values]
        return KeptGradients(marks[-1].batch_index, _stack(flags).all())

    def _take_restored(self, parameters: list[Any], scaler: Any) -> list[_Mark]:
        if not (self._restored and (with_gradients := _with_gradients(parameters))):
            return []
        mark = _Mark(with_gradients, scaler, batch_index=-1)
        if mark.checksum() not in self._restored:
            return []
        self._restored.remove(mark.checksum())
        return [mark]

    def should_add_to(
        self, kept: KeptGradients, batch_index: int, caller: CodeType, session: Session | None
    ) -> bool:
        """Guess what a loop means that has not said so, and tell the user of the guess."""
        if not kept.is_wanted:
            return False
        reason = None
        if kept.batch_index == batch_index:
            reason = "they are of the same batch"
        elif _mentions_grad(caller):
            reason = f"{caller.co_name} reads .grad by itself"
        if not self._has_warned:
            self._has_warned = True
            text = _ADDED if reason is None else _REPLACED.format(reason=reason)
            if session is None:
                warnings.warn(text, stacklevel=4)
            else:
                session.warn(text)
        return reason is None


def tracker_of(session: Session | None) -> GradientTracker:
    """A restore leaves a list of checksums in the tracker's place, from which a new one starts."""
    if session is None:
        return _tracker_outside_a_run()
    position = session.parts.data_position
    if not isinstance(position.unused_gradients, GradientTracker):
        position.unused_gradients = GradientTracker(list(position.unused_gradients))
    return position.unused_gradients


@cache
def _tracker_outside_a_run() -> GradientTracker:
    return GradientTracker([])


@cache
def _install_step_hook() -> None:
    """A step uses the gradients even if it changes nothing, as at a learning rate of 0."""
    register_optimizer_step_post_hook(_after_optimizer_step)


def _after_optimizer_step(optimizer: Any, *_: Any) -> None:
    stepped = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for tracker in _trackers:
        tracker.forget(stepped)


class EarlierGradients:
    """The gradients of earlier batches, which are set aside while `backward` computes new ones."""

    def __init__(self, parameters: list[Any], is_wanted: Any) -> None:
        """The gradients are added only if the flag `is_wanted` is set."""
        self._is_wanted = is_wanted
        self._of_rows = [(layer, layer._take_gradient()) for layer in embeddings_in(parameters)]
        self._of_parameters = [(each, each.grad) for each in _with_gradients(parameters)]

    def add_to_the_new(self) -> None:
        pairs = [(parameter.grad, earlier) for parameter, earlier in self._of_parameters]
        are_all_dense = all(_is_dense(new) and _is_dense(earlier) for new, earlier in pairs)
        if are_all_dense and not self._of_rows:
            for new, earlier in pairs:
                new.add_(earlier.where(self._is_wanted.to(earlier.device), 0))
        elif self._is_wanted:
            self._add_gradients_of_any_kind()

    def _add_gradients_of_any_kind(self) -> None:
        for parameter, earlier in self._of_parameters:
            new = parameter.grad
            if new is None:
                parameter.grad = earlier
            elif new.is_sparse:
                parameter.grad = earlier + new
            else:
                new.add_(earlier)
        for layer, earlier_rows in self._of_rows:
            terms = [each for each in (earlier_rows, layer._take_gradient()) if each is not None]
            layer._set_gradient(sum_gradients(terms) if terms else None)


def _is_dense(gradient: Any) -> bool:
    return gradient is not None and not gradient.is_sparse


def _values_of(gradient: Any) -> Any:
    return gradient._values() if gradient.is_sparse else gradient


def _are_equal(now: Any, then: Any) -> Any:
    """Returns a flag. The loop may have moved a parameter, or given it another shape."""
    if now.shape != then.shape:
        return torch.zeros((), dtype=torch.bool, device=now.device)
    return now.eq(then.to(now.device)).all()


def _stack(flags: list[Any]) -> Any:
    return torch.stack([flag.to(flags[0].device) for flag in flags])


def _with_gradients(parameters: list[Any]) -> list[Any]:
    return [parameter for parameter in parameters if parameter.grad is not None]


def _scale_of(scaler: Any, parameter: Any) -> Any:
    """Returns the scale as a tensor, since the scaler's `get_scale` waits for the device."""
    if scaler is None:
        return None
    return scaler.scale(torch.ones((), dtype=torch.float32, device=parameter.device))


def _mentions_grad(code: CodeType) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return "grad" in code.co_names or any(map(_mentions_grad, inner))
