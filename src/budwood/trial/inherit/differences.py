"""Comparing the objects that a function has built with those that a checkpoint holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from budwood.trial.inherit import estimators
from budwood.trial.inherit.optimizer_settings import is_optimizer_state
from budwood.trial.state import kinds, layers, walk
from budwood.trial.state.layers import TableSummary
from budwood.wording import abridged

_MOST_NAMES_SHOWN = 12
_RNG_KINDS = (kinds.PYTHON_RNG, kinds.NUMPY_GENERATOR, kinds.RNG_WITH_GET_STATE)
_ABSENT = object()
_REORDERED = (
    "the model has these layers in another order than start_from has: {names}. Each gets its own "
    "weights, but a layer that takes their concatenation still expects the old order. If the "
    "features have changed places there, put them back, or rename that layer to start it afresh"
)


class Reshaped(NamedTuple):
    """A tensor or a table whose shape differs. A table's shape is that of one row."""

    name: str
    old: tuple[int, ...]
    new: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.name} from {self.old} to {self.new}"


@dataclass
class Differences:
    """The parts of the objects, by their dotted names. False if the models have the same form."""

    new: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    reshaped: list[Reshaped] = field(default_factory=list)
    learned: list[str] = field(default_factory=list)
    """The parts that are on both sides, and in which the checkpoint may hold what was learned."""
    plain_attributes: list[str] = field(default_factory=list)
    """The arrays among those that are an object's attributes, and so may be data as well."""
    with_another_rule: list[str] = field(default_factory=list)
    """The tables whose rows had another optimizer."""
    missing_rows: dict[str, int] = field(default_factory=dict)
    """For each table that has fewer rows than the saved table, how many fewer."""
    reordered: list[str] = field(default_factory=list)
    """The parts of a module that come in another order than they did, in their new order."""
    merged: list[list[str]] = field(default_factory=list)
    """The names of each table that is shared now, where the checkpoint has separate tables."""

    @classmethod
    def between(cls, built: Mapping[str, Any], saved: Mapping[str, Any]) -> Differences:
        """Both arguments have objects, or their states, by the names given to `bw.steps`."""
        comparison = _Comparison()
        for name in {**built, **saved}:
            comparison.compare(name, built.get(name, _ABSENT), saved.get(name, _ABSENT))
        return comparison.differences

    def warning_about_order(self) -> str | None:
        return _REORDERED.format(names=listed(self.reordered)) if self.reordered else None

    def __bool__(self) -> bool:
        return bool(self.new or self.dropped or self.reshaped)

    def __str__(self) -> str:
        texts = {
            "new": listed(self.new),
            "dropped": listed(self.dropped),
            "reshaped": listed(self.reshaped),
        }
        return "; ".join(f"{word}: {text}" for word, text in texts.items() if text)


def listed(parts: Iterable[object]) -> str:
    """Returns the parts for a message, with a count in place of those that would be too many."""
    return abridged(parts, _MOST_NAMES_SHOWN)


class _Comparison:
    """Goes through the built objects and the saved ones side by side."""

    def __init__(self) -> None:
        self.differences = Differences()
        self._visited: dict[tuple[int, int], object] = {}
        """The pairs of objects that were compared. They are kept, so that no id is used again."""

    def compare(self, name: str, built: Any, saved: Any, is_attribute: bool = False) -> None:
        if is_optimizer_state(built) or is_optimizer_state(saved):
            return
        if kinds.kind_of(built) in _RNG_KINDS:
            return
        if _has_shape(built) or _has_shape(saved):
            self._compare_shapes(name, built, saved, is_attribute)
        elif _is_learned_as_a_whole(built, saved):
            self.differences.learned.append(name)
        else:
            self._compare_parts(name, built, saved)

    def _compare_shapes(self, name: str, built: Any, saved: Any, is_attribute: bool) -> None:
        differences = self.differences
        if not (_has_shape(built) and _has_shape(saved)):
            self._note_on_one_side(name, built, saved)
        elif kinds.is_lazy(built) or kinds.is_lazy(saved):
            differences.learned.append(name)
        elif _shape(built) != _shape(saved):
            differences.reshaped.append(Reshaped(name, _shape(saved), _shape(built)))
        elif _shape(built):
            differences.learned.append(name)
            if isinstance(built, TableSummary) and isinstance(saved, TableSummary):
                self._compare_tables(name, built, saved)
            if is_attribute and not getattr(built, "requires_grad", False):
                differences.plain_attributes.append(name)

    def _compare_tables(self, name: str, built: TableSummary, saved: TableSummary) -> None:
        if built.update_rule != saved.update_rule:
            self.differences.with_another_rule.append(name)
        if built.row_count < saved.row_count:
            self.differences.missing_rows[name] = saved.row_count - built.row_count

    def _note_on_one_side(self, name: str, built: Any, saved: Any) -> None:
        """A single number that has become a tensor, as a best loss may, is no part of a model."""
        if isinstance(built, int | float) or isinstance(saved, int | float):
            return
        names = self.differences.new if _has_shape(built) else self.differences.dropped
        names.append(name)

    def _compare_parts(self, name: str, built: Any, saved: Any) -> None:
        if (id(built), id(saved)) in self._visited:
            return
        self._visited[id(built), id(saved)] = (built, saved)
        are_attributes = kinds.kind_of(built) is kinds.PICKLED_OBJECT
        built = _state_of(built)
        saved = _state_of(saved)
        built_parts = _parts_of(built)
        saved_parts = _parts_of(saved)
        if layers.is_modules_state_dict(built) and isinstance(saved, Mapping):
            self._compare_order(name, built, saved)
            for key in self._note_merged_tables(name, built, saved):
                del built_parts[key], saved_parts[key]
        for key in built_parts | saved_parts:
            built_part = built_parts.get(key, _ABSENT)
            saved_part = saved_parts.get(key, _ABSENT)
            self.compare(f"{name}.{key}".rstrip("."), built_part, saved_part, are_attributes)

    def _compare_order(self, name: str, built: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
        """A model that is built from a list of features mostly concatenates them in that order."""
        built_layers = _layers_in(built)
        saved_layers = _layers_in(saved)
        new_order = [layer for layer in built_layers if layer in saved_layers]
        old_order = [layer for layer in saved_layers if layer in built_layers]
        for new, old in zip(new_order, old_order, strict=True):
            if new != old:
                self.differences.reordered.append(f"{name}.{new}")

    def _note_merged_tables(
        self, name: str, built: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> list[str]:
        """Returns the keys of the saved tables that give way to another. Seeds tell them apart."""
        saved_prefixes = layers.table_prefixes(saved)
        left_out = []
        for prefixes in layers.prefixes_by_table(built):
            seeds = {
                prefix.rstrip("."): int(saved[f"{prefix}seed"])
                for prefix in prefixes
                if prefix in saved_prefixes
            }
            if len(set(seeds.values())) > 1:
                self.differences.merged.append([f"{name}.{key}" for key in seeds])
                left_out += list(seeds)[1:]
        return left_out


def _layers_in(state_dict: Mapping[str, Any]) -> dict[str, None]:
    """Returns the names of the layers that have a weight, in their order, as a dict's keys."""
    keys = [str(key) for key in state_dict]
    return dict.fromkeys(key.removesuffix(".weight") for key in keys if key.endswith(".weight"))


def _has_shape(value: Any) -> bool:
    is_array = kinds.is_instance(value, "numpy", "ndarray")
    is_tensor = kinds.is_instance(value, "torch", "Tensor")
    return is_array or is_tensor or isinstance(value, TableSummary)


def _shape(value: Any) -> tuple[int, ...]:
    return (value.dim,) if isinstance(value, TableSummary) else tuple(value.shape)


def _is_learned_as_a_whole(built: Any, saved: Any) -> bool:
    """Such are an estimator, a file, and a vocabulary that was empty before the loop filled it."""
    if saved is _ABSENT or saved is None:
        return False
    is_filled = isinstance(built, Mapping | set) and not built and bool(saved)
    return is_filled or isinstance(built, Path) or estimators.is_estimator(built)


def _state_of(value: Any) -> Any:
    return value.state_dict() if kinds.kind_of(value) is kinds.STATE_DICT else value


def _parts_of(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        return dict(walk.parts(value))
    tables = {
        prefix.rstrip("."): layers.table_summary(value, prefix)
        for prefix in layers.table_prefixes(value)
    }
    return tables | layers.without_tables(value)
