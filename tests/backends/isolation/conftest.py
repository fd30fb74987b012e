import importlib
import sys

import pytest


@pytest.fixture(autouse=True, scope="session")
def _compiler_is_imported():
    """The fork server of each run that uses torch would otherwise take seconds to import these."""
    if "torch" in sys.modules:
        importlib.import_module("torch._dynamo")
        importlib.import_module("torch._inductor.config")
