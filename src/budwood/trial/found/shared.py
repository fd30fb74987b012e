"""What was there before the function was called. Trials share it, so it is never rolled back."""

from __future__ import annotations

import random
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from budwood.trial.found import contents, facets
from budwood.trial.found.graph import Graph, Node, Origin
from budwood.trial.found.layouts import Layout
from budwood.trial.frames import Frame
from budwood.trial.inherit.estimators import is_estimator
from budwood.trial.inherit.optimizer_settings import is_lr_scheduler, is_optimizer
from budwood.trial.job import Job
from budwood.trial.state.kinds import is_instance


def graph_before_the_call(job: Job) -> Graph:
    """Returns the graph of all that the function, its `args` and the space's options lead to."""
    graph = Graph()
    add_process_objects(graph)
    for name, value in job.args.items():
        graph.add_root(("args", name), value, Origin.SHARED)
    graph.add_root(("function", "the function"), job.fn, Origin.SHARED)
    for name, value in job.objects.items():
        graph.add_root(("option", name), value, Origin.SHARED)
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


class SharedTraining:
    """Watches the shared objects that a loop should not change, as they are not rolled back.

    These are the models, optimizers and RNGs, and whatever the function resets above its loop.
    """

    def __init__(self, graph: Graph, frames: list[Frame]) -> None:
        self._watched: list[tuple[Node, Callable[[Any], Any], Any]] = []
        for node in graph.nodes.values():
            if node.origin is Origin.SHARED and (signature := _signature_for(node)):
                self._watched.append((node, signature, signature(node.value)))
        for node in _reset_above_the_loop(graph, frames):
            signature = partial(_identities_of_parts, node.layout)
            self._watched.append((node, signature, signature(node.value)))

    def changed(self) -> Iterator[Node]:
        for node, signature, at_first in self._watched:
            if signature(node.value) != at_first:
                yield node


def _reset_above_the_loop(graph: Graph, frames: list[Frame]) -> Iterator[Node]:
    for frame in frames:
        variables = frame.globals | frame.read()
        for name in frame.bytecode.names_reset_before(frame.first_position) & variables.keys():
            node = graph.nodes.get(id(variables[name]))
            if node is not None and node.origin is Origin.SHARED:
                yield node


def _identities_of_parts(layout: Layout, value: Any) -> Any:
    parts = [part for facet in layout.facets for part in facets.values(facet.read(value))]
    return [repr(part) if isinstance(part, int | float) else id(part) for part in parts]


def is_trained(node: Node) -> bool:
    """Whether the object is a model's weights, an optimizer, an LR scheduler or an estimator."""
    return node.layout.content not in contents.RNGS and _signature_for(node) is not None


def _signature_for(node: Node) -> Callable[[Any], Any] | None:
    """Returns a function that gives a value which changes when training changes the object."""
    value = node.value
    if node.layout.content in contents.RNGS:
        return node.layout.content.digest
    if node.layout.content is contents.ELEMENTS and is_instance(value, "torch.nn", "Parameter"):
        return _use_of_parameter
    if facets.ATTRIBUTES not in node.layout.facets or isinstance(value, types.FunctionType):
        return None
    if "param_groups" in vars(value) and is_optimizer(value):
        return _use_of_optimizer
    if ("optimizer" in vars(value) and is_lr_scheduler(value)) or is_estimator(value):
        return partial(_identities_of_parts, node.layout)
    return None


def _use_of_parameter(parameter: Any) -> Any:
    return 0 if parameter.is_inference() else parameter._version


def _use_of_optimizer(optimizer: Any) -> Any:
    groups = optimizer.param_groups
    return [_use_of_parameter(parameter) for group in groups for parameter in group["params"]]
