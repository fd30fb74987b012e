from itertools import islice

import numpy as np
import pytest
import torch

import budwood as bw
from budwood.strategies.parameter_server.messages import Push
from budwood.strategies.parameter_server.shard.gradient_checks import Rejected, check_push
from budwood.torch import Embedding, backward, evaluate
from tests.helpers import first_time
from tests.parallel.training import X, network
from tests.servers.recommender import SMALL

PS = bw.ParameterServer
IN_A_BATCH = {
    "optimizer.step(lambda: 0)": "takes no closure",
    "optimizer.step(); optimizer.step()": "two steps in one batch",
    "optimizer.step(); backward(model, loss, batch)": "backward cannot come after step",
    "torch.optim.SGD(other.parameters(), 1).step()": "an optimizer that bw.steps was not given",
    "model[0].bias.detach().add_(1)": "changed model.0.bias by itself",
    "model[0].bias.data.add_(1)": "changed model.0.bias by itself",
    "evaluate(model, None, X)": "use budwood.torch.monitor",
    "backward(model, loss, batch, accumulate=True)": "accumulate=True. cannot work",
    "bw.barrier()": "bw.barrier cannot work",
    "bw.report(checkpoint={})": "takes no checkpoint=",
    "bw.last_checkpoint()": "bw.last_checkpoint cannot work",
    "table.state_dict()": "Embedding table has no state_dict on a worker",
}
IN_A_STEP = {
    "optimizer.step()": "needs a batch",
    "list(islice(bw.batches(X, batch_size=1), 2))": "must all be taken",
    "optimizer.add_param_group({'params': other.parameters()})": "has got a new group",
    "list(bw.batches(X, batch_size=10 + first_time('odd')))": "one worker is at .* where another",
}
ABOVE = {
    "torch.optim.lr_scheduler.StepLR(optimizer, 1)": "an LR scheduler was not given",
    "optimizer.add_param_group({'params': other.parameters()})": "a module that bw.steps was not",
    "list(bw.batches(X, batch_size=1))": "bw.batches cannot come outside",
    "bw.report(loss=1)": "a report cannot come above",
}


@pytest.mark.parametrize(
    ("place", "code", "message"),
    [
        (place, *case)
        for place, cases in (("batch", IN_A_BATCH), ("step", IN_A_STEP), ("above", ABOVE))
        for case in cases.items()
    ],
)
def test_what_cannot_work_is_refused(train, place, code, message):
    def fn(config):
        model, other, table = network(), network(), Embedding(1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def loss(x):
            return model(x).mean()

        names = {"evaluate": evaluate, "islice": islice, "first_time": first_time} | globals()
        place == "above" and exec(code, names | locals())
        for _ in bw.steps(100, model=model, optimizer=optimizer, table=table):
            place == "step" and exec(code, names | locals())
            for batch in bw.batches(X, batch_size=10):
                backward(model, loss, batch)
                place == "batch" and exec(code, names | locals())

    with pytest.raises(bw.RunFailed, match=f"under bw.ParameterServer, .*{message}"):
        train(fn, workers=2, strategy=PS(), **SMALL)


def test_a_function_with_no_model_is_refused(train):
    for fn in (lambda c: 1, lambda c: list(bw.steps(1, state={}))):
        with pytest.raises(bw.RunFailed, match=r"give it the model and (the )?optimizer"):
            train(fn, strategy=PS(), **SMALL)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"mode": "asynchronous"}, {}, "'sync' or 'async'"),
        ({"servers": 0}, {}, "servers must be at least 1"),
        ({"staleness_lr": True}, {}, 'for mode="async"'),
        ({"mode": "async", "gradients_per_update": 2}, {}, 'for mode="sync"'),
        ({"keep_versions": 2}, {}, "needs save_every"),
        ({"evaluators": 1}, {"workers": (1, 2)}, "no worker to train"),
        ({}, {"workers": 2, "ordered": True}, "ordered=True cannot hold"),
        ({}, {"backend": "inline"}, "needs worker processes"),
        ({"servers": 64}, {"cpus": 1.5}, "cannot fit"),
    ],
)
def test_bad_settings_are_refused_before_any_work(train, settings, options, message):
    with pytest.raises(ValueError, match=message):
        train(lambda config: 0, strategy=PS(**settings), **options)


@pytest.mark.parametrize(
    ("push", "message"),
    [
        (Push({"v": (None, np.ones((3, 2)))}), "for 'v', which the servers' model does not have"),
        (Push({"w": (None, np.ones((2, 3)))}), r"of w has the shape \(2, 3\), and not \(3, 2\)"),
        (Push({"w": (np.array([[0]]), np.ones((1, 3)))}), r"of w has the shape \(1, 3\)"),
        (Push({"w": (np.array([[3]]), np.ones((1, 2)))}), "of w has the index 3, out of range"),
        (Push({"w": (np.array([[-1]]), np.ones((1, 2)))}), "of w has the index -1"),
        (Push(rows={"t": (np.arange(1), np.ones((1, 5)))}), r"of t has the shape \(1, 5\)"),
        (Push(rows={"t": (np.arange(1), np.full((1, 4), np.inf))}), "of t holds NaN or inf"),
    ],
)
def test_a_bad_gradient_is_named(push, message):
    with pytest.raises(Rejected, match=message):
        check_push(push, {"w": (3, 2)}, {"t": 4})
