"""Budwood: write the training loop once, and tune it with no fear of losing work.

The names in this module are the public interface. The packages below it are not.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from budwood.api.control import resize
    from budwood.api.entry import train, tune
    from budwood.api.tuner import Tuner
    from budwood.api.verify.entry import verify
    from budwood.checkpoints.checkpoint import Checkpoint
    from budwood.core.algorithms import Decision, Scheduler, Searcher, Suggestion
    from budwood.core.view import RunView, TrialView
    from budwood.driver.callbacks import Callback
    from budwood.errors import BudwoodError, RunFailed, StorageError
    from budwood.results.run import Run, load
    from budwood.results.trial import Trial
    from budwood.schedule.asha import ASHA
    from budwood.schedule.median import Median
    from budwood.schedule.pbt import PBT
    from budwood.schedule.plateau import Plateau
    from budwood.schedule.target import Target
    from budwood.search.tpe import TPE
    from budwood.search.warm_start import WarmStart
    from budwood.space.distributions import choice, grid, integer, loguniform, normal, uniform
    from budwood.strategies.settings import AllReduce, ParameterServer
    from budwood.trial.batch_loop import Batch
    from budwood.trial.batches import batches
    from budwood.trial.calls import (
        context,
        inherited_weights,
        last_checkpoint,
        note,
        private,
        report,
        steps,
        stop,
        suggest,
    )
    from budwood.trial.collective_calls import barrier, broadcast, shard
    from budwood.trial.ignore import ignore
    from budwood.trial.model import Model
    from budwood.trial.once import once
    from budwood.trial.records import records

__version__ = "0.1.0"

# Each name is imported on first use, so that `import budwood` does no work. A new public name goes
# in three places: the imports above for type checkers, this table, and `__all__`.
_NAMES_BY_MODULE = {
    "api.control": ("resize",),
    "api.entry": ("train", "tune"),
    "api.tuner": ("Tuner",),
    "api.verify.entry": ("verify",),
    "checkpoints.checkpoint": ("Checkpoint",),
    "core.algorithms": ("Decision", "Scheduler", "Searcher", "Suggestion"),
    "core.view": ("RunView", "TrialView"),
    "driver.callbacks": ("Callback",),
    "errors": ("BudwoodError", "RunFailed", "StorageError"),
    "trial.records": ("records",),
    "strategies.settings": ("AllReduce", "ParameterServer"),
    "results.run": ("Run", "load"),
    "results.trial": ("Trial",),
    "schedule.asha": ("ASHA",),
    "schedule.median": ("Median",),
    "schedule.pbt": ("PBT",),
    "schedule.plateau": ("Plateau",),
    "schedule.target": ("Target",),
    "search.tpe": ("TPE",),
    "search.warm_start": ("WarmStart",),
    "space.distributions": ("choice", "grid", "integer", "loguniform", "normal", "uniform"),
    "trial.batch_loop": ("Batch",),
    "trial.batches": ("batches",),
    "trial.calls": (
        "context",
        "inherited_weights",
        "last_checkpoint",
        "note",
        "private",
        "report",
        "steps",
        "stop",
        "suggest",
    ),
    "trial.ignore": ("ignore",),
    "trial.model": ("Model",),
    "trial.once": ("once",),
    "trial.collective_calls": ("barrier", "broadcast", "shard"),
}

__all__ = [
    "ASHA",
    "PBT",
    "TPE",
    "AllReduce",
    "Batch",
    "BudwoodError",
    "Callback",
    "Checkpoint",
    "Decision",
    "Median",
    "Model",
    "ParameterServer",
    "Plateau",
    "Run",
    "RunFailed",
    "RunView",
    "Scheduler",
    "Searcher",
    "StorageError",
    "Suggestion",
    "Target",
    "Trial",
    "TrialView",
    "Tuner",
    "WarmStart",
    "barrier",
    "batches",
    "broadcast",
    "choice",
    "context",
    "grid",
    "ignore",
    "inherited_weights",
    "integer",
    "last_checkpoint",
    "load",
    "loguniform",
    "normal",
    "note",
    "once",
    "private",
    "records",
    "report",
    "resize",
    "shard",
    "steps",
    "stop",
    "suggest",
    "train",
    "tune",
    "uniform",
    "verify",
]

# A type checker that saw `__getattr__` would accept any misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name on its first use, and keep it for later uses."""
        from importlib import import_module

        from budwood.garbage import few_collections

        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                with few_collections():
                    value = getattr(import_module(f"budwood.{module_name}"), name)
                globals()[name] = value
                return value
        raise AttributeError(f"module 'budwood' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
