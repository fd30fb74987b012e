"""One-shot architecture search: a few trials train shared weights, and many only score a part.

The shared network has three layers, each with three operations to choose from. It is trained with
a random choice for each batch. A trial that scores one choice trains nothing, so it is quick.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn

import budwood as bw

OPERATIONS = ["relu", "tanh", "skip"]
LAYERS = 3
TRAINING_IMAGES = 1400


def make_layer():
    return nn.ModuleDict(
        {
            "relu": nn.Sequential(nn.Linear(64, 64), nn.ReLU()),
            "tanh": nn.Sequential(nn.Linear(64, 64), nn.Tanh()),
            "skip": nn.Identity(),
        }
    )


class SharedNetwork(nn.Module):
    """Holds every operation of every layer. An architecture names one operation for each layer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(make_layer() for _ in range(LAYERS))
        self.head = nn.Linear(64, 10)

    def forward(self, features, architecture):
        for layer, operation in zip(self.layers, architecture, strict=True):
            features = layer[operation](features)
        return self.head(features)


def train_shared_weights(stage, images, labels):
    model = SharedNetwork()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01 / stage)
    for _ in bw.steps(10, model=model, optimizer=optimizer):
        for batch in torch.randperm(len(labels)).split(32):
            picks = torch.randint(len(OPERATIONS), (LAYERS,))
            architecture = [OPERATIONS[index] for index in picks]
            optimizer.zero_grad()
            logits = model(images[batch], architecture)
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()


def score_architecture(architecture, images, labels):
    model = SharedNetwork()
    for _ in bw.steps(1, model=model):  # This loads the shared weights into the model.
        with torch.no_grad():
            logits = model(images, architecture)
        bw.report(loss=nn.functional.cross_entropy(logits, labels))


def trial(config, images, labels):
    cut = TRAINING_IMAGES
    if "architecture" in config:
        score_architecture(config["architecture"], images[cut:], labels[cut:])
    else:
        train_shared_weights(config["stage"], images[:cut], labels[:cut])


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
options = parser.parse_args()

images, labels = load_digits(return_X_y=True)
run = bw.tune(
    trial,
    {"architecture": [bw.choice(OPERATIONS) for _ in range(LAYERS)]},
    minimize="loss",
    searcher=OneShot(),
    scheduler=None,
    args={"images": torch.tensor(images / 16, dtype=torch.float32), "labels": torch.tensor(labels)},
    path=options.path,
)
print(f"The best architecture is {run.best.config['architecture']}")
