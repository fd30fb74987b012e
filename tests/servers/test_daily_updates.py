"""Text ids go from files into tables with limits, which live on with a new feature the next day."""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import budwood as bw
from budwood.tables.ids import as_ids
from budwood.torch import Embedding, backward
from tests.helpers import first_time, wait_for
from tests.servers.recommender import SMALL

LOOKALIKES = ["007", "7", "1e3", "1000", "NA", "", "nan", "+7"]
MONDAY = [*LOOKALIKES, *LOOKALIKES, "late"]
TUESDAY = ["late", "new", *LOOKALIKES, "new"]
WIDTH = 200


def write(name, users):
    tags = ["007|7", "", "NA|1e3|1000"]
    delimiter = "\t" if name.endswith(".tsv") else ","
    rows = [(user, tags[number % 3], str(number)) for number, user in enumerate(users)]
    Path(name).write_text("\n".join(map(delimiter.join, [("user", "tags", "y"), *rows])))
    return bw.records(name, columns={"user": str, "tags": (list[str], "|"), "y": float})


class Net(nn.Module):
    def __init__(self, has_tags, max_age):
        super().__init__()
        self.users = Embedding(WIDTH, std=0.1, min_count=2, max_age=max_age, max_memory="1MB")
        self.tags = Embedding(3, std=1, bag="mean") if has_tags else None
        # These weights are large, so that one of them is restored to a second server.
        self.hidden = nn.Linear(WIDTH + 3 * has_tags, 700)
        self.top = nn.Linear(700, WIDTH)
        self.double()

    def forward(self, rows):
        vectors = [self.users(rows["user"])]
        if self.tags is not None:
            vectors.append(self.tags(rows["tags"]))
        predicted = self.top(self.hidden(torch.cat(vectors, 1)).tanh()).mean(1)
        return (predicted - rows["y"]).square().mean()


def fit(config, data, kill=None):
    model = Net(**config)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in bw.steps(1, model=model, optimizer=optimizer):
        for batch in bw.batches(data, batch_size=4, shuffle=False):
            if kill and batch.index == 1 and first_time("killed"):
                kill()
            backward(model, model, batch)
            optimizer.step()


def kill_worker():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_coordinator():
    members = wait_for(lambda: bw.load("tuesday").trials[0]._record.attempts[0].members)
    os.kill(next(member.pid for member in members if member.number == 0), signal.SIGKILL)


def update(train, monday, max_age=99, kill=None, **options):
    return train(
        fit,
        {"has_tags": True, "max_age": max_age},
        args={"data": write("tuesday.tsv", TUESDAY), "kill": kill},
        start_from=monday.checkpoint,
        inherit="weights+optimizer",
        **options,
    )


def begin(train, **options):
    data = write("monday.csv", MONDAY)
    return train(fit, {"has_tags": False, "max_age": 99}, args={"data": data}, **options)


def learned(job):
    """Returns the weights and the optimizers' state, with the rows in the order of their ids."""
    state = job.checkpoint.load()
    model = state["model"]
    tensors = {key: model[key] for key in ("hidden.weight", "top.weight")}
    for table in ("users", "tags"):
        order = model[f"{table}.ids"].argsort()
        tensors |= {
            (table, key): model[f"{table}.{key}"][order] for key in ("ids", "weight", "state")
        }
    return tensors, state["optimizer"]["state"]


def stored(job, key):
    return sorted(job.checkpoint.load()["model"][key].tolist())


@pytest.mark.slow_except("servers")
@pytest.mark.parametrize(
    ("kill", "options"),
    [
        (kill_worker, {"workers": 2}),
        (kill_coordinator, {"strategy": bw.ParameterServer(servers=2)}),
    ],
    ids=["all-reduce", "servers"],
)
def test_a_group_that_is_killed_in_its_first_step_learns_what_one_process_does(
    train, kill, options
):
    alone = update(train, begin(train, backend="inline"), backend="inline")
    # "late" was seen once on each day, so it has its row only if Monday's count has come along.
    assert stored(alone, "users.ids") == sorted(as_ids([*LOOKALIKES, "late", "new"]))
    assert stored(alone, "tags.ids") == sorted(as_ids(["007", "7", "NA", "1e3", "1000"]))

    monday = begin(train, **options, **SMALL)
    tuesday = update(train, monday, kill=kill, path="tuesday", **options, **SMALL)
    assert Path("killed").exists()
    torch.testing.assert_close(learned(tuesday), learned(alone), rtol=0, atol=1e-9)


def test_rows_beyond_a_lower_limit_are_left_out_with_a_warning(train, capfd):
    monday = begin(train, backend="inline")
    update(train, monday, max_age=2, strategy=bw.ParameterServer(), **SMALL)
    assert "model.users has left out 4 of the rows of start_from" in capfd.readouterr().err
