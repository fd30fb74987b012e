"""An optional library that is too old is named, with the cure."""

import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from budwood.errors import MissingExtra, needs
from budwood.minimums import MINIMUMS, requirements


def test_the_minimums_are_those_that_pip_is_told():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    declared = project["optional-dependencies"]
    for only_tools in ("demo", "docs", "dev", "benchmarks"):
        del declared[only_tools]
    assert declared == {extra: requirements(extra) for extra in MINIMUMS}


@pytest.mark.parametrize("error", [ImportError(), AttributeError(), ModuleNotFoundError()])
def test_an_old_library_is_named_whatever_its_import_has_raised(monkeypatch, error):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="2.9.3"))
    cure = 'ray 2.50 or later, but 2.9.3 is installed. To upgrade, run: pip install "ray>=2.50"'
    with pytest.raises(MissingExtra, match=cure), needs("ray", "it"):
        raise error


def test_an_old_library_that_can_be_imported_is_still_used_with_a_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="2.9.3"))
    warning = "it needs ray 2.50 or later, but 2.9.3 is installed, so it may fail or give wrong"
    with pytest.warns(UserWarning, match=warning), needs("ray", "it"):
        pass


@pytest.mark.parametrize("version", ["2.50", "2.50.0rc1+cpu", "2.100.1", "3.0.0.dev0", "0.0.0", ""])
def test_a_recent_library_or_one_of_unknown_age_keeps_its_own_error(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__=version))
    with pytest.raises(AttributeError, match="its own"), needs("ray", "it"):
        raise AttributeError("its own")
