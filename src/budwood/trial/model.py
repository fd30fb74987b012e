"""Trials as classes: an adapter over the function form."""

from __future__ import annotations

import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from budwood.trial import calls
from budwood.validate import require_int


class Model:
    """A trial as a class. Give the class to `bw.tune` or `bw.train`.

    `__init__` is called with the configuration and `args`. Each step calls `train` and `evaluate`,
    and either may return metrics. With `get_state` and `set_state` the trial can be paused, copied
    and warm-started.

    >>> class Halving(Model):
    ...     steps = 3
    ...     def __init__(self, config):
    ...         self.value = config["start"]
    ...     def train(self):
    ...         self.value /= 2
    ...     def evaluate(self):
    ...         return {"loss": self.value}
    >>> Halving.run({"start": 8}).value
    1.0
    """

    steps: int | None = None
    """The total number of steps. By the time of `__init__` it allows for `max_steps`."""
    step = 0
    """The current step, counted from 0."""
    private: tuple[str, ...] = ()
    """Names of attributes that are saved for this trial alone, as with `bw.private`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def train(self) -> Any:
        """Train for one step."""
        raise NotImplementedError

    def evaluate(self) -> Any:
        """Score the model: a dict of metrics, or the objective's value."""

    def get_state(self) -> Any:
        """All that training changes, as data that can be pickled."""
        raise NotImplementedError

    def set_state(self, state: Any) -> None:
        raise NotImplementedError

    @property
    def inherited_weights(self) -> Any:
        """After a warm start, the donor's state, or else None.

        Its tensors that fit come through `set_state` in any case, before the first step.
        """
        return (calls.inherited_weights() or {}).get("model")

    def close(self) -> None:
        """Called when the trial ends, pauses or fails, even in `__init__`."""

    @classmethod
    def close_worker(cls) -> None:
        """Called once in each worker that has run a trial, as it exits."""

    @classmethod
    def run(cls, config: dict[str, Any], **args: Any) -> Model:
        """Train to the end as plain Python, with no run folder."""
        adapter = Adapter(cls, None)
        model = adapter.build(config, args)
        for _ in adapter.train(model):
            pass
        return model


def _defines(cls: type[Model], name: str) -> bool:
    return getattr(cls, name) is not getattr(Model, name)


class _State:
    """What `bw.steps` saves. It finds the model's optimizers through `self.self`."""

    def __init__(self, model: Model) -> None:
        self.state_dict, self.load_state_dict = model.get_state, model.set_state
        self.self = model


class _Attribute:
    """One of a model's attributes, which the model is free to replace."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._name = model, name

    def state_dict(self) -> Any:
        value = getattr(self._model, self._name)
        return value.state_dict() if hasattr(value, "load_state_dict") else value

    def load_state_dict(self, state: Any) -> None:
        if hasattr(value := getattr(self._model, self._name), "load_state_dict"):
            value.load_state_dict(state)
        else:
            setattr(self._model, self._name, state)


class Adapter:
    """A `Model` as a function."""

    def __init__(self, cls: type[Model], max_steps: int | None) -> None:
        self.func, name = cls, cls.__name__
        if not _defines(cls, "train"):
            raise TypeError(f"{name} must define train(self)")
        if _defines(cls, "get_state") != _defines(cls, "set_state"):
            raise TypeError(f"{name} must define both get_state and set_state, or neither")
        if cls.steps is not None:
            require_int(f"{name}.steps", cls.steps, least=1)
        elif max_steps is None:
            raise ValueError(f"how many steps does {name} train? Set {name}.steps, or max_steps=")
        self._steps = min(filter(None, [cls.steps, max_steps]))

    def __call__(self, config: dict[str, Any], /, **args: Any) -> Generator[Any, None, None]:
        yield from self.train(self.build(config, args))

    def build(self, config: dict[str, Any], args: dict[str, Any]) -> Model:
        model = self.func.__new__(self.func)
        model.config, model.steps = config, self._steps
        try:
            model.__init__(config, **args)  # type: ignore[misc]
        except BaseException:
            with suppress(AttributeError):  # It may close what it never came to open.
                model.close()
            raise
        return model

    def train(self, model: Model) -> Generator[Any, None, None]:
        cls = self.func
        try:
            objects = {name: calls.private(_Attribute(model, name)) for name in model.private}
            if _defines(cls, "get_state"):
                objects["model"] = _State(model)
            # A loop that max_steps cuts short goes on if that is raised.
            length = (cls.steps or sys.maxsize) if model.steps == self._steps else None
            for step in calls.steps(length or require_int("steps", model.steps), **objects):
                model.step = step
                yield model.train()
                yield model.evaluate()
        finally:
            model.close()
