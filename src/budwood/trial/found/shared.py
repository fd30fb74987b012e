"""What was there before the function was called. Trials share it, so it is never rolled back."""

from __future__ import annotations

import random
import sys
import types

from budwood.trial.found import facets
from budwood.trial.found.graph import Graph, Node, Origin
from budwood.trial.inherit.estimators import is_estimator
from budwood.trial.inherit.optimizer_settings import is_lr_scheduler, is_optimizer
from budwood.trial.job import Job


def graph_before_the_call(job: Job) -> Graph:
    """Returns the graph of all that the function, its `args` and the space's options lead to."""
    graph = graph_of_the_process()
    for name, value in job.args.items():
        graph.add_root(("args", name), value, Origin.SHARED)
    graph.add_root(("function", "the function"), job.fn, Origin.SHARED)
    for name, value in job.objects.items():
        graph.add_root(("option", name), value, Origin.SHARED)
    return graph


def graph_of_the_process() -> Graph:
    """Returns a graph that has only the objects that every process has."""
    graph = Graph()
    add_process_objects(graph)
    return graph


def add_process_objects(graph: Graph) -> None:
    """Give addresses to the global RNGs, which are saved elsewhere, and to the standard streams."""
    graph.add_leaf(("process", "random"), random.random.__self__)  # type: ignore[attr-defined]
    graph.add_leaf(("process", "stdout"), sys.stdout)
    graph.add_leaf(("process", "stderr"), sys.stderr)
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        graph.add_leaf(("process", "numpy"), numpy_random.random.__self__)
    if (torch := sys.modules.get("torch")) is not None:
        graph.add_leaf(("process", "torch"), torch.default_generator)


def shared_closures(graph: Graph) -> set[types.CodeType]:
    """Returns the code of the shared functions. The cells that it sees are shared too."""
    return {
        node.value.__code__
        for node in graph.nodes.values()
        if node.origin is Origin.SHARED and isinstance(node.value, types.FunctionType)
    }


def is_trained(node: Node) -> bool:
    """Whether the object is an optimizer, an LR scheduler or an estimator."""
    value = node.value
    if facets.ATTRIBUTES not in node.layout.facets or isinstance(value, types.FunctionType):
        return False
    # The attributes are looked up first, since an object's own `__getattr__` may do anything.
    if "param_groups" in vars(value) and is_optimizer(value):
        return True
    return ("optimizer" in vars(value) and is_lr_scheduler(value)) or is_estimator(value)
