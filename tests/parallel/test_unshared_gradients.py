"""Workers that train on their slices must share their gradients, or be told that they do not."""

import pytest
import torch
from torch import distributed, nn

import budwood as bw

X = torch.arange(8.0)[:, None]
EQUAL_ROWS = torch.ones(8, 1)


def train_epoch(
    model, optimizer, take=lambda batch: batch.data, share=lambda gradient: None, data=X
):
    for batch in bw.batches(data, batch_size=4):
        optimizer.zero_grad()
        model(take(batch)).mean().backward()
        share(model.weight.grad)
        optimizer.step()


def build(rate=0.1):
    model = nn.Linear(1, 1, bias=False)
    return model, torch.optim.SGD(model.parameters(), rate)


def with_a_warm_up(config):
    model, optimizer = build(rate=0)
    for _ in bw.steps(10**6, model=model):
        train_epoch(model, optimizer, take=lambda batch: X[batch.ids][batch.part])
        optimizer.param_groups[0]["lr"] = 0.1


def with_reports_from_rank_0(config):
    model, optimizer = build()
    train_epoch(model, optimizer)
    if bw.context().world_rank == 0:
        bw.report(weight=model.weight.item())


def with_equal_data_in_all_slices(config):
    train_epoch(*build(), data=EQUAL_ROWS)


@pytest.mark.parametrize(
    "fn", [with_a_warm_up, with_reports_from_rank_0, with_equal_data_in_all_slices]
)
def test_a_plain_backward_on_slices_fails_the_trial(train, fn):
    with pytest.raises(bw.RunFailed, match=r"do not share their gradients.*torch\.backward"):
        train(fn, workers=2)


def test_models_that_began_differently_get_a_warning(train, capsys):
    def fn(config):
        torch.manual_seed(bw.context().world_rank)
        train_epoch(*build())

    assert train(fn, workers=2).status == "completed"
    assert capsys.readouterr().err.count("a model of its own") == 1


def test_ranks_that_share_by_hand_may_have_equal_data(train):
    def fn(config):
        train_epoch(*build(), share=lambda grad: grad.copy_(bw.broadcast(grad)), data=EQUAL_ROWS)

    assert train(fn, workers=2).status == "completed"


def test_other_ways_to_train_are_left_alone(train, capsys):
    def fn(config):
        rank = bw.context().world_rank
        for step in bw.steps(3):
            if step == 0:  # The ranks train on whole batches, each at its own rate.
                train_epoch(*build(rate=rank + 1), take=lambda batch: X[batch.ids])
                assert sum(len(batch.data) for batch in bw.batches(X, batch_size=4)) == 4
            elif step == 1:  # They share gradients through Budwood's own calls.
                train_epoch(*build(), share=lambda grad: grad.copy_(bw.broadcast(grad)))
            else:  # Their weights differ, as those of a sharded model do.
                distributed.init_process_group("gloo")
                train_epoch(*build(rate=rank + 1), share=distributed.all_reduce)
                distributed.destroy_process_group()

    assert train(fn, workers=2).status == "completed"
    assert "backward" not in capsys.readouterr().err
