"""Random streams that differ by rank, for a function that sets up `torch.distributed` by itself.

Under torchrun, each process that does not seed itself draws other numbers, and such code relies
on that for its batches and its dropout. A trial's ranks all start from the trial's seed. So the
ranks beside the leader get new seeds at the moment that the function makes its process group.
"""

from __future__ import annotations

import copy
import importlib
import random
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from budwood.identity.places import is_users_class, is_users_file, is_users_module
from budwood.system.instructions import instructions_of
from budwood.trial.frames import frames_of_the_trial
from budwood.trial.state.functions import names_in
from budwood.trial.state.rng import TORCH_STREAMS

_SEARCHED_BYTES = 1 << 22
"""A stream that has given more than this since it was seeded is no longer recognised."""
_PROBE_BYTES = 16


def wants_one_seed() -> bool:
    """Whether the running function counts on the trial's seed on every rank.

    With `bw.batches`, the ranks build their model and their data alike. And a function that seeds
    itself with `bw.context().seed` leaves no other trace of that. Hugging Face's Trainer makes a
    process group unasked, and then gives all ranks one seed by itself.
    """
    modules = [frame.globals.get("__name__", "") for frame in frames_of_the_trial()]
    if any(module.startswith("transformers.") for module in modules):
        return True
    codes = _code_of_the_trial()
    names = {name for code in codes for name in names_in(code)}
    return "batches" in names or ("context" in names and any(map(_reads_a_seed, codes)))


def streams_from(seed: int) -> list[str]:
    """Returns the keys of the RNGs that still draw from this seed, as `rng.capture` has them.

    Python and numpy do not keep their seeds, so their next bytes are looked up in the seed's own.
    """
    numpy_random = importlib.import_module("numpy.random")
    streams = []
    python_copy = random.Random()
    python_copy.setstate(random.getstate())
    if python_copy.randbytes(_PROBE_BYTES) in random.Random(seed).randbytes(_SEARCHED_BYTES):
        streams.append("python")
    numpy_copy = numpy_random.RandomState(copy.deepcopy(numpy_random.get_bit_generator()))
    if numpy_copy.bytes(_PROBE_BYTES) in numpy_random.RandomState(seed).bytes(_SEARCHED_BYTES):
        streams.append("numpy")
    if sys.modules["torch"].initial_seed() == seed:
        streams += TORCH_STREAMS
    return streams


def _code_of_the_trial() -> set[CodeType]:
    """Returns the user's code that is running, and the user's code that it names at any depth."""
    waiting = [(frame.code, frame.read_all()) for frame in frames_of_the_trial()]
    codes: set[CodeType] = set()
    while waiting:
        code, namespace = waiting.pop()
        if code in codes or not is_users_file(code.co_filename):
            continue
        codes.add(code)
        names = {*names_in(code), *code.co_varnames, *code.co_freevars}
        for name in names & namespace.keys():
            functions = _functions_in(namespace[name], names)
            waiting += [(function.__code__, function.__globals__) for function in functions]
    return codes


def _functions_in(value: Any, names: set[str]) -> Iterator[FunctionType]:
    """Yield the function itself, the methods of a class or an object, or a module's functions."""
    if type(value) is FunctionType:
        yield value
        yield from _functions_in(vars(value).get("__wrapped__"), names)
    elif is_users_module(value):
        for name in names & vars(value).keys():
            yield from _functions_in(vars(value)[name], set())
    else:
        cls = value if issubclass(type(value), type) else type(value)
        for base in filter(is_users_class, cls.__mro__):
            yield from (each for each in vars(base).values() if type(each) is FunctionType)


def _reads_a_seed(code: CodeType) -> bool:
    """Whether the code takes an attribute `seed` other than the function `random.seed`."""
    return any(
        (after.opname, after.argval) == ("LOAD_ATTR", "seed") and before.argval != "random"
        for before, after in pairwise(instructions_of(code))
    )
