"""Tune a small neural network on scikit-learn's handwritten digits, on every core.

Stop it at any moment, even with kill -9, and run it again: it continues where it left off.
"""

import argparse

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import budwood as bw

images, labels = load_digits(return_X_y=True)
train_x, valid_x, train_y, valid_y = train_test_split(
    images / 16, labels, test_size=0.3, random_state=0, stratify=labels
)


def train(config):
    model = MLPClassifier(
        hidden_layer_sizes=config["layers"],
        learning_rate_init=config["lr"],
        alpha=config["l2"],
        batch_size=config["batch_size"],
        **config["optimizer"],
    )
    for _epoch in bw.steps(27, model=model):
        model.partial_fit(train_x, train_y, classes=range(10))
        bw.report(accuracy=model.score(valid_x, valid_y))


space = {
    "lr": bw.loguniform(1e-4, 0.3),
    "l2": bw.loguniform(1e-6, 1),
    "layers": bw.choice([(32,), (128,), (128, 64)]),
    "batch_size": bw.integer(16, 256, log=True),
    "optimizer": bw.choice(
        [{"solver": "adam"}, {"solver": "sgd", "momentum": bw.uniform(0, 0.99)}]
    ),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trials", type=int, default=100)
parser.add_argument("--path", default="runs/digits")
options = parser.parse_args()

run = bw.tune(train, space, maximize="accuracy", trials=options.trials, path=options.path)

best_model = run.best.checkpoint.load()["model"]
accuracy = best_model.score(valid_x, valid_y)
print(f"Reloaded from its checkpoint, the best model scores {accuracy:.6g}.")
