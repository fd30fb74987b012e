"""What `import wandb` gives a program under `budwood run`: its calls go to the trial.

The program's Python may be an old one, and need not have Budwood.
"""

from __future__ import annotations

import atexit
import json
import os
import runpy
import sys
import time
import types
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

__version__ = "0.22.0"
_outlet = runpy.run_path(str(Path(__file__).parents[3] / "trial" / "program_client.py"))
_FOLDER = os.environ[_outlet["TRIAL_DIR"]]
_SWEPT = json.loads(Path(_FOLDER, _outlet["CONFIG_FILE"]).read_text())
_NEED_THE_SERVICE = ("Api", "restore", "use_artifact", "use_model")
_SOME = {"generate_id": lambda *_: os.urandom(4).hex()}


def _anything(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _NEED_THE_SERVICE:
        raise RuntimeError(f"wandb.{name} needs W&B's service: give budwood run --real-wandb")
    return type(name, (Exception,), {}) if name.endswith("Error") else _SOME.get(name, _Idle)


class _IdleClass(type):
    def __getattr__(cls, name: str) -> Any:
        return _anything(name)


class _Idle(metaclass=_IdleClass):
    """Pictures, tables, artifacts and the rest. It can be called, entered or derived from."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _anything(name)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: Any) -> None:
        pass


class Config:
    """The trial's values win over the program's own, as in a sweep."""

    def __init__(self) -> None:
        vars(self).update(_SWEPT)

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = _SWEPT.get(name, value)

    __setitem__ = __setattr__

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __iter__(self) -> Any:
        return iter(vars(self))

    def __len__(self) -> int:
        return len(vars(self))

    def __getattr__(self, name: str) -> Any:
        if name in ("get", "items", "keys", "values", "setdefault"):
            return getattr(vars(self), name)
        if name == "_items":
            return vars(self)
        raise AttributeError(f"wandb.config has no {name!r}; it has: {', '.join(vars(self))}")

    def __repr__(self) -> str:
        return repr(vars(self))

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def update(self, values: Any, allow_val_change: Any = None) -> None:
        for name, value in _as_dict(values).items():
            self[name] = value

    def setdefaults(self, values: Any) -> None:
        self.update({**_as_dict(values), **vars(self)})


def _as_dict(values: Any) -> dict[str, Any]:
    if isinstance(values, (str, os.PathLike)):
        import yaml

        entries = yaml.safe_load(Path(values).read_text()).items()
        return {k: v["value"] if isinstance(v, dict) and "value" in v else v for k, v in entries}
    given = dict(values) if hasattr(values, "keys") else vars(values)
    return {name: value for name, value in given.items() if not name.startswith("__")}


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    try:
        return value if isinstance(value, (str, int, float)) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


class _Summary(dict):  # type: ignore[type-arg]
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    __setattr__ = __setitem__

    def update(self, *values: Any, **more: Any) -> None:
        dict.update(self, *values, **more)
        _commit()
        _send("summary", _plain(dict(*values, **more)))


class Run(_Idle):
    def __init__(self) -> None:
        self.id = self.name = f"trial-{os.environ[_outlet['TRIAL_ID']]}"
        self.config, self.summary, self.dir, self.step = config, summary, _FOLDER, 0
        self.project = self.entity = self.group = self.url = self.notes = self.sweep_id = ""
        self.resumed, self.disabled, self.offline, self.tags = False, False, True, ()
        self.log, self.path, self.start_time, self.starting_step = log, self.id, time.time(), 0


config, summary = Config(), _Summary()
run: Run | None = None
_uncommitted: dict[str, Any] = {}


def init(*arguments: Any, **options: Any) -> Run:
    global run
    if os.path.isfile("config-defaults.yaml"):
        config.update("config-defaults.yaml")
    config.update(options.get("config") or {})
    run = run or Run()
    return run


def log(data: Any, step: Any = None, commit: Any = None, sync: Any = None) -> None:
    dict.update(summary, data)
    _uncommitted.update(_plain(dict(data)))
    if commit is not False or step is not None:
        _commit(_plain(step))


def _commit(step: Any = None) -> None:
    if _uncommitted:
        values = dict(_uncommitted)
        _uncommitted.clear()
        _send("log", values, step)
        if run is not None:
            run.step += 1


def _send(*message: Any) -> None:
    if _outlet["is_open"]():
        _outlet["ask"](*message)


def sweep(*arguments: Any, **options: Any) -> str:
    return "budwood"


def agent(sweep_id: Any, function: Any = None, *arguments: Any, **options: Any) -> None:
    """The program is one trial of the sweep."""
    function()


def __getattr__(name: str) -> Any:
    return _anything(name)


class _Submodules:
    """Libraries import W&B's classes from deep inside it."""

    def find_spec(self, name: str, *place: Any) -> Any:
        is_ours = name.startswith("wandb.")
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        module = types.ModuleType(spec.name)
        vars(module).update(Run=Run, Config=Config, __getattr__=_anything)
        return module

    def exec_module(self, module: Any) -> None:
        pass


sys.meta_path.append(_Submodules())
atexit.register(_commit)
