"""One-shot architecture search: a few trials train shared weights, and many only score a part.

The shared network has three layers, each with three operations to choose from. It is trained with
a random choice for each batch. A trial that scores one choice trains nothing, so it is quick.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import budwood as bw

OPERATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "skip": None}
LAYERS = 3


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {
                    name: nn.Sequential(nn.Linear(64, 64), kind()) if kind else nn.Identity()
                    for name, kind in OPERATIONS.items()
                }
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(64, 10)

    def forward(self, x, architecture):
        for layer, name in zip(self.layers, architecture, strict=True):
            x = layer[name](x)
        return self.head(x)


def trial(config, x, y):
    model = Shared()
    if "architecture" in config:
        for _ in bw.steps(1, model=model):  # It arrives with the shared weights.
            with torch.no_grad():
                logits = model(x[1400:], config["architecture"])
            bw.report(loss=nn.functional.cross_entropy(logits, y[1400:]))
        return
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01 / config["stage"])
    for _ in bw.steps(10, model=model, optimizer=optimizer):
        for batch in torch.randperm(1400).split(32):
            picks = [list(OPERATIONS)[i] for i in torch.randint(len(OPERATIONS), (LAYERS,))]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch], picks), y[batch]).backward()
            optimizer.step()


class OneShot(bw.Searcher):
    """Trains the shared weights in stages, and then scores architectures with them."""

    stages = 2

    def suggest(self, run, count):
        stage = len(run.trials) + 1
        if len(run.donors) < min(stage - 1, self.stages):
            return []  # The weights are still being trained.
        weights = run.donors[-1] if run.donors else "scratch"
        if stage <= self.stages:
            config = {"stage": stage}
            return [bw.Suggestion(config, "trains", start_from=weights, scored=False, keep=True)]
        config = run.untried()
        return [bw.Suggestion(config, "scores", start_from=weights)] if config else []


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--path", default="runs/one-shot")
x, y = load_digits(return_X_y=True)
run = bw.tune(
    trial,
    {"architecture": [bw.choice(list(OPERATIONS)) for _ in range(LAYERS)]},
    minimize="loss",
    searcher=OneShot(),
    scheduler=None,
    args={"x": torch.tensor(x / 16, dtype=torch.float32), "y": torch.tensor(y)},
    path=parser.parse_args().path,
)
print(f"The best architecture is {run.best.config['architecture']}")
