"""Checks that a broken Trainer trial equals an unbroken one. `test_frameworks.py` runs them."""

import signal
from pathlib import Path
from unittest.mock import patch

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
        x = x.to(self.layers[0].weight.dtype)
        return {"loss": (self.layers(x / 12) - labels).square().mean()}


class Watched(transformers.Trainer):
    def training_step(self, model, inputs, *more):
        if len(inputs["x"]) > 2 and self.state.global_step == self.config.get("out_of_memory_at"):
            raise RuntimeError("CUDA out of memory.")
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
    model = Net().bfloat16() if config.get("bfloat16") else Net()
    trainer = Watched(model, arguments, collate_with_noise, data, SAMPLES[:2], callbacks=callbacks)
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
    loading = {"dataloader_num_workers": 2, "dataloader_in_order": False, "num_train_epochs": 1}
    assert "in_order=False" in run(train, {"args": loading}, leaving_at(1)).inexact
    finding = {"auto_find_batch_size": True, "per_device_train_batch_size": 3}
    assert "auto_find" in paused(train, {"args": finding, "out_of_memory_at": 5}).inexact


def check_adafactors_float32_state_is_not_rounded_to_bfloat16():
    config = {"bfloat16": True, "args": {"optim": "adafactor", "learning_rate": 0.3}}
    assert_same(paused(train, config), run(train, config))


def train_vit(config):
    """`save_pretrained` gives the weights of this model other names than they have in memory."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "image_size": 2, "patch_size": 1}
    shape = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=1, **sizes)
    model = transformers.ViTForImageClassification(shape)
    data = [{"pixel_values": torch.rand(3, 2, 2), "labels": index % 2} for index in range(4)]
    options = {"num_train_epochs": 2, "eval_strategy": "epoch", "save_strategy": "no"}
    arguments = transformers.TrainingArguments(config["name"], disable_tqdm=True, **options)
    integration.train(transformers.Trainer(model, arguments, None, data, data))
    interruptions.keep_weights(config, model)


def check_a_model_whose_files_have_other_names_for_its_weights():
    whole = run(train_vit)
    broken = paused(train_vit)
    assert (attempts(broken), broken.inexact) == (2, None)
    interruptions.assert_same_weights(broken.config["name"], whole.config["name"])
    folder = broken.latest_checkpoint.load()["transformers"]
    loaded = transformers.ViTForImageClassification.from_pretrained(folder).state_dict()
    weights = torch.load(f"{whole.config['name']}.weights")
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)
    with patch.object(integration, "_keep_names_of_weights"):  # The first release saved like this.
        assert "weights under other names" in paused(train_vit).inexact


def check_the_trainer_does_not_take_sigterm():
    def train_with_handler(config):
        handler = signal.getsignal(signal.SIGTERM)
        train(config, lambda trainer: train_and_look(trainer, handler))

    def train_and_look(trainer, handler):
        class Look(transformers.TrainerCallback):
            def on_step_end(self, *_, **__):
                assert signal.getsignal(signal.SIGTERM) == handler

        assert signal.getsignal(signal.SIGTERM) != handler
        trainer.add_callback(Look())
        integration.train(trainer)

    options = {"enable_jit_checkpoint": True, "max_steps": 1}
    assert run(train_with_handler, {"args": options}).status == "completed"


def check_the_users_own_checkpoint_brings_its_random_numbers():
    def go_on(trainer):
        integration.train(trainer, resume_from_checkpoint="own/checkpoint-6")

    train({"name": "own", "args": {"save_strategy": "epoch"}}, transformers.Trainer.train)
    job = run(lambda config: train(config, go_on))
    interruptions.assert_same_weights("own", job.config["name"])


def check_all():
    check_evaluations_inside_epochs()
    check_real_signals()
    check_early_stopping_and_the_best_model()
    check_the_users_own_checkpoints_stay()
    check_a_stream_of_several_epochs()
    check_what_is_inexact_says_so()
    check_a_model_whose_files_have_other_names_for_its_weights()
    check_adafactors_float32_state_is_not_rounded_to_bfloat16()
    check_the_trainer_does_not_take_sigterm()
    check_the_users_own_checkpoint_brings_its_random_numbers()
