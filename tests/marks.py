"""Marks that tests of all parts share."""

from importlib.util import find_spec

import pytest

needs_torch = pytest.mark.skipif(find_spec("torch") is None, reason="torch is not installed")
"""This is for a test in which only another process imports torch."""
