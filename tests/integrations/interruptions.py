"""Ways to break a framework's trial off, and the check that its numbers stay the same."""

import os
import signal
import uuid

import torch

import budwood as bw
from budwood.trial import calls
from tests.helpers import VARYING, PauseEveryStep, first_time, note, notes

TIMED = ("runtime", "per_second", "preparation_time")


def saw_batch(config, number, samples):
    """A trial calls this in each training batch. `number` counts the batches of all epochs."""
    note(f"{config['name']}.samples", samples)
    how = config.get("breaks", {}).get(str(number))
    if how is None or not first_time(f"{config['name']}.broke-{number}"):
        return
    if how == "leave":  # This is all that a worker's handler of SIGTERM does.
        calls.current().parts.exit_state.note_sigterm()
    else:
        os.kill(os.getpid(), getattr(signal, how))


def keep_weights(config, model):
    torch.save(model.state_dict(), f"{config['name']}.weights")


def run(function, config=(), breaks=(), **options):
    """`breaks` says for some batches how the trial is to be broken off in them."""
    breaks = {str(number): how for number, how in dict(breaks).items()}
    config = dict(config) | {"name": uuid.uuid4().hex, "breaks": breaks}
    options = {"backend": "inline", "seed": 0, "quiet": True} | options
    return bw.train(function, config, **options).best


def paused(function, config=(), **options):
    return run(function, config, scheduler=PauseEveryStep(), maximize="epoch", **options)


def leaving_at(*numbers):
    return dict.fromkeys(numbers, "leave")


def attempts(trial):
    return len(trial._record.attempts)


def samples(trial):
    return notes(f"{trial.config['name']}.samples")


def metrics(trial):
    def is_repeatable(name):
        return name not in VARYING and not name.endswith(TIMED)

    return [
        {name: value for name, value in entry.items() if is_repeatable(name)}
        for entry in trial.history
    ]


def assert_same_weights(name, other_name):
    first, second = (torch.load(f"{each}.weights") for each in (name, other_name))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-12)


def assert_same(broken, whole, *, redoes_batches=False):
    assert attempts(broken) > 1
    assert (broken.status, broken.inexact) == ("completed", None), broken.inexact
    assert metrics(broken) == metrics(whole), (metrics(broken), metrics(whole))
    assert redoes_batches or samples(broken) == samples(whole), (samples(broken), samples(whole))
    assert_same_weights(broken.config["name"], whole.config["name"])
