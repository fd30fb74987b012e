"""A trial that starts from another's checkpoint inherits found state, and its settings win."""

import random

import numpy as np
import pytest
import torch

import budwood as bw
from tests.helpers import column


@pytest.fixture
def copied(train):
    """Trains two steps under one configuration, and returns a job that goes on under another."""

    def call(fn, old, new):
        donor = train(fn, old, max_steps=2, backend="inline")
        return train(fn, new, start_from=donor.checkpoint, backend="inline")

    return call


def test_numbers_that_began_as_settings_keep_their_progress(copied):
    def fn(config):
        rate = config["rate"]
        half_rate = config["rate"] / 2
        patience = config["patience"]
        seen = 0
        for step in bw.steps(3, state={}):
            rate /= 2
            half_rate /= 2
            patience -= 1
            seen += 1
            if step == 0:
                late_rate = config["rate"]
            bw.report(rate=rate, half=half_rate, patience=patience, seen=seen, late=late_rate)

    last = copied(fn, {"rate": 0.5, "patience": 5}, {"rate": 4.0, "patience": 9}).history[-1]
    values = [last[name] for name in ("rate", "half", "patience", "seen", "late")]
    assert values == [0.5, 0.25, 6, 3, 4.0]


def test_a_found_optimizer_keeps_its_moments_and_takes_the_new_rate_and_schedule(copied):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.AdamW(
            model.parameters(), config["lr"], weight_decay=config["decay"]
        )
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in bw.steps(4, model=model):
            model(torch.ones(1)).backward()
            optimizer.step()
            group = optimizer.param_groups[0]
            updates = optimizer.state[model.bias]["step"]
            bw.report(lr=group["lr"], decay=group["weight_decay"], updates=updates)
            schedule.step()

    job = copied(fn, {"lr": 0.1, "decay": 0.1}, {"lr": 0.4, "decay": 0.3})
    assert column(job, "lr") == pytest.approx([0.1, 0.05])
    assert (column(job, "decay"), column(job, "updates")) == ([0.3, 0.3], [3, 4])


@pytest.mark.parametrize("way", ["replaced", "first made", "added group"])
def test_the_new_rate_reaches_what_the_donors_loop_has_made(copied, way):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        optimizer = None if way == "first made" else torch.optim.Adam([model.bias], config["lr"])
        for step in bw.steps(3, model=model):
            if step == 0 and way == "added group":
                optimizer.add_param_group({"params": [model.weight], "lr": config["lr"]})
            elif step == 0:
                optimizer = torch.optim.SGD(model.parameters(), config["lr"])
            bw.report(lr=optimizer.param_groups[-1]["lr"])

    assert column(copied(fn, {"lr": 0.1}, {"lr": 0.4}), "lr") == pytest.approx([0.4])


def test_a_copy_with_another_class_of_optimizer_keeps_its_own(copied):
    def fn(config):
        model = torch.nn.Linear(1, 1)
        optimizer = getattr(torch.optim, config["optimizer"])(model.parameters(), 0.1)
        seen = 0
        for _ in bw.steps(3, model=model):
            model(torch.ones(1)).backward()
            optimizer.step()
            seen += 1
            bw.report(optimizer=type(optimizer).__name__, seen=seen)

    last = copied(fn, {"optimizer": "Adam"}, {"optimizer": "RMSprop"}).history[-1]
    assert (last["optimizer"], last["seen"]) == ("RMSprop", 3)


def test_a_copy_in_a_population_inherits_found_state_but_no_private_state(tune):
    def fn(config):
        own = []
        seen = 0
        for step in bw.steps(6, state={}, own=bw.private(own)):
            own.append(step)
            seen += 1
            bw.report(loss=config["x"], seen=seen, own=len(own))

    run = tune(fn, {"x": bw.uniform(0, 1)}, scheduler=bw.PBT(population=4, interval=2))
    copies = [trial for trial in run.trials if trial.parent is not None and trial.history]
    assert copies
    for trial in copies:
        assert column(trial, "seen") == column(trial, "step")
        assert column(trial, "own")[0] == 1


def test_a_number_that_is_computed_from_a_setting_keeps_its_progress_too(copied):
    def fn(config):
        rate = 10.0 ** config["exponent"]
        keep = np.float32(1 - config["drop"])
        for _ in bw.steps(3, state={}):
            rate /= 2
            keep /= 2
            config["drop"] /= 2
            bw.report(rate=rate, keep=keep, drop=config["drop"])

    last = copied(fn, {"exponent": 1, "drop": 0.5}, {"exponent": 2, "drop": 0.25}).history[-1]
    assert [last["rate"], last["keep"], last["drop"]] == pytest.approx([12.5, 0.75 / 8, 0.25 / 8])


def test_data_that_the_copy_builds_differently_stays_its_own(copied, capsys):
    def fn(config):
        starts = list(range(0, 64, config["size"]))
        scratch = np.zeros(config["size"])
        pairs = [[index] for index in range(config["size"])]
        seen = 0
        for _ in bw.steps(3, state={}):
            random.shuffle(starts)
            random.shuffle(pairs)
            scratch += 1
            seen += 1
            bw.report(starts=len(starts), scratch=scratch.sum(), pairs=len(pairs), seen=seen)

    last = copied(fn, {"size": 16}, {"size": 4}).history[-1]
    assert [last[name] for name in ("starts", "scratch", "pairs", "seen")] == [16, 4, 4, 3]
    assert "starts is not inherited" in capsys.readouterr().err


def test_a_variable_that_keeps_the_donors_setting_is_pointed_out(copied, capsys):
    def fn(config):
        weight = 0
        total = 0
        for step in bw.steps(3, state={}):
            if step == 1:
                weight = config["weight"] / 10
            total += config["weight"]
            bw.report(weight=weight, total=total)

    copied(fn, {"weight": 0.5}, {"weight": 0.25})
    warnings = capsys.readouterr().err
    assert "weight was computed from the configuration" in warnings
    assert "total" not in warnings


def test_a_new_rank_keeps_its_own_shard_and_the_trial_is_marked(train):
    def fn(config):
        shard = list(range(bw.context().world_rank, 20, 2))
        for _ in bw.steps(3, state={}):
            random.shuffle(shard)
            bw.report(parity=shard[0] % 2)
            bw.barrier()

    train(fn, path="run", workers=1, max_steps=2)
    job = train(fn, path="run", workers=2, max_steps=3)
    assert job.history_of(1)[-1]["parity"] == 1
    assert "shard differs from rank to rank" in job.inexact
