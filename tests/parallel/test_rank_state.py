"""State that differs by rank, in a group that is not elastic."""

import os
import random
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

import budwood as bw
from tests.helpers import first_time


def histories(job, *names, ranks=2):
    return [
        {entry["step"]: [entry[name] for name in names] for entry in job.history_of(rank)}
        for rank in range(ranks)
    ]


def with_own_state(config):
    rank = bw.context().world_rank
    torch.manual_seed(rank)
    shared = torch.arange(100_000.0)
    own = torch.zeros(3)
    order = np.arange(rank, 20, 2)
    seen = 0
    for step in bw.steps(4, shared=shared, own=own):
        shared += 1
        own += torch.rand(3)
        np.random.shuffle(order)
        seen += int(order[0])
        bw.barrier()
        if step == 2 and rank == 1 and config and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        bw.report(own=own.sum(), shared=shared[0], seen=seen)


def test_each_rank_gets_its_own_state_back(train):
    names = ("own", "shared", "seen")
    unbroken = train(with_own_state, workers=2)
    leaders, followers = histories(unbroken, *names)
    assert leaders != followers

    train(with_own_state, workers=2, path="split", max_steps=2)
    continued = train(with_own_state, workers=2, path="split", max_steps=3)
    killed = train(with_own_state, {"kill": True}, workers=2, checkpoint_every=0)
    assert histories(killed, *names) == [leaders, followers]
    assert histories(continued, *names)[1][3] == followers[3]
    assert (continued.inexact, killed.inexact) == (None, None)

    # The tensor of 400 kB is the same on both ranks, and so is stored once.
    assert sum(file.stat().st_size for file in killed.checkpoint.path.iterdir()) < 500_000
    assert killed.checkpoint.load()["own"].sum() == leaders[4][0]

    with_three = train(with_own_state, workers=3, path="split", max_steps=4)
    assert "differ" in with_three.inexact


def test_a_break_saves_every_rank(train):
    def fn(config):
        state = {"total": 0}
        for step in bw.steps(10, state=state):
            state["total"] += bw.context().world_rank + 1
            bw.report(total=state["total"])
            if step == config["last"]:
                break

    first = train(fn, {"last": 1}, workers=2)
    second = train(fn, {"last": 2}, workers=2, start_from=first.checkpoint)
    assert [second.history_of(rank)[-1]["total"] for rank in (0, 1)] == [3, 6]


def test_a_rank_that_cannot_give_its_state_takes_the_leaders_and_says_so(train, capsys):
    class OnlyOnTheLeader:
        count = 0

        def state_dict(self):
            assert bw.context().world_rank == 0, "not consolidated here"
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    def fn(config):
        state = OnlyOnTheLeader()
        for _ in bw.steps(2, state=state):
            state.count += 1
            bw.report(count=state.count)

    train(fn, workers=2, path="job", max_steps=1)
    job = train(fn, workers=2, path="job", max_steps=2)
    assert job.history_of(1)[-1]["count"] == 2 and "the state of rank 1" in job.inexact
    assert "rank 1 cannot be saved (not consolidated here" in capsys.readouterr().err


def test_a_copy_has_the_state_of_each_rank_and_streams_that_differ_as_before(tune):
    def fn(config):
        rank = bw.context().world_rank
        random.seed(rank)
        total = 0
        for _ in bw.steps(3, state={}):
            total += rank + 1
            bw.report(loss=config["x"], total=total, own=random.random(), same=np.random.rand())

    pbt = bw.PBT(population=2, interval=1, synchronous=True, share=0.5)
    run = tune(fn, {"x": bw.uniform(0, 1)}, scheduler=pbt, workers=2, cpus=0.25)
    copies = [trial for trial in run.trials if trial.parent is not None and trial.history]
    assert copies
    for copy in copies:
        leaders = copy.history[-1]
        [followers] = [each for each in copy.history_of(1) if each["step"] == leaders["step"]]
        assert (leaders["total"], followers["total"]) == (leaders["step"], 2 * leaders["step"])
        assert leaders["own"] != followers["own"] and leaders["same"] == followers["same"]


def test_ranks_that_restore_by_hand_do_not_share_the_leaders_stream_in_silence(train):
    def fn(config):
        torch.manual_seed(bw.context().world_rank)
        saved = bw.last_checkpoint()
        for step in range(saved["step"] if saved else 0, 2):
            bw.barrier()
            bw.report(draw=torch.rand(()), checkpoint={"step": step + 1})
        bw.barrier()

    train(fn, workers=2, path="job", max_steps=1)
    job = train(fn, workers=2, path="job", max_steps=2)
    assert job.history[-1]["draw"] != job.history_of(1)[-1]["draw"]
    assert "seeded differently" in job.inexact


def draws():
    return {"python": random.random(), "numpy": np.random.rand(), "torch": torch.rand(())}


def test_ranks_with_a_process_group_draw_apart_unless_they_have_seeded_themselves(train):
    def fn(config):
        draws()
        np.random.seed(7)
        dist.init_process_group("gloo")
        for _ in bw.steps(4, state={}):
            bw.report(**draws())
        dist.barrier()

    names = ("python", "numpy", "torch")
    unbroken = histories(train(fn, workers=2, max_steps=2), *names)
    train(fn, workers=2, path="job", max_steps=1)
    assert histories(train(fn, workers=2, path="job", max_steps=2), *names) == unbroken

    job = train(fn, workers=3, path="job", max_steps=3)
    last_draws = [history[3] for history in histories(job, *names, ranks=3)]
    assert [len(set(of_ranks)) for of_ranks in zip(*last_draws, strict=True)] == [3, 1, 3]
    assert job.inexact is None


def draws_for_a_batch():
    for _ in bw.batches(torch.ones(2), batch_size=2):
        bw.report(**draws())


def with_batches_in_a_helper(config):
    dist.init_process_group("gloo")
    draws_for_a_batch()
    dist.barrier()


def with_the_trials_seed(config):
    torch.manual_seed(bw.context().seed)
    dist.init_process_group("gloo")
    bw.report(**draws())
    dist.barrier()


@pytest.mark.parametrize("fn", [with_batches_in_a_helper, with_the_trials_seed])
def test_ranks_that_count_on_one_seed_keep_it(train, fn):
    leaders, followers = histories(train(fn, workers=2), "torch")
    assert leaders == followers != {}


def test_an_accelerate_loop_goes_on_exactly(train):
    accelerate = pytest.importorskip("accelerate")

    def fn(config):
        accelerator = accelerate.Accelerator(cpu=True)
        model = torch.nn.Sequential(
            torch.nn.Linear(1, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        )
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        samples = torch.arange(16.0).view(-1, 1)
        loaders = [torch.utils.data.DataLoader(samples, 4, shuffle=True) for _ in range(2)]
        model, optimizer, named, found = accelerator.prepare(model, optimizer, *loaders)
        for _ in bw.steps(3, model=model, named=named):
            for batch in (*named, *found):
                loss = (model(batch) - 1).square().mean()
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            bw.report(loss=loss)

    unbroken = train(fn, workers=2)
    train(fn, workers=2, path="job", max_steps=2)
    job = train(fn, workers=2, path="job", max_steps=3)
    assert (histories(job, "loss"), job.inexact) == (histories(unbroken, "loss"), None)
