"""Checks that a broken Lightning trial equals an unbroken one. `test_frameworks.py` runs them."""

import copy
import random
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader, Dataset, IterableDataset, random_split

import budwood as bw
from budwood.integrations.lightning import fit
from tests.helpers import column, note, notes, query
from tests.integrations import interruptions
from tests.integrations.interruptions import assert_same, attempts, leaving_at, paused, run


class Noisy(Dataset):
    """Each sample is its index, and a random number as from an augmentation."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.tensor([index, random.random() + torch.rand(()).item()], dtype=torch.float64)


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        for _ in range(self.length):
            yield Noisy()[int(torch.randint(16, ()))]


class Average:
    """This is no module, so Lightning's checkpoint holds none of it."""

    def __init__(self, layer):
        self.layer = copy.deepcopy(layer)
        self.updates = 0

    def update(self, layer):
        self.updates += 1
        self.layer.weight.data.lerp_(layer.weight.data, 1 / self.updates)


class Net(lightning.LightningModule):
    def __init__(self, config, folder=Path("data")):
        super().__init__()
        self.save_hyperparameters("folder")
        self.config = config
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(2, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        ).double()
        self.mean_loss = torchmetrics.MeanMetric()
        self.average = Average(self.layers[0])
        self.losses = []
        self.noise = 1.0

    def setup(self, stage):
        self.training_set, self.validation_set = random_split(Noisy(), [12, 4])

    def train_dataloader(self):
        config = self.config
        if "stream" in config:
            return DataLoader(Stream(config["stream"]), 2)
        generator = torch.Generator().manual_seed(1) if config.get("generator") else None
        options = {"batch_size": 2, "shuffle": True} | config.get("loader", {})
        return DataLoader(self.training_set, generator=generator, **options)

    def val_dataloader(self):
        return DataLoader(self.validation_set, 4)

    def on_train_epoch_start(self):
        self.noise *= 0.5
        self.layers[0].bias.requires_grad_(self.current_epoch == 0)

    def loss(self, x):
        return (self.layers(x / 16) - self.noise).square().mean()

    def training_step(self, x):
        number = self.trainer.fit_loop.total_batch_idx
        interruptions.saw_batch(self.config, number, x.tolist())
        loss = self.loss(x)
        self.average.update(self.layers[0])
        self.losses.append(loss)
        self.mean_loss(loss)
        self.log("loss", loss, on_epoch=True)
        self.log("mean_loss", self.mean_loss, on_step=False, on_epoch=True)
        self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
        if self.config.get("keeps_an_iterator"):
            self.iterator = iter([])
        return loss

    def validation_step(self, x):
        self.log_dict({"val_loss": self.loss(x), "flat": 1.0, "at": float(self.global_step)})

    def on_train_epoch_end(self):
        self.log("total", torch.stack(self.losses).sum())
        self.log("average", self.average.layer.weight.sum())
        self.losses.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.config.get("lr", 0.01))
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
        schedule = {"scheduler": plateau, "monitor": "flat", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def train(config, fit=fit):
    torch.manual_seed(0)
    random.seed(0)
    callbacks = []
    if "patience" in config:
        callbacks = [
            EarlyStopping("flat", patience=config["patience"]),
            ModelCheckpoint(None, monitor="at"),
        ]
    options = {"max_epochs": 3, "enable_progress_bar": False} | config.get("trainer", {})
    trainer = lightning.Trainer(
        callbacks=callbacks,
        enable_checkpointing=bool(callbacks),
        logger=bool(callbacks) and lightning.pytorch.loggers.CSVLogger(config["name"]),
        enable_model_summary=False,
        # Lightning would start MPI to look for a cluster, and the driver could then not fork.
        plugins=LightningEnvironment(),
        **options,
    )
    model = Net(config)
    fit(trainer, model)
    interruptions.keep_weights(config, model)
    if callbacks:
        note(f"{config['name']}.best", Path(trainer.checkpoint_callback.best_model_path).name)


def check_each_validation_is_a_step():
    config = {"trainer": {"val_check_interval": 2, "max_epochs": 2}}
    whole = run(train, config)
    assert column(whole, "at") == [2, 4, 6, 8, 10, 12]
    assert column(whole, "epoch") == [0, 0, 0, 1, 1, 1]
    assert whole._record.max_steps == 6
    train(config | {"name": "plain"}, lightning.Trainer.fit)
    interruptions.assert_same_weights("plain", whole.config["name"])
    broken = paused(train, config)
    assert attempts(broken) == 6
    assert_same(broken, whole)


def check_counting_in_updates_with_accumulation():
    counting = {"max_epochs": -1, "max_steps": 7, "accumulate_grad_batches": 2}
    validating = {"check_val_every_n_epoch": None, "val_check_interval": 5}
    config = {"generator": True, "trainer": counting | validating}
    whole = run(train, config)
    assert column(whole, "at") == [2, None, 5, None, None]
    assert whole._record.max_steps == 5
    assert_same(paused(train, config, breaks=leaving_at(0, 8)), whole)


def check_callbacks_keep_their_state():
    config = {"patience": 2, "trainer": {"max_epochs": 9}}
    whole = run(train, config)
    assert len(whole.history) == 3
    broken = paused(train, config)
    assert_same(broken, whole)
    assert notes(f"{broken.config['name']}.best") == ["epoch=0-step=6.ckpt"]


def check_real_signals():
    config = {"trainer": {"max_epochs": 4, "enable_progress_bar": True}}
    whole = run(train, config)
    assert [round(rate, 6) for rate in column(whole, "rate")] == [0.01, 0.01, 0.005, 0.0025]
    terminated = run(train, config, {8: "SIGTERM", 11: "SIGTERM"}, backend="local")
    assert attempts(terminated) == 3
    assert_same(terminated, whole)
    killed = run(train, config, {15: "SIGKILL"}, backend="local", checkpoint_every=1e-6)
    assert_same(killed, whole, redoes_batches=True)
    assert len(interruptions.samples(killed)) == 24 + 1


def check_a_stream():
    config = {"stream": 8, "trainer": {"max_epochs": 2}}
    assert_same(run(train, config, leaving_at(1, 6)), run(train, config))


def check_a_copy_inside_an_epoch():
    config = {"trainer": {"val_check_interval": 3, "max_epochs": 1}}
    donor = run(train, config, max_steps=1)
    child = run(train, config | {"lr": 0.02}, start_from=donor.latest_checkpoint)
    assert (column(child, "at"), round(column(child, "rate")[0], 6)) == ([6], 0.02)
    larger_batches = config | {"loader": {"batch_size": 4}}
    child = run(train, larger_batches, start_from=donor.latest_checkpoint)
    assert (column(child, "step"), column(child, "at")) == ([2], [6])


def check_a_run_of_the_first_release_keeps_epochs_as_steps():
    def tune(trials):
        space = {"name": "old", "lr": bw.uniform(0, 1), "trainer": {"val_check_interval": 3}}
        options = {"max_steps": 1, "backend": "inline", "quiet": True, "path": "old"}
        return bw.tune(train, space, minimize="val_loss", trials=trials, **options)

    tune(1)
    query("old", "UPDATE run SET body = json_remove(body, '$.steps_are_epochs')")
    assert [column(trial, "at") for trial in tune(2).trials] == [[3], [6]]


def check_what_is_inexact_says_so():
    config = {"keeps_an_iterator": True, "trainer": {"max_epochs": 1}}
    assert "'model.iterator' could not be saved" in run(train, config, leaving_at(1)).inexact
    config = {"stream": 140, "trainer": {"max_epochs": 1, "val_check_interval": 68}}
    assert "draws its order" in paused(train, config).inexact


def check_all():
    check_each_validation_is_a_step()
    check_counting_in_updates_with_accumulation()
    check_callbacks_keep_their_state()
    check_real_signals()
    check_a_stream()
    check_a_copy_inside_an_epoch()
    check_a_run_of_the_first_release_keeps_epochs_as_steps()
    check_what_is_inexact_says_so()
