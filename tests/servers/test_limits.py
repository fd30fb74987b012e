"""The limits of an `Embedding` whose rows are on servers."""

import pytest
import torch

import budwood as bw
from budwood.errors import UnsupportedByParameterServer
from budwood.strategies.parameter_server.partition import ModelPartition
from budwood.strategies.parameter_server.shard.shard_tables import ShardTables
from budwood.tables.table import SparseGradient
from budwood.torch import Embedding, monitor
from budwood.trial.state.objects import Objects
from tests.servers.limited import IDS, build, limited, loss_of, saved_contents
from tests.servers.recommender import SMALL

PS = bw.ParameterServer


def test_one_server_keeps_the_rows_of_a_plain_loop(train):
    job = train(limited, {"steps": 1}, strategy=PS(), **SMALL)
    assert saved_contents(job) == saved_contents(train(limited, {"steps": 1}, backend="inline"))


@pytest.mark.slow
def test_several_servers_keep_the_same_rows_when_a_job_is_continued(train):
    options = {"strategy": PS(servers=3), **SMALL}
    unbroken = train(limited, {"steps": 2}, **options)
    first = train(limited, {"steps": 1}, **options)
    continued = train(limited, {"steps": 2}, start_from=first.checkpoint, **options)
    assert _with_ages(saved_contents(continued)) == _with_ages(saved_contents(unbroken))
    # Each shard's latest row is saved as just updated, though one has had no id for a while.
    last_updates = saved_contents(first)["1.last_update"]
    assert sorted(last_updates) == [0, 1, 2] and len({n for [n] in last_updates.values()}) == 1


def _with_ages(contents):
    """Only the distances between the numbers of the updates matter."""
    for key in [key for key in contents if key.endswith("last_update")]:
        [latest] = max(contents[key].values())
        contents[key] = {each: latest - number for each, [number] in contents[key].items()}
    return contents


def test_the_cap_is_for_all_servers_together(train):
    roomy = train(limited, {"steps": 1, "max_memory": "9MB"}, backend="inline")
    job = train(limited, {"steps": 2}, start_from=roomy.checkpoint, strategy=PS(servers=3), **SMALL)
    assert len(saved_contents(roomy)["0.weight"]) > 9 >= len(saved_contents(job)["0.weight"]) > 3


def test_a_cap_with_fewer_rows_than_servers_is_refused():
    objects = Objects({"model": build()})
    with pytest.raises(UnsupportedByParameterServer, match="9 rows, which 10 servers cannot share"):
        ModelPartition(objects, 10)


def test_two_layers_with_one_table_are_refused():
    model = torch.nn.ModuleDict({"target": Embedding(2), "history": Embedding(2, bag="mean")})
    model["history"].table = model["target"].table
    objects = Objects({"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1)})
    with pytest.raises(UnsupportedByParameterServer, match="history have one table"):
        ModelPartition(objects, 1)


def test_a_held_version_keeps_the_rows_that_are_evicted(train):
    def above(model):
        def score(ids):
            return {"loss": loss_of(model, ids)}

        monitor(model, score, IDS, batch_size=16, versions=7)

    strategy = PS(servers=2, save_every=7, keep_versions=9)
    job = train(limited, {"steps": 1}, strategy=strategy, args={"above": above}, **SMALL)
    assert [row["version"] for row in job.evaluations] == [7, 14]
    for row in job.evaluations:
        model = build()
        model.load_state_dict(job.checkpoint_at(row["version"]).load()["model"])
        assert row["loss"] == pytest.approx(loss_of(model, IDS).item())


def test_a_shard_reads_an_evicted_row_only_in_the_version_that_had_it():
    tables = ShardTables({"table": build()[1].table.spec}, number=0, shard_count=1)
    ids = IDS.unique().numpy()
    for version in range(5):
        gradient = SparseGradient(ids[[version]], -IDS.new_ones(1, 1).float().numpy())
        tables.defer_update("table", gradient, lr=1)
        if version == 1:
            tables.hold(version)
    assert tables.lookup("table", ids[:5], held_version=1)[:, 0].tolist() == [1, 1, 0, 0, 0]
    assert tables.lookup("table", ids[:5], held_version=None)[:, 0].tolist() == [0, 0, 1, 1, 1]
