"""A search space: constants and distributions, nested in dicts, lists, tuples and structures."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from random import Random
from typing import Any, Protocol

from budwood.space.distributions import Choice, Distribution
from budwood.space.fields import Fields
from budwood.space.nodes import Compiler, Parameter, PickPosition, Positions
from budwood.space.reading import SpaceReader, child_name
from budwood.space.values import ConfigCodec, class_name


class ObjectNames(Protocol):
    """Knows objects by their contents, and so can name them alike in each call of a run."""

    def assign(self, objects: Mapping[str, Any]) -> dict[str, str]:
        """Return the name for each object, by the name that the order of the objects gives it."""

    def find(self, value: Any, candidates: Mapping[str, Any]) -> str | None:
        """Return the name of the candidate of which `value` is a copy, if there is one."""


class Space:
    """The configurations that a run may try.

    A parameter's *position* is its number, or for a choice the index of its option.

    Args:
        names: Gives the objects their names. Without it, they are numbered in their order.
        other_values: Values outside the space whose objects the codec is to know too.
        is_job: The tree is the configuration of a job.

    Attributes:
        tree: The space in dicts, lists, tuples and Budwood's own distributions.
        parameters: A `Parameter` for every distribution, each after the choice that it depends on.
        size: The number of configurations; `math.inf` if there is a continuum.
        codec: Turns configurations into text and back. It knows every object of the space.

    >>> from budwood import choice, integer
    >>> space = Space({"depth": integer(1, 3), "act": choice(["relu", "tanh"]), "epochs": 9})
    >>> space.size, [parameter.name for parameter in space.parameters]
    (6, ['depth', 'act'])
    >>> space.locate({"depth": 2, "act": "tanh", "epochs": 9})
    {'depth': 2, 'act': 1}
    """

    allowed_share: float = 1
    """About this share of the draws meets the conditions."""
    draws_to_find_one = 1
    """So many draws almost surely include a configuration that meets the conditions."""

    def __init__(
        self,
        tree: Any = None,
        names: ObjectNames | None = None,
        other_values: Iterable[Any] = (),
        *,
        is_job: bool = False,
    ) -> None:
        self.codec = ConfigCodec()
        reader = SpaceReader(is_job)
        self.tree = reader.read(tree)
        self.has_scipy = reader.has_scipy
        self._has_structures = reader.has_structures
        self._compile()
        for value in other_values:
            self.codec.encode(value, learn=True)
        if names is not None and self.codec.options:
            # An object's name may depend on all the others, and the nodes hold the names.
            self.codec = self.codec.renamed(names.assign(self.codec.options), names.find)
            self._compile()
        self.size = self._root.size
        # A configuration that is too large to record is refused here, before the run begins.
        self.codec.dumps(self.draw(Random(0)))

    def _compile(self) -> None:
        compiler = Compiler(self.codec)
        self._root = compiler.compile(self.tree, name="", branch=None)
        self.parameters = list(compiler.parameters.values())

    def __bool__(self) -> bool:
        return bool(self.tree)

    def build(self, pick: PickPosition) -> dict[str, Any]:
        """Build a configuration from the position that `pick` gives for each active parameter."""
        config: dict[str, Any] = self._root.build(pick)
        return config

    def sample(self, rng: Random, fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Draw a configuration with the random number generator `rng`.

        `fixed` is a dict of positions by parameter name, which are used instead of draws. The
        configuration meets the run's conditions, if necessary by giving up the fixed positions.
        Only if the conditions leave nothing to draw is the configuration returned unchecked.
        """
        return self.draw(rng, fixed)

    def complete(self, part: Mapping[str, Any], rng: Random | None = None) -> dict[str, Any]:
        """Draw what a part of a configuration leaves out. Raises if that cannot be done."""
        return self.draw(rng or Random(0), self.require(part))

    def allows(self, config: dict[str, Any]) -> bool:
        """Return whether the configuration meets the conditions."""
        return self.broken_condition(config) is None

    def broken_condition(self, config: dict[str, Any]) -> str | None:
        """Return the name of the first condition that the configuration does not meet."""
        return None

    def draw(self, rng: Random, fixed: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Like `sample`, but with no regard to the conditions."""
        positions = fixed or {}

        def pick(parameter: Parameter) -> Any:
            if parameter.name in positions:
                return positions[parameter.name]
            return parameter.distribution.sample(rng)

        return self.build(pick)

    def nth(self, index: int) -> dict[str, Any]:
        """Return a finite space's configuration by its index. The last parameter varies fastest."""
        config: dict[str, Any] = self._root.nth(index)
        return config

    def locate(self, config: Mapping[str, Any]) -> Positions:
        """Return a dict with the position of each parameter in `config`, by name.

        A value that lies outside the space, as it may after the space was edited, is left out.
        """
        positions: Positions = {}
        self._root.match(dict(config.items()), positions, by_hand=False)
        return positions

    def require(self, part: Mapping[str, Any]) -> Positions:
        """Like `locate`, for a part of a configuration. Raises unless all of it is in the space."""
        positions: Positions = {}
        mismatch = self._root.match(dict(part.items()), positions, by_hand=True)
        if mismatch:
            raise ValueError(mismatch)
        return positions

    def conform(self, config: Any) -> Any:
        """Return a configuration with `Fields` wherever the space has a structure.

        A searcher or a user may have written a plain dict there, or the structure itself.
        """
        return self._root.conform(config) if self._has_structures else config

    def describe(self) -> dict[str, str]:
        """Return each entry, by its dotted name, as text that is the same in every process.

        The record holds this description, by which a continued run finds out what has changed.
        """
        return dict(self._describe_entries(self.tree, ""))

    def _describe_entries(self, entries: dict[Any, Any], prefix: str) -> Iterator[tuple[str, str]]:
        if isinstance(entries, Fields) and entries.__form__ != "mapping":
            yield f"the class of {prefix or 'the configuration'}", class_name(entries)
        for key, value in entries.items():
            name = child_name(prefix, key, dict)
            # An empty dict has no entries to list, so it is described as a value if it has a name.
            if isinstance(value, Fields) or (type(value) is dict and (value or not name)):
                yield from self._describe_entries(value, name)
            else:
                yield name, self._describe_value(value)

    def _describe_value(self, value: Any) -> str:
        if isinstance(value, Choice):
            function = "grid" if value.grid else "choice"
            return f"{function}({self._describe_value(list(value.options))})"
        if isinstance(value, Distribution):
            return repr(value)
        if isinstance(value, Fields):
            return f"{class_name(value)}({self._describe_value(dict(value.items()))})"
        if type(value) is dict:
            pairs = (
                f"{self._describe_value(key)}: {self._describe_value(item)}"
                for key, item in value.items()
            )
            return "{" + ", ".join(pairs) + "}"
        if type(value) in (list, tuple):
            items = ", ".join(map(self._describe_value, value))
            return f"[{items}]" if type(value) is list else f"({items})"
        encoded = self.codec.encode(value)
        is_named_object = isinstance(encoded, dict)
        return str(encoded["name"]) if is_named_object else repr(encoded)
