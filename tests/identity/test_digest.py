"""A digest changes with what a value does or holds, and with nothing else."""

import argparse
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from budwood.identity import checksums, places
from budwood.identity.digest import Detail, Digester
from budwood.identity.modules import source_digests

SCRIPT = '''
import argparse, functools, logging, time
import numpy as np
import budwood as bw

WIDTHS = [64, 128]
DATA = np.zeros(5000)
options = argparse.Namespace(rate=0.1, trials=10)
log = logging.getLogger("first")
rng = np.random.default_rng()
results, cache = [], {}

@bw.once
def load():
    return "digits"

@functools.lru_cache
def cached():
    return 5

class Base:
    def size(self):
        return 7

class Net(Base):
    """A network."""
    @property
    def depth(self):
        return 2

def outer(scale):
    def train(config, *, ceiling=9):
        total = sum(WIDTHS) * options.rate * scale + DATA.sum() + rng.random()
        floor, top = 0, 1; span = top - floor
        try:
            log.info(load(), cached(), Net(), config["kind"] in {"a", "b", "c"})
        except ValueError:
            pass
        results.append(total)
        cache[config["kind"]] = total
    return train

fn = outer(3)
'''


def parts(source):
    names = {"__name__": "users_script"}
    exec(source, names)
    code, variables = Digester(Detail.ALL).of_trial_function(names["fn"])
    return {"code": code, **variables}


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("[64, 128]", "[64, 256]", ["WIDTHS"]),
        ("np.zeros(5000)", "np.zeros(5000); DATA[2500] = 1", ["DATA"]),
        ("rate=0.1", "rate=0.2", ["code"]),
        ('"digits"', '"letters"', ["code"]),
        ("return 5", "return 6", ["code"]),
        ("return 7", "return 8", ["code"]),
        ("return 2", "return 3", ["code"]),
        ("ceiling=9", "ceiling=8", ["code"]),
        ("outer(3)", "outer(4)", ["code"]),
        ("* scale", "/ scale", ["code"]),
        ("trials=10", "trials=20", []),
        ('"first"', '"second"', []),
        ("[], {}", "[1], {2: 3}", []),
        ("A network.", "A deep network.", []),
        ("ceiling=9):", 'ceiling=9):\n        """Train."""\n\n        # A remark.', []),
        ("cached(), Net(),", "cached(),\n Net(),\n", []),
        ("total", "result", []),
        ("floor, top = 0, 1; span", "floor, top = 0, 1\n        span", []),
    ],
)
def test_only_an_edit_that_matters_changes_a_function(old, new, changed):
    before = parts(SCRIPT)
    after = parts(SCRIPT.replace(old, new))
    assert [name for name in before if before[name] != after[name]] == changed


def test_a_module_that_the_function_imports_counts_although_it_is_not_imported(monkeypatch):
    def digest(source):
        Path("nets/layers.py").write_text(source)
        return parts("def fn(config):\n    from nets import wide")

    Path("nets").mkdir()
    Path("nets/wide.py").write_text("from .layers import WIDTH")
    monkeypatch.syspath_prepend(Path.cwd())
    assert digest("WIDTH = 1") == digest('"""Layers."""\n\nWIDTH = 1  # Narrow.')
    assert digest("WIDTH = 1") != digest("WIDTH = 2")


def one_among_zeros(index):
    array = np.zeros((100, 100))
    array.flat[index] = 1
    return array


def ring(value):
    node = argparse.Namespace(value=value, lock=threading.Lock())
    node.next = node
    return node


@pytest.mark.parametrize(
    "make",
    [
        one_among_zeros,
        lambda index: one_among_zeros(index).T,
        lambda index: one_among_zeros(index).astype("datetime64[s]"),
        lambda index: np.ma.masked_array(np.zeros((100, 100)), one_among_zeros(index)),
        lambda index: np.array([(index, 0.5)], dtype=np.dtype("i2, f8", align=True)),
        lambda index: np.array([str(index), None], dtype=object),
        lambda index: pd.DataFrame(one_among_zeros(index)),
        lambda index: pd.Series(["a", str(index)], dtype="category"),
        lambda index: [{"text": "a", "label": row == index} for row in range(10_000)],
        lambda index: {frozenset({"a", index}), ("b", "c")},
        ring,
    ],
)
def test_data_is_known_by_all_of_its_contents(make):
    first, same, other = (Digester(Detail.ALL).of(make(index)) for index in (5050, 5050, 5051))
    assert first == same != other


def test_large_data_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(checksums, "_WHOLE_ARRAY_BYTES", 1 << 14)
    monkeypatch.setattr(checksums, "_SAMPLED_BYTES", 1 << 14)

    def checksum(changed):
        array = np.zeros(1 << 20, "uint8")
        array[changed] = 1
        array.tofile("data")
        return checksums.array_checksum(array), checksums.files_checksum([Path("data")])

    unchanged = checksum([])
    assert checksum(5000) == unchanged
    for changed in (0, -1, slice(300_000, 700_000)):
        assert not set(checksum(changed)) & set(unchanged)


def test_a_library_that_pip_has_put_into_any_folder_is_not_the_users_code(monkeypatch, tmp_path):
    (tmp_path / "Library-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert places.is_installed(str(tmp_path / "library/part.py"))
    assert not places.is_installed(str(tmp_path / "mine/part.py"))


def test_only_the_nearest_modules_of_a_large_package_are_read(monkeypatch, tmp_path):
    for number in range(10):
        Path(f"link_{number}.py").write_text(f"import link_{number + 1}\n#{'-' * 300_000}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert len(source_digests(["link_0"], package=None)) == 4
