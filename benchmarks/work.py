"""What the trials do. Every tool runs these same functions, in the folder that FOLDER names."""

import functools
import itertools
import os
import random
import threading
import time

FOLDER = os.environ.get("BENCHMARK_FOLDER", ".")
EMPTY_TRIALS = 2000
REPORTING_TRIALS = 40
REPORTS = 100
HISTORY = 5000
"""The number of trials that a run has had when its suggestions are timed."""
FOUR_PARAMETERS = "abcd"
EIGHT_PARAMETERS = "abcdefgh"
FASHION = [
    {"lr": lr, "momentum": momentum}
    for lr, momentum in itertools.product([0.003 * 2**n for n in range(8)], [0, 0.5, 0.8, 0.9])
]
MEMBERS = 8
ROUNDS = 10
STATE_FLOATS = 2_500_000


@functools.cache
def _open_stamps(worker, workers):
    """Open the file of time stamps once all the workers have a trial, and so are surely at work."""
    os.makedirs(f"{FOLDER}/workers/{worker}")
    while len(os.listdir(f"{FOLDER}/workers")) < workers:
        time.sleep(0.001)
    return os.open(f"{FOLDER}/stamps", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def stamp(workers=2):
    """Note the time. Rates come from these stamps, and so leave out each tool's start-up."""
    os.write(_open_stamps(threading.get_native_id(), workers), b"%f\n" % time.monotonic())
    return 0.0


def noisy_curve(number):
    """Yield the losses of one learning curve, each after a stamp. Every tool gets the same curves.

    The curves differ in their floors and in their speeds, so they cross, and each loss has noise.
    """
    rng = random.Random(number)
    floor = rng.uniform(0.2, 0.6)
    speed = rng.uniform(0.3, 0.8)
    for step in range(1, REPORTS + 1):
        stamp()
        yield floor + step**-speed + rng.gauss(0, 0.03)


def hold():
    """Stay in the trial while its tool's memory is measured."""
    stamp()
    while not os.path.exists(f"{FOLDER}/measured"):
        time.sleep(0.05)
    return 0.0


def nap():
    stamp()
    time.sleep(0.2)
    return 0.0


def join_ray():
    import ray

    ray.init(log_to_driver=False, runtime_env={"env_vars": {"BENCHMARK_FOLDER": FOLDER}})


def bowl(values):
    return sum((value - 0.3) ** 2 for value in values)


def fashion_data():
    from examples import fashion_data

    return fashion_data.load(os.environ["BENCHMARK_FASHION"])


@functools.lru_cache(maxsize=1)
def order_of_epoch(epoch, samples):
    import torch

    return torch.randperm(samples, generator=torch.Generator().manual_seed(epoch))


def fashion_model():
    from torch import nn

    layers = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    return nn.Sequential(*layers)


def fashion(config, data):
    """Train a 784-512-256-10 network for one epoch in batches of 256, and return its accuracy."""
    import torch
    from torch import nn

    (images, labels), (valid_images, valid_labels) = data
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = fashion_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])
    for batch in torch.randperm(len(labels)).split(256):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    with torch.no_grad():
        accuracy = (model(valid_images).argmax(1) == valid_labels).double().mean().item()
    return note_accuracy(accuracy)


def note_accuracy(value):
    with open(f"{FOLDER}/accuracies", "a") as file:
        print(time.monotonic(), value, file=file)
    return value


def population_state():
    """Return a population member's 20 MB of weights."""
    import numpy as np

    return np.ones(STATE_FLOATS)


def population_step(weights, config):
    """Change just one weight, so that the scores differ, and return the loss."""
    weights[0] += config["a"] + random.random()
    return -float(weights[0])
