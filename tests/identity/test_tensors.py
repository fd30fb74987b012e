"""The identity of tensors, of data sets and of models."""

import pytest
import torch

import budwood as bw
from budwood.identity.digest import Detail, Digester
from tests.identity.test_digest import one_among_zeros


def test_a_model_with_fresh_weights_is_the_same_option_in_a_new_revision(tune, capsys):
    for widths in ([2], [3, 2]):
        space = {"model": bw.grid([torch.nn.Linear(1, width) for width in widths])}
        run = tune(lambda c: c["model"].out_features, space, path="run", backend="inline")
    assert [(trial.score, trial.revisions) for trial in run.trials] == [(2, [1]), (3, [2])]
    assert "the space's value Linear(in_features=1, out_features=2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "make",
    [
        lambda index: torch.tensor(one_among_zeros(index), dtype=torch.bfloat16),
        lambda index: torch.tensor(one_among_zeros(index)).to_sparse(),
        lambda index: torch.utils.data.TensorDataset(torch.tensor(one_among_zeros(index))),
    ],
)
def test_a_tensor_is_known_by_all_of_its_contents(make):
    first, same, other = (Digester(Detail.ALL).of(make(index)) for index in (5050, 5050, 5051))
    assert first == same != other
