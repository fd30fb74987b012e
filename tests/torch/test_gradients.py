import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.checkpoint import checkpoint

import budwood as bw
from budwood.torch import backward, evaluate
from budwood.torch.reducers import process_groups
from tests.helpers import column, note, notes
from tests.parallel.training import X, Y, network

TOKENS = torch.randint(0, 9, (11, 6), generator=torch.Generator().manual_seed(0))
TOKENS[:4, 1:] = 0  # Padding: slices differ widely in their tokens, and some have none.
SETUPS = [(1, "auto"), (3, "shared"), (3, "gloo")]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.sparse = nn.Embedding(9, 4, sparse=True)
        self.tied, self.out = nn.Embedding(9, 4, sparse=True), nn.Linear(4, 9, bias=False)
        self.out.weight = self.tied.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.twice, self.unused, self.rare = (nn.Linear(4, 4) for _ in range(3))
        self.double()

    def forward(self, tokens):
        hidden = self.frozen(self.sparse(tokens[:, :-1]) + self.tied(tokens[:, :-1]))
        for _ in range(2):
            hidden = checkpoint(self.twice, hidden, use_reentrant=True)
        if (rare := (tokens == TOKENS[-1]).all(1)).any():
            hidden = hidden + rare[:, None, None] * self.rare(hidden)
        logits, targets = self.out(hidden).flatten(0, 1), tokens[:, 1:].flatten()
        return nn.functional.cross_entropy(logits, targets, ignore_index=0), (targets != 0).sum()


@pytest.mark.parametrize("micro", [None, 2])
@pytest.mark.parametrize(("workers", "transport"), SETUPS)
def test_the_gradient_is_the_whole_batchs(train, monkeypatch, workers, transport, micro):
    monkeypatch.setattr(process_groups.GlooReducer, "bucket_bytes", 1)

    def fn(config):
        model, reference = Awkward(), Awkward()
        for batch in bw.batches(TOKENS, batch_size=11, count=2, shuffle=False):
            loss = backward(model, model, batch, micro_batch_size=micro)
        (expected := reference(TOKENS)[0]).backward()
        assert abs(loss - expected) < 1e-12 and model.sparse.weight.grad.is_sparse
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            assert ours.grad is None or (ours.grad - theirs.grad).to_dense().abs().max() < 1e-12
        return 1

    job = train(fn, workers=workers, strategy=bw.AllReduce(transport=transport))
    assert job.returned == {rank: {"result": 1} for rank in range(workers)}


@pytest.mark.parametrize(("length", "sizes"), [(9, [4, 3, 2]), (8, [4, 4]), (6, [4, 2])])
def test_no_micro_batch_leaves_batch_norm_a_single_sample(length, sizes):
    model = nn.BatchNorm1d(1)
    seen = []

    def loss(samples):
        seen.append(samples.flatten().tolist())
        return model(samples).square().mean()

    for batch in bw.batches(torch.arange(float(length))[:, None], batch_size=9, shuffle=False):
        backward(model, loss, batch, micro_batch_size=4)
    assert [len(samples) for samples in seen] == sizes
    assert [sample for samples in seen for sample in samples] == list(range(length))


@pytest.mark.parametrize(("workers", "transport"), SETUPS)
def test_an_overflow_on_one_rank_makes_all_skip_the_update(train, workers, transport):
    def fn(config):
        model, x = network().float(), X[:8].float()
        x[3] = 1e30
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 8)

        def loss(x):
            with torch.autocast("cpu", torch.float16):
                return model(x).float().square().mean()

        for _ in bw.steps(4, model=model, optimizer=optimizer, scaler=scaler):
            for batch in bw.batches(x, batch_size=2, count=1, shuffle=False):
                before = model[2].bias.clone()
                backward(model, loss, batch, scaler=scaler)
                scaler.step(optimizer)
                scaler.update()
            bw.report(scale=scaler.get_scale(), moved=not model[2].bias.equal(before))

    job = train(fn, workers=workers, strategy=bw.AllReduce(transport=transport))
    for rank in range(workers):
        rows = [(row["scale"], row["moved"]) for row in job.history_of(rank)]
        assert rows == [(8, True), (4, False), (4, True), (4, True)]


def test_batch_norm_and_dropout_leave_the_replicas_the_same(train):
    def fn(config):
        model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout()).double()
        for _ in bw.steps(2, model=model):
            for batch in bw.batches(X, batch_size=21):
                backward(model, lambda x: model(x).mean() * np.random.rand(), batch)
            draws = torch.rand(()) + np.random.rand()
            bw.report(mean=model[1].running_mean.sum(), draws=draws)

    job = train(fn, workers=2)
    for name in ("mean", "draws"):
        assert column(job, name) == [row[name] for row in job.history_of(1)]
    assert column(job, "draws") == column(train(fn), "draws")


@pytest.mark.parametrize("strategy", [None, bw.ParameterServer(gradients_per_update=2)])
def test_a_short_last_batch_leaves_batch_norm_no_single_sample(train, strategy):
    def fn(config):
        model = nn.Sequential(nn.Linear(5, 2), nn.BatchNorm1d(2)).double()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def loss(x):
            note("sizes", len(x))
            return model(x).square().mean()

        for _ in bw.steps(1, model=model, optimizer=optimizer):
            for batch in bw.batches(X[:11], batch_size=8):
                backward(model, loss, batch)
                optimizer.step()

    train(fn, workers=2, cpus=0.5, strategy=strategy)
    assert set(notes("sizes")) == {"4", "3"}


@pytest.mark.parametrize("workers", [1, 3])
def test_evaluate_merges_weighted_sums_or_all_the_outputs(train, workers):
    model = nn.Sequential(network(), nn.Dropout())

    def score(data):
        x, y = data
        assert not torch.is_grad_enabled()
        return {"mean": model(x).mean(), "of ones": (x[y == 1].mean(), y.sum())}

    def fn(config):
        def outputs(data):
            return data[1], model(data[0])[:, 1]

        auc = evaluate(model, outputs, (X, Y), batch_size=60, combine=lambda o: roc_auc_score(*o))
        return evaluate(model, score, (X, Y), batch_size=2) | {"auc": auc, "mode": model.training}

    logits = model[0](X).detach()
    expected = {"mean": logits.mean().item(), "of ones": X[Y == 1].mean().item(), "mode": True}
    expected["auc"] = roc_auc_score(Y, logits[:, 1])
    [row] = train(fn, workers=workers).history
    assert {name: row[name] for name in expected} == pytest.approx(expected, abs=1e-12)


def test_mistakes_are_explained():
    model, batch = network(), next(iter(bw.batches(X, batch_size=4)))
    with pytest.raises(TypeError, match=r"a mean over the samples.*shape \(4, 2\)"):
        backward(model, model, batch)
    with pytest.raises(TypeError, match="takes a function that computes the loss"):
        backward(model, model(X).mean(), batch)
    with pytest.raises(RuntimeError, match="does not require grad"):
        backward(model, lambda x: model(x).mean().detach(), batch)
    with pytest.raises(TypeError, match="score must return a dict"):
        evaluate(model, model, X)
