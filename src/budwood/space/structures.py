"""Taking the user's structures apart, so that `fields.assembled` can make others like them."""

from __future__ import annotations

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

from budwood import limits
from budwood.space.distributions import Distribution
from budwood.space.fields import Fields, assembled, form_of, make_fields, values_of
from budwood.space.values import label_of


def is_from_scipy(value: Any) -> bool:
    return str(type(value).__module__).startswith("scipy.stats")


def distributions_in(value: Any) -> Iterator[Any]:
    """Yield Budwood's and scipy's distributions at any depth of containers and structures."""
    seen: dict[int, Any] = {}
    pending = [value]
    while pending:
        part = pending.pop()
        if isinstance(part, Distribution) or is_from_scipy(part):
            yield part
        elif id(part) not in seen and (inner := _parts_of(part)):
            seen[id(part)] = part  # Holding the part keeps its id from being used again.
            pending += inner


def _parts_of(value: Any) -> list[Any]:
    """A container that is too long for a space holds data, which is not read."""
    with suppress(Exception):  # A mapping may refuse to give a value, as OmegaConf's "???" does.
        if type(value) in (list, tuple):
            return list(value) if len(value) <= limits.CONFIG_VALUES else []
        form = form_of(value)
        if type(value) is dict or form == "mapping":
            return list(value.values()) if len(value) <= limits.CONFIG_VALUES else []
        if form is not None:
            return list(values_of(value).values())
    return []


def taken_apart(structure: Any, name: str) -> Fields:
    """Return the values from which the structure can be made again. `name` is for errors."""
    form = form_of(structure)
    assert form is not None
    kind: Any = type(structure)
    values = values_of(structure)
    if isinstance(structure, defaultdict):
        kind = partial(kind, structure.default_factory)
    if form == "mapping" and not _can_make_mapping(kind, values):
        raise TypeError(
            f"{name} is a {type(structure).__name__}, which cannot be made from a dict of the "
            "drawn values: use a dict in the space, and convert it inside the function"
        )
    if form == "dataclass":
        _require_plain_constructor(kind, name)
        if hasattr(kind, "__post_init__"):
            values = _without_computed_values(kind, values)
            _refuse_repeated_changes(make_fields(kind, form, values), name)
    return make_fields(kind, form, values)


def _can_make_mapping(kind: Any, values: dict[Any, Any]) -> bool:
    try:
        return kind(dict(values)).keys() == values.keys()  # type: ignore[no-any-return]
    except Exception:
        return False


def _require_plain_constructor(kind: type, name: str) -> None:
    arguments = {each.name for each in fields(kind) if each.init}
    unmatched = arguments.symmetric_difference(inspect.signature(kind).parameters)
    if unmatched:
        raise TypeError(
            f"{name} is a {kind.__name__}, which cannot be made again with the drawn values, as "
            f"its fields and the arguments of its __init__ differ in {min(unmatched)!r}: make "
            f"that an ordinary field, or use a dict and make the {kind.__name__} in the function"
        )


def _without_computed_values(kind: type, values: dict[str, Any]) -> dict[str, Any]:
    """Leave out what `__post_init__` has computed, so that it does so from the drawn values."""
    declared = {each.name: each for each in fields(kind)}
    assigned = _names_assigned_by_methods(kind)

    def is_computed(name: str, value: Any) -> bool:
        field = declared.get(name)
        if field is not None and field.init:
            # As in `if self.test_batch is None: self.test_batch = self.batch`.
            return name in assigned and field.default is None and comes_from_another(name, value)
        if name in assigned:
            return True
        return field is None and (
            comes_from_another(name, value) or not any(distributions_in(value))
        )

    def comes_from_another(name: str, value: Any) -> bool:
        others = [item for other, item in values.items() if other != name]
        own = list(distributions_in(value))
        text = str(value) if isinstance(value, str) or hasattr(value, "__fspath__") else ""
        return any(
            any(each is mine for mine in own) or (text and repr(each) in text)
            for each in distributions_in(others)
        )

    return {name: value for name, value in values.items() if not is_computed(name, value)}


def _refuse_repeated_changes(template: Fields, name: str) -> None:
    """`__post_init__` has run once already, so `self.batch *= 2` would act twice in each trial."""
    kind = template.__kind__
    assigned = [key for key in template if key in _names_assigned_by_methods(kind)]
    if not assigned:
        return
    try:
        once = values_of(assembled(template))
        once_more = values_of(assembled(template))  # This shows what is random, as an id is.
        twice = values_of(assembled(template | {key: once[key] for key in assigned}))
    except Exception:  # The class cannot take distributions, which were set after it was made.
        return
    for key in assigned:
        if label_of(once[key]) == label_of(once_more[key]) != label_of(twice[key]):
            raise TypeError(
                f"{name} is a {kind.__name__}, whose __post_init__ changes {key} each time that it "
                "runs, and it runs again for each trial: keep the result in a field with init=False"
            )


def _names_assigned_by_methods(kind: type) -> set[str]:
    """A frozen dataclass assigns through `object.__setattr__`, with the name as a constant."""
    methods = [
        method
        for base in kind.__mro__
        for name, method in vars(base).items()
        if inspect.isfunction(method) and (name == "__post_init__" or not name.startswith("__"))
    ]
    return {
        instruction.argval
        for method in methods
        for instruction in dis.get_instructions(method)
        if instruction.opname in ("STORE_ATTR", "LOAD_CONST")
        and isinstance(instruction.argval, str)
    }
