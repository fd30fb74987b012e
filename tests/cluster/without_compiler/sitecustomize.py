"""Stands in for torch's compiler in each interpreter that has this folder on its PYTHONPATH.

Every optimizer imports `torch._dynamo`, only to tell it what not to compile. That import takes as
long as torch's own, and a cluster test pays for it on every host and after every loss of a host.
No cluster test compiles anything, and the tests of the local back end import the real module.
"""

import sys
from types import ModuleType, SimpleNamespace


def stand_in():
    module = ModuleType("torch._dynamo")
    module.disable = lambda function, *arguments, **options: function
    module.graph_break = lambda: None
    module.trace_rules = SimpleNamespace(clear_lru_cache=lambda: None)
    return module


if __name__ == "sitecustomize":  # pytest imports this file under another name, to find doctests.
    sys.modules["torch._dynamo"] = stand_in()
