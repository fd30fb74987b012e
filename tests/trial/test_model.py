import os

import pytest
import torch
import torch._dynamo  # The fork server of each run would otherwise spend seconds on this import.

import budwood as bw
from tests.helpers import PauseEveryStep, column, note, notes

SPACE = {"lr": bw.loguniform(0.01, 0.3)}


class Bowl(bw.Model):
    steps = 6
    private = ("seen",)

    def __init__(self, config, start):
        self.weight = torch.nn.Parameter(torch.tensor([start]))
        self.optimizer = torch.optim.SGD([self.weight], lr=config["lr"])
        self.seen, self.warm = [], self.inherited_weights is not None
        note("opened", os.getpid())

    def train(self):
        before = self.weight.item()
        self.weight.grad = self.weight.detach().clone()
        self.optimizer.step()
        self.seen = [*self.seen, self.step]
        return {"before": before, "lr": self.optimizer.param_groups[0]["lr"], "warm": self.warm}

    def evaluate(self):
        return {"loss": self.weight.abs(), "seen": len(self.seen), "told": self.steps}

    def get_state(self):
        return {"weight": self.weight.detach(), "optimizer": self.optimizer.state_dict()}

    def set_state(self, state):
        self.weight.data.copy_(state["weight"])
        self.optimizer.load_state_dict(state["optimizer"])

    def close(self):
        note("closed", os.getpid())

    @classmethod
    def close_worker(cls):
        note("workers", os.getpid())


@pytest.mark.parametrize(
    "scheduler", ["auto", bw.ASHA(), bw.Median(), bw.Plateau(), bw.Target(0.1), PauseEveryStep()]
)
def test_a_class_works_with_every_scheduler(tune, scheduler):
    run = tune(Bowl, SPACE, trials=6, args={"start": 1.0}, scheduler=scheduler)
    for trial in run.trials:
        steps = range(1, len(trial.history) + 1)
        expected = [(1 - trial.config["lr"]) ** step for step in steps]
        assert column(trial, "loss") == pytest.approx(expected, rel=1e-5)
        assert column(trial, "seen") == list(steps)
    assert run.best.checkpoint.load()["model"]["weight"].item() == run.best.score
    assert sorted(notes("closed")) == sorted(notes("opened"))


def test_a_copy_has_the_new_rate_and_no_private_state(tune, backend):
    pbt = bw.PBT(population=4, interval=2, synchronous=True)
    run = tune(Bowl, SPACE, args={"start": 1.0}, scheduler=pbt, backend=backend)
    child = run.trials[4]
    expected = {"lr": child.config["lr"], "seen": 1, "step": 3}
    expected["before"] = run.trials[child.parent].history[1]["loss"]
    assert child.history[0].items() >= expected.items()
    assert sorted(notes("workers")) == sorted(set(notes("opened")))


def test_it_is_given_inherited_weights(tune):
    warm = bw.WarmStart(cold=0)
    run = tune(Bowl, SPACE, trials=2, args={"start": 1.0}, warm_start=warm, parallel=1)
    first, second = run.trials
    expected = {"before": first.score, "lr": second.config["lr"], "step": 1, "warm": True}
    assert second.history[0].items() >= expected.items() and not first.history[0]["warm"]
    assert second.weights_taken == ["model.weight"]


def test_it_is_told_the_total_and_goes_on_if_that_is_raised(train):
    options = {"args": {"start": 1.0}, "path": "job"}
    assert column(train(Bowl, {"lr": 0.1}, max_steps=2, **options), "told") == [2, 2]
    assert column(train(Bowl, {"lr": 0.1}, **options), "told") == [2, 2, 6, 6, 6, 6]
    assert Bowl.run({"lr": 0.5}, start=64.0).weight.item() == 1


@pytest.mark.parametrize("where", ["__init__", "train", "evaluate"])
def test_it_is_closed_after_a_failure(train, where):
    def fail(*arguments, **options):
        raise OSError("no such data")

    with pytest.raises(bw.RunFailed, match="OSError: no such data"):
        train(type("Broken", (Bowl,), {where: fail}), {"lr": 0.1}, args={"start": 1.0})
    assert len(notes("closed")) == 1


def test_the_least_class_has_train_alone(tune):
    class Least(bw.Model):
        def train(self):
            return self.config["x"] - self.step

    assert tune(Least, {"x": bw.grid([5, 7])}, max_steps=3).best.score == 3


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bw.Model, "must define train"),
        (Bowl, "missing a required argument: 'start'"),
        (type("Endless", (bw.Model,), {"train": print}), "Set Endless.steps, or max_steps="),
        (type("Half", (bw.Model,), {"train": print, "get_state": print}), "both get_state and"),
        (bw.Model({}), "pass the class Model itself"),
    ],
)
def test_a_class_that_cannot_work_is_refused(tune, model, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tune(model, trials=1)
