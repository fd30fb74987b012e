"""Learn who likes what from a CSV of ratings, with a parameter server.

The file needs a column of user ids, one of item ids and one of ratings. By default, one job trains
on the file, which is never read whole, while the job's processes are killed.

With --period, the file also needs a column named "day", of whole numbers. A model is then trained
on the first period, updated with each further period, and exported. Each update is scored on the
period after it, beside a model with no memory cap that is trained from scratch on all days so far.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import torch
from killer import Killer
from sklearn.metrics import roc_auc_score
from torch import nn

import budwood as bw
from budwood.torch import Embedding, backward, evaluate, export


class Factors(nn.Module):
    """Matrix factorisation. The first number of a row is a bias, and the others are factors."""

    def __init__(self, config):
        super().__init__()
        dim = 1 + config["factors"]
        self.users = Embedding(dim, optimizer="adagrad", max_memory=config.get("max_memory"))
        self.items = Embedding(dim, optimizer="adagrad", max_memory=config.get("max_memory"))
        self.mean = nn.Parameter(torch.zeros(()))

    def forward(self, users, items):
        """Return the predicted ratings, and the squared norms of the factors that gave them."""
        user = self.users(users)
        item = self.items(items)
        ratings = self.mean + user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(1)
        return ratings, user[:, 1:].square().sum(1) + item[:, 1:].square().sum(1)


def losses_of(model, config, users, items, ratings):
    """The model predicts how far a rating lies above the lowest rating that is a like."""
    predicted, squared_norms = model(users, items)
    targets = (ratings - config["liked"]).float()
    errors = nn.functional.smooth_l1_loss(predicted, targets, reduction="none")
    return errors + config["decay"] * squared_norms


# One job on the whole file, under kills.


def hold_out(users, items):
    """Pick a tenth of the pairs by a hash, so that they are the same in whichever batch."""
    hashes = (users.long() * 1_000_003 + items.long()) * 2_654_435_761 % 1_000_033
    return hashes % 10 == 0


def train_and_validate(config, data):
    model = Factors(config)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=config["lr"])

    def loss(rows):
        users, items, ratings = rows.values()
        losses = losses_of(model, config, users, items, ratings)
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


def survive_kills(options, config):
    killer = Killer(options.kill_every)
    run = bw.train(
        train_and_validate,
        config,
        maximize="auc",
        score="last",
        workers=2,
        strategy=bw.ParameterServer(mode=options.mode, save_every=50),
        args={"data": bw.records(options.file, columns=options.columns)},
        callbacks=[killer],
        restarts=1000,  # The kills are on purpose, so no number of them should fail the job.
        path=options.path or f"runs/ratings-{options.mode}",
    )
    file = run.path / "model.pt"
    export(run.best.checkpoint, file)
    print(f"AUC {run.best.score:.4f} after {killer.kills} kills; the model is {file}")


# A model that is updated period by period, and then served.

HEADINGS = """\
                      AUC on the next period     Batches trained       Rows of users
Last day   Never updated   Updated   Scratch   Updated   Scratch   Updated   Scratch"""


def train(config, data):
    model = Factors(config)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=config["lr"])
    for _epoch in bw.steps(config["epochs"], model=model, optimizer=optimizer):
        for batch in bw.batches(data, batch_size=512):
            backward(model, lambda rows: losses_of(model, config, *rows).mean(), batch)
            optimizer.step()


def update_each_period(options, config):
    *columns, days = bw.records(options.file, columns=[*options.columns, "day"])[:].values()
    numbers, periods = ((days - days.min()) // options.period).unique(return_inverse=True)
    if len(numbers) < 3:
        sys.exit(f"the file has {len(numbers)} periods, but needs three: give a shorter --period")
    folder = Path(options.path or f"runs/ratings-{options.mode}-{options.period}-days")

    def ratings_where(is_chosen):
        return tuple(column[is_chosen] for column in columns)

    def run_job(name, config, data, **start):
        return bw.train(
            train,
            config,
            args={"data": data},
            workers=2,
            strategy=bw.ParameterServer(mode=options.mode),
            path=folder / name,
            seed=0,
            quiet=True,
            **start,
        ).best

    first = run_job("first", config, ratings_where(periods == 0))
    updated = first
    print(HEADINGS)
    for period in range(1, len(numbers) - 1):
        updated = run_job(
            f"update-{period}",
            config,
            ratings_where(periods == period),
            start_from=updated.checkpoint,
            inherit="weights+optimizer",
        )
        uncapped = config | {"max_memory": None}
        scratch = run_job(f"scratch-{period}", uncapped, ratings_where(periods <= period))
        next_ratings = ratings_where(periods == period + 1)
        print_row(days[periods == period].max(), first, updated, scratch, next_ratings)

    users, items, _ = ratings_where(periods == periods.max())
    export_and_check(updated, folder, users, items)


def predictions_of(job, users, items):
    model = Factors(job.config)
    model.load_state_dict(job.checkpoint.load()["model"])
    predicted, _ = model(users, items)
    return predicted.detach()


def print_row(last_day, first, updated, scratch, next_ratings):
    users, items, ratings = next_ratings
    liked = ratings >= first.config["liked"]
    row = f"{last_day:8}      "
    for job in (first, updated, scratch):
        row += f"{roc_auc_score(liked, predictions_of(job, users, items)):10.4f}"
    for job in (updated, scratch):
        row += f"{job.checkpoint.version:10,}"
    for job in (updated, scratch):
        row += f"{len(job.checkpoint.load()['model']['users.ids']):10,}"
    print(row, flush=True)


SERVER = """
import sys
sys.modules["budwood"] = None  # From here on, importing Budwood fails.
import torch

users, items, expected = torch.load("requests.pt")
predicted, _ = torch.export.load("model.pt2").module()(users, items)
assert predicted.equal(expected)
print(f"A process without Budwood gave the same {len(predicted):,} predictions.")
"""


def export_and_check(job, folder, users, items):
    program = folder / "model.pt2"
    export(job.checkpoint, program, model=Factors(job.config), example=(users, items))
    print(f"The model is {program}.", flush=True)
    torch.save((users, items, predictions_of(job, users, items)), folder / "requests.pt")
    subprocess.run([sys.executable, "-c", SERVER], cwd=folder, check=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--columns", nargs=3, default=["user", "movie", "rating"], metavar="NAME")
parser.add_argument("--liked", type=float, default=8, help="the lowest rating that is a like")
parser.add_argument("--mode", choices=["sync", "async"], default="async")
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--max-memory", metavar="SIZE", help="a cap for each table, such as 1MB")
parser.add_argument("--path", help="the folder to write to; by default one under runs/")
either = parser.add_mutually_exclusive_group()
either.add_argument("--kill-every", type=float, default=1, metavar="SECONDS")
either.add_argument("--period", type=int, metavar="DAYS", help="the days between two updates")
options = parser.parse_args()

config = {"lr": 0.15, "factors": 7, "decay": 0.2, "epochs": options.epochs, "liked": options.liked}
if options.max_memory is not None:
    config["max_memory"] = options.max_memory
if options.period is None:
    survive_kills(options, config)
elif options.period > 0:
    update_each_period(options, config)
else:
    parser.error("--period must be at least 1")
