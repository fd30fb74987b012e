"""An ordinary loop over a prepared loader trains like one unbroken process, on any workers."""

import os
import re
import signal
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import ChainDataset, DataLoader, Dataset, DistributedSampler, TensorDataset

import budwood as bw
from budwood.torch import prepare
from tests.helpers import column, first_time, note, notes

_generator = torch.Generator().manual_seed(0)
X = torch.randn(41, 4, generator=_generator, dtype=torch.float64)
Y = X.sum(1, keepdim=True)
DATA = TensorDataset(torch.arange(41), X, Y)
SMALL = {"cpus": 0.2}


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def distance(job, other):
    first, second = (each.latest_checkpoint.load()["model"] for each in (job, other))
    return max((first[name] - second[name]).abs().max() for name in first)


def die_once(place):
    if first_time(f"killed-{place}"):
        os.kill(os.getpid(), signal.SIGKILL)


def ordinary(config):
    """It accumulates, clips and follows a schedule. The last batch of a pass has one sample."""
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.9)
    loader = DataLoader(
        DATA, batch_size=5, shuffle=True, generator=torch.Generator().manual_seed(1)
    )
    if config.get("prepares", True):
        loader = prepare(model, loader)
    batches = 0
    for _ in bw.steps(config.get("epochs", 3), model=model):
        for _, x, y in loader:
            batches += 1
            if (batches, bw.context().world_rank) in config.get("kills", ()):
                die_once(batches)
            mse_loss(model(x), y).backward()
            if batches % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        bw.report(loss=mse_loss(model(X), Y), batches=batches)


@pytest.fixture
def unbroken(train):
    return train(ordinary, {"prepares": False})


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_any_number_of_workers_gives_the_weights_of_the_plain_loop(train, unbroken, workers):
    job = train(ordinary, workers=workers, **SMALL)
    assert distance(job, unbroken) < 1e-9
    assert job.inexact is None


def test_the_workers_that_are_left_rewind_and_go_on_with_no_restart(train, unbroken):
    job = train(ordinary, {"kills": [(4, 2), (13, 0)]}, workers=(1, 3), **SMALL)
    assert distance(job, unbroken) < 1e-9
    assert column(job, "batches") == [9, 18, 27]
    assert (len(job._record.attempts), job.inexact) == (1, None)


def test_a_job_goes_on_in_the_middle_of_an_epoch_with_other_workers(train, unbroken):
    options = {"path": "job", "checkpoint_every": 0, **SMALL}
    with pytest.raises(bw.RunFailed):
        train(ordinary, {"kills": [(14, 0)]}, restarts=0, **options)
    assert bw.load("job").trials[0]._record.latest.position.batch == 4
    job = train(ordinary, {"kills": [(14, 0)]}, workers=2, **options)
    assert distance(job, unbroken) < 1e-9


def test_each_sample_counts_once_in_an_epoch_while_workers_die_and_join(train):
    def fn(config):
        model = nn.Embedding(41, 1).double()
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        loader = prepare(model, DataLoader(range(40), batch_size=8, shuffle=True))
        next(iter(loader))  # A look at the first batch, which a new worker takes by itself.
        for epoch in bw.steps(100_000):
            for ids in loader:
                if (epoch, loader.batch_index, bw.context().world_rank) == (1, 2, 1):
                    die_once("early")
                optimizer.zero_grad()
                (-8 * model(ids).mean()).backward()
                optimizer.step()
            counts = model.weight[:40].round(decimals=6).unique().tolist()
            bw.report(is_even=counts == [epoch + 1])
            if epoch > 1 and bw.context().world_size == 2 and bw.context().world_rank == 0:
                note("together again", epoch)
            if bw.broadcast(len(notes("together again")) >= 3):
                break

    job = train(fn, workers=(1, 2), **SMALL)
    assert set(column(job, "is_even")) == {True}
    assert (len(job._record.attempts), job.inexact) == (1, None)


@pytest.mark.parametrize("way", ["zip", "next"])
def test_a_loop_that_cannot_be_rewound_is_exact_after_a_loss_too(train, way):
    def fn(config):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
        loader = prepare(model, DataLoader(DATA, batch_size=4, shuffle=True))
        iterator = iter(loader)
        for step in bw.steps(3, model=model):
            batches = loader if way == "zip" else (next(iterator) for _ in range(3))
            for index, (_, x, y) in zip(range(99), batches, strict=False):
                if (step, index, bw.context().world_rank) == (1, 1, 1):
                    die_once("once")
                optimizer.zero_grad()
                (mse_loss(model(x), y) / (index + 1)).backward()
                optimizer.step()

    job = train(fn, workers=(1, 2), checkpoint_every=0, **SMALL)
    assert distance(job, train(fn)) < 1e-9
    assert os.path.exists("killed-once")
    assert job.inexact is None


@pytest.mark.slow
def test_two_models_a_compiled_one_and_a_mean_over_tokens_work(train):
    labels = torch.randint(-1, 3, (41, 4), generator=torch.Generator().manual_seed(2))
    labels[:, 0] = 1

    def fn(config):
        tagger = nn.Linear(4, 12).double()
        critic = network()
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (tagger, critic)]
        compiled = torch.compile(critic, backend="eager")
        loader = prepare([tagger, critic], DataLoader(DATA, batch_size=7, drop_last=True))
        for _ in bw.steps(2, model=nn.ModuleList([tagger, critic])):
            for ids, x, y in loader:
                next(iter(loader))  # A look at another pass must not disturb this one.
                loader.weigh((labels[ids] >= 0).sum())
                loss = cross_entropy(tagger(x).view(-1, 3, 4), labels[ids], ignore_index=-1)
                loss.backward()
                loader.weigh(len(ids))
                mse_loss(compiled(x), y).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

    assert distance(train(fn, workers=3, **SMALL), train(fn)) < 1e-9


def test_a_scaler_skips_an_overflow_on_every_worker_and_batch_norm_gets_no_single_sample(train):
    def fn(config):
        model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        loader = prepare(model, DataLoader(DATA, batch_size=19))
        for _ in bw.steps(1):
            for ids, x, _ in loader:
                optimizer.zero_grad()
                with torch.autocast("cpu"):
                    loss = model(x.float()).square().mean()
                scaler.scale(loss * (torch.inf if 18 in ids else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
            bw.report(scale=scaler.get_scale(), total=model[0].weight.sum())

    job = train(fn, workers=2, **SMALL)
    reports = [job.history_of(rank)[0] for rank in range(2)]
    assert [report["scale"] for report in reports] == [4, 4]
    assert reports[0]["total"] == reports[1]["total"]


class Noisy(Dataset):
    offset = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index, torch.rand(()).item() + self.offset


def give_an_offset(worker_id):
    torch.utils.data.get_worker_info().dataset.offset = 10


def test_the_loaders_own_settings_apply_and_its_augmentation_survives_a_kill(train):
    def fn(config):
        model = network()
        loader = DataLoader(
            Noisy(),
            batch_sampler=[[0, 1, 2], [3], [4, 5, 6, 7], [8, 9]],
            collate_fn=dict,
            num_workers=1,
            worker_init_fn=give_an_offset,
        )
        loader = prepare(model, loader)
        for _ in bw.steps(1):
            seen = {}
            for batch in loader:
                if loader.batch_index == 2:
                    die_once("once")
                seen |= batch
            bw.report(seen=str(list(seen)), total=sum(seen.values()))

    killed = train(fn, checkpoint_every=0).history[0]
    assert killed["seen"] == str(list(range(10)))
    assert 100 < killed["total"] == train(fn).history[0]["total"]


def test_each_worker_has_its_own_random_draws_and_a_missing_backward_is_pointed_out(train, capsys):
    def fn(config):
        loader = prepare(network(), DataLoader(DATA, batch_size=20, shuffle=True, drop_last=True))
        for _ in bw.steps(2):
            for ids, _, _ in loader:
                note("draws", torch.rand(()).item())
                note("ids", ids.tolist())

    train(fn, workers=2, **SMALL)
    assert set(Counter(notes("draws")).values()) == {1}
    assert len(notes("draws")) == len(set(notes("ids"))) == 8
    assert "ended with no backward()" in capsys.readouterr().err


def test_a_loss_that_is_no_mean_over_the_samples_is_pointed_out(train, capsys):
    def fn(config):
        model = nn.Linear(4, 2).double()
        loader = prepare(model, DataLoader(DATA, batch_size=41))
        for _ in bw.steps(1):
            for ids, x, _ in loader:
                (model(x).square().sum() / len(x) + model.weight.sum()).backward()
                if config["is_wrong"]:
                    (mse_loss(model(x), x[:, :2], reduction="sum") - model(x).sum()).backward()
                    cross_entropy(model(x), ids % 2, ignore_index=0).backward()

    train(fn, {"is_wrong": False}, workers=2, **SMALL)
    assert capsys.readouterr().err == ""
    train(fn, {"is_wrong": True}, workers=2, **SMALL)
    warnings = capsys.readouterr().err
    assert "the loss is a sum" in warnings
    assert "loader.weigh()" in warnings


def test_a_total_over_slices_is_pointed_out_and_a_total_of_means_is_exact(train, capsys):
    def fn(config):
        model = network()
        loader = prepare(model, DataLoader(DATA, batch_size=10))
        for epoch in bw.steps(2):
            totals = Counter()
            for _, x, y in loader:
                loss = mse_loss(model(x), y)
                loss.backward()
                if (epoch, loader.batch_index, bw.context().world_rank) == (1, 2, 1):
                    die_once("once")
                totals.update(of_slices=loss.item(), whole=loader.mean(loss))
            bw.report(**totals, epoch_time=os.getpid())
        with pytest.raises(RuntimeError, match="call it inside the loop"):
            loader.mean(1.0)

    job = train(fn, workers=(1, 2), **SMALL)
    assert re.findall("different values for '(.*?)'", capsys.readouterr().err) == ["of_slices"]
    assert column(job, "whole") == pytest.approx(column(train(fn), "of_slices"), abs=1e-9)
    assert len(job._record.attempts) == 1


def test_a_trained_module_that_was_not_prepared_gets_an_error(train):
    def fn(config):
        body, head = network(), nn.Linear(1, 1).double()
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.1)
        loader = prepare(body, DataLoader(DATA, batch_size=4))
        for _ in bw.steps(1):
            for _, x, y in loader:
                mse_loss(head(body(x)), y).backward()
                optimizer.step()

    with pytest.raises(bw.RunFailed, match="Give every trained module"):
        train(fn, workers=2, **SMALL)


def test_workers_whose_loaders_disagree_get_an_error(train):
    def fn(config):
        model = network()
        generator = torch.Generator().manual_seed(bw.context().world_rank)
        loader = prepare(model, DataLoader(DATA, batch_size=4, shuffle=True, generator=generator))
        for _ in bw.steps(1):
            for _, x, _ in loader:
                model(x).mean().backward()

    with pytest.raises(bw.RunFailed, match="loaders give different batches"):
        train(fn, workers=2, **SMALL)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        ([1, 2], "takes a DataLoader, not list"),
        (Doubling(DATA), "would not call the __iter__ of Doubling"),
        (DataLoader(DATA, batch_size=None), "needs a batch_size"),
        (DataLoader(DATA, sampler=DistributedSampler(DATA, 2, 0)), "DistributedSampler"),
        (DataLoader(DATA, sampler=iter(range(3))), "needs a length"),
        (DataLoader(ChainDataset([]), num_workers=1), "leave num_workers=1 out"),
        (prepare(network(), DataLoader(DATA)), "prepared already"),
    ],
)
def test_a_loader_that_cannot_be_shared_out_is_refused(loader, message):
    with pytest.raises((TypeError, ValueError), match=message):
        prepare(network(), loader)
