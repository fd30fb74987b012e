"""Checks that Lightning on several workers trains like one process. See `test_frameworks.py`."""

import copy
from pathlib import Path

import lightning
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import budwood as bw
from budwood.integrations.lightning import fit
from tests.helpers import PauseEveryStep, column
from tests.integrations import groups
from tests.integrations.groups import alone, assert_like, run
from tests.integrations.interruptions import attempts

SAMPLES = 43
"""The last batch of an epoch has one sample, so most workers have no slice of it."""
_generator = torch.Generator().manual_seed(0)
X = torch.randn(SAMPLES, 3, 4, generator=_generator, dtype=torch.float64)
LABELS = torch.randint(-1, 3, (SAMPLES, 3), generator=_generator).index_fill(1, torch.tensor(0), 1)
DATA = TensorDataset(torch.arange(SAMPLES), X, LABELS)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Tagger(lightning.LightningModule):
    """Its loss is a mean over the tokens that have a label. It counts before the backward pass."""

    def __init__(self, config):
        super().__init__()
        self.config = config
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)
        ).double()
        self.f1 = torchmetrics.F1Score(
            "multiclass", num_classes=3, average="macro", ignore_index=-1
        )
        self.ids = torchmetrics.CatMetric()
        self.batches = 0
        self.losses = []

    def loss(self, x, labels):
        logits = self.layers(x).flatten(0, 1) * (1 + 1 / (1 + self.batches))
        return logits, cross_entropy(logits, labels.flatten(), ignore_index=-1, label_smoothing=0.1)

    def training_step(self, batch):
        ids, x, labels = batch
        self.batches += 1
        logits, loss = self.loss(x, labels)
        self.losses.append(loss.detach())
        self.ids.update(ids)
        self.log("mean_f1", self.f1(logits, labels.flatten()), on_step=False, on_epoch=True)
        self.log("f1", self.f1, on_step=True, on_epoch=True)
        self.log("loss", loss, on_epoch=True)
        self.log("samples", float(len(ids)), on_step=False, on_epoch=True, reduce_fx="sum")
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        groups.in_batch(self.config, self.trainer.fit_loop.total_batch_idx)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(*batch[1:])[1])

    def on_train_epoch_end(self):
        self.log("total", torch.stack(self.losses).sum())
        self.log("is_each_once", float(sorted(self.ids.compute().tolist()) == [*range(SAMPLES)]))
        self.ids.reset()
        self.losses.clear()

    def configure_optimizers(self):
        return torch.optim.Adam(self.layers.parameters(), self.config.get("lr", 0.01))


class WithTeacher(Tagger):
    """Before its backward pass, it moves weights in a way that leaves no trace in torch."""

    def __init__(self, config):
        super().__init__(config)
        self.teacher = copy.deepcopy(self.layers[0]).requires_grad_(False)

    def training_step(self, batch):
        self.teacher.weight.data.lerp_(self.layers[0].weight.data, 0.5)
        return super().training_step(batch)


class Recurrent(Tagger):
    """It carries a state for each sample of the batch on to the next batch."""

    def training_step(self, batch):
        self.hidden = batch[1].mean(1)
        return super().training_step(batch)


class TwoOptimizers(Tagger):
    """It optimizes manually, as a GAN does."""

    def __init__(self, config):
        super().__init__(config)
        self.automatic_optimization = False

    def training_step(self, batch):
        for index, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            groups.in_batch(self.config, 2 * self.trainer.fit_loop.total_batch_idx + index)
            _, loss = self.loss(*batch[1:])
            optimizer.zero_grad()
            if self.config.get("forgets"):
                loss.backward()
            else:
                self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        self.log("mean", batch[1].mean(), on_epoch=True)
        self.losses.append(batch[1].sum())

    def on_train_epoch_end(self):
        self.log("by_hand", torch.stack(self.losses).sum())

    def configure_optimizers(self):
        return [torch.optim.Adam(self.layers[index].parameters(), 0.01) for index in (0, 2)]


def train(config, fit=fit):
    torch.manual_seed(0)
    options = {"max_epochs": 3, "logger": False, "enable_checkpointing": False}
    if config.get("writes"):
        options |= {
            "logger": CSVLogger(config["name"]),
            "enable_checkpointing": True,
            "callbacks": ModelCheckpoint(monitor="val_loss"),
        }
    trainer = lightning.Trainer(
        enable_progress_bar=False,
        enable_model_summary=False,
        plugins=LightningEnvironment(),
        **options | config.get("trainer", {}),
    )
    model = globals()[config.get("module", "Tagger")](config)
    loader = DataLoader(DATA, 6, shuffle=True, num_workers=config.get("num_workers", 0))
    if config.get("stream"):
        loader = DataLoader(Stream(), 6)
    fit(trainer, model, [[X]] if config.get("list") else loader, DataLoader(DATA, 32))
    groups.keep_weights(config, model)
    if config.get("writes"):
        assert Path(trainer.checkpoint_callback.best_model_path).exists()
        trainer.save_checkpoint(f"{config['name']}.ckpt")
        assert torch.load(f"{config['name']}.ckpt")["global_step"] == trainer.global_step


def check_any_number_of_workers_and_any_fault():
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "val_check_interval": 3}
    config = {"trainer": options | {"max_epochs": 4}}
    one_process = alone(train, config)
    assert set(column(one_process, "is_each_once")) == {None, 1}
    train(config | {"name": "plain"}, lightning.Trainer.fit)
    plain = torch.load("plain.weights")
    torch.testing.assert_close(torch.load(f"{one_process.config['name']}.weights"), plain)
    for workers in (1, 2, 3):
        assert_like(run(train, config, workers=workers), one_process)
    groups.check_random_kills_joins_and_a_killed_driver(train, one_process, batches=32)


def check_pauses_and_files():
    config = {"num_workers": 1, "trainer": {"max_epochs": 2, "val_check_interval": 4}}
    paused = run(train, config, workers=2, scheduler=PauseEveryStep(), minimize="val_loss")
    assert attempts(paused) == 4
    assert_like(paused, alone(train, config))
    name = run(train, {"writes": True}, workers=2).config["name"]
    assert len([*Path(name).rglob("*.ckpt")]) == len([*Path(name).rglob("metrics.csv")]) == 1


def check_a_stream():
    config = {"stream": True, "trainer": {"max_epochs": 2}}
    job = run(train, config | {"kills": {"3": 0}, "wants": 2}, workers=(1, 2))
    assert_like(job, alone(train, config))
    assert (attempts(job), groups.joins(job)) == (1, 1)


def check_a_step_that_cannot_be_called_again_goes_back_to_a_checkpoint():
    config = {"module": "WithTeacher", "trainer": {"max_epochs": 2}}
    job = run(train, config | {"kills": {"10": 1}}, workers=(1, 2))
    assert_like(job, alone(train, config))
    assert attempts(job) == 2


def check_manual_optimization():
    """One worker is lost before the first update of a batch, and one between its two updates."""
    config = {"module": "TwoOptimizers", "trainer": {"max_epochs": 2}}
    job = run(train, config | {"kills": {"4": 2, "21": 1}}, "by_hand", workers=(1, 3))
    assert_like(job, alone(train, config), unlike=["by_hand"])
    assert attempts(job) == 2


def check_state_that_belongs_to_a_slice_is_named():
    config = {"module": "Recurrent", "trainer": {"max_epochs": 2, "limit_train_batches": 2}}
    job = run(train, config, workers=2, scheduler=PauseEveryStep(), minimize="val_loss")
    assert "'model.hidden' differed between the workers" in job.inexact


def check_what_cannot_be_shared_is_refused():
    with pytest.raises(bw.RunFailed, match=r"no call of self\.manual_backward"):
        run(train, {"module": "TwoOptimizers", "forgets": True}, workers=2)
    with pytest.raises(bw.RunFailed, match="Leave strategy= out"):
        run(train, {"trainer": {"strategy": "ddp", "devices": 1}}, workers=2)
    with pytest.raises(bw.RunFailed, match="must come from a DataLoader"):
        run(train, {"list": True}, workers=2)


def check_all():
    check_any_number_of_workers_and_any_fault()
    check_pauses_and_files()
    check_a_stream()
    check_a_step_that_cannot_be_called_again_goes_back_to_a_checkpoint()
    check_manual_optimization()
    check_state_that_belongs_to_a_slice_is_named()
    check_what_cannot_be_shared_is_refused()
    groups.check_a_population(train, "val_loss")
