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
    """Matrix factorisation. The first number of a row is a bias, and the others are factors."""

    def __init__(self, factors):
        super().__init__()
        self.users = Embedding(1 + factors, optimizer="adagrad")
        self.items = Embedding(1 + factors, optimizer="adagrad")
        self.mean = nn.Parameter(torch.zeros(()))

    def forward(self, users, items):
        """Return the predicted ratings, and the squared norms of the factors that gave them."""
        user = self.users(users)
        item = self.items(items)
        ratings = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return ratings, user[:, 1:].square().sum(1) + item[:, 1:].square().sum(1)


def hold_out(users, items):
    """Pick a tenth of the pairs by a hash, so that they are the same in whichever batch."""
    hashes = (users.long() * 1_000_003 + items.long()) * 2_654_435_761 % 1_000_033
    return hashes % 10 == 0


def train(config, data):
    model = Factors(config["factors"])
    optimizer = torch.optim.Adagrad(model.parameters(), lr=config["lr"])

    # The model predicts how far a rating lies above the lowest rating that is a like.
    def loss(rows):
        users, items, ratings = rows.values()
        predicted, squared_norms = model(users, items)
        targets = (ratings - config["liked"]).float()
        errors = nn.functional.smooth_l1_loss(predicted, targets, reduction="none")
        losses = errors + config["decay"] * squared_norms
        is_trained_on = ~hold_out(users, items)
        return losses[is_trained_on].mean(), is_trained_on.sum()

    def outputs(rows):
        users, items, ratings = rows.values()
        predicted, _ = model(users, items)
        return predicted, ratings >= config["liked"], hold_out(users, items)

    def auc(all_outputs):
        predicted, liked, is_held_out = all_outputs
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
    restarts=1000,  # The kills are on purpose, so no number of them should fail the job.
    path=options.path or f"runs/ratings-{options.mode}",
)
export(run.best.checkpoint, run.path / "model.pt")
print(f"AUC {run.best.score:.4f} after {killer.kills} kills; the model is {run.path / 'model.pt'}")
