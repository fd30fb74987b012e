"""Runs first in each interpreter that a test starts, and makes its start and its exit cheaper.

It also puts the imitation of macOS or of Windows in place, if the test has asked for one.
"""

import atexit
import gc
import os
import sys
from types import ModuleType, SimpleNamespace


def compiler_stand_in():
    """Returns a stand-in for `torch._dynamo`, for programs that compile nothing.

    Every optimizer imports that module, only to tell it what not to compile. The import takes as
    long as torch's own. The tests of the frameworks, of the local backend and of some examples
    import the real module.
    """
    module = ModuleType("torch._dynamo")
    module.disable = lambda function, *arguments, **options: function
    module.graph_break = lambda: None
    module.trace_rules = SimpleNamespace(clear_lru_cache=lambda: None)
    return module


# A short program that imports torch would spend a third of its time in the garbage collector, which
# walks torch's objects again and again during the import, and several times more at the exit.
gc.set_threshold(50_000)
atexit.register(gc.freeze)
if os.environ.get("TEST_WITHOUT_COMPILER"):
    sys.modules["torch._dynamo"] = compiler_stand_in()
if method := os.environ.get("TEST_START_METHOD"):
    # This imitates the default of Python 3.14 and later, which is forkserver, or that of macOS.
    from multiprocessing import context

    context._default_context._default_context = context._concrete_contexts[method]
if system := os.environ.get("TEST_IMITATED_SYSTEM"):
    __import__(f"imitated_{system}").install()
