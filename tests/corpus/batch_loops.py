"""Training loops whose inner loop is over `bw.batches`, and so can be saved in mid-step."""

import copy
from collections import Counter

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import SGDClassifier
from torch import nn
from tqdm import tqdm

import budwood as bw
from budwood.torch import backward, evaluate

_rng = np.random.default_rng(0)
FEATURES = _rng.normal(size=(48, 5))
LABELS = (FEATURES[:, 0] - FEATURES[:, 1] * FEATURES[:, 2] > 0).astype(np.int64)
X = torch.tensor(FEATURES, dtype=torch.float32)
Y = torch.tensor(LABELS)
TRAIN = (X[:32], Y[:32])
VALID = (X[32:], Y[32:])


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 2))


def running_loss_and_accuracy(config):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    for epoch in bw.steps(3, model=model):
        total_loss, correct, seen = 0.0, 0, 0
        for batch in bw.batches(TRAIN, batch_size=8):
            x, y = batch.data
            logits = model(x)
            loss = F.cross_entropy(logits, y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total_loss += loss.item() * len(x)
            correct += (logits.argmax(1) == y).sum().item()
            seen += len(x)
        bw.report(loss=total_loss / seen, accuracy=correct / seen)


def backward_and_evaluate(config):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)

    def loss_fn(data):
        return F.cross_entropy(model(data[0]), data[1])

    for epoch in bw.steps(3, model=model):
        losses = []
        for batch in bw.batches(TRAIN, batch_size=8):
            losses.append(backward(model, loss_fn, batch).item())
            optimizer.step()
            scheduler.step()
        metrics = evaluate(model, lambda data: {"loss": loss_fn(data)}, VALID)
        bw.report(train_loss=np.mean(losses), **metrics)


def train_epoch(model, optimizer, data):
    model.train()
    total = torch.zeros(())
    batches = bw.batches(data, batch_size=8)
    for batch in batches:
        x, y = batch.data
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        total += loss.detach()
    return total.item() / len(batches)


@torch.no_grad()
def accuracy_of(model, data):
    model.eval()
    correct = 0
    for batch in bw.batches(data, batch_size=4, shuffle=False):
        x, y = batch.data
        correct += (model(x).argmax(1) == y).sum().item()
    return correct / len(data[0])


def total_in_a_helper(config):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    for epoch in bw.steps(3, model=model):
        bw.report(loss=train_epoch(model, optimizer, TRAIN))


def training_and_validation_helpers(config):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    best_accuracy, best_model = -1.0, None
    for epoch in bw.steps(3, model=model):
        train_loss = train_epoch(model, optimizer, TRAIN)
        accuracy = accuracy_of(model, VALID)
        if accuracy > best_accuracy:
            best_accuracy, best_model = accuracy, copy.deepcopy(model)
        bw.report(loss=train_loss, accuracy=accuracy)
    return {"final": F.cross_entropy(best_model(VALID[0]), VALID[1]).item()}


def training_and_validation_inline(config):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    for epoch in bw.steps(3, model=model):
        stats = {}
        for phase, data in (("train", TRAIN), ("val", VALID)):
            model.train(phase == "train")
            running = 0.0
            for batch in bw.batches(data, batch_size=8):
                x, y = batch.data
                with torch.set_grad_enabled(phase == "train"):
                    loss = F.cross_entropy(model(x), y)
                if phase == "train":
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                running += loss.item() * len(x)
            stats[f"{phase}_loss"] = running / len(data[0])
        bw.report(**stats)


class Meter:
    def __init__(self):
        self.values = []

    def add(self, value):
        self.values.append(float(value))

    def mean(self):
        return sum(self.values) / len(self.values)


def meter_under_a_progress_bar(config):
    model = mlp()
    optimizer = torch.optim.RMSprop(model.parameters(), config["lr"])
    for epoch in bw.steps(3, model=model):
        meter = Meter()
        bar = tqdm(bw.batches(TRAIN, batch_size=8), desc=f"epoch {epoch}")
        for batch in bar:
            meter.add(backward(model, lambda d: F.cross_entropy(model(d[0]), d[1]), batch))
            optimizer.step()
            bar.set_postfix(loss=meter.mean())
        bw.report(loss=meter.mean())


def enumerated_batches_with_accumulation(config):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    for epoch in bw.steps(3, model=model):
        running = 0.0
        for i, batch in enumerate(bw.batches(TRAIN, batch_size=8)):
            x, y = batch.data
            loss = F.cross_entropy(model(x), y)
            (loss / 2).backward()
            if i % 2 == 1:
                optimizer.step()
                optimizer.zero_grad()
            running += (loss.item() - running) / (i + 1)
        bw.report(loss=running)


def accumulation_by_a_counter(config):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    micro_step, tokens = 0, 0
    for step in bw.steps(3, model=model):
        step_loss = 0.0
        for batch in bw.batches(TRAIN, batch_size=4, count=4):
            x, y = batch.data
            loss = F.cross_entropy(model(x), y) / 3
            loss.backward()
            step_loss += loss.item()
            tokens += x.numel()
            micro_step += 1
            if micro_step % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
        bw.report(loss=step_loss, tokens=tokens)


def decay_at_the_top_of_the_epoch(config):
    model = mlp()
    lr = config["lr"]
    optimizer = torch.optim.SGD(model.parameters(), lr)
    rates = []
    for epoch in bw.steps(3, model=model):
        lr *= 0.7
        rates.append(lr)
        for group in optimizer.param_groups:
            group["lr"] = lr
        before = nn.utils.parameters_to_vector(model.parameters()).detach()
        loss = train_epoch(model, optimizer, TRAIN)
        after = nn.utils.parameters_to_vector(model.parameters()).detach()
        bw.report(loss=loss, moved=(after - before).norm().item(), rates=sum(rates))


class Learner:
    def __init__(self, lr):
        self.model = mlp()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr)
        self.iteration = 0

    def training_step(self, x, y):
        logits = self.model(x)
        loss = F.cross_entropy(logits, y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.iteration += 1
        return logits.detach()

    def run_epoch(self):
        self.confusion = Counter()
        outputs, targets = [], []
        for batch in bw.batches(TRAIN, batch_size=8):
            x, y = batch.data
            outputs.append(self.training_step(x, y))
            targets.append(y)
            self.confusion.update(zip(y.tolist(), outputs[-1].argmax(1).tolist()))
        return F.cross_entropy(torch.cat(outputs), torch.cat(targets)).item()

    def fit(self, epochs):
        for epoch in bw.steps(epochs, model=self.model):
            loss = self.run_epoch()
            bw.report(loss=loss, true_positives=self.confusion[1, 1], iteration=self.iteration)


def trainer_class_that_collects_outputs(config):
    Learner(config["lr"]).fit(3)


def numpy_minibatches_with_momentum(config):
    w = np.zeros(5)
    bias = 0.0
    velocity = np.zeros_like(w)
    for epoch in bw.steps(3, model=w):
        loss_sum = 0.0
        for batch in bw.batches((FEATURES, LABELS), batch_size=12):
            x, y = batch.data
            p = 1 / (1 + np.exp(-(x @ w + bias)))
            loss_sum -= np.sum(y * np.log(p) + (1 - y) * np.log(1 - p))
            velocity = 0.9 * velocity - config["lr"] * x.T @ (p - y) / len(x)
            w += velocity
            bias -= config["lr"] * np.mean(p - y)
        bw.report(loss=loss_sum / len(FEATURES))


def progressive_validation_in_scikit_learn(config):
    model = SGDClassifier(loss="log_loss", random_state=0)
    is_fitted = False
    for epoch in bw.steps(3, model=model):
        hits, seen = 0, 0
        for batch in bw.batches((FEATURES, LABELS), batch_size=12):
            x, y = batch.data
            if is_fitted:
                hits += (model.predict(x) == y).sum()
                seen += len(y)
            model.partial_fit(x, y, classes=[0, 1])
            is_fitted = True
        bw.report(accuracy=hits / seen, norm=np.linalg.norm(model.coef_))


def folds_over_batches(config):
    epochs = 2
    model = mlp()
    fold_losses = []
    for step in bw.steps(2 * epochs, model=model):
        fold, epoch = divmod(step, epochs)
        if epoch == 0:
            held_out = torch.arange(len(X)) % 2 == fold
            data = (X[~held_out], Y[~held_out])
            model = mlp()
            optimizer = torch.optim.Adam(model.parameters(), config["lr"])
        bw.report(train_loss=train_epoch(model, optimizer, data))
        if epoch == epochs - 1:
            model.eval()
            fold_losses.append(F.cross_entropy(model(X[held_out]), Y[held_out]).item())
    return {"loss": sum(fold_losses) / len(fold_losses)}
