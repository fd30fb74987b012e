"""The conditions that a configuration must meet, each a function or a text such as "a < b"."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple

from budwood.errors import did_you_mean
from budwood.space.comparisons import (
    ORDERINGS,
    Term,
    equals_any,
    is_number,
    parse_number,
    read_terms,
)
from budwood.space.distributions import Choice, Numeric
from budwood.space.reading import as_dict, child_name
from budwood.space.values import label_of

ConfigTest = Callable[[dict[str, Any]], bool]

_ADVICE = (
    'Write it like "low < high" or "act != relu|gelu". For arithmetic or an "or", give a function '
    "of the configuration, from Python"
)
_ONLY_THE_SPACE = (
    "A condition is checked before the trial, so it sees no metric and no value of bw.suggest: "
    "for those, give constraints=, or call bw.stop"
)
_ABSENT = object()
"""The value of a parameter whose branch a configuration has not taken."""


class Condition(NamedTuple):
    """One condition, with the words that name it to the user."""

    label: str
    holds: ConfigTest


def read_conditions(given: list[Any], tree: dict[Any, Any]) -> list[Condition]:
    """Check the user's conditions against the space, which `SpaceReader` has read."""
    conditions = []
    names = _Names(tree)
    for index, each in enumerate(given):
        if isinstance(each, str):
            conditions.append(_from_text(each, names))
        elif callable(each):
            conditions.append(_from_function(each, f"conditions[{index}]", names))
        else:
            problem = f'conditions takes functions, or texts such as "low < high", not {each!r}'
            raise TypeError(problem)
    return conditions


class _Names:
    """The dotted names of a space's values, such as "optimizer.lr" and "sizes[0]".

    Attributes:
        values: All that a name can stand for in any branch: constants, and numeric distributions.
    """

    def __init__(self, tree: dict[Any, Any]) -> None:
        self.values: dict[str, list[Any]] = defaultdict(list)
        self._paths: dict[str, tuple[Any, ...]] = {}
        self._add(tree, "", ())

    def _add(self, value: Any, name: str, path: tuple[Any, ...]) -> None:
        if isinstance(value, Choice):
            for option in value.options:
                self._add(option, name, path)
            return
        if path:
            self.values[name].append(value)
            self._paths[name] = path
        if isinstance(value, dict | list | tuple):
            for key, item in as_dict(value).items():
                self._add(item, child_name(name, key, type(value)), (*path, key))

    def value_in(self, config: dict[str, Any], name: str) -> Any:
        value: Any = config
        for key in self._paths[name]:
            if not isinstance(value, dict | list | tuple):
                return _ABSENT
            value = as_dict(value).get(key, _ABSENT)
        return value

    def refuse_unknown(self, name: str, label: str) -> ValueError:
        return ValueError(
            f"the condition {label} names {name!r}, which the space does not have."
            f"{did_you_mean(name, self.values)} {_ONLY_THE_SPACE}"
        )


def _from_function(function: Callable[..., Any], place: str, names: _Names) -> Condition:
    name = str(getattr(function, "__name__", ""))
    label = name if name.isidentifier() else place

    def holds(config: dict[str, Any]) -> bool:
        try:
            answer = function(config)
            if not isinstance(answer, str | None):
                return bool(answer)
        except Exception as error:
            problem = f"the condition {label} raised {type(error).__name__}: {error}, for {config}"
            missing = error.args[0] if isinstance(error, KeyError) and error.args else None
            missing = error.name if isinstance(error, AttributeError) else missing
            if isinstance(missing, str):
                problem += _advice_on_missing(missing, names)
            raise ValueError(problem) from error
        raise ValueError(
            f"the condition {label} must return True or False, not {answer!r}, for {config}"
        )

    return Condition(label, holds)


def _advice_on_missing(key: str, names: _Names) -> str:
    if any(name.endswith(f".{key}") for name in names.values):
        return f". The space has {key!r} only in another place, or only in some of its branches"
    return f".{did_you_mean(key, names.values)} {_ONLY_THE_SPACE}"


def _from_text(text: str, names: _Names) -> Condition:
    label = repr(text)
    terms = read_terms(text, f"the condition {label}", _ADVICE)
    if not terms or any(term.symbol is None for term in terms):
        raise ValueError(f"the condition {label} is not a comparison of two values. {_ADVICE}")
    tests = [
        (_ordering if term.symbol in ORDERINGS else _equality)(term, names, label) for term in terms
    ]
    return Condition(label, lambda config: all(test(config) for test in tests))


def _ordering(term: Term, names: _Names, label: str) -> ConfigTest:
    """Make a test such as "low < high". A value that is no number, such as None, fails the test."""
    if len(term.values) > 1:
        raise ValueError(f"in the condition {label}, {term.symbol} takes one number or one name")
    operands = [_number_operand(word, names, label) for word in (term.name, *term.values)]
    compare = ORDERINGS[str(term.symbol)]

    def test(config: dict[str, Any]) -> bool:
        left, right = (operand(config) for operand in operands)
        if left is _ABSENT or right is _ABSENT:
            return True
        return is_number(left) and is_number(right) and bool(compare(left, right))

    return test


def _number_operand(word: str, names: _Names, label: str) -> Callable[[dict[str, Any]], Any]:
    if word in names.values:
        if not any(isinstance(each, Numeric) or is_number(each) for each in names.values[word]):
            raise ValueError(f"the condition {label} orders {word}, which is never a number")
        return lambda config: names.value_in(config, word)
    number = parse_number(word)
    if number is not None:
        return lambda config: number
    if any(sign in word for sign in "*/+%"):
        raise ValueError(f"the condition {label} cannot compute {word}. {_ADVICE}")
    raise names.refuse_unknown(word, label)


def _equality(term: Term, names: _Names, label: str) -> ConfigTest:
    """Make a test such as "act != relu". A word is a value of the left side, or else a name."""
    if term.name not in names.values:
        raise names.refuse_unknown(term.name, label)
    options = [_as_written(each) for each in names.values[term.name]]
    takes_numbers = any(isinstance(each, Numeric) or is_number(each) for each in options)
    literals = []
    others = []
    for word in term.values:
        if any(map(equals_any([word]), options)) or (
            takes_numbers and parse_number(word) is not None
        ):
            literals.append(word)
        elif word in names.values:
            others.append(word)
        else:
            known = [*(each for each in options if isinstance(each, str)), *names.values]
            raise ValueError(
                f"the condition {label} has {word!r}, which is neither a value of {term.name} nor "
                f"a name in the space.{did_you_mean(word, known)}"
            )
    is_a_literal = equals_any(literals)

    def test(config: dict[str, Any]) -> bool:
        value, *other_values = (names.value_in(config, name) for name in (term.name, *others))
        if any(each is _ABSENT for each in (value, *other_values)):
            return True
        is_equal = is_a_literal(_as_written(value)) or value in other_values
        return is_equal != (term.symbol == "!=")

    return test


def _as_written(value: Any) -> Any:
    """In a text, a class, a function or a member of a plain enum goes by its own name."""
    if isinstance(value, Enum) and not isinstance(value, str | int | float):
        return value.name
    return label_of(value).rpartition(".")[2] if hasattr(value, "__qualname__") else value
