"""Checks of Lightning's options and callbacks in a broken trial. `test_frameworks.py` runs them."""

import lightning
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import budwood as bw
from budwood.integrations.lightning import fit
from tests.helpers import column
from tests.integrations import interruptions
from tests.integrations.interruptions import assert_same, attempts, leaving_at, paused, run

X = torch.rand(8, 2, generator=torch.Generator().manual_seed(0))


class FindingLater(callbacks.LearningRateFinder):
    def on_fit_start(self, trainer, module):
        """Such a finder would run at the start of some epochs."""


CALLBACKS = {
    "averaging": lambda: callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2),
    "finder": lambda: callbacks.BatchSizeFinder(init_val=4, max_trials=1, steps_per_trial=1),
    "later finder": FindingLater,
    "pruning": lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2),
}


class WithMasterWeights(torch.optim.SGD):
    """It keeps each weight in float32, so that small updates add up."""

    def step(self, closure):
        closure()
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().float())
            parameter.data.copy_(master.sub_(parameter.grad / 100))


class Net(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.batch_size = 2
        self.layer = torch.nn.Linear(2, 1)

    def train_dataloader(self):
        return DataLoader(X, self.batch_size, shuffle=True, **self.config.get("loader", {}))

    def val_dataloader(self):
        return DataLoader(X, 8)

    def training_step(self, x):
        interruptions.saw_batch(self.config, self.trainer.fit_loop.total_batch_idx, x.tolist())
        return (self.layer(x) - 1).square().mean()

    def validation_step(self, x):
        self.log("output", self.layer(x).mean())
        state = self.trainer.optimizers[0].state.get(self.layer.bias, {})
        self.log("master", state.get("master", 0.0))

    def configure_optimizers(self):
        kind = WithMasterWeights if self.config.get("master_weights") else torch.optim.Adam
        return kind(self.parameters(), 0.1)


def train(config, fit=fit):
    torch.manual_seed(0)
    trainer = lightning.Trainer(
        callbacks=[CALLBACKS[config["callback"]]()] if "callback" in config else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=LightningEnvironment(),
        **{"max_epochs": 2} | config.get("trainer", {}),
    )
    model = Net(config)
    fit(trainer, model)
    interruptions.keep_weights(config, model)


def check_double_precision_is_not_rounded_on_the_way():
    config = {"trainer": {"precision": "64-true"}}
    assert_same(paused(train, config), run(train, config))


def check_the_optimizers_float32_state_is_not_rounded_to_bfloat16():
    config = {"master_weights": True, "trainer": {"precision": "bf16-true"}}
    assert_same(paused(train, config), run(train, config))


def check_weight_averaging_goes_on_only_from_the_end_of_an_epoch():
    config = {"callback": "averaging", "trainer": {"max_epochs": 3}}
    assert_same(run(train, config, leaving_at(5)), run(train, config))
    config = {"callback": "averaging", "trainer": {"val_check_interval": 2}}
    assert "StochasticWeightAveraging" in paused(train, config).inexact


def check_a_finder_runs_before_the_steps():
    def fit_after_tuner(trainer, model):
        Tuner(trainer).scale_batch_size(model, init_val=4, max_trials=1, steps_per_trial=1)
        trainer.fit(model)

    broken = paused(train, {"callback": "finder"})
    assert (column(broken, "epoch"), attempts(broken), broken.inexact) == ([0, 1], 2, None)
    train({"name": "plain"}, fit_after_tuner)
    interruptions.assert_same_weights("plain", broken.config["name"])
    with pytest.raises(bw.RunFailed, match="FindingLater has an on_fit_start of its own"):
        run(train, {"callback": "later finder"})


def check_what_is_inexact_says_so():
    assert "masks of ModelPruning" in paused(train, {"callback": "pruning"}).inexact
    config = {"loader": {"num_workers": 2, "in_order": False}, "trainer": {"max_epochs": 1}}
    assert "in_order=False" in run(train, config, leaving_at(1)).inexact


def check_all():
    check_double_precision_is_not_rounded_on_the_way()
    check_the_optimizers_float32_state_is_not_rounded_to_bfloat16()
    check_weight_averaging_goes_on_only_from_the_end_of_an_epoch()
    check_a_finder_runs_before_the_steps()
    check_what_is_inexact_says_so()
