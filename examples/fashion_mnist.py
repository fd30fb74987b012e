"""Tune a torch model on Fashion-MNIST with ASHA, then reload the best checkpoint."""

import argparse

import fashion_data
import torch
from torch import nn

import budwood as bw


def make_model(config):
    return nn.Sequential(
        nn.Linear(28 * 28, config["width"]),
        nn.ReLU(),
        nn.Dropout(config["dropout"]),
        nn.Linear(config["width"], 10),
    )


@torch.no_grad()
def accuracy(model, data):
    images, labels = data
    model.eval()
    return (model(images).argmax(1) == labels).double().mean().item()


def train(config, train_data, valid_data):
    images, labels = train_data
    model = make_model(config)
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=config["momentum"])
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)

    for _epoch in bw.steps(9, model=model, optimizer=optimizer, schedule=schedule):
        model.train()
        for batch in torch.randperm(len(labels)).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()
        bw.report(accuracy=accuracy(model, valid_data))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=fashion_data.DEBIAN_FOLDER)
parser.add_argument("--trials", type=int, default=24)
parser.add_argument("--path", default="runs/fashion-mnist")
options = parser.parse_args()
train_data, valid_data = fashion_data.load(options.data)

run = bw.tune(
    train,
    {
        "lr": bw.loguniform(1e-3, 1),
        "momentum": bw.uniform(0, 0.95),
        "width": bw.choice([64, 128, 256]),
        "dropout": bw.uniform(0, 0.5, step=0.1),
    },
    maximize="accuracy",
    trials=options.trials,
    scheduler=bw.ASHA(reduction=3),
    args={"train_data": train_data, "valid_data": valid_data},
    path=options.path,
)

model = make_model(run.best.config)
model.load_state_dict(run.best.checkpoint.load()["model"])
torch.set_num_threads(1)  # The trial had one thread, and the number changes the rounding.
print(f"Reported accuracy {run.best.score}, reloaded {accuracy(model, valid_data)}")
