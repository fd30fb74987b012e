"""An embedding layer for any 64-bit id.

Its rows are no parameter, but it has one: the *anchor*, a scalar whose `.grad` is the norm of the
rows' gradient. Whatever zeroes, scales or clips gradients does so to the anchor, and the rows
follow. They are updated when an optimizer that holds the anchor takes a step.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from budwood.checkpoints.streamed import StreamedTensor
from budwood.tables.rules import rule_for
from budwood.tables.table import (
    FIELDS,
    Rows,
    SparseGradient,
    Table,
    TableSpec,
    summed,
    weighted_sum,
)
from budwood.torch.packing import to_array
from budwood.validate import require_float, require_int, require_one_of

_layers = WeakIdKeyDictionary()
"""For each anchor, a weak reference to its layer."""
_hooked = WeakIdKeyDictionary()
_FORM = ("seed", "std", "rule")
"""What a state dict holds beside the `FIELDS`."""


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    """The rows of distinct `ids`, or those at `places`. Only the `used` ones get a gradient."""

    @staticmethod
    def forward(context: Any, anchor: Any, facts: tuple[Embedding, np.ndarray, Any, Any]) -> Any:
        layer, ids, places, _ = context.facts = facts
        rows = torch.from_numpy(layer.table.lookup(ids)).to(anchor)
        return rows if places is None else rows.index_select(0, places)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        layer, ids, places, used = context.facts
        if places is not None:
            total = gradient.new_zeros(len(ids), layer.dim)
            gradient = total.index_add_(0, places, gradient.contiguous())
        values = to_array(gradient).astype(layer.table.spec.dtype, copy=places is None)
        layer._fresh.append(SparseGradient(ids[used], values[used]))
        return torch.zeros_like(layer.anchor), None


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """A row of `dim` numbers for any 64-bit id, with no vocabulary.

    Give `model.parameters()` to an optimizer as usual: its `step()` updates the rows too, by their
    own `optimizer`. A row is stored at its first update. Until then it has random values that
    depend only on its id and the layer.

    Args:
        optimizer: "sgd", "momentum", "adagrad", "adam" or "ftrl"; or a dict with that as "name",
            and its settings.
        lr: By default, that of the optimizer which holds the layer, schedule included.
        bag: "sum", "mean" or "sqrt", to make one vector of each bag of ids.
        std: Of the initial values.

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
        self.dim, self.bag = require_int("dim", dim, least=1), bag
        self.lr = None if lr is None else require_float("lr", lr, least=0)
        self.anchor = torch.nn.Parameter(torch.zeros(()))
        seed = int(torch.randint(2**62, (), device="cpu"))
        spec = TableSpec(
            self.dim, rule_for(optimizer), require_float("std", std, least=0), seed, self._dtype
        )
        self.table: Rows = Table(spec)
        self._fresh: list[SparseGradient] = []
        self._arriving: list[SparseGradient] = []
        self._gradient: SparseGradient | None = None
        self._norm = 0.0
        self._register()

    def _register(self) -> None:
        _step_with_optimizers()
        _layers[self.anchor] = weakref.ref(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def extra_repr(self) -> str:
        return f"{self.dim}, bag={self.bag!r}" if self.bag else str(self.dim)

    def forward(self, ids: Any, offsets: Any = None, weights: Any = None) -> Any:
        """Bags are the rows of `ids`, or begin at `offsets`. A weight of zero marks padding."""
        flat = _as_int64(ids)
        distinct, places = np.unique(flat.reshape(-1), return_inverse=True)
        used: Any = slice(None)
        if weights is not None:
            weights = torch.as_tensor(weights)
            if weights.shape != flat.shape:
                raise ValueError(
                    f"weights must be like ids, {flat.shape}, not {tuple(weights.shape)}"
                )
            used = np.unique(places[to_array(weights).reshape(-1) != 0])
        self._listen()
        index = torch.from_numpy(places).to(self.anchor.device)
        if self.bag is not None:
            rows = _Lookup.apply(self.anchor, (self, distinct, None, used))
            return self._bags(rows, index.view(flat.shape), offsets, weights)
        if offsets is not None or weights is not None:
            raise ValueError('offsets and weights are for bags: give the layer a bag="sum"')
        return _Lookup.apply(self.anchor, (self, distinct, index, used)).view(*flat.shape, self.dim)

    def _bags(self, rows: Any, index: Any, offsets: Any, weights: Any) -> Any:
        if index.dim() != (2 if offsets is None else 1):
            raise ValueError(
                "bags need ids with a row for each bag, or flat ids with offsets; "
                f"these have the shape {tuple(index.shape)}"
            )
        if offsets is None and not index.shape[1]:
            return rows.new_zeros(len(index), self.dim) + rows.sum()
        offsets = None if offsets is None else torch.as_tensor(offsets).to(index)
        weights = rows.new_ones(index.shape) if weights is None else weights.to(rows)

        def total(table: Any, index: Any, weights: Any) -> Any:
            bag = torch.nn.functional.embedding_bag
            return bag(index, table, offsets, mode="sum", per_sample_weights=weights)

        if self.bag == "sum":
            return total(rows, index, weights)
        powers = weights if self.bag == "mean" else weights.square()
        size = total(rows.new_ones(1, 1), torch.zeros_like(index), powers)
        size = size.masked_fill(size == 0, 1)
        return total(rows, index, weights) / (size if self.bag == "mean" else size.sqrt())

    def _listen(self) -> None:
        if self.anchor.requires_grad and self.anchor not in _hooked:
            layer: Any = weakref.ref(self)
            _layers[self.anchor] = _hooked[self.anchor] = layer
            self.anchor.register_hook(lambda _: layer()._end_pass())
            self.anchor.register_post_accumulate_grad_hook(lambda _: layer()._accumulate())

    def _end_pass(self) -> None:
        """`torch.autograd.grad` comes this far too, but accumulates nothing."""
        self._arriving, self._fresh = [*filter(None, [self._scaled_gradient()]), *self._fresh], []

    def _accumulate(self) -> None:
        parts, self._arriving = self._arriving, []
        self._set_gradient(summed(parts) if parts else None)

    def _scaled_gradient(self) -> SparseGradient | None:
        """The rows' gradient, after all that has been done to the anchor's."""
        if self._gradient is None or self.anchor.grad is None:
            return None
        if (norm := self.anchor.grad.item()) == self._norm or math.isnan(norm):
            return self._gradient
        ids, values = self._gradient
        return SparseGradient(ids, values * (norm / self._norm)) if norm and self._norm else None

    def _set_gradient(self, gradient: SparseGradient | None) -> None:
        self._gradient, self.anchor.grad = gradient, None
        if gradient is not None:
            norm = torch.linalg.vector_norm(torch.from_numpy(gradient[1]))
            self.anchor.grad = norm.to(self.anchor)
            self._norm = self.anchor.grad.item()

    def _take_gradient(self, group: Mapping[str, Any] | None = None) -> SparseGradient | None:
        """`group` is the optimizer's that holds the anchor, if that is taking a step."""
        gradient = self._scaled_gradient()
        self._set_gradient(None)
        return weighted_sum([(gradient, -1 if group and group.get("maximize") else 1)])

    def _learning_rate(self, of_its_group: Any) -> float:
        return float(of_its_group) if self.lr is None else self.lr

    @property
    def _dtype(self) -> str:
        return "float64" if self.anchor.dtype == torch.float64 else "float32"

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        if self._dtype != self.table.spec.dtype:
            self.table.load(replace(self.table.spec, dtype=self._dtype), **self.table.dump())
        return self

    def _save_to_state_dict(self, into: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, values in self.table.dump().items():
            into[prefix + name] = (
                values if isinstance(values, StreamedTensor) else torch.from_numpy(values)
            )
        spec = self.table.spec
        into[f"{prefix}seed"], into[f"{prefix}rule"] = map(
            torch.tensor, (spec.seed, spec.rule.code)
        )
        into[f"{prefix}std"] = torch.tensor(spec.std, dtype=torch.float64)

    def _load_from_state_dict(
        self,
        given: Mapping[str, Any],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        own = {key.removeprefix(prefix): v for key, v in given.items() if key.startswith(prefix)}
        unexpected += [prefix + name for name in own.keys() - {*FIELDS, *_FORM}]
        if absent := [prefix + name for name in ("ids", "weight") if name not in own]:
            missing += absent
        elif not isinstance(own["ids"], StreamedTensor) and (error := self._load(own)):
            errors.append(f"size mismatch for {prefix}{error}")

    def _load(self, own: Mapping[str, Any]) -> str | None:
        """The state of another kind of optimizer is of no use, so that starts anew."""
        spec, shape = self.table.spec, (len(own["ids"]), self.dim)
        if own["weight"].shape != shape:
            return f"weight: its shape is {tuple(own['weight'].shape)}, and not {shape}"
        arrays = {name: to_array(own[name]) for name in FIELDS if name in own}
        if own.get("rule") != spec.rule.code:
            arrays.pop("state", None)
        given = {name: own[name].item() for name in ("seed", "std") if name in own}
        self.table.load(replace(spec, **given), **arrays)
        return None

    def _take_rows(self, donor: Any, prefix: str) -> bool:
        """For a warm start."""
        keys = {name: f"{prefix}.{name}".lstrip(".") for name in ("ids", "weight", "seed", "std")}
        if not isinstance(donor, Mapping) or not all(key in donor for key in keys.values()):
            return False
        return self._load({name: donor[key] for name, key in keys.items()}) is None


def _as_int64(ids: Any) -> np.ndarray:
    array = to_array(ids) if torch.is_tensor(ids) else np.asarray(ids)
    if array.dtype.kind not in "iu":
        raise TypeError(f"an Embedding takes whole numbers of up to 64 bits, not {array.dtype}")
    result: np.ndarray = array.astype(np.int64, copy=False)  # Those above 2**63 wrap round.
    return result


def embeddings_in(parameters: Iterable[Any]) -> list[Embedding]:
    """The layers whose anchors are among these."""
    found = (_layers.get(parameter) for parameter in parameters if not parameter.dim())
    return [layer for reference in found if reference and (layer := reference())]


@cache
def _step_with_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_a_step)


def _before_a_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    groups = optimizer.param_groups
    layers = [(layer, group) for group in groups for layer in embeddings_in(group["params"])]

    def update() -> None:
        # A scaler leaves these to a fused optimizer.
        scale, overflow = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        for layer, group in layers:
            share = 1 if scale is None else 1 / float(scale)
            if (rows := weighted_sum([(layer._take_gradient(group), share)])) and not overflow:
                layer.table.update(*rows, layer._learning_rate(group["lr"]))

    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not (layers and closure):
        update()
        return None
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS cannot train an Embedding, whose rows have their own optimizer")

    def closure_and_update() -> Any:
        loss = closure()
        update()
        return loss

    return args[:1], kwargs | {"closure": closure_and_update}


def for_plain_torch(state: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(state)
    for prefix in (
        key.removesuffix("ids") for key in state if str(key).rpartition(".")[2] == "ids"
    ):
        if all(prefix + name in state for name in (*FIELDS, *_FORM)):
            plain[f"{prefix}ids"], order = state[f"{prefix}ids"].sort()
            plain[f"{prefix}weight"] = state[f"{prefix}weight"][order]
            del plain[f"{prefix}state"], plain[f"{prefix}rule"]
    return plain
