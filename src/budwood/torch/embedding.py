"""An embedding layer for any 64-bit id or string.

The layer's rows are not a torch parameter. They are in a table, which may be on parameter servers.
The layer has one parameter in their place: the *anchor*, a scalar whose `.grad` is the norm of the
rows' gradient. Whatever zeroes, scales or clips gradients does so to the anchor's, and the rows'
gradient is scaled to match. The rows are updated when an optimizer that holds the anchor takes a
step.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from budwood.checkpoints.streamed import StreamedTensor
from budwood.tables.distinct import DistinctIds, distinct_ids
from budwood.tables.row_limits import NO_LIMITS, RowLimits
from budwood.tables.rules import rule_for
from budwood.tables.table import (
    RowStore,
    SparseGradient,
    Table,
    TableSpec,
    scale_gradient,
    sum_gradients,
)
from budwood.torch import embedding_state
from budwood.torch.embedding_inputs import pool_bags, read_inputs
from budwood.torch.embedding_tracing import (
    as_constant,
    is_being_traced,
    require_ascending,
    traced_lookup,
)
from budwood.torch.packing import to_array
from budwood.validate import require_float, require_int, require_one_of

_TRACED_WHILE_TRAINING = (
    "an exported or traced Embedding has a fixed copy of its rows, which cannot be trained: call "
    "model.eval() first. To speed up training, use torch.compile"
)
_HOW_TO_SHARE = (
    "To share the rows between features, call one layer for all of them. A layer with bag= takes "
    "single ids as bags of one, as in layer(ids[:, None])"
)

_GRADIENT_ATTRIBUTES = frozenset(("_fresh", "_arriving", "_gradient", "_norm"))
_layer_by_anchor = WeakIdKeyDictionary()
"""A weak reference to the layer of each anchor."""
_hooked_anchors = WeakIdKeyDictionary()
"""The anchors that have their gradient hooks. Only the keys matter."""


class _LookupRequest(NamedTuple):
    """The arguments of a lookup through which no gradient flows."""

    layer: Embedding
    distinct: DistinctIds
    trained: np.ndarray | slice
    """The indexes of the ids that get a gradient, which are all that are not just padding."""


class _LookupFunction(torch.autograd.Function):  # type: ignore[misc]
    """Reads rows from a layer's table, and hands their gradient to the layer.

    It gives a row for each position in the batch, or for bags a row for each distinct id.
    The anchor is the one input that needs a gradient, which is what makes autograd call `backward`.
    """

    @staticmethod
    def forward(context: Any, anchor: Any, request: _LookupRequest) -> Any:
        context.request = request
        layer, distinct, _ = request
        rows = torch.from_numpy(layer.table.lookup(distinct.ids)).to(anchor)
        return _take(rows, distinct.inverse) if layer.bag is None else rows

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        layer, distinct, trained = context.request
        if layer.bag is None:
            gradient = _sum_by_id(gradient.contiguous(), distinct)
        # A gradient that comes straight from autograd is copied, as autograd may reuse its memory.
        values = to_array(gradient).astype(layer.table.spec.dtype, copy=layer.bag is not None)
        layer._fresh.append(SparseGradient(distinct.ids[trained], values[trained]))
        return torch.zeros_like(layer.anchor), None


def _take(rows: Any, index: np.ndarray) -> Any:
    """For narrow rows, numpy is about twice as quick as torch."""
    if rows.is_cpu and rows.dtype == torch.float32 and not rows.requires_grad:
        return torch.from_numpy(rows.numpy(force=True).take(index, axis=0))
    return rows.index_select(0, torch.from_numpy(index).to(rows.device))


def _sum_by_id(gradient: Any, distinct: DistinctIds) -> Any:
    """Copying a row is much quicker than adding it, so only the repeats of an id are added."""
    targets = torch.from_numpy(distinct.inverse[distinct.repeats]).to(gradient.device)
    sums = _take(gradient, distinct.firsts)
    return sums.index_add_(0, targets, _take(gradient, distinct.repeats))


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """An embedding layer that has a row for any 64-bit id or string, and needs no vocabulary.

    Give `model.parameters()` to an optimizer as usual. That optimizer's `step()` also updates the
    rows, by the rule that this layer's `optimizer` names. A row is stored when it is first updated.
    Until then, the row has random values that depend only on its id and on the layer.

    Args:
        dim: The length of each row.
        optimizer: The update rule of the rows: `"sgd"`, `"momentum"`, `"adagrad"`, `"adam"` or
            `"ftrl"`. To change the rule's settings, give a dict with the rule under `"name"`.
        lr: The learning rate of the rows. By default, it is the rate of the optimizer that holds
            the layer, including any schedule.
        bag: `"sum"`, `"mean"` or `"sqrt"`, to pool each bag of ids into one vector. A bag is any
            number of ids that belong to one record.
        std: The standard deviation of the initial values.
        min_count: An id gets its row only once the id has occurred in this many updates.
        max_age: A row is evicted once this many consecutive updates have not touched the row.
        max_memory: A size such as `"200MB"`. The least recently updated rows are evicted so that
            the table stays within this size. The size covers the rows, their optimizer state, the
            index and the counts, on all servers together.

    >>> layer = Embedding(4, optimizer="adagrad")
    >>> optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    >>> layer(torch.tensor([7, -(2**63), 7])).sum().backward()
    >>> _ = optimizer.step()
    >>> layer.state_dict()["ids"].tolist()
    [-9223372036854775808, 7]
    """

    def __init__(
        self,
        dim: int,
        *,
        optimizer: str | Mapping[str, Any] = "adam",
        lr: float | None = None,
        bag: str | None = None,
        std: float = 0.01,
        min_count: int = 1,
        max_age: int | None = None,
        max_memory: int | str | None = None,
    ) -> None:
        super().__init__()
        if bag is not None:
            require_one_of("bag", bag, ("sum", "mean", "sqrt"))
        self.dim = require_int("dim", dim, least=1)
        self.bag = bag
        self.lr = None if lr is None else require_float("lr", lr, least=0)
        self.anchor = torch.nn.Parameter(torch.zeros(()))
        seed = int(torch.randint(2**62, (), device="cpu"))
        rule = rule_for(optimizer)
        std = require_float("std", std, least=0)
        limits = RowLimits.checked(min_count, max_age, max_memory)
        spec = TableSpec(self.dim, rule, std, seed, self._table_dtype, limits)
        self.table: RowStore = Table(spec)

        # A pickled layer has these attributes, so their names are part of the checkpoint format.
        self._fresh: list[SparseGradient] = []
        """The gradients from the lookups of the backward pass that is under way."""
        self._arriving: list[SparseGradient] = []
        """The terms of the next `_gradient`, between a backward pass and its accumulation."""
        self._gradient: SparseGradient | None = None
        """The rows' accumulated gradient, as it was when the anchor's gradient was `_norm`."""
        self._norm = 0.0
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def __setattr__(self, name: str, value: Any) -> None:
        """A module's own method looks for parameters and layers, which is slow for each batch."""
        if name in _GRADIENT_ATTRIBUTES:
            object.__setattr__(self, name, value)
        elif name == "weight":
            raise AttributeError(
                "an Embedding has no weight to set, as its rows are in a table. To give it rows, "
                f'call load_state_dict({{"ids": ids, "weight": rows}}). {_HOW_TO_SHARE}'
            )
        else:
            super().__setattr__(name, value)

    def __copy__(self) -> NoReturn:
        """The anchor leads to one layer, so the other layer's gradients would be lost."""
        raise TypeError(f"an Embedding has no shallow copy. {_HOW_TO_SHARE}")

    def _register(self) -> None:
        """Let optimizers that hold the anchor find this layer."""
        _install_step_hook()
        _layer_by_anchor[self.anchor] = weakref.ref(self)

    def extra_repr(self) -> str:
        limits = self.table.spec.limits
        settings = {"bag": self.bag, **vars(limits)}
        defaults = {"bag": None, **vars(NO_LIMITS)}
        given = [f"{name}={value!r}" for name, value in settings.items() if value != defaults[name]]
        return ", ".join([str(self.dim), *given])

    def forward(self, ids: Any, offsets: Any = None, weights: Any = None) -> Any:
        """Return a vector for each id, or if the layer has `bag`, a vector for each bag of ids.

        Each row of `ids` is a bag, and rows that are lists may differ in length. With `offsets`,
        the ids are flat, and a bag begins at each offset. `weights` has the shape of `ids`, and a
        weight of zero marks padding.
        """
        if self.bag is None and (offsets is not None or weights is not None):
            raise ValueError('offsets and weights are for bags: give the layer a bag="sum"')
        if is_being_traced():
            return self._forward_traced(ids, offsets, weights)
        if torch.compiler.is_compiling():
            # The compiler would otherwise translate the table's numpy code, piece by piece.
            return torch.compiler.disable(self._forward_live)(ids, offsets, weights)
        return self._forward_live(ids, offsets, weights)

    def _forward_live(self, ids: Any, offsets: Any, weights: Any) -> Any:
        ids, offsets, weights = read_inputs(ids, offsets, weights, self.bag is not None)
        distinct = distinct_ids(ids.reshape(-1))
        trained: np.ndarray | slice = slice(None)
        if weights is not None:
            is_weighted = to_array(weights).reshape(-1) != 0
            trained = np.flatnonzero(np.bincount(distinct.inverse[is_weighted]))
        self._install_gradient_hooks()
        rows = _LookupFunction.apply(self.anchor, _LookupRequest(self, distinct, trained))
        if self.bag is None:
            return rows if ids.ndim == 1 else rows.view(*ids.shape, self.dim)
        index = torch.from_numpy(distinct.inverse).to(rows.device).view(ids.shape)
        return pool_bags(self.bag, rows, index, offsets, weights)

    def _forward_traced(self, ids: Any, offsets: Any, weights: Any) -> Any:
        """Do what `_forward_live` does, in operations that run without Budwood."""
        if self.training and self.anchor.requires_grad:
            raise RuntimeError(_TRACED_WHILE_TRAINING)
        if not torch.is_tensor(ids):  # The model's own code has these ids, so they are constants.
            ids, offsets, weights = read_inputs(ids, offsets, weights, self.bag is not None)
            ids = as_constant(ids.copy())
        elif torch.is_tensor(offsets):
            require_ascending(offsets)
        rows = traced_lookup(self.table, ids.reshape(-1)).to(self.anchor.device, self.anchor.dtype)
        if self.bag is None:
            return rows.view(*ids.shape, self.dim)
        index = torch.arange(rows.shape[0], device=rows.device).view(ids.shape)
        return pool_bags(self.bag, rows, index, offsets, weights)

    def _install_gradient_hooks(self) -> None:
        """Hook into the anchor's backward pass.

        This is checked in each forward pass, since copying or moving the layer can replace its
        anchor, and a frozen anchor cannot have hooks.
        """
        if self.anchor.requires_grad and self.anchor not in _hooked_anchors:
            layer: Any = weakref.ref(self)
            _layer_by_anchor[self.anchor] = layer
            _hooked_anchors[self.anchor] = layer
            self.anchor.register_hook(lambda _: layer()._end_backward_pass())
            self.anchor.register_post_accumulate_grad_hook(lambda _: layer()._accumulate())

    def _end_backward_pass(self) -> None:
        """Collect the terms of the new gradient, before autograd touches the anchor's gradient.

        `torch.autograd.grad` comes this far too, but does not accumulate. Its terms are dropped at
        the end of the next pass.
        """
        earlier = self._scaled_gradient()
        self._arriving = self._fresh if earlier is None else [earlier, *self._fresh]
        self._fresh = []

    def _accumulate(self) -> None:
        terms = self._arriving
        self._arriving = []
        self._set_gradient(sum_gradients(terms) if terms else None)

    def _scaled_gradient(self) -> SparseGradient | None:
        """Return the rows' gradient, scaled as the anchor's gradient has been since it was set."""
        if self._gradient is None or self.anchor.grad is None:
            return None
        norm = self.anchor.grad.item()
        if norm == self._norm or math.isnan(norm):
            return self._gradient
        if norm == 0 or self._norm == 0:
            return None
        return scale_gradient(self._gradient, norm / self._norm)

    def _set_gradient(self, gradient: SparseGradient | None) -> None:
        """Replace the rows' gradient, and set the anchor's gradient to its norm."""
        self._gradient = gradient
        self.anchor.grad = None
        if gradient is not None:
            norm = torch.linalg.vector_norm(torch.from_numpy(gradient.values))
            self.anchor.grad = norm.to(self.anchor)
            self._norm = self.anchor.grad.item()

    def _take_gradient(self, group: Mapping[str, Any] | None = None) -> SparseGradient | None:
        """Return the rows' gradient, and clear it.

        If an optimizer is taking a step, `group` is its parameter group that holds the anchor.
        """
        gradient = self._scaled_gradient()
        self._set_gradient(None)
        if gradient is not None and group and group.get("maximize"):
            return scale_gradient(gradient, -1)
        return gradient

    def _learning_rate(self, group_lr: Any) -> float:
        """Return the rows' learning rate, given the rate of the anchor's parameter group."""
        return float(group_lr) if self.lr is None else self.lr

    @property
    def _table_dtype(self) -> str:
        """The rows stay in float32 even if the model computes with less precision."""
        return "float64" if self.anchor.dtype == torch.float64 else "float32"

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """Follow a change of dtype. Torch calls this from `to`, `double` and so on."""
        super()._apply(*args, **kwargs)
        if self._table_dtype != self.table.spec.dtype:
            self.table.load(replace(self.table.spec, dtype=self._table_dtype), **self.table.dump())
        return self

    def _save_to_state_dict(self, state_dict: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """Put the table into the state dict, in place of the anchor. Torch calls this."""
        for key, value in embedding_state.entries_of(self.table).items():
            state_dict[prefix + key] = value

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        errors: list[str],
    ) -> None:
        """Load the table from a state dict. Torch calls this, and reports what the lists hold."""
        entries = {
            key.removeprefix(prefix): value
            for key, value in state_dict.items()
            if key.startswith(prefix)
        }
        unexpected_keys += [prefix + name for name in entries if name not in embedding_state.KEYS]
        missing = [prefix + name for name in ("ids", "weight") if name not in entries]
        if missing:
            missing_keys += missing
            return
        if isinstance(entries["ids"], StreamedTensor):
            return  # The entries stand for the rows that are on the servers already.
        if (mismatch := embedding_state.load_entries(self.table, entries)) is not None:
            errors.append(f"size mismatch for {prefix}{mismatch}")

    def _take_rows(self, donor: Any, prefix: str) -> bool:
        """Take the rows from a donor's state dict for a warm start, and return whether they fit.

        `prefix` is this layer's name in the state dict.
        """
        entries = embedding_state.entries_for_warm_start(donor, f"{prefix}.".lstrip("."))
        return entries is not None and embedding_state.load_entries(self.table, entries) is None


def embeddings_in(parameters: Iterable[Any]) -> list[Embedding]:
    """Return the layers whose anchors are among these parameters."""
    layers = []
    for parameter in parameters:
        # An anchor is a scalar, so most parameters are spared the slower lookup.
        if parameter.dim() == 0 and parameter in _layer_by_anchor:
            layer = _layer_by_anchor[parameter]()
            if layer is not None:
                layers.append(layer)
    return layers


class _HeldLayer(NamedTuple):
    """A layer whose anchor an optimizer holds, and the parameter group that the anchor is in."""

    layer: Embedding
    group: dict[str, Any]


@cache
def _install_step_hook() -> None:
    """Hook into the step of every optimizer. The cache makes this happen once in a process."""
    register_optimizer_step_pre_hook(_before_optimizer_step)


def _before_optimizer_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Update the rows of the layers whose anchors the optimizer holds.

    A step with a closure has no gradients until it calls the closure. The hook then returns new
    arguments for the step, with a closure that also updates the rows. `args[0]` is the optimizer.
    """
    held_layers = [
        _HeldLayer(layer, group)
        for group in optimizer.param_groups
        for layer in embeddings_in(group["params"])
    ]
    if not held_layers:
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not closure:
        _update_rows(optimizer, held_layers)
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS cannot train an Embedding, whose rows have their own optimizer")

    def closure_and_update() -> Any:
        loss = closure()
        _update_rows(optimizer, held_layers)
        return loss

    return args[:1], kwargs | {"closure": closure_and_update}


def _update_rows(optimizer: Any, held_layers: list[_HeldLayer]) -> None:
    # A `GradScaler` leaves it to a fused optimizer to unscale the gradients, and to skip the step
    # after an overflow. It tells the optimizer through these attributes.
    grad_scale = getattr(optimizer, "grad_scale", None)
    has_overflowed = getattr(optimizer, "found_inf", None)
    for layer, group in held_layers:
        gradient = layer._take_gradient(group)
        if gradient is None or has_overflowed:
            continue
        if grad_scale is not None:
            gradient = scale_gradient(gradient, 1 / float(grad_scale))
        layer.table.update(gradient.ids, gradient.values, layer._learning_rate(group["lr"]))
