"""A digest is the same in every version of Python, unless it says that it holds bytecode."""

import collections
import enum
import fractions
import itertools
import pathlib
import sys
import warnings

import pytest

import budwood as bw
from budwood.identity.digest import Detail, Digester


class Colour(enum.Enum):
    RED = 1


def test_data_has_the_digest_that_python_3_11_gives():
    values = [
        Colour.RED,
        pathlib.PurePosixPath,
        fractions.Fraction(1, 3),
        collections.Counter("ab"),
    ]
    assert str(Digester(Detail.ALL).of(values)) == "11cac51252ddc85c"


def test_an_iterator_is_read_with_no_warning():
    with warnings.catch_warnings(record=True, action="always") as caught:
        Digester(Detail.ALL).of(itertools.count())
    assert not caught


LAZY = """
lazy import fractions
lazy from decimal import Decimal
import threading

def fn(config):
    for step in bw.steps(4, state={}):
        bw.report(y=float(fractions.Fraction(1, 2)) + int(Decimal(step)))

if sys.argv[1] == "4":
    fractions.Fraction(Decimal(1))
    threading.Thread(target=time.sleep, args=(999,), daemon=True).start()
bw.train(fn, minimize="y", path="job", max_steps=int(sys.argv[1]))
"""


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports came with Python 3.15")
def test_a_lazy_import_counts_as_what_it_stands_for(scripts):
    output = "".join(scripts.run(LAZY, steps) for steps in (2, 3, 4))
    job = bw.load("job").best
    assert [entry["y"] for entry in job.history] == [0.5, 1.5, 2.5, 3.5]
    assert (job.revisions, job.inexact) == ([1], None), output
