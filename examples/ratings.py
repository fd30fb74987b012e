"""Learn who likes what from a CSV of ratings with a parameter server, while processes are killed.

The file needs a column of user ids, one of item ids and one of ratings. It is never read whole.
"""

import argparse

import torch
from killer import Killer
from sklearn.metrics import roc_auc_score
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward, evaluate, export


class Factors(nn.Module):
    """The first number of a row is a bias, and the others are factors."""

    def __init__(self, factors):
        super().__init__()
        self.users, self.items = (Embedding(1 + factors, optimizer="adagrad") for _ in range(2))
        self.mean = nn.Parameter(torch.zeros(()))

    def forward(self, users, items):
        """The ratings, and the size of the rows that gave them."""
        user, item = self.users(users), self.items(items)
        ratings = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return ratings, user[:, 1:].square().sum(1) + item[:, 1:].square().sum(1)


def train(config, data):
    model = Factors(config["factors"])
    optimizer = torch.optim.Adagrad(model.parameters(), lr=config["lr"])

    def unpack(rows):
        """A hash holds a tenth of the pairs out, whichever batch they come in."""
        users, items, ratings = rows.values()
        is_held_out = (
            users.long() * 1_000_003 + items.long()
        ) * 2_654_435_761 % 1_000_033 % 10 == 0
        return *model(users, items), ratings - config["liked"], is_held_out

    def loss(rows):
        predicted, size, ratings, is_held_out = unpack(rows)
        errors = nn.functional.smooth_l1_loss(predicted, ratings.float(), reduction="none")
        return (errors + config["decay"] * size)[~is_held_out].mean(), (~is_held_out).sum()

    def outputs(rows):
        predicted, _, ratings, is_held_out = unpack(rows)
        return predicted, ratings >= 0, is_held_out

    def auc(everything):
        predicted, liked, is_held_out = everything
        return roc_auc_score(liked[is_held_out], predicted[is_held_out])

    for _epoch in bw.steps(config["epochs"], model=model, optimizer=optimizer):
        for batch in bw.batches(data, batch_size=512):
            backward(model, loss, batch)
            optimizer.step()
        bw.report(auc=evaluate(model, outputs, data, batch_size=4096, combine=auc))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--columns", nargs=3, default=["user", "movie", "rating"], metavar="NAME")
parser.add_argument("--liked", type=float, default=8, help="the lowest rating that is a like")
parser.add_argument("--mode", choices=["sync", "async"], default="async")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--kill-every", type=float, default=1, metavar="SECONDS")
parser.add_argument("--path", help="the run folder; by default runs/ratings-MODE")
options = parser.parse_args()

killer = Killer(options.kill_every)
run = bw.train(
    train,
    {"lr": 0.15, "factors": 7, "decay": 0.2, "epochs": options.epochs, "liked": options.liked},
    maximize="auc",
    score="last",
    workers=2,
    strategy=bw.ParameterServer(mode=options.mode, save_every=50),
    args={"data": bw.records(options.file, columns=options.columns)},
    callbacks=[killer],
    path=options.path or f"runs/ratings-{options.mode}",
)
export(run.best.checkpoint, run.path / "model.pt")
print(f"AUC {run.best.score:.4f} after {killer.kills} kills; the model is {run.path / 'model.pt'}")
