import collections
import fractions
import math
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import budwood as bw


def saved(train, values):
    return train(lambda config: bw.report(a=1, checkpoint=values), backend="inline").checkpoint


def test_values_come_back_with_their_types(train):
    values = {
        "plain": [None, True, 2**80, -math.inf, "é\ud800", (1, (2,)), {"$": 1, 2: 3, (4,): 5}],
        "ordered": collections.OrderedDict(b=1, a=2),
        "scalars": [np.float32(0.1), np.int8(3), np.bool_(True), np.float64("nan")],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.arange(9.0)[::2],
            np.array(1.5),
            np.ones((0, 2)),
        ],
        "odd arrays": [np.array(["a"]), np.array([1j]), np.array([{}], dtype=object)],
        "objects": [fractions.Fraction(1, 3), {1}, b"x", collections.Counter("aab")],
        "$": 1,
    }
    assert repr(saved(train, values).load()) == repr(values)


def test_tensors_are_in_safetensors_and_need_no_pickle(train):
    base = torch.arange(6.0)
    values = {"model": {"w": base, "tied": base, "slice": base[2:4], "t": base.view(2, 3).T}}
    values |= {"half": base.bfloat16(), "parameter": torch.nn.Parameter(base.clone())}
    checkpoint = saved(train, values)
    assert repr(checkpoint.load()) == repr(values)
    assert sorted(os.listdir(checkpoint)) == [
        "checkpoint.json",
        "state.json",
        "tensors.safetensors",
    ]
    assert safetensors.torch.load_file(checkpoint.path / "tensors.safetensors")["model.w"].equal(
        base
    )


def test_files_and_folders_are_stored(train):
    Path("folder/inner").mkdir(parents=True)
    Path("folder/inner/a.txt").write_text("a")
    Path("b.bin").write_text("b")
    checkpoint = saved(train, {"folder": Path("folder"), "nested": [Path("b.bin")]})
    Path("b.bin").write_text("changed")
    loaded = checkpoint.load()
    assert (loaded["folder"] / "inner/a.txt").read_text() == "a"
    assert (loaded["nested"][0].name, loaded["nested"][0].read_text()) == ("b.bin", "b")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Path("missing"), "does not exist"),
        (Path(), "own checkpoints"),
        ((n for n in "1"), "cannot be saved"),
    ],
)
def test_what_cannot_be_stored_is_named(train, value, message):
    with pytest.raises(bw.RunFailed, match=f"'thing'.*{message}"):
        saved(train, {"thing": value})


def test_a_class_whose_method_names_a_back_end_of_torch_is_saved(train):
    class Net:
        def back_end(self):
            return torch.backends.cudnn

    assert saved(train, {"net": Net()}).load()["net"].back_end() is torch.backends.cudnn
