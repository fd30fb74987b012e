"""PBT and warm starts against random search, on Fashion-MNIST at equal training."""

import tempfile
from statistics import mean, stdev

import torch

import budwood as bw
from benchmarks import small_net
from examples import fashion_data

SEEDS = range(5)
SPACE = small_net.space(bw)
METHODS = {
    "Random search": {"trials": 8},
    "PBT": {"scheduler": bw.PBT()},
    "PBT, synchronous": {"scheduler": bw.PBT(synchronous=True)},
    "PB2": {"scheduler": bw.PBT(explore="pb2")},
    "Warm starts": {"trials": 8, "warm_start": bw.WarmStart()},
}


def train(config, data):
    model, optimizer = small_net.make(config)
    for _ in bw.steps(small_net.STEPS, model=model, optimizer=optimizer):
        bw.report(accuracy=small_net.step(model, optimizer, data))


def measure(options, seed, data, test):
    """The test accuracy of the checkpoint that did best on the validation set, and the steps."""
    defaults = {"searcher": "random", "scheduler": None, "parallel": 2, "ordered": True}
    defaults["max_steps"] = small_net.STEPS
    with tempfile.TemporaryDirectory() as path:
        more = {"args": {"data": data}, "seed": seed, "path": path, "quiet": True}
        run = bw.tune(
            train, SPACE, maximize="accuracy", total_steps=240, **defaults | options | more
        )
        model, _ = small_net.make(run.best.config)
        model.load_state_dict(run.best.checkpoint.load()["model"])
        return 100 * small_net.accuracy(model, test), sum(
            len(trial.history) for trial in run.trials
        )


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
