"""The plugin that a Hydra app finds on its `PYTHONPATH` under `budwood run`.

It adds a callback to the app's configuration. An override could add the callback too, but the app
would then fail wherever this file cannot be imported, as in a container.

The program's Python may be an old one, and need not have Budwood.
"""

from __future__ import annotations

import importlib.util
import os
import runpy
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

_CLIENT_FILE = Path(__file__).parents[4] / "trial" / "program_client.py"
_client = types.SimpleNamespace(**runpy.run_path(str(_CLIENT_FILE)))


class TrialSearchPath(SearchPathPlugin):  # type: ignore[misc]
    """Supplies `hydra/env/default`, which Hydra leaves empty for the place where an app runs."""

    def manipulate_search_path(self, search_path: Any) -> None:
        has_callbacks = importlib.util.find_spec("hydra.experimental.callback") is not None
        if has_callbacks and _client.ADDRESS in os.environ:
            search_path.prepend("budwood", f"file://{Path(__file__).with_name('conf')}")


class TrialCallback:
    """Gives the trial an output folder of its own, and sends it the value that the app returns."""

    def on_run_start(self, config: Any, **more: Any) -> None:
        # Trials that start in the same second would share a folder that is named after the time.
        folder = OmegaConf.to_container(config.hydra.run)["dir"]
        if "${now:" in folder:
            config.hydra.run.dir = f"{folder.rstrip('/')}_trial-{os.environ[_client.TRIAL_ID]}"
        _send("hydra_started")

    def on_run_end(self, job_return: Any, **more: Any) -> None:
        if job_return.status.name == "COMPLETED" and job_return.return_value is not None:
            _send("hydra_returned", _to_json_value(job_return.return_value))

    def _ignore(self, **more: Any) -> None:
        pass

    on_job_start = on_job_end = on_multirun_start = on_multirun_end = _ignore


def _send(call: str, *arguments: Any) -> None:
    # Lightning starts the app again for each further rank, and sets only LOCAL_RANK.
    if _client.is_open() and os.environ.get("LOCAL_RANK", "0") == "0":
        _client.ask(call, *arguments)


def _to_json_value(value: Any) -> Any:
    """Returns a number or a dict. Any other value is given as the name of its type."""
    if isinstance(value, Mapping):
        items = {str(name): _to_json_value(item) for name, item in value.items()}
        return {name: item for name, item in items.items() if not isinstance(item, str)}
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        return type(value).__name__
