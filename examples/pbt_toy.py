"""The toy problem of the PBT paper (Jaderberg et al., arXiv:1711.09846), in its four modes.

The score is 1.2 - (a^2 + b^2), but training climbs 1.2 - (h0 a^2 + h1 b^2). One member starts with
h = (1, 0) and the other with (0, 1), so neither gets beyond 0.39 by itself.
"""

import argparse
from pathlib import Path

import numpy as np

import budwood as bw

MODES = {
    # As in the paper, a member takes the other's weights and keeps its own h.
    "PBT": {"copy_values": False},
    "Exploit only": {"explore": False, "copy_values": False},
    "Explore only": {"exploit": False},
    "Neither": {"exploit": False, "explore": False},
}


def train(config):
    theta = np.array([0.9, 0.9])
    h = np.array([config["h0"], config["h1"]])
    for _ in bw.steps(100, theta=theta):
        theta -= 0.05 * 2 * h * theta
        bw.report(score=1.2 - theta @ theta, a=theta[0], b=theta[1])


def evolve(mode, folder, seed=0):
    return bw.tune(
        train,
        {"h0": bw.uniform(0, 1), "h1": bw.uniform(0, 1)},
        maximize="score",
        first=[{"h0": 1, "h1": 0}, {"h0": 0, "h1": 1}],
        scheduler=bw.PBT(population=2, interval=4, synchronous=True, **MODES[mode]),
        path=Path(folder, mode.lower().replace(" ", "-")),
        parallel=2,
        seed=seed,
        ordered=True,
        quiet=True,
    )


def plot(runs, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 5.4), layout="constrained")
    planes, curves = figure.subplots(2, 4, sharex="row", sharey="row")
    for (mode, run), plane, curve in zip(runs.items(), planes, curves, strict=True):
        grid = np.linspace(0, 1, 50)
        plane.contour(grid, grid, grid**2 + grid[:, None] ** 2, colors="0.88", linewidths=0.7)
        colours = {}
        for trial in run.trials:
            # A trial takes the colour of the member that it replaces.
            colour = colours.get(trial.replaces, f"C{trial.id}")
            colours[trial.id] = colour
            rows = {key: [row[key] for row in trial.history] for key in ("step", "score", "a", "b")}
            plane.plot(rows["a"], rows["b"], ".", color=colour, markersize=4, alpha=0.7)
            curve.plot(rows["step"], rows["score"], color=colour)
        plane.set(title=f"{mode}: {run.best.score:.2f}", xlabel="a", ylabel="b")
        curve.set(xlabel="step", ylabel="score")
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--path", default="runs/pbt-toy")
    parser.add_argument("--plot", metavar="FILE", help="draw the four modes; needs matplotlib")
    options = parser.parse_args()
    runs = {mode: evolve(mode, options.path) for mode in MODES}
    for mode, run in runs.items():
        print(f"{mode}: {run.best.score:.4f}")
    if options.plot:
        plot(runs, options.plot)
