"""Doing once, in a process that starts many runs, what each run's processes would do anew."""

import gc
import importlib
import sys
from functools import cache

from budwood.backends.isolation import user_code

_FOR_ANY_RUN = (
    "budwood.backends.isolation.library_switches",
    "budwood.backends.isolation.shared_files",
    "budwood.strategies.allreduce",
    "budwood.trial.break_watch",
    "budwood.trial.checkpointing.ranks",
    "budwood.trial.found.named_shared",
    "budwood.trial.found.state",
    "budwood.trial.scored_weights",
    "threadpoolctl",
)
_FOR_TORCH = (
    "torch._dynamo",
    "numpy.ma",
    "budwood.strategies.parameter_server.launch",
    "budwood.torch.reducers.process_groups",
)


def preload():
    """Call this before a run. It does nothing the next time, unless torch has come in since."""
    _preload(has_torch="torch" in sys.modules)


@cache
def _preload(has_torch):
    gc.disable()  # The collector would otherwise walk the libraries' objects again and again.
    try:
        for name in _FOR_ANY_RUN + (_FOR_TORCH if has_torch else ()):
            importlib.import_module(name)
        if has_torch:
            with sys.modules["torch"].profiler.record_function("Its first use imports more."):
                pass
    finally:
        gc.freeze()
        gc.enable()
    user_code.namespaces()  # This looks at each imported module, and remembers whose it is.
