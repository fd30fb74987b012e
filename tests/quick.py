"""`python -m tests.quick` runs the quick tier of the tests. Its arguments go to pytest.

The tier holds what depends on the interpreter: frames, bytecode, found state, digests, pickles and
processes. Beside that it has a little of each main part. `scripts/pythons` runs it on every
supported Python. A test is skipped if it imports an optional library that is not installed.
"""

import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
TIER = (
    "tests/api",
    "tests/backends",
    "tests/checkpoints",
    "tests/driver",
    "tests/faults",
    "tests/identity",
    "tests/programs",
    "tests/results",
    "tests/space",
    "tests/store",
    "tests/transport",
    "tests/trial",
    "tests/test_garbage.py",
)
LEFT_OUT = ()
"""These files of the folders above are dear, and depend little on the interpreter."""
_OPTIONAL = ("torch", "sklearn", "scipy", "optuna", "fsspec", "pyarrow", "accelerate", "matplotlib")


def _absent_library(error):
    """Returns the name of the optional library for lack of which `error` was raised, or None."""
    while error is not None:
        if isinstance(error, ImportError) and str(error.name).partition(".")[0] in _OPTIONAL:
            return error.name
        error = error.__cause__
    return None


class _Module(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if library := _absent_library(error):
                pytest.skip(f"{library} is not installed")
            raise


class SkipWithoutLibrary:
    """A plugin that skips a file or a test which imports an optional library that is absent."""

    def pytest_pycollect_makemodule(self, module_path, parent):
        return _Module.from_parent(parent, path=module_path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        try:
            return (yield)
        except ImportError as error:
            if library := _absent_library(error):
                pytest.skip(f"{library} is not installed")
            raise


def main(arguments):
    os.chdir(ROOT)
    options = ["--quiet", "-m", "not slow", *(f"--ignore={path}" for path in LEFT_OUT)]
    return pytest.main([*options, *TIER, *arguments], plugins=[SkipWithoutLibrary()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
