"""What needs a GPU. These are skipped without one."""

import copy
import os
import signal
import subprocess
from functools import partial

import pytest
import torch
from torch import nn

import budwood as bw
from budwood.system import gpus as system_gpus
from budwood.torch import backward, evaluate
from budwood.torch.reducers import process_groups
from tests.helpers import PauseEveryStep, column, first_time, note, notes
from tests.parallel.prepared_loop import loop_with_habits
from tests.parallel.training import X, Y, flat, network
from tests.servers import recommender

GPUS = system_gpus.visible()
pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")
needs_two_gpus = pytest.mark.skipif(len(GPUS) < 2, reason="needs two GPUs")


def on_gpu(config):
    model = network().cuda()
    model.insert(1, nn.Dropout(config.get("dropout", 0)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    data = X.cuda(), Y.cuda()
    note("pids", os.getpid())

    def loss(data):
        if batch.index == config.get("kill") and first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return nn.functional.cross_entropy(model(data[0]), data[1])

    def score(data):
        return {"loss": nn.functional.cross_entropy(model(data[0]), data[1])}

    for _ in bw.steps(config.get("steps", 3), model=model, optimizer=optimizer):
        for batch in bw.batches(data, batch_size=10):
            backward(model, loss, batch)
            optimizer.step()
        more = {"draw": torch.rand((), device="cuda"), "size": bw.context().world_size}
        bw.report(**evaluate(model, score, data, batch_size=40), **more)


def weights(job):
    return flat(job.latest_checkpoint.load()["model"])


def test_trials_see_a_gpu_only_if_they_ask_and_may_share_one(tune):
    def fn(config):
        return torch.ones((), device="cuda") if torch.cuda.is_available() else 0

    for gpus in (0, 0.5):
        run = tune(fn, {"x": bw.grid([0, 1, 2])}, gpus=gpus, cpus=0.5)
        assert [trial.score for trial in run.trials] == [bool(gpus)] * 3


def test_a_trial_that_has_not_asked_for_a_gpu_is_told_the_cure(train):
    with pytest.raises(bw.RunFailed, match="sees no GPU: pass gpus=1"):
        train(lambda config: torch.ones((), device="cuda"))


def test_a_paused_trial_goes_on_with_the_same_numbers(train):
    options = {"gpus": 1, "minimize": "loss"}
    whole = train(on_gpu, {"dropout": 0.3}, **options)
    paused = train(on_gpu, {"dropout": 0.3}, scheduler=PauseEveryStep(), **options)
    for name in ("loss", "draw"):
        assert column(paused, name) == column(whole, name)


@pytest.mark.parametrize("transport", ["shared", "gloo"])
def test_workers_on_one_gpu_outlive_a_kill_with_the_same_weights(train, transport):
    options = {"gpus": 0.25, "cpus": 0.5, "strategy": bw.AllReduce(transport=transport)}
    group = train(on_gpu, {"kill": 14, "steps": 60}, workers=(1, 3), **options)
    alone = train(on_gpu, {"steps": 60}, gpus=1)
    assert (weights(group) - weights(alone)).abs().max() < 1e-9
    assert column(group, "draw") == column(alone, "draw")
    assert 2 in column(group, "size") and column(group, "size")[-1] == 3


def test_an_overflow_under_mixed_precision_makes_all_skip_the_update(train):
    def fn(config):
        model, x = network().float().cuda(), X[:8].float().cuda()
        x[3] = 1e30
        optimizer, scaler = (
            torch.optim.SGD(model.parameters(), 0.1),
            torch.amp.GradScaler("cuda", 8),
        )

        def loss(x):
            with torch.autocast("cuda", torch.float16):
                return model(x).float().square().mean()

        for _ in bw.steps(3, model=model, optimizer=optimizer, scaler=scaler):
            for batch in bw.batches(x, batch_size=2, count=1, shuffle=False):
                backward(model, loss, batch, scaler=scaler)
                scaler.step(optimizer)
                scaler.update()
            bw.report(scale=scaler.get_scale())

    job = train(fn, workers=3, gpus=0.25, cpus=0.5)
    assert column(job, "scale") == [row["scale"] for row in job.history_of(2)] == [8, 4, 4]


def test_code_for_torchrun_gets_its_device_and_nccl(train):
    def fn(config):
        torch.distributed.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(network().to(int(os.environ["LOCAL_RANK"])))
        model(X.cuda()).mean().backward()
        return model.module[2].bias.grad.sum()

    assert train(fn, gpus=1).returned == {0: {"result": pytest.approx(1)}}


def count_the_gpu_three_times(monkeypatch):
    """This suits only elastic groups. A rank of a fixed group would see one GPU listed thrice."""
    monkeypatch.setattr(system_gpus, "visible", partial(list, GPUS[:1] * 3))


def as_a_host_of_its_own(config, fn=on_gpu):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    os.environ.update(NCCL_HOSTID=str(os.getpid()), NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    process_groups.NcclReducer.bucket_bytes = 64
    fn(config)


@pytest.mark.parametrize(("workers", "kill"), [(2, None), (2, 14), (3, 14)])
def test_nccl_gives_the_same_weights(train, monkeypatch, workers, kill):
    alone = train(on_gpu, {"steps": 20}, gpus=1)
    count_the_gpu_three_times(monkeypatch)
    group = train(
        as_a_host_of_its_own, {"kill": kill, "steps": 20}, workers=(1, workers), gpus=1, cpus=0.5
    )
    assert (weights(group) - weights(alone)).abs().max() < 1e-9
    assert workers in column(group, "size") and len(set(notes("pids"))) <= 1 + workers + bool(kill)


@needs_two_gpus
@pytest.mark.parametrize("workers", [2, (1, 2)], ids=["fixed", "elastic"])
def test_a_group_on_two_gpus_outlives_a_ranks_death_under_nccl(train, workers):
    config = {"steps": 20}
    alone = train(on_gpu, config, gpus=1)
    options = {"gpus": 1, "cpus": 0.5, "strategy": bw.AllReduce(transport="nccl")}
    group = train(on_gpu, config | {"kill": 14}, workers=workers, **options)
    assert os.path.exists("killed")
    assert (weights(group) - weights(alone)).abs().max() < 1e-9


@needs_two_gpus
def test_each_rank_has_its_own_gpu_after_a_worker_is_replaced(tune):
    def fn(config):
        if config["x"] == 0 and bw.context().world_rank == 0:
            subprocess.Popen(["sleep", "60"])  # A worker that leaves a child is not reused.
        return {"loss": 0, "device": torch.ones((), device="cuda").device.index}

    run = tune(fn, {"x": bw.grid(range(3))}, workers=2, gpus=1, cpus=0.5, parallel=1)
    for trial in run.trials:
        assert [trial.returned[rank]["device"] for rank in (0, 1)] == [0, 1]


@pytest.mark.parametrize("transport", ["shared", "nccl"])
def test_a_prepared_loop_outlives_kills_with_the_same_weights(train, monkeypatch, transport):
    config = {"epochs": 2, "device": "cuda", "habits": ["accumulates", "has a critic"]}
    alone = train(loop_with_habits, config | {"prepares": False}, gpus=1)
    count_the_gpu_three_times(monkeypatch)
    group = train(
        partial(as_a_host_of_its_own, fn=loop_with_habits),
        config | {"kills": {"0 3 before backward": 1, "1 1 after backward": 0}},
        workers=(1, 3),
        gpus=1,
        cpus=0.5,
        strategy=bw.AllReduce(transport=transport),
    )
    assert (weights(group) - weights(alone)).abs().max() < 1e-9
    assert column(group, "is_even") == [True, True]
    assert group.inexact is None


def names_only_its_model(config):
    model = network().float().cuda()
    average = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    scaler = torch.amp.GradScaler("cuda", 8, growth_interval=2)
    generator = torch.Generator("cuda").manual_seed(1)
    x = X.float().cuda()
    y = Y.cuda()
    recent_losses = torch.zeros(4, device="cuda")
    first_losses = recent_losses[:2]
    total = 0
    for step in bw.steps(4, model=model):
        noise = torch.randn(x.shape, device="cuda", generator=generator)
        with torch.autocast("cuda", torch.float16):
            loss = nn.functional.cross_entropy(model(x + noise), y)
        scaler.scale(loss).backward()
        if step % 2 == 1:  # So the gradients of an even step must outlast the pause.
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(parameter, 0.5)
        recent_losses[step] = loss.detach()
        total = total + loss.detach()
        bw.report(
            loss=loss,
            total=total,
            first_losses=first_losses.sum(),
            average=average(x).sum(),
            scale=scaler.get_scale(),
            is_on_the_gpu=total.is_cuda,
        )


def test_found_state_comes_back_on_the_gpu(train):
    options = {"gpus": 1, "minimize": "loss"}
    whole = train(names_only_its_model, **options)
    paused = train(names_only_its_model, scheduler=PauseEveryStep(), **options)
    assert len(paused._record.attempts) >= 3
    assert paused.inexact is None
    for name in ("loss", "total", "first_losses", "average", "scale", "is_on_the_gpu"):
        assert column(paused, name) == column(whole, name), name


def test_workers_on_a_gpu_train_with_servers_that_have_none(train):
    def fn(config):
        state = recommender.build()
        model = state["model"].cuda()
        for optimizer in state["optimizers"]:  # Adagrad made its state on the CPU.
            optimizer.load_state_dict(optimizer.state_dict())
        for _ in bw.steps(2, **state):
            for batch in bw.batches(tuple(part.cuda() for part in recommender.DATA), batch_size=10):
                backward(model, model, batch)
                recommender.update(state)

    served, alone = (train(fn, gpus=1, strategy=s) for s in (bw.ParameterServer(servers=2), None))
    assert recommender.distance(*map(recommender.weights, (served, alone))) < 1e-9
