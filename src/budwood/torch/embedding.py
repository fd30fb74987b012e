"""An embedding layer for any 64-bit id.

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
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from budwood.checkpoints.streamed import StreamedTensor
from budwood.tables.rules import rule_for
from budwood.tables.table import (
    FIELDS,
    RowStore,
    SparseGradient,
    Table,
    TableSpec,
    scale_gradient,
    sum_gradients,
)
from budwood.torch.packing import to_array
from budwood.validate import require_float, require_int, require_one_of

_STATE_DICT_KEYS = (*FIELDS, "seed", "std", "rule")
_WARM_START_KEYS = ("ids", "weight", "seed", "std")

_layer_by_anchor = WeakIdKeyDictionary()
"""A weak reference to the layer of each anchor."""
_hooked_anchors = WeakIdKeyDictionary()
"""The anchors that have their gradient hooks. Only the keys matter."""


class _LookupRequest(NamedTuple):
    """The arguments of a lookup through which no gradient flows."""

    layer: Embedding
    ids: np.ndarray
    """The distinct ids to look up."""
    inverse: Any
    """For each output row, the index of its id in `ids`. With None, each id gives one row."""
    trained: np.ndarray | slice
    """The indexes of the ids that get a gradient, which are all that are not just padding."""


class _LookupFunction(torch.autograd.Function):  # type: ignore[misc]
    """Reads rows from a layer's table, and hands their gradient to the layer.

    The anchor is the one input that needs a gradient, which is what makes autograd call `backward`.
    """

    @staticmethod
    def forward(context: Any, anchor: Any, request: _LookupRequest) -> Any:
        context.request = request
        rows = torch.from_numpy(request.layer.table.lookup(request.ids)).to(anchor)
        return rows if request.inverse is None else rows.index_select(0, request.inverse)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        layer, ids, inverse, trained = context.request
        if inverse is not None:
            by_id = gradient.new_zeros(len(ids), layer.dim)
            gradient = by_id.index_add_(0, inverse, gradient.contiguous())
        # A gradient that comes straight from autograd is copied, as autograd may reuse its memory.
        values = to_array(gradient).astype(layer.table.spec.dtype, copy=inverse is None)
        layer._fresh.append(SparseGradient(ids[trained], values[trained]))
        return torch.zeros_like(layer.anchor), None


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """A row of `dim` numbers for any 64-bit id, with no vocabulary.

    Give `model.parameters()` to an optimizer as usual: its `step()` updates the rows too, by their
    own `optimizer`. A row is stored at its first update. Until then it has random values that
    depend only on its id and the layer.

    Args:
        optimizer: "sgd", "momentum", "adagrad", "adam" or "ftrl"; or a dict with one of those as
            "name", and the optimizer's settings.
        lr: The rows' learning rate. By default it is the rate of the optimizer that holds the
            layer, schedule included.
        bag: "sum", "mean" or "sqrt", to make one vector of each bag of ids.
        std: The standard deviation of the initial values.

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
        self.table: RowStore = Table(TableSpec(self.dim, rule, std, seed, self._table_dtype))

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

    def _register(self) -> None:
        """Let optimizers that hold the anchor find this layer."""
        _install_step_hook()
        _layer_by_anchor[self.anchor] = weakref.ref(self)

    def extra_repr(self) -> str:
        return f"{self.dim}, bag={self.bag!r}" if self.bag else str(self.dim)

    def forward(self, ids: Any, offsets: Any = None, weights: Any = None) -> Any:
        """Return a vector for each id, or if the layer has `bag`, a vector for each bag of ids.

        Each row of `ids` is a bag. With `offsets`, the ids are flat, and a bag begins at each
        offset. `weights` has the shape of `ids`, and a weight of zero marks padding.
        """
        id_array = _as_int64(ids)
        distinct_ids, inverse = np.unique(id_array.reshape(-1), return_inverse=True)
        trained: np.ndarray | slice = slice(None)
        if weights is not None:
            weights = torch.as_tensor(weights)
            if weights.shape != id_array.shape:
                raise ValueError(
                    f"weights must be like ids, {id_array.shape}, not {tuple(weights.shape)}"
                )
            trained = np.unique(inverse[to_array(weights).reshape(-1) != 0])
        self._install_gradient_hooks()
        index = torch.from_numpy(inverse).to(self.anchor.device)

        if self.bag is not None:
            request = _LookupRequest(self, distinct_ids, None, trained)
            rows = _LookupFunction.apply(self.anchor, request)
            return self._pool_bags(rows, index.view(id_array.shape), offsets, weights)
        if offsets is not None or weights is not None:
            raise ValueError('offsets and weights are for bags: give the layer a bag="sum"')
        request = _LookupRequest(self, distinct_ids, index, trained)
        return _LookupFunction.apply(self.anchor, request).view(*id_array.shape, self.dim)

    def _pool_bags(self, rows: Any, index: Any, offsets: Any, weights: Any) -> Any:
        """Make one vector of each bag. `index` gives, for each id, its row in `rows`."""
        expected_dimensions = 2 if offsets is None else 1
        if index.dim() != expected_dimensions:
            raise ValueError(
                "bags need ids with a row for each bag, or flat ids with offsets; "
                f"these have the shape {tuple(index.shape)}"
            )
        if offsets is None and index.shape[1] == 0:
            # Every bag is empty. Adding the sum of no rows keeps the result in autograd's graph.
            return rows.new_zeros(len(index), self.dim) + rows.sum()
        if offsets is not None:
            offsets = torch.as_tensor(offsets).to(index)
        weights = rows.new_ones(index.shape) if weights is None else weights.to(rows)

        sums = _sum_bags(rows, index, offsets, weights)
        if self.bag == "sum":
            return sums
        # "mean" divides by the sum of a bag's weights, and "sqrt" by the root of their squares'
        # sum.
        terms = weights if self.bag == "mean" else weights.square()
        totals = _sum_bags(rows.new_ones(1, 1), torch.zeros_like(index), offsets, terms)
        totals = totals.masked_fill(totals == 0, 1)  # An empty bag stays a vector of zeros.
        return sums / (totals if self.bag == "mean" else totals.sqrt())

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
        for name, values in self.table.dump().items():
            # The rows on parameter servers are streamed into a checkpoint, piece by piece.
            is_streamed = isinstance(values, StreamedTensor)
            state_dict[prefix + name] = values if is_streamed else torch.from_numpy(values)
        spec = self.table.spec
        state_dict[f"{prefix}seed"] = torch.tensor(spec.seed)
        state_dict[f"{prefix}rule"] = torch.tensor(spec.rule.code)
        state_dict[f"{prefix}std"] = torch.tensor(spec.std, dtype=torch.float64)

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
        unexpected_keys += [prefix + name for name in entries if name not in _STATE_DICT_KEYS]
        missing = [prefix + name for name in ("ids", "weight") if name not in entries]
        if missing:
            missing_keys += missing
            return
        if isinstance(entries["ids"], StreamedTensor):
            return  # The entries stand for the rows that are on the servers already.
        if (mismatch := self._load_table(entries)) is not None:
            errors.append(f"size mismatch for {prefix}{mismatch}")

    def _load_table(self, entries: Mapping[str, Any]) -> str | None:
        """Replace the table by a state dict's entries. Returns a message if they do not fit."""
        spec = self.table.spec
        shape = (len(entries["ids"]), self.dim)
        if entries["weight"].shape != shape:
            return f"weight: its shape is {tuple(entries['weight'].shape)}, and not {shape}"
        arrays = {name: to_array(entries[name]) for name in FIELDS if name in entries}
        if entries.get("rule") != spec.rule.code:
            # The state of another update rule is of no use, so this layer's rule starts afresh.
            arrays.pop("state", None)
        initialiser = {name: entries[name].item() for name in ("seed", "std") if name in entries}
        self.table.load(replace(spec, **initialiser), **arrays)
        return None

    def _take_rows(self, donor: Any, prefix: str) -> bool:
        """Take the rows from a donor's state dict for a warm start, and return whether they fit.

        `prefix` is this layer's name in the state dict.
        """
        keys = {name: f"{prefix}.{name}".lstrip(".") for name in _WARM_START_KEYS}
        if not isinstance(donor, Mapping) or not all(key in donor for key in keys.values()):
            return False
        return self._load_table({name: donor[key] for name, key in keys.items()}) is None


def _as_int64(ids: Any) -> np.ndarray:
    array = to_array(ids) if torch.is_tensor(ids) else np.asarray(ids)
    if array.dtype.kind not in "iu":
        raise TypeError(f"an Embedding takes whole numbers of up to 64 bits, not {array.dtype}")
    result: np.ndarray = array.astype(np.int64, copy=False)  # Ids from 2**63 up become negative.
    return result


def _sum_bags(rows: Any, index: Any, offsets: Any, weights: Any) -> Any:
    return torch.nn.functional.embedding_bag(
        index, rows, offsets, mode="sum", per_sample_weights=weights
    )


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


def for_plain_torch(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Return the state dict with each `Embedding`'s rows sorted by id, and no optimizer state.

    Code without Budwood can then find a row with `torch.searchsorted`.
    """
    plain = dict(state_dict)
    for key in state_dict:
        if str(key).rpartition(".")[2] != "ids":
            continue
        prefix = key.removesuffix("ids")
        if all(prefix + name in state_dict for name in _STATE_DICT_KEYS):
            sorted_ids, order = state_dict[key].sort()
            plain[key] = sorted_ids
            plain[f"{prefix}weight"] = state_dict[f"{prefix}weight"][order]
            del plain[f"{prefix}state"]
            del plain[f"{prefix}rule"]
    return plain
