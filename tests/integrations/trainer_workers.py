"""Checks that the Trainer on several workers trains like one process. See `test_frameworks.py`."""

from pathlib import Path

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

import budwood as bw
from budwood.integrations import transformers as integration
from tests.helpers import PauseEveryStep
from tests.integrations import groups
from tests.integrations.groups import alone, assert_like, run
from tests.integrations.interruptions import attempts

_generator = torch.Generator().manual_seed(0)
TEXTS = [
    {"input_ids": torch.randint(1, 9, (2 + index % 5,), generator=_generator)}
    for index in range(43)
]
"""The texts differ in length, and the last batch of an epoch has one text."""


class Stream(IterableDataset):
    def __iter__(self):
        return iter(TEXTS)


def pad(samples):
    ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": ids, "labels": torch.where(ids > 0, ids % 3, -100)}


class MeanOverTokens(torch.nn.Module):
    """It takes the mean over the tokens of its own batch. The padding changes its result."""

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Embedding(9, 4), torch.nn.Tanh(), torch.nn.Linear(4, 3)
        ).double()

    def forward(self, input_ids, labels):
        logits = self.layers(input_ids)
        logits = logits - logits.mean(1, keepdim=True) / 2
        return {"loss": cross_entropy(logits.flatten(0, 1), labels.flatten())}


class SumOverTokens(MeanOverTokens):
    """It divides by the tokens of the whole update, as a causal language model does."""

    def forward(self, input_ids, labels, **more):
        logits = self.layers(input_ids).flatten(0, 1)
        total = cross_entropy(logits, labels.flatten(), reduction="sum")
        return {"loss": total / more["num_items_in_batch"]}


class Watched(transformers.Trainer):
    def compute_loss(self, model, inputs, **more):
        if model.training:
            groups.in_batch(self.config, self.state.global_step * 2 + len(inputs["labels"]) % 2)
        return super().compute_loss(model, inputs, **more)

    def evaluate(self, *given, **named):
        self.log({"rate": self.optimizer.param_groups[0]["initial_lr"]})
        return super().evaluate(*given, **named)


def train(config, train=integration.train):
    options = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 6,
        "per_device_eval_batch_size": 64,
        "gradient_accumulation_steps": 2,
        "learning_rate": config.get("lr", 0.05),
        "max_grad_norm": 0.3,
        "eval_strategy": "epoch",
        "logging_steps": 2,
        "save_strategy": "no",
        "disable_tqdm": True,
        "include_num_input_tokens_seen": "all",
    }
    arguments = transformers.TrainingArguments(config["name"], **options | config.get("args", {}))
    model = globals()[config.get("model", "SumOverTokens")]()
    data = Stream() if config.get("stream") else TEXTS

    trainer = Watched(model, arguments, pad, data, TEXTS)
    trainer.config = config
    train(trainer)
    groups.keep_weights(config, trainer.model)
    if arguments.load_best_model_at_end:
        trainer.save_model(f"{config['name']}.final")
        assert Path(f"{config['name']}.final/model.safetensors").exists()


def check_any_number_of_workers_and_any_fault():
    """With `use_cpu`, the Trainer takes itself for one rank of several, as it does on GPUs."""
    options = {"eval_strategy": "steps", "eval_steps": 3, "num_train_epochs": 5, "use_cpu": True}
    one_process = alone(train, {"args": options})
    for workers in (1, 2, 3):
        assert_like(run(train, {"args": options}, workers=workers), one_process)
    groups.check_random_kills_joins_and_a_killed_driver(train, one_process, batches=40)


def check_pauses_and_the_best_model():
    best = {"load_best_model_at_end": True, "save_strategy": "epoch", "save_total_limit": 1}
    config = {"model": "MeanOverTokens", "args": best}
    paused = run(train, config, workers=2, scheduler=PauseEveryStep(), minimize="eval_loss")
    assert attempts(paused) == 3
    assert_like(paused, alone(train, config))
    assert len([*Path(paused.config["name"]).glob("*/checkpoint-*")]) == 1


def check_a_stream():
    config = {"stream": True, "args": {"max_steps": 10, "eval_strategy": "steps", "eval_steps": 5}}
    job = run(train, config | {"kills": {"2": 0, "3": 0}, "wants": 2}, workers=(1, 2))
    assert_like(job, alone(train, config))
    assert attempts(job) == 1
    assert groups.joins(job) > 0


def check_what_cannot_be_shared_is_refused():
    with pytest.raises(bw.RunFailed, match="leave auto_find_batch_size out"):
        run(train, {"args": {"auto_find_batch_size": True}}, workers=2)


def check_all():
    check_any_number_of_workers_and_any_fault()
    check_pauses_and_the_best_model()
    check_a_stream()
    check_what_cannot_be_shared_is_refused()
    groups.check_a_population(train, "eval_loss")
