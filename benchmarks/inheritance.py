"""PBT and warm starts against random search, on Fashion-MNIST at equal training."""

import tempfile
from statistics import mean, stdev

import torch
from torch import nn

import budwood as bw
from examples import fashion_data

SEEDS = range(5)
SAMPLES_A_STEP, BATCH = 12_800, 128
SPACE = {
    "lr": bw.loguniform(1e-3, 1),
    "momentum": bw.uniform(0, 0.95),
    "decay": bw.loguniform(1e-6, 1e-2),
    "dropout": bw.uniform(0, 0.6),
}
METHODS = {
    "Random search": {"trials": 8},
    "PBT": {"scheduler": bw.PBT()},
    "PBT, synchronous": {"scheduler": bw.PBT(synchronous=True)},
    "PB2": {"scheduler": bw.PBT(explore="pb2")},
    "Warm starts": {"trials": 8, "warm_start": bw.WarmStart()},
}


def make_model(config):
    layers = nn.Linear(784, 128), nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(128, 10)
    return nn.Sequential(*layers)


@torch.no_grad()
def accuracy(model, data):
    return (model.eval()(data[0]).argmax(1) == data[1]).double().mean().item()


def train(config, data):
    (x, y), valid = data
    model = make_model(config)
    optimizer = torch.optim.SGD(
        model.parameters(), config["lr"], config["momentum"], weight_decay=config["decay"]
    )
    for _ in bw.steps(30, model=model, optimizer=optimizer):
        model.train()
        for batch in torch.randperm(len(y))[:SAMPLES_A_STEP].split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
        bw.report(accuracy=accuracy(model, valid))


def measure(options, seed, data, test):
    """The test accuracy of the checkpoint that did best on the validation set, and the steps."""
    defaults = {"searcher": "random", "scheduler": None, "parallel": 2, "ordered": True}
    defaults["max_steps"] = 30
    with tempfile.TemporaryDirectory() as path:
        more = {"args": {"data": data}, "seed": seed, "path": path, "quiet": True}
        run = bw.tune(
            train, SPACE, maximize="accuracy", total_steps=240, **defaults | options | more
        )
        model = make_model(run.best.config)
        model.load_state_dict(run.best.checkpoint.load()["model"])
        return 100 * accuracy(model, test), sum(len(trial.history) for trial in run.trials)


def main(folder, methods=METHODS, seeds=SEEDS):
    torch.set_num_threads(1)
    data, test = fashion_data.load(folder), fashion_data.read_set("t10k", folder)
    print(f"\nFashion-MNIST test accuracy (%) in 240 steps: mean, deviation, {len(seeds)} seeds")
    for name, options in methods.items():
        scores, steps = zip(*(measure(options, seed, data, test) for seed in seeds), strict=True)
        spread = f"{mean(scores):.2f}  {stdev(scores):.2f}"
        each = " ".join(f"{score:.2f}" for score in scores)
        print(
            f"  {name:36}{spread}  ({each})  {mean(steps):.0f} steps",
            flush=True,
        )
