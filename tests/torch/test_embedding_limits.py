import copy

import pytest
import torch

import budwood as bw
from budwood.checkpoints.tensor_set import TensorSet
from budwood.tables.section import Section
from budwood.torch import Embedding
from budwood.trial.inherit import weights
from tests.helpers import first_time
from tests.servers.limited import contents, limited, saved_contents
from tests.servers.recommender import SMALL


def step(layer, ids):
    layer(ids).sum().backward()
    torch.optim.SGD(layer.parameters(), 1).step()


def stored_ids(layer):
    return sorted(layer.state_dict()["ids"].tolist())


def test_an_id_is_seen_once_in_each_update_that_trains_it():
    layer = Embedding(2, bag="sum", min_count=2)
    initial = layer([[1]]).detach()
    layer([[1, 1, 2]], weights=[[1, 1, 0]]).sum().backward()
    step(layer, [[1]])
    for _ in range(3):
        layer([[1, 2, 3]])
    assert stored_ids(layer) == [] and layer([[1]]).equal(initial)
    step(layer, [[1, 2, 3]])
    assert stored_ids(layer) == [1] and not layer([[1]]).equal(initial)


def test_an_evicted_id_begins_anew():
    layer = Embedding(2, max_age=1)
    fresh = copy.deepcopy(layer)
    step(layer, [1])
    step(layer, [2])
    assert layer([1]).equal(fresh([1]))
    for each in (layer, fresh):
        step(each, [1])
    assert layer([1]).equal(fresh([1])) and layer.state_dict()["state"][0, -1] == 1


def test_a_layer_takes_the_state_of_one_with_other_limits():
    plain, limited_layer = Embedding(2), Embedding(2, min_count=2, max_memory="1MB")
    assert list(plain.state_dict()) == ["ids", "weight", "state", "seed", "rule", "std"]
    step(plain, [1, 2])
    limited_layer.load_state_dict(plain.state_dict())
    step(limited_layer, [1, 3])
    plain.load_state_dict(limited_layer.state_dict())
    assert stored_ids(plain) == [1, 2] and plain([1, 2, 3]).equal(limited_layer([1, 2, 3]))
    with pytest.raises(RuntimeError, match="size mismatch for last_update"):
        limited_layer.load_state_dict(plain.state_dict() | {"last_update": torch.zeros(1)})


def test_a_warm_start_takes_the_rows_with_their_ages():
    donor, layer = Embedding(2, max_age=9), Embedding(2, max_age=2)
    for ids in ([1], [2], [3]):
        step(donor, ids)
    weights.take({"layer": layer}, {"layer": donor.state_dict()})
    assert stored_ids(layer) == [2, 3] and layer([2, 3, 4]).equal(donor([2, 3, 4]))


def test_the_state_dict_of_a_capped_layer_is_no_copy_and_yet_stays_as_it_was():
    layer = Embedding(2, max_age=2, max_memory="1MB")
    step(layer, [1, 2])
    kept = layer.state_dict()
    before = contents(kept)
    assert kept["weight"].data_ptr() == layer.state_dict()["weight"].data_ptr()
    for ids in ([2], torch.arange(10, 5000), [3]):
        step(layer, ids)
    assert contents(kept) == before
    address = layer.state_dict()["weight"].data_ptr()
    step(layer, [3])
    assert layer.state_dict()["weight"].data_ptr() == address


def test_a_checkpoint_makes_no_copy_of_a_capped_table(train, monkeypatch):
    added, addresses, add = [], set(), TensorSet.add
    monkeypatch.setattr(TensorSet, "add", lambda *a, **k: added.append(a[1]) or add(*a, **k))
    monkeypatch.setattr(Section, "read", None)

    def fn(config):
        layer = Embedding(50_000, max_memory="2MB")
        for _ in bw.steps(3, layer=layer):
            step(layer, [1, 2])
            addresses.add(layer.state_dict()["weight"].data_ptr())

    job = train(fn, backend="inline", checkpoint_every=1e-9)
    assert "layer.seed" in added and "layer.weight" not in added and len(addresses) == 1
    assert job.checkpoint.load()["layer"]["last_update"].tolist() == [3, 3]


def test_bad_limits_are_explained():
    for options, message in [
        ({"min_count": 0}, "min_count must be at least 1"),
        ({"max_age": "7d"}, "max_age must be a whole number"),
        ({"max_memory": "lots"}, 'max_memory must be .* like "500MB"'),
        ({"max_memory": 200}, r"max_memory \(in bytes\) must be at least"),
        ({"max_memory": "1MB"}, "no room for even one row"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Embedding(100_000, **options)


@pytest.mark.slow_except("True")
@pytest.mark.parametrize("prepared", [False, True])
def test_the_same_rows_are_kept_when_a_group_loses_a_worker_and_goes_on_alone(train, prepared):
    config = {"prepared": prepared, "steps": 2}
    unbroken = train(limited, config, backend="inline")
    group = train(limited, config | {"steps": 1, "kill": True}, workers=2, **SMALL)
    assert not first_time("kill")
    alone = train(limited, config, start_from=group.checkpoint, backend="inline")
    assert saved_contents(alone) == saved_contents(unbroken)
