"""Checks that a broken Trainer trial equals an unbroken one. `test_frameworks.py` runs them."""

from pathlib import Path

import torch
import transformers
from torch.utils.data import IterableDataset

from budwood.integrations import transformers as integration
from tests.helpers import column
from tests.integrations import interruptions
from tests.integrations.interruptions import assert_same, attempts, leaving_at, paused, run

SAMPLES = [{"x": float(index)} for index in range(12)]


class Stream(IterableDataset):
    def __iter__(self):
        for index in torch.randperm(8):
            yield SAMPLES[index]


def collate_with_noise(samples):
    """This draws random numbers, as the collator of a masked language model does."""
    x = torch.tensor([[sample["x"], torch.rand(()).item()] for sample in samples]).double()
    return {"x": x, "labels": x[:, :1] % 2}


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(2, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        ).double()

    def forward(self, x, labels):
        return {"loss": (self.layers(x / 12) - labels).square().mean()}


class Watched(transformers.Trainer):
    def training_step(self, model, inputs, *more):
        interruptions.saw_batch(self.config, self.state.global_step, inputs["x"].tolist())
        return super().training_step(model, inputs, *more)


class Counting(transformers.TrainerCallback):
    def __init__(self, trainer):
        self.trainer = trainer
        self.updates = 0

    def on_step_end(self, *_, **__):
        self.updates += 1

    def on_evaluate(self, *_, metrics, **__):
        metrics["updates"] = self.updates


def train(config, train=integration.train):
    torch.manual_seed(0)
    options = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "eval_strategy": "epoch",
        "logging_steps": 3,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(config["name"], **options | config.get("args", {}))
    callbacks = []
    if "patience" in config:
        callbacks = [transformers.EarlyStoppingCallback(config["patience"], 1e9)]
    data = Stream() if config.get("stream") else SAMPLES
    trainer = Watched(Net(), arguments, collate_with_noise, data, SAMPLES[:2], callbacks=callbacks)
    trainer.config = config
    trainer.add_callback(Counting(trainer))
    train(trainer)
    interruptions.keep_weights(config, trainer.model)


def check_evaluations_inside_epochs():
    config = {"args": {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}}
    whole = run(train, config)
    train(config | {"name": "plain"}, transformers.Trainer.train)
    interruptions.assert_same_weights("plain", whole.config["name"])
    broken = paused(train, config)
    assert attempts(broken) == 6
    assert_same(broken, whole)


def check_real_signals():
    config = {"args": {"gradient_accumulation_steps": 2, "num_train_epochs": 3}}
    whole = run(train, config)
    terminated = run(train, config, {0: "SIGTERM", 4: "SIGTERM"}, backend="local")
    assert attempts(terminated) == 3
    assert_same(terminated, whole)
    killed = run(train, config, {5: "SIGKILL"}, backend="local", checkpoint_every=1e-6)
    assert_same(killed, whole, redoes_batches=True)
    assert len(interruptions.samples(killed)) == 18 + 1


def check_early_stopping_and_the_best_model():
    best = {"load_best_model_at_end": True, "save_strategy": "epoch", "save_total_limit": 1}
    config = {"patience": 2, "args": best | {"num_train_epochs": 9}}
    whole = run(train, config)
    assert len(whole.history) == 3
    assert_same(paused(train, config), whole)


def check_the_users_own_checkpoints_stay():
    saving = {"save_strategy": "steps", "save_steps": 5, "save_total_limit": 2}
    name = run(train, {"args": saving}).config["name"]
    assert {path.name for path in Path(name).glob("*/*")} == {"checkpoint-10", "checkpoint-12"}


def check_a_stream_of_several_epochs():
    config = {"stream": True, "args": {"max_steps": 10, "eval_strategy": "steps", "eval_steps": 4}}
    whole = run(train, config)
    assert column(whole, "step") == [1, 2, 3]
    assert_same(paused(train, config, breaks=leaving_at(5)), whole)


def check_what_is_inexact_says_so():
    config = {"args": {"eval_strategy": "steps", "eval_steps": 8, "ignore_data_skip": True}}
    assert "ignore_data_skip" in paused(train, config).inexact


def check_all():
    check_evaluations_inside_epochs()
    check_real_signals()
    check_early_stopping_and_the_best_model()
    check_the_users_own_checkpoints_stay()
    check_a_stream_of_several_epochs()
    check_what_is_inexact_says_so()
