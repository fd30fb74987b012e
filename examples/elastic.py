"""Train on Fashion-MNIST with an elastic set of workers, while one is killed every few seconds."""

import argparse

import fashion_data
import torch
from killer import Killer
from torch import nn

import budwood as bw
from budwood.torch import backward, evaluate


def train(config, train_data, valid_data):
    model = nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    batches = bw.batches(train_data, batch_size=256)
    updates = config["epochs"] * len(batches)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)

    def loss(data):
        images, labels = data
        return nn.functional.cross_entropy(model(images), labels)

    def score(data):
        images, labels = data
        return {"accuracy": (model(images).argmax(1) == labels).double().mean()}

    for _epoch in bw.steps(config["epochs"], model=model, optimizer=optimizer, schedule=schedule):
        for batch in batches:
            backward(model, loss, batch)
            optimizer.step()
            schedule.step()
        bw.report(**evaluate(model, score, valid_data))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", default=fashion_data.DEBIAN_FOLDER)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--kill-every", type=float, default=3, metavar="SECONDS")
parser.add_argument("--path", default="runs/elastic")
options = parser.parse_args()
train_data, valid_data = fashion_data.load(options.data)

killer = Killer(options.kill_every)
job = bw.train(
    train,
    {"lr": 0.1, "epochs": options.epochs},
    maximize="accuracy",
    workers=(1, 4),
    args={"train_data": train_data, "valid_data": valid_data},
    callbacks=[killer],
    restarts=1000,  # The kills are on purpose, so no number of them should fail the job.
    path=options.path,
).best
print(f"Accuracy {job.history[-1]['accuracy']:.4f} after {killer.kills} kills")
