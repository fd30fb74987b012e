"""`python -m tests.quick` runs the quick tier of the tests. Its arguments go to pytest.

The tier holds what depends on the interpreter: frames, bytecode, found state, digests, pickles and
processes. Beside that it has a little of each main part. `scripts/pythons` runs it on every
supported Python. A test is skipped if it imports an optional library that is not installed.
"""

import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TIER = (
    "tests/api/test_arguments.py",
    "tests/api/test_tuner.py",
    "tests/backends",
    "tests/checkpoints",
    "tests/driver/test_fingerprint.py",
    "tests/driver/test_revisions.py",
    "tests/faults/test_trial_failures.py",
    "tests/identity",
    "tests/programs",
    "tests/space/test_structures.py",
    "tests/store/test_formats.py",
    "tests/transport",
    "tests/trial",
    "tests/test_garbage.py",
    "tests/test_minimums.py",
)
_OPTIONAL = "torch|sklearn|scipy|optuna|fsspec|pyarrow|accelerate|matplotlib|nbformat"
_ABSENT_LIBRARY = re.compile(
    rf"^E +(?:ModuleNotFoundError: No module named '|\S+MissingExtra: .* needs )({_OPTIONAL})['.]",
    re.MULTILINE,
)


class SkipWithoutLibrary:
    """A plugin that skips a file or a test which imports an optional library that is absent."""

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self):
        return _skipped_if_a_library_is_absent((yield))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        return _skipped_if_a_library_is_absent((yield))


def _skipped_if_a_library_is_absent(report):
    absent = _ABSENT_LIBRARY.search(report.longreprtext) if report.failed else None
    if absent and find_spec(absent[1]) is None:
        report.outcome = "skipped"
        report.longrepr = (report.nodeid, 0, f"{absent[1]} is not installed")
    return report


def main(arguments):
    os.chdir(ROOT)
    options = ["--quiet", "-m", "not slow"]
    return pytest.main([*options, *TIER, *arguments], plugins=[SkipWithoutLibrary()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
