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

from budwood.checkpoints.streamed import Streamed
from budwood.errors import finite, one_of, whole
from budwood.tables.rules import rule_for
from budwood.tables.table import FIELDS, Form, Gradient, Rows, Table, summed
from budwood.torch.packing import to_array

_layers = WeakIdKeyDictionary()
"""For each anchor that has been used, a weak reference to its layer."""


class _Lookup(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, anchor: Any, layer: Embedding, ids: np.ndarray) -> Any:
        context.layer, context.ids = layer, ids
        return torch.from_numpy(layer.table.lookup(ids)).to(anchor)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        values = to_array(gradient).astype(context.layer.table.form.dtype)
        context.layer._fresh.append((context.ids, values))
        return torch.zeros_like(context.layer.anchor), None, None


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
            one_of("bag", bag, ("sum", "mean", "sqrt"))
        self.dim, self.bag = whole("dim", dim, least=1), bag
        self.lr = None if lr is None else finite("lr", lr, least=0)
        self.anchor = torch.nn.Parameter(torch.zeros(()))
        seed = int(torch.randint(2**62, (), device="cpu"))
        form = Form(self.dim, rule_for(optimizer), finite("std", std, least=0), seed, self._dtype)
        self.table: Rows = Table(form)
        self._fresh: list[Gradient] = []
        self._gradient: Gradient | None = None
        self._norm = 0.0

    def extra_repr(self) -> str:
        return f"{self.dim}, bag={self.bag!r}" if self.bag else str(self.dim)

    def forward(self, ids: Any, offsets: Any = None, weights: Any = None) -> Any:
        """Bags are the rows of `ids`, or begin at `offsets`. A weight of zero marks padding."""
        flat = _as_int64(ids)
        distinct, places = np.unique(flat.reshape(-1), return_inverse=True)
        if self.anchor.requires_grad and self.anchor not in _layers:
            self._listen()
        rows = _Lookup.apply(self.anchor, self, distinct)
        index = torch.from_numpy(places).to(rows.device)
        if self.bag is not None:
            return self._bags(rows, index.view(flat.shape), offsets, weights)
        if offsets is not None or weights is not None:
            raise ValueError('offsets and weights are for bags: give the layer a bag="sum"')
        return rows.index_select(0, index).view(*flat.shape, self.dim)

    def _bags(self, rows: Any, index: Any, offsets: Any, weights: Any) -> Any:
        if index.dim() != (2 if offsets is None else 1):
            raise ValueError(
                "bags need ids with a row for each bag, or flat ids with offsets; "
                f"these have the shape {tuple(index.shape)}"
            )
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
        _step_with_optimizers()
        layer: Any = weakref.ref(self)
        _layers[self.anchor] = layer
        self.anchor.register_hook(lambda _: layer()._keep_what_is_left())
        self.anchor.register_post_accumulate_grad_hook(lambda _: layer()._accumulate())

    def _keep_what_is_left(self) -> None:
        self._gradient = self._scaled_gradient()

    def _accumulate(self) -> None:
        parts, self._fresh = [*filter(None, [self._gradient]), *self._fresh], []
        self._set_gradient(summed(parts) if parts else None)

    def _scaled_gradient(self) -> Gradient | None:
        """The rows' gradient, after all that has been done to the anchor's."""
        if self._gradient is None or self.anchor.grad is None:
            return None
        if (norm := self.anchor.grad.item()) == self._norm or math.isnan(norm):
            return self._gradient
        ids, values = self._gradient
        return (ids, values * (norm / self._norm)) if norm and self._norm else None

    def _set_gradient(self, gradient: Gradient | None) -> None:
        self._gradient, self.anchor.grad = gradient, None
        if self.anchor.requires_grad and self.anchor not in _layers:
            self._listen()  # This rank's slices may all have been empty.
        if gradient is not None:
            norm = torch.linalg.vector_norm(torch.from_numpy(gradient[1]))
            self.anchor.grad = norm.to(self.anchor)
            self._norm = self.anchor.grad.item()

    def _take_gradient(self) -> Gradient | None:
        gradient = self._scaled_gradient()
        self._set_gradient(None)
        return gradient

    def _rate(self, of_its_group: Any) -> float:
        return float(of_its_group) if self.lr is None else self.lr

    @property
    def _dtype(self) -> str:
        return "float64" if self.anchor.dtype == torch.float64 else "float32"

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        if self._dtype != self.table.form.dtype:
            self.table.load(replace(self.table.form, dtype=self._dtype), **self.table.dump())
        return self

    def _save_to_state_dict(self, into: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, values in self.table.dump().items():
            into[prefix + name] = (
                values if isinstance(values, Streamed) else torch.from_numpy(values)
            )
        into[f"{prefix}seed"] = torch.tensor(self.table.form.seed)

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
        unexpected += [prefix + name for name in own.keys() - {*FIELDS, "seed"}]
        if absent := [prefix + name for name in ("ids", "weight") if name not in own]:
            missing += absent
        elif not isinstance(own["ids"], Streamed) and (error := self._load(own)):
            errors.append(f"size mismatch for {prefix}{error}")

    def _load(self, own: Mapping[str, Any]) -> str | None:
        """The state of another kind of optimizer is of no use, so that starts anew."""
        form, shape = self.table.form, (len(own["ids"]), self.dim)
        if own["weight"].shape != shape:
            return f"weight: its shape is {tuple(own['weight'].shape)}, and not {shape}"
        arrays = {name: to_array(own[name]) for name in FIELDS if name in own}
        if "state" in own and own["state"].shape != (shape[0], form.rule.width(self.dim)):
            del arrays["state"]
        self.table.load(replace(form, seed=int(own.get("seed", form.seed))), **arrays)
        return None

    def _take_rows(self, donor: Any, prefix: str) -> bool:
        """For a warm start."""
        keys = {name: f"{prefix}.{name}".lstrip(".") for name in ("ids", "weight", "seed")}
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
    """The layers whose anchors are among these, and have been used."""
    found = (_layers.get(parameter) for parameter in parameters if not parameter.dim())
    return [layer for reference in found if reference and (layer := reference())]


@cache
def _step_with_optimizers() -> None:
    def step(optimizer: Any, *_: Any) -> None:
        for group in optimizer.param_groups:
            for layer in embeddings_in(group["params"]):
                if gradient := layer._take_gradient():
                    layer.table.update(*gradient, layer._rate(group["lr"]))

    register_optimizer_step_pre_hook(step)


def for_plain_torch(state: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(state)
    for prefix in (
        key.removesuffix("ids") for key in state if str(key).rpartition(".")[2] == "ids"
    ):
        if all(prefix + name in state for name in (*FIELDS, "seed")):
            plain[f"{prefix}ids"], order = state[f"{prefix}ids"].sort()
            plain[f"{prefix}weight"] = state[f"{prefix}weight"][order]
            del plain[f"{prefix}state"]
    return plain
