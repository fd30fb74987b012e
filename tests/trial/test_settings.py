"""A changed value takes effect although the donor's state holds the old one."""

import numpy as np
import pytest
import torch
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from torch.optim import lr_scheduler as lrs

import budwood as bw
from budwood.trial.inherit import estimators
from tests.helpers import column

SCHEDULERS = {
    "step": lambda o, lr: lrs.StepLR(o, 2, 0.5),
    "cosine": lambda o, lr: lrs.CosineAnnealingLR(o, 8),
    "cosine with a floor": lambda o, lr: lrs.CosineAnnealingLR(o, 8, eta_min=0.03),
    "restarts": lambda o, lr: lrs.CosineAnnealingWarmRestarts(o, 3, eta_min=0.03),
    "lambda": lambda o, lr: lrs.LambdaLR(o, lambda step: 1 / (1 + step)),
    "one cycle": lambda o, lr: lrs.OneCycleLR(o, lr, total_steps=9),
    "sequential": lambda o, lr: lrs.SequentialLR(
        o, [lrs.LinearLR(o, 0.1, total_iters=3), lrs.CosineAnnealingLR(o, 5, eta_min=0.01)], [3]
    ),
    "plateau": lambda o, lr: lrs.ReduceLROnPlateau(o, patience=1, factor=0.5),
}


@pytest.fixture
def switch(train):
    """The job that goes on with `new` from a step of one that began with `old`."""

    def call(fn, old, new, at=2, **options):
        return train(fn, old, schedule=[(0, old), (at, new)], backend="inline", **options)

    return call


def with_scheduler(config):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=config["lr"], momentum=0.9)
    scheduler = SCHEDULERS[config["kind"]](optimizer, config["lr"])
    for _ in bw.steps(8, weight=weight, optimizer=optimizer, scheduler=scheduler):
        lr, before = optimizer.param_groups[0]["lr"], weight[0].item()
        weight.grad = torch.ones(2)
        optimizer.step()
        scheduler.step(1.0) if config["kind"] == "plateau" else scheduler.step()
        velocity = optimizer.state[weight]["momentum_buffer"][0]
        bw.report(lr=lr, velocity=velocity, before=before)


@pytest.mark.parametrize("at", [2, 5])
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_the_rate_is_the_new_ones_at_the_donors_position(train, switch, kind, at):
    old, new = {"kind": kind, "lr": 0.1}, {"kind": kind, "lr": 0.37}
    donor, fresh = (train(with_scheduler, config, backend="inline") for config in (old, new))
    child = switch(with_scheduler, old, new, at)
    assert column(child, "lr") == pytest.approx(column(fresh, "lr")[at:], rel=1e-9)
    assert column(child, "velocity") == column(donor, "velocity")[at:]
    assert child.history[0]["before"] == donor.history[at]["before"]


class Decay:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, step):
        return self.factor**step


def warm_up(optimizer, steps):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=steps), lrs.StepLR(optimizer, 2)]
    return lrs.SequentialLR(optimizer, parts, [steps])


@pytest.mark.parametrize(
    ("build", "old", "new"),
    [
        (lrs.LinearLR, 0.1, 0.5),
        (warm_up, 2, 7),
        (lrs.CosineAnnealingLR, 4, 10),
        (lambda o, gamma: lrs.StepLR(o, 2, gamma), 0.9, 0.5),
        (lambda o, at: lrs.MultiStepLR(o, [at]), 5, 7),
        (lambda o, factor: lrs.LambdaLR(o, Decay(factor)), 0.9, 0.5),
        (lambda o, steps: lrs.LambdaLR(o, lambda step: min((step + 1) / steps, 1)), 2, 4),
    ],
)
def test_the_rate_is_the_new_ones_when_the_schedule_itself_changes(train, switch, build, old, new):
    def fn(config):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)
        scheduler = build(optimizer, config["x"])
        for _ in bw.steps(9, optimizer=optimizer, scheduler=scheduler):
            bw.report(lr=optimizer.param_groups[0]["lr"])
            optimizer.step()
            scheduler.step()

    fresh = train(fn, {"x": new}, backend="inline")
    assert column(switch(fn, {"x": old}, {"x": new}, 4), "lr") == column(fresh, "lr")[4:]


@pytest.mark.parametrize("kinds", [("SGD", "Adam"), ("Adam", "SGD")])
def test_another_kind_of_optimizer_starts_fresh(switch, kinds):
    def fn(config):
        weight = torch.nn.Parameter(torch.ones(1))
        more = {"momentum": 0.9} if config["kind"] == "SGD" else {}
        optimizer = getattr(torch.optim, config["kind"])([weight], lr=0.1, **more)
        for _ in bw.steps(4, weight=weight, optimizer=optimizer):
            bw.report(moments=len(optimizer.state), moved=weight.item() < 1)
            weight.grad = torch.ones(1)
            optimizer.step()

    child = switch(fn, *({"kind": kind} for kind in kinds))
    assert (column(child, "moments"), column(child, "moved")) == ([0, 1], [True, True])


class Agent:
    def __init__(self, config):
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.optimizer = torch.optim.Adam(
            [self.weight], config["lr"], betas=(config["beta"], 0.99), weight_decay=config["decay"]
        )
        self.scheduler = lrs.ExponentialLR(self.optimizer, 0.5)


class AgentWithState(Agent):
    def state_dict(self):
        return {"optimizer": self.optimizer.state_dict(), "scheduler": self.scheduler.state_dict()}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["optimizer"])
        self.scheduler.load_state_dict(state["scheduler"])


@pytest.mark.parametrize("nesting", ["dict", "pickled", "state_dict"])
def test_nested_optimizers_take_the_new_settings(switch, nesting):
    def fn(config):
        agent = (AgentWithState if nesting == "state_dict" else Agent)(config)
        state = {"all": [vars(agent)]} if nesting == "dict" else agent
        for _ in bw.steps(3, state=state):
            group = agent.optimizer.param_groups[0]
            bw.report(lr=group["lr"], beta=group["betas"][0], decay=group["weight_decay"])
            group["lr"] *= 0.5

    old, new = {"lr": 0.4, "beta": 0.9, "decay": 0.0}, {"lr": 0.1, "beta": 0.5, "decay": 0.3}
    assert switch(fn, old, new).history[0].items() >= (new | {"lr": 0.025}).items()


def test_an_optimizer_that_was_not_restored_is_left_alone(switch):
    class Forgetful(AgentWithState):
        def load_state_dict(self, state):
            pass

    def fn(config):
        agent = Forgetful(config | {"beta": 0.9, "decay": 0})
        for _ in bw.steps(3, agent=agent):
            bw.report(lr=agent.optimizer.param_groups[0]["lr"])

    assert column(switch(fn, {"lr": 0.4}, {"lr": 0.1}), "lr") == [0.1]


@pytest.mark.parametrize("nesting", ["alone", "pipeline", "clones"])
@pytest.mark.parametrize("solver", ["sgd", "adam"])
def test_an_estimator_really_trains_at_the_new_rate(switch, nesting, solver):
    x, y = np.random.default_rng(0).random((2, 20, 2))

    def fn(config):
        model = MLPRegressor(
            hidden_layer_sizes=3, solver=solver, momentum=0, learning_rate_init=config["lr"]
        )
        if nesting != "alone":
            wrap = (
                MultiOutputRegressor
                if nesting == "clones"
                else lambda m: make_pipeline(StandardScaler(), m)
            )
            model = wrap(model)
        for step in bw.steps(3, model=model):
            trained = model[-1] if nesting == "pipeline" else model
            before = trained.predict(x) if step else 0
            trained.partial_fit(x, y)
            bw.report(moved=abs(trained.predict(x) - before).max())

    assert column(switch(fn, {"lr": 0.1}, {"lr": 1e-12}), "moved")[0] < 1e-9


class Multiplier:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


@pytest.mark.parametrize("make", [Multiplier, lambda factor: lambda x: x * factor])
def test_an_estimator_gets_another_object_of_the_same_class(switch, make):
    def fn(config):
        model = FunctionTransformer(make(config["factor"]))
        for _ in bw.steps(3, model=model):
            bw.report(result=model.transform(np.ones((1, 1))).item())

    assert column(switch(fn, {"factor": 2}, {"factor": 5}), "result")[0] == 5


def test_a_checkpoint_that_knows_an_object_only_by_its_class_shows_no_change():
    restored = Multiplier(2)
    model = FunctionTransformer(restored)
    estimators.update(model, {"func": Multiplier(2)}, donors={"func": "Multiplier"})
    assert model.func is restored


def test_an_overwritten_value_is_pointed_out(switch, capsys):
    def fn(config):
        state = {"speed": 10 ** config["lr"], "count": config["zero"]}
        for _ in bw.steps(3, state=state):
            state["count"] += 1

    switch(fn, {"lr": 0.1, "zero": 2}, {"lr": 0.1, "zero": 0})
    switch(with_scheduler, {"kind": "step", "lr": 0.1}, {"kind": "step", "lr": 0.2})
    assert capsys.readouterr().err == ""
    switch(fn, {"lr": 0.1, "zero": 0}, {"lr": 0.2, "zero": 0})
    assert "overwritten state.speed" in capsys.readouterr().err


@pytest.mark.parametrize("mended", [False, True])
def test_a_value_that_a_restore_by_hand_brings_back_is_pointed_out(switch, capsys, mended):
    def fn(config):
        optimizer = torch.optim.SGD([torch.nn.Parameter(torch.ones(2))], lr=config["lr"])
        if saved := bw.last_checkpoint():
            optimizer.load_state_dict(saved["optimizer"])
        if mended:
            optimizer.param_groups[0]["lr"] = config["lr"]
        for step in range(saved["step"] if saved else 0, 3):
            bw.report(
                step=step + 1, checkpoint={"optimizer": optimizer.state_dict(), "step": step + 1}
            )

    switch(fn, {"lr": 0.1}, {"lr": 0.2})
    assert ("still holds the donor's lr" in capsys.readouterr().err) != mended


def wide_torch(config):
    for _ in bw.steps(3, model=torch.nn.Linear(2, config["width"])):
        pass


def wide_replaced(config):
    state = {"weights": np.zeros(config["width"])}
    for _ in bw.steps(3, state=state):
        state["weights"] = state["weights"] + 1


def wide_estimator(config):
    model = MLPRegressor(hidden_layer_sizes=(config["width"],))
    for _ in bw.steps(3, model=model):
        model.partial_fit([[0]], [0])


def wide_by_hand(config):
    model = torch.nn.Linear(2, config["width"])
    if saved := bw.last_checkpoint():
        model.load_state_dict(saved["model"])
    for _ in range(3):
        bw.report(loss=0, checkpoint={"model": model.state_dict()})


@pytest.mark.parametrize("fn", [wide_torch, wide_replaced, wide_estimator, wide_by_hand])
def test_a_changed_shape_names_the_cure(switch, fn):
    with pytest.raises(bw.RunFailed, match=r"does not fit its new width. Give mutable=False"):
        switch(fn, {"width": 4}, {"width": 8})
