"""What `import wandb` gives a program under `budwood run`: its calls go to the trial.

The program's Python may be an old one, and need not have Budwood.
"""

from __future__ import annotations

import atexit
import importlib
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

# The client is loaded by its path, because the program's Python may be unable to import Budwood.
_CLIENT_FILE = Path(__file__).parents[3] / "trial" / "program_client.py"
_client = types.SimpleNamespace(**runpy.run_path(str(_CLIENT_FILE)))

_TRIAL_DIR = os.environ[_client.TRIAL_DIR]
_TRIAL_CONFIG = json.loads(Path(_TRIAL_DIR, _client.CONFIG_FILE).read_text())
_DEFAULTS_FILE = "config-defaults.yaml"
_MAIN_PROCESS = "BUDWOOD_WANDB_PROCESS"
"""This environment variable holds the id of the process that began the sweep's own run."""
_MAIN_ID = f"trial-{os.environ[_client.TRIAL_ID]}"
_NEED_THE_SERVICE = ("Api", "restore", "use_artifact", "use_model")


def _generate_id(*arguments: Any) -> str:
    return os.urandom(4).hex()


def _missing_attribute(name: str) -> Any:
    """Returns something harmless for a name of W&B's that this module does not define."""
    if name.startswith("__"):
        raise AttributeError(name)
    if name in _NEED_THE_SERVICE:
        raise RuntimeError(f"wandb.{name} needs W&B's service: give budwood run --real-wandb")
    if name.endswith("Error"):  # The program may name the class in an `except` clause.
        return type(name, (Exception,), {})
    if name == "generate_id":
        return _generate_id
    return _NoOp


class _NoOpMetaclass(type):
    """Gives the class `_NoOp` itself any attribute, as in `wandb.plot.line`."""

    def __getattr__(cls, name: str) -> Any:
        return _missing_attribute(name)


class _NoOp(metaclass=_NoOpMetaclass):
    """Stands for pictures, tables and the rest. It can be called, entered or derived from."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return _missing_attribute(name)

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: Any) -> None:
        pass


class Config:
    """The class of `wandb.config`. The trial's values win over the program's, as in a sweep."""

    def __init__(self) -> None:
        vars(self).update(_TRIAL_CONFIG)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in _TRIAL_CONFIG:
            vars(self)[name] = value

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


def _add_defaults(defaults: Any) -> None:
    """Put the values that a run begins with under the trial's. Nested groups are merged."""
    for name, default in _as_dict(defaults).items():
        is_swept = name in _TRIAL_CONFIG
        vars(config)[name] = _merged(default, _TRIAL_CONFIG[name]) if is_swept else default


def _merged(default: Any, swept: Any) -> Any:
    if not (isinstance(default, Mapping) and isinstance(swept, dict)):
        return swept
    merged = dict(default)
    for name, value in swept.items():
        merged[name] = _merged(merged.get(name), value)
    return merged


def _as_dict(values: Any) -> dict[str, Any]:
    """Returns the values in a mapping, in an object's attributes, or in the file at a path."""
    if isinstance(values, (str, os.PathLike)):
        return _read_config_file(Path(values))
    given = dict(values) if hasattr(values, "keys") else vars(values)
    return {name: value for name, value in given.items() if not name.startswith("__")}


def _read_config_file(path: Path) -> dict[str, Any]:
    """Read a YAML file in which each value is written as it is, or as {value: ...}."""
    import yaml

    values = {}
    for name, entry in yaml.safe_load(path.read_text()).items():
        is_wrapped = isinstance(entry, dict) and "value" in entry
        values[name] = entry["value"] if is_wrapped else entry
    return values


def _to_json_value(value: Any) -> Any:
    """Returns a value as JSON can hold it. What is no mapping, text or number becomes None."""
    if isinstance(value, Mapping):
        return {str(name): _to_json_value(item) for name, item in value.items()}
    if isinstance(value, (str, int, float)):
        return value
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        return None


class _Summary(dict):  # type: ignore[type-arg]
    """The class of `wandb.summary`. A value that the program sets is sent to the trial."""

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
        _send("summary", _to_json_value(dict(*values, **more)), _is_in_another_run())


class Run(_NoOp):
    """What `wandb.init` returns, with the attributes that programs commonly read.

    A program's first run is the sweep's own. It may begin others, such as one for each fold.
    """

    def __init__(self, run_id: str) -> None:
        self.id = run_id
        self._is_finished = False
        self.name = self.id
        self.path = self.id
        self.dir = _TRIAL_DIR
        self.config = config
        self.summary = summary
        self.step = 0
        self.starting_step = 0
        self.start_time = time.time()
        self.resumed = False
        self.disabled = False
        self.offline = True
        self.tags = ()
        self.project = ""
        self.entity = ""
        self.group = ""
        self.url = ""
        self.notes = ""
        self.sweep_id = ""

    def log(self, data: Any, step: Any = None, commit: Any = None, sync: Any = None) -> None:
        _log(data, step, commit, self is not _main_run)

    def finish(self, *arguments: Any, **options: Any) -> None:
        _commit()
        self._is_finished = True

    def __exit__(self, *error: Any) -> None:
        self.finish()


config = Config()
summary = _Summary()
run: Run | None = None
_main_run: Run | None = None
_main_ids: set[str] = set()
"""The ids by which the program may resume the sweep's own run."""
_is_uncommitted_of_another_run = False
_uncommitted: dict[str, Any] = {}
"""The values that were logged with `commit=False`, and that go with the next message."""


def init(*arguments: Any, **options: Any) -> Run:
    global run, _main_run
    if os.path.isfile(_DEFAULTS_FILE):
        _add_defaults(_DEFAULTS_FILE)
    _add_defaults(options.get("config") or {})
    if options.get("sync_tensorboard") or options.get("tensorboard"):
        importlib.import_module("wandb.tensorboard").patch()
    process = str(os.getpid())
    is_main_process = os.environ.setdefault(_MAIN_PROCESS, process) == process
    run_id = options.get("id")
    if _main_run is None and (is_main_process or run_id == _MAIN_ID):
        _main_run = Run(_MAIN_ID)
        _main_ids.update({_MAIN_ID, run_id or _MAIN_ID})
        run = _main_run
    elif _main_run is not None and run_id in _main_ids:
        run = _main_run
    elif run is None or run._is_finished or options.get("reinit") or not is_main_process:
        run = Run(run_id or _generate_id())
    run._is_finished = False
    return run


def finish(*arguments: Any, **options: Any) -> None:
    if run is not None:
        run.finish()


join = finish


def _is_in_another_run() -> bool:
    return run is not None and run is not _main_run and not run._is_finished


def log(data: Any, step: Any = None, commit: Any = None, sync: Any = None) -> None:
    _log(data, step, commit, _is_in_another_run())


def _log(data: Any, step: Any, commit: Any, is_of_another_run: bool) -> None:
    global _is_uncommitted_of_another_run
    if is_of_another_run != _is_uncommitted_of_another_run:
        _commit()
        _is_uncommitted_of_another_run = is_of_another_run
    dict.update(summary, data)  # `summary.update` would send the values a second time.
    _uncommitted.update(_to_json_value(dict(data)))
    if commit is not False or step is not None:
        _commit(_to_json_value(step))


def _commit(step: Any = None) -> None:
    if not _uncommitted:
        return
    values = dict(_uncommitted)
    _uncommitted.clear()
    _send("log", values, step, _is_uncommitted_of_another_run)
    if run is not None:
        run.step += 1


def _send(call: str, *arguments: Any) -> None:
    if _client.is_open():
        _client.ask(call, *arguments)


def sweep(*arguments: Any, **options: Any) -> str:
    return "budwood"


def agent(sweep_id: Any, function: Any = None, *arguments: Any, **options: Any) -> None:
    """Call the function once, because the program is one trial of the sweep."""
    function()


def __getattr__(name: str) -> Any:
    if name == "tensorboard":
        return importlib.import_module("wandb.tensorboard")
    return _missing_attribute(name)


class _SubmoduleImporter:
    """Makes up any module below `wandb`, because libraries import classes from deep inside it."""

    def find_spec(self, name: str, *place: Any) -> Any:
        if not name.startswith("wandb."):
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> Any:
        module = types.ModuleType(spec.name)
        vars(module).update(Run=Run, Config=Config, __getattr__=_missing_attribute)
        return module

    def exec_module(self, module: Any) -> None:
        pass


sys.meta_path.append(_SubmoduleImporter())
atexit.register(_commit)
