"""Any graph of objects comes back with the same values and the same links."""

import random
import zlib
from collections import OrderedDict, defaultdict, deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import budwood as bw


class Plain:
    def touch(self):
        self.touched = getattr(self, "touched", 0) + 1


class Slotted:
    __slots__ = ("a", "b", "c")


class Forgetful(Plain):
    """Its own pickle and its state dict both leave everything out."""

    def __getstate__(self):
        return {}

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


KEYS = ("a", "b", "c")


def new_object(rng, existing):
    other = rng.choice(existing)
    makers = [list, dict, deque, OrderedDict, Plain, Slotted, Forgetful, SimpleNamespace]
    makers += [
        lambda: defaultdict(list),
        lambda: (other, rng.random()),
        lambda: partial(print, other),
        lambda: np.full(rng.choice([4, 1024]), rng.random()),
        lambda: torch.full([rng.choice([4, 2048])], rng.random()),
        lambda: random.Random(rng.random()),
        lambda: np.random.default_rng(rng.randrange(99)),
    ]
    if isinstance(other, np.ndarray | torch.Tensor):
        makers += [lambda: other[::2]] * 8
    if isinstance(other, Plain):
        makers += [lambda: other.touch] * 4
    return rng.choice(makers)()


def held_by(value):
    """Returns the objects that a value holds, in a fixed order and with their keys."""
    if isinstance(value, dict):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, Slotted):
        return [(key, getattr(value, key)) for key in KEYS if hasattr(value, key)]
    if isinstance(value, Plain | SimpleNamespace):
        return sorted(vars(value).items())
    if isinstance(value, partial):
        return [("argument", value.args[0])]
    if hasattr(value, "__func__"):
        return [("self", value.__self__)]
    return []


def reachable(roots):
    found = {id(root): root for root in roots}
    objects = list(found.values())
    for value in objects:
        for _, part in held_by(value):
            if not isinstance(part, int | float) and id(part) not in found:
                found[id(part)] = part
                objects.append(part)
    return objects


def describe(roots):
    objects = reachable(roots)
    numbers = {id(value): f"#{number}" for number, value in enumerate(objects)}
    lines = [[numbers[id(root)] for root in roots]]
    for value in objects:
        parts = [(key, numbers.get(id(part), part)) for key, part in held_by(value)]
        if isinstance(value, np.ndarray | torch.Tensor):
            parts = value.tolist()
        elif isinstance(value, random.Random):
            parts = value.getstate()
        elif isinstance(value, np.random.Generator):
            parts = value.bit_generator.state
        lines.append((type(value).__name__, parts))
    return zlib.crc32(repr(lines).encode())


def change_one(rng, roots):
    objects = reachable(roots)
    target = rng.choice(objects)
    part = rng.choice([rng.random(), rng.choice(objects), *[new_object(rng, objects)] * 2])
    key = rng.choice(KEYS)
    removes = rng.random() < 0.15
    if isinstance(target, np.ndarray | torch.Tensor):
        target[rng.randrange(len(target))] += 1
    elif isinstance(target, random.Random | np.random.Generator):
        target.random()
    elif isinstance(target, dict):
        target.pop(key, None)
        if not removes:
            target[key] = part
    elif isinstance(target, list | deque):
        if removes and target:
            target.pop()
        else:
            target.append(part)
    elif isinstance(target, Plain | Slotted | SimpleNamespace):
        if removes and hasattr(target, key):
            delattr(target, key)
        else:
            setattr(target, key, part)
    elif hasattr(target, "__func__"):
        target()


def evolve_a_graph(config):
    rng = random.Random(config["seed"])
    model = config["named"]()
    first = [Plain(), {}]
    second = Slotted()
    for _ in range(40):
        change_one(rng, [model, first, second])
    for _ in bw.steps(4, model=model):
        for _ in range(20):
            change_one(rng, [model, first, second])
        if rng.random() < 0.3:
            second = rng.choice(reachable([model, first, second]))
        bw.report(graph=describe([model, first, second]))


@pytest.mark.slow_except("Forgetful")
@pytest.mark.parametrize("named", [Plain, Forgetful, SimpleNamespace])
def test_a_random_graph_goes_on_as_if_it_had_never_been_saved(continued, named):
    for seed in range(25):
        job = continued(evolve_a_graph, {"seed": seed, "named": named})
        assert len({entry["graph"] for entry in job.history}) == 4
