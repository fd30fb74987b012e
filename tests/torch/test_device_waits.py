"""On one GPU, `backward` reads no value. These tests have the CPU stand in for the GPU."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import budwood as bw
from budwood.torch import backward, gradients
from budwood.torch.deferred_loss import defer
from tests.helpers import PauseEveryStep, column

X = torch.arange(16.0)[:, None]
READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default)


@pytest.fixture(autouse=True)
def _take_the_cpu_for_a_gpu(monkeypatch):
    monkeypatch.setattr(gradients, "_is_free_to_read", lambda tensor: False)


class ReadCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += function in READS
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize(("accumulate", "period"), [(None, 1), (False, 1), (True, 2)])
def test_backward_reads_nothing_until_its_loss_is_used(accumulate, period, is_scaled):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", 8, enabled=is_scaled)
    options = {"accumulate": accumulate, "scaler": scaler, "micro_batch_size": 3}
    reads = ReadCounter()
    losses = []
    expected = []
    for number, batch in enumerate(bw.batches(X, batch_size=4), start=1):
        expected.append(model(batch.data).mean().item())
        with reads:
            losses.append(backward(model, lambda x: model(x).mean(), batch, **options))
        if number % period == 0:
            scaler.step(optimizer)
            scaler.update()
    assert reads.count == 0
    with reads:
        assert torch.stack(losses).tolist() == pytest.approx(expected, abs=1e-5)
    assert reads.count == 8


def test_a_loop_runs_on_a_device_whose_values_cannot_be_read():
    model = nn.Linear(1, 1, device="meta")
    for batch in bw.batches(X, batch_size=4):
        backward(model, lambda x: model(x.to("meta")).mean(), batch, accumulate=True)
    assert model.weight.grad.is_meta


USES = [
    float,
    lambda loss: f"{loss:.1f}",
    repr,
    lambda loss: np.mean([loss]),
    lambda loss: torch.tensor([loss]).item(),
    lambda loss: torch.as_tensor(loss).item(),
    lambda loss: torch.zeros(()).add_(other=loss).item(),
    lambda loss: (1 + loss).item(),
    lambda loss: loss.div_(2) is loss and loss.item(),
    lambda loss: copy.deepcopy(loss).item(),
    lambda loss: pickle.loads(pickle.dumps(loss)).item(),
]


@pytest.mark.parametrize("use", USES)
def test_a_deferred_loss_acts_as_a_plain_tensor(use):
    assert use(defer(lambda: 2.5)) == use(torch.scalar_tensor(2.5, dtype=torch.float64))


def test_losses_that_were_never_read_are_saved(train):
    def fn(config):
        model = nn.Linear(1, 1)
        found = []
        named = []
        for step in bw.steps(3, model=model, named=named):
            if step == 2:
                bw.report(total=sum(found) + sum(named))
            for batch in bw.batches(X, batch_size=16):
                for losses in (found, named):
                    losses.append(
                        backward(model, lambda x: model(x).mean(), batch, accumulate=False)
                    )
            bw.report(step_number=step)

    paused = train(fn, maximize="step_number", scheduler=PauseEveryStep())
    assert paused.inexact is None
    assert column(paused, "total") == column(train(fn), "total")
