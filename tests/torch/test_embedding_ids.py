import copy

import numpy as np
import pandas as pd
import pytest
import torch

from budwood.tables.ids import as_ids
from budwood.torch import Embedding

U1 = -7079617629412041231
"""The id of "u1". Saved models depend on it."""


def test_a_string_is_the_integer_that_it_spells_or_else_its_hash():
    plain = ["0", "123", "-5", str(-(2**63)), str(2**64 - 1)]
    assert as_ids(plain).tolist() == [0, 123, -5, -(2**63), -1]
    assert as_ids(["u1", "007", "é"]).tolist() == [U1, 42849539300347266, -606849052844159821]
    others = ["", "-0", "+1", " 1", "1\n", "1.0", "1_0", "\u0661", str(2**64), "9" * 5000]
    assert (np.abs(as_ids(others)) > 2**40).all() and len(set(as_ids(others))) == len(others)
    assert as_ids([2**64, 2**64 - 1, -1]).tolist() == as_ids([str(2**64), "-1", "-1"]).tolist()


@pytest.mark.parametrize(
    "ids",
    [
        ["u1", "12"],
        ("u1", 12.0),
        [b"u1", np.int8(12)],
        [torch.tensor(U1), torch.tensor(12)],
        np.array(["u1", "12"]),
        np.array([b"u1", b"12"]),
        np.array(["u1", 12], object),
        pd.Series(["u1", "12"], index=[5, 3]),
        pd.Series(["u1", "12"], dtype="category"),
        pd.Series([U1, 12], dtype="Int64"),
    ],
)
def test_every_form_of_an_id_has_the_same_row(ids):
    layer = Embedding(2)
    assert layer(ids).equal(layer(torch.tensor([U1, 12])))


def test_ids_keep_their_shape():
    layer = Embedding(2)
    assert layer("u1").equal(layer([U1])[0]) and layer([]).shape == (0, 2)
    assert layer([[["a", 1]], [[2, "b"]]]).equal(layer(["a", 1, 2, "b"]).view(2, 1, 2, 2))
    assert layer([range(2), range(2)]).equal(layer([[0, 1], [0, 1]]))
    assert layer(pd.DataFrame({"a": ["u1"], "b": [3.0]})).equal(layer([[U1, 3]]))


def test_whole_floats_are_ids():
    layer = Embedding(2)
    assert layer(torch.tensor([2.0**24 - 1, -3])).equal(layer([2**24 - 1, -3]))
    assert layer(pd.Series([2.0**53 - 1])).equal(layer([2**53 - 1]))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (torch.tensor([2.0**24]), "came as a float32, .* from 16777216 up"),
        (torch.tensor([300], dtype=torch.bfloat16), "came as a bfloat16"),
        ([np.array([2**30], np.float32)], "came as a float32"),
        ([1e18], "came as a float64.*Int64"),
        ([1.5], "whole numbers and strings as ids, not 1.5"),
        (np.array([np.inf]), "not inf"),
        (["a", np.nan], "an id is missing .*fillna"),
        ([1, None], "an id is missing"),
        (pd.Series(["a", None], dtype="string"), "an id is missing"),
        (pd.Series([1, None], dtype="Int64"), "an id is missing"),
        (torch.tensor([True]), "not bool"),
        ([{"id": 1}], "not dict"),
        ([[1], [2, 3]], "give the layer a bag="),
        (pd.Series([[1], [2, 3]]), "give the layer a bag="),
    ],
)
def test_what_is_no_id_is_refused_with_the_cause(ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Embedding(2)(ids)


@pytest.mark.parametrize("form", [list, pd.Series, lambda bags: [np.array(each) for each in bags]])
def test_ragged_bags_equal_flat_ids_with_offsets(form):
    layer, bags = Embedding(2, bag="mean"), form([["u1", "2"], [], [3], []])
    flat, offsets = torch.tensor([U1, 2, 3]), [0, 2, 2, 3]
    assert layer(bags).equal(layer(flat, offsets))
    weighted = layer(bags, weights=[[1, 0.5], [], [2], []])
    assert weighted.equal(layer(flat, offsets, [1, 0.5, 2]))


def test_a_batch_of_empty_bags_can_be_trained_on():
    layer = Embedding(2, bag="sqrt")
    for bags in ([[], []], torch.zeros(2, 0, dtype=torch.long)):
        assert layer(bags).equal(torch.zeros(2, 2))
        layer(bags).sum().backward()
        torch.optim.SGD(layer.parameters(), 1).step()
    assert layer([]).shape == (0, 2) and len(layer.state_dict()["ids"]) == 0


def test_the_weights_of_listed_bags_get_a_gradient():
    layer, weights = Embedding(1, bag="sum"), torch.ones(2, 1, requires_grad=True)
    layer([["a"], ["b"]], weights=weights).sum().backward()
    assert weights.grad.equal(layer([["a"], ["b"]]))


def test_mistakes_in_bags_are_explained():
    layer = Embedding(2, bag="sum")
    for bags in (["ab", "c"], [["a"], None], pd.Series(["a|b"])):
        with pytest.raises(ValueError, match="each bag must be a list of ids"):
            layer(bags)
    with pytest.raises(ValueError, match="weights must be like ids"):
        layer([[1, 2], [3]], weights=[[1], [1, 1]])


@pytest.mark.parametrize("offsets", [[0, 2, 1], [1, 2], [0, 4], [0, 0.5], [], [[0, 1]]], ids=str)
def test_offsets_at_which_no_bags_can_begin_are_refused(offsets):
    with pytest.raises(ValueError, match="offsets are the places at which the bags begin"):
        Embedding(2, bag="sum")(torch.arange(3), torch.tensor(offsets))


def test_ways_to_share_or_set_rows_that_would_not_work_are_refused_with_one_that_does():
    layer = Embedding(2, bag="mean")
    with pytest.raises(TypeError, match="call one layer for all of them"):
        copy.copy(layer)
    with pytest.raises(AttributeError, match="call load_state_dict"):
        layer.weight = torch.nn.Parameter(torch.eye(2))
    ids = torch.tensor([5, 9])
    layer.load_state_dict({"ids": ids, "weight": torch.eye(2)})
    assert layer(ids[:, None]).equal(torch.eye(2))
