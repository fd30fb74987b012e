"""`bw.Model`: a trial as a class, and the adapter that runs such a class as a trial's function."""

from __future__ import annotations

import sys
from collections.abc import Generator
from contextlib import suppress
from typing import Any

from budwood.trial import calls
from budwood.validate import require_int


class Model:
    """The base class for writing a trial as a class instead of a function.

    Give the subclass to `bw.tune` or `bw.train`. Each step calls `train` and then `evaluate`, and
    either method may return metrics. Only `train` is required. If the subclass also defines
    `get_state` and `set_state`, its trials can be paused, copied and warm-started.

    Args:
        config: The trial's configuration, which the base class keeps as `self.config`. The
            `__init__` of a subclass also gets the run's `args` as keywords.

    >>> import budwood as bw
    >>> class Halving(bw.Model):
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
    """The total number of steps. By the time `__init__` runs, `max_steps` has been applied."""
    step = 0
    """The current step, counted from 0."""
    private: tuple[str, ...] = ()
    """The names of attributes that are saved for this trial alone, as with `bw.private`."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def train(self) -> Any:
        """Train for one step, and optionally return metrics."""
        raise NotImplementedError

    def evaluate(self) -> Any:
        """Score the model, and return a dict of metrics or the objective's value."""

    def get_state(self) -> Any:
        """Return everything that training changes, as data that can be pickled."""
        raise NotImplementedError

    def set_state(self, state: Any) -> None:
        """Restore `state`, which `get_state` returned earlier."""
        raise NotImplementedError

    @property
    def inherited_weights(self) -> Any:
        """After a warm start, the state of the trial that this trial started from, or else None.

        The inherited tensors that fit also arrive through `set_state`, before the first step.
        """
        weights = calls.inherited_weights()
        return weights.get("model") if weights else None

    def close(self) -> None:
        """Clean up. This is called when the trial ends, pauses or fails, even in `__init__`."""

    @classmethod
    def close_worker(cls) -> None:
        """Clean up a worker. This is called once in each worker that ran a trial, as it exits."""

    @classmethod
    def run(cls, config: dict[str, Any], **args: Any) -> Model:
        """Train `config` to the end as plain Python, with no run folder, and return the instance.

        The keywords in `args` are passed on to `__init__`.
        """
        adapter = Adapter(cls, max_steps=None)
        model = adapter.build(config, args)
        for _ in adapter.train(model):
            pass
        return model


class _ModelState:
    """Shows a model's `get_state` and `set_state` to `bw.steps` as a state dict."""

    def __init__(self, model: Model) -> None:
        self.state_dict = model.get_state
        self.load_state_dict = model.set_state
        # The search for optimizers goes through this attribute. Its name is fixed, since
        # checkpoints store the paths that were found, such as "model.self.optimizer".
        self.self = model


class _AttributeState:
    """Shows one attribute of a model as a state dict. The model may replace the attribute."""

    def __init__(self, model: Model, name: str) -> None:
        self._model = model
        self._name = name

    def state_dict(self) -> Any:
        value = getattr(self._model, self._name)
        return value.state_dict() if hasattr(value, "load_state_dict") else value

    def load_state_dict(self, state: Any) -> None:
        value = getattr(self._model, self._name)
        if hasattr(value, "load_state_dict"):
            value.load_state_dict(state)
        else:
            setattr(self._model, self._name, state)


class Adapter:
    """A trial's function that runs a subclass of `Model`."""

    def __init__(self, cls: type[Model], max_steps: int | None) -> None:
        _require_methods(cls)
        self.func = cls
        """The user's class. The name is that of `functools.partial`, so both unwrap alike."""
        self._steps = _total_steps(cls, max_steps)

    def __call__(self, config: dict[str, Any], /, **args: Any) -> Generator[Any, None, None]:
        yield from self.train(self.build(config, args))

    def build(self, config: dict[str, Any], args: dict[str, Any]) -> Model:
        """Make the model, with `config` and `steps` set before its `__init__` runs."""
        model = self.func.__new__(self.func)
        model.config = config
        model.steps = self._steps
        try:
            model.__init__(config, **args)  # type: ignore[misc]
        except BaseException:
            # `close` may use an attribute that `__init__` did not get as far as setting.
            with suppress(AttributeError):
                model.close()
            raise
        return model

    def train(self, model: Model) -> Generator[Any, None, None]:
        """Run the model's steps, and yield what its `train` and `evaluate` return."""
        try:
            objects = {name: calls.private(_AttributeState(model, name)) for name in model.private}
            if _overrides(self.func, "get_state"):
                objects["model"] = _ModelState(model)
            for step in calls.steps(self._loop_length(model), **objects):
                model.step = step
                yield model.train()
                yield model.evaluate()
        finally:
            model.close()

    def _loop_length(self, model: Model) -> int:
        has_set_its_own_steps = model.steps != self._steps
        if has_set_its_own_steps:
            return require_int("steps", model.steps)
        # The run applies `max_steps` itself, so that the loop can go on if that limit is raised.
        return self.func.steps or sys.maxsize


def _overrides(cls: type[Model], method: str) -> bool:
    return getattr(cls, method) is not getattr(Model, method)


def _require_methods(cls: type[Model]) -> None:
    if not _overrides(cls, "train"):
        raise TypeError(f"{cls.__name__} must define train(self)")
    if _overrides(cls, "get_state") != _overrides(cls, "set_state"):
        raise TypeError(f"{cls.__name__} must define both get_state and set_state, or neither")


def _total_steps(cls: type[Model], max_steps: int | None) -> int:
    name = cls.__name__
    if cls.steps is None:
        if max_steps is None:
            raise ValueError(f"how many steps does {name} train? Set {name}.steps, or max_steps=")
        return max_steps
    require_int(f"{name}.steps", cls.steps, least=1)
    return cls.steps if max_steps is None else min(cls.steps, max_steps)
