"""Training loops in torch over a `DataLoader` or whole tensors, as people write them."""

import copy
import csv
import logging
import math
import random
import time
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, random_split
from tqdm import tqdm

import budwood as bw

_generator = torch.Generator().manual_seed(0)
X = torch.randn(48, 6, generator=_generator)
Y = (X[:, 0] + X[:, 1] * X[:, 2] > 0).long()
X_VAL = torch.randn(24, 6, generator=_generator)
Y_VAL = (X_VAL[:, 0] + X_VAL[:, 1] * X_VAL[:, 2] > 0).long()

logger = logging.getLogger(__name__)


class Net(nn.Module):
    def __init__(self, hidden=8, dropout=0.1):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, hidden), nn.BatchNorm1d(hidden), nn.ReLU())
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, 2)

    def forward(self, x):
        return self.head(self.dropout(self.backbone(x)))


class AverageMeter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.sum = 0.0
        self.count = 0

    def update(self, value, n=1):
        self.sum += value * n
        self.count += n

    @property
    def avg(self):
        return self.sum / self.count


def make_loader(**kwargs):
    return DataLoader(TensorDataset(X, Y), batch_size=16, shuffle=True, **kwargs)


def train_one_epoch(model, loader, optimizer):
    model.train()
    losses = AverageMeter()
    for x, y in loader:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        losses.update(loss.item(), len(x))
    return losses.avg


@torch.no_grad()
def validate(model):
    model.eval()
    return F.cross_entropy(model(X_VAL), Y_VAL).item()


def adamw_with_cosine_schedule(config):
    device = torch.device("cpu")
    model = Net().to(device)
    criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config["lr"], weight_decay=0.01)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, T_max=4)
    loader = make_loader()
    for epoch in bw.steps(4, model=model):
        start = time.time()
        model.train()
        running_loss = 0.0
        for i, (inputs, labels) in enumerate(loader):
            inputs, labels = inputs.to(device), labels.to(device)
            optimizer.zero_grad()
            outputs = model(inputs)
            loss = criterion(outputs, labels)
            loss.backward()
            optimizer.step()
            running_loss += loss.item()
        scheduler.step()
        print(f"epoch {epoch} took {time.time() - start:.1f} s")
        bw.report(train_loss=running_loss / (i + 1), loss=validate(model))


def one_cycle_with_grad_scaler(config):
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.SGD(model.parameters(), lr=config["lr"], momentum=0.9)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, epochs=4, steps_per_epoch=len(loader))
    scaler = torch.amp.GradScaler("cpu", growth_interval=4)
    for epoch in bw.steps(4, model=model):
        model.train()
        for x, y in loader:
            optimizer.zero_grad(set_to_none=True)
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
        bw.report(loss=validate(model), scale=scaler.get_scale(), lr=scheduler.get_last_lr()[0])


def warmup_then_decay_on_plateau(config):
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.RMSprop(model.parameters(), lr=config["lr"])
    warmup_epochs = 2
    warmup = lr_scheduler.LambdaLR(optimizer, lambda e: min(1.0, (e + 1) / warmup_epochs))
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
    for epoch in bw.steps(5, model=model):
        train_one_epoch(model, loader, optimizer)
        val_loss = validate(model)
        if epoch < warmup_epochs:
            warmup.step()
        else:
            plateau.step(val_loss)
        bw.report(loss=val_loss, lr=optimizer.param_groups[0]["lr"])


def ema_by_hand(config):
    model = Net()
    ema = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    loader = make_loader()
    updates = 0
    for epoch in bw.steps(4, model=model):
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            updates += 1
            decay = min(0.99, (1 + updates) / (10 + updates))
            for shadow, param in zip(ema.parameters(), model.parameters()):
                shadow.data.mul_(decay).add_(param.data, alpha=1 - decay)
        bw.report(loss=validate(ema))


def stochastic_weight_averaging(config):
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    scheduler = lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.5), lr_scheduler.ExponentialLR(optimizer, 0.8)],
        milestones=[1],
    )
    swa_model = swa_utils.AveragedModel(model)
    swa_scheduler = swa_utils.SWALR(optimizer, swa_lr=0.01, anneal_epochs=2)
    for epoch in bw.steps(5, model=model):
        loss = train_one_epoch(model, loader, optimizer)
        if epoch >= 2:
            swa_model.update_parameters(model)
            swa_scheduler.step()
        else:
            scheduler.step()
        bw.report(loss=loss)
    swa_utils.update_bn(loader, swa_model)
    return {"swa_loss": validate(swa_model)}


def accumulation_across_steps(config):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    accumulate = 2
    for step in bw.steps(5, model=model):
        ix = torch.randint(len(X), (8,))
        loss = F.cross_entropy(model(X[ix]), Y[ix]) / accumulate
        loss.backward()
        if (step + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
        bw.report(loss=loss.item())


def early_stopping_with_the_best_weights(config):
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    best_loss, best_state, bad_epochs = math.inf, None, 0
    for epoch in bw.steps(5, model=model):
        train_one_epoch(model, loader, optimizer)
        val_loss = validate(model)
        bw.report(loss=val_loss)
        if val_loss < best_loss - 0.5:
            best_loss, best_epoch = val_loss, epoch
            best_state = copy.deepcopy(model.state_dict())
            bad_epochs = 0
        else:
            bad_epochs += 1
            if bad_epochs >= 3:
                break
    model.load_state_dict(best_state)
    return {"final_loss": validate(model), "best_epoch": best_epoch, "last_epoch": epoch}


def loader_with_its_own_generator(config):
    g = torch.Generator().manual_seed(42)
    train_set, _ = random_split(TensorDataset(X, Y), [32, 16], generator=g)
    loader = DataLoader(train_set, batch_size=8, shuffle=True, generator=g)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    for epoch in bw.steps(4, model=model):
        bw.report(loss=train_one_epoch(model, loader, optimizer))


class NoisyDataset(torch.utils.data.Dataset):
    def __init__(self, x, y, seed):
        self.x, self.y = x, y
        self.rng = np.random.default_rng(seed)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i] + float(self.rng.normal(0, 0.1)), self.y[i]


def augmentation_and_mixup(config):
    weights = 1.0 / torch.bincount(Y)[Y]
    sampler = WeightedRandomSampler(weights, 32, generator=torch.Generator().manual_seed(1))
    loader = DataLoader(NoisyDataset(X, Y, seed=0), batch_size=16, sampler=sampler)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9, nesterov=True)
    for epoch in bw.steps(3, model=model):
        model.train()
        for x, y in loader:
            lam = np.random.beta(0.4, 0.4) if random.random() < 0.8 else 1.0
            perm = torch.randperm(len(x))
            out = model(lam * x + (1 - lam) * x[perm])
            loss = lam * F.cross_entropy(out, y) + (1 - lam) * F.cross_entropy(out, y[perm])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        bw.report(loss=validate(model))


def gan(config):
    generator = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 6))
    critic = nn.Sequential(nn.utils.spectral_norm(nn.Linear(6, 8)), nn.ReLU(), nn.Linear(8, 1))
    opt_g = torch.optim.Adam(generator.parameters(), config["lr"], betas=(0.5, 0.999))
    opt_d = torch.optim.Adam(critic.parameters(), config["lr"], betas=(0.5, 0.999))
    bce = nn.BCEWithLogitsLoss()
    fixed_noise = torch.randn(4, 3)
    samples = []
    for epoch in bw.steps(4, model=generator):
        for real in X.split(24):
            ones, zeros = torch.ones(len(real), 1), torch.zeros(len(real), 1)
            fake = generator(torch.randn(len(real), 3))
            critic.zero_grad()
            loss_d = bce(critic(real), ones) + bce(critic(fake.detach()), zeros)
            loss_d.backward()
            opt_d.step()
            generator.zero_grad()
            loss_g = bce(critic(fake), ones)
            loss_g.backward()
            opt_g.step()
        samples.append(generator(fixed_noise).detach())
        bw.report(loss=loss_g.item(), loss_d=loss_d.item())
    return {"spread": torch.stack(samples).std().item()}


class LanguageModel(nn.Module):
    def __init__(self, vocab=7, width=6):
        super().__init__()
        self.embed = nn.Embedding(vocab, width)
        self.lstm = nn.LSTM(width, width)
        self.decode = nn.Linear(width, vocab)
        self.decode.weight = self.embed.weight

    def forward(self, tokens, hidden):
        out, hidden = self.lstm(self.embed(tokens), hidden)
        return self.decode(out), hidden


def rnn_with_carried_state(config):
    text = torch.randint(7, (21, 2))
    model = LanguageModel()
    lr, bptt = 1.0, 5
    hidden = (torch.zeros(1, 2, 6), torch.zeros(1, 2, 6))
    for step in bw.steps(4, model=model):
        i = step * bptt
        hidden = tuple(h.detach() for h in hidden)
        model.zero_grad()
        logits, hidden = model(text[i : i + bptt], hidden)
        loss = F.cross_entropy(logits.view(-1, 7), text[i + 1 : i + bptt + 1].reshape(-1))
        loss.backward()
        for p in model.parameters():
            p.data.add_(p.grad, alpha=-lr)
        lr /= 1.5
        bw.report(loss=loss.item(), perplexity=math.exp(loss.item()))


def unfreezing_with_a_new_optimizer(config):
    model = Net()
    loader = make_loader()
    for p in model.backbone.parameters():
        p.requires_grad = False
    optimizer = torch.optim.Adam(model.head.parameters(), config["lr"])
    scheduler = None
    for epoch in bw.steps(5, model=model):
        if epoch == 2:
            for p in model.backbone.parameters():
                p.requires_grad = True
            optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
            scheduler = lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
        train_one_epoch(model, loader, optimizer)
        if scheduler is not None:
            scheduler.step()
        bw.report(loss=validate(model))


def added_parameter_group(config):
    model = Net()
    loader = make_loader()
    model.backbone.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.head.parameters(), config["lr"])
    for epoch in bw.steps(4, model=model):
        if epoch == 1:
            model.backbone.requires_grad_(True)
            optimizer.add_param_group({"params": model.backbone.parameters(), "lr": 0.01})
        train_one_epoch(model, loader, optimizer)
        bw.report(loss=validate(model))


def iterative_pruning(config):
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    for epoch in bw.steps(4, model=model):
        train_one_epoch(model, loader, optimizer)
        if epoch >= 1:
            prune.l1_unstructured(model.head, "weight", amount=0.2)
        bw.report(loss=validate(model), sparsity=(model.head.weight == 0).float().mean().item())
    prune.remove(model.head, "weight")
    return {"final_loss": validate(model)}


def lazy_modules(config):
    model = nn.Sequential(nn.LazyLinear(8), nn.ReLU(), nn.LazyLinear(2))
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    loader = make_loader()
    for epoch in bw.steps(3, model=model):
        train_one_epoch(model, loader, optimizer)
        bw.report(loss=validate(model))


def lbfgs_with_a_closure(config):
    model = nn.Sequential(nn.Linear(6, 4), nn.Tanh(), nn.Linear(4, 2))
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.3, max_iter=2, history_size=4)
    evaluations = 0

    def closure():
        nonlocal evaluations
        evaluations += 1
        optimizer.zero_grad()
        loss = F.cross_entropy(model(X), Y)
        loss.backward()
        return loss

    for step in bw.steps(4, model=model):
        loss = optimizer.step(closure)
        bw.report(loss=loss.item(), evaluations=evaluations)


def loader_iterator_kept_across_steps(config):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    loader = make_loader()
    data_iter = iter(loader)
    for step in bw.steps(5, model=model):
        try:
            x, y = next(data_iter)
        except StopIteration:
            data_iter = iter(loader)
            x, y = next(data_iter)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        bw.report(loss=loss.item())


def forever(loader):
    while True:
        yield from loader


def endless_generator_of_batches(config):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"])
    stream = forever(make_loader())
    for step in bw.steps(4, model=model):
        x, y = next(stream)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        bw.report(loss=loss.item())


def prefetched_batch_as_in_nanogpt(config):
    def get_batch():
        ix = torch.randint(len(X), (16,))
        return X[ix], Y[ix]

    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    x, y = get_batch()
    smoothed = -1.0
    t0 = time.time()
    for it in bw.steps(4, model=model):
        for group in optimizer.param_groups:
            group["lr"] = config["lr"] * 0.5 * (1 + math.cos(math.pi * it / 4))
        loss = F.cross_entropy(model(x), y)
        x, y = get_batch()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        smoothed = loss.item() if smoothed == -1.0 else 0.9 * smoothed + 0.1 * loss.item()
        t1 = time.time()
        print(f"iter {it}: {(t1 - t0) * 1000:.2f} ms")
        t0 = t1
        bw.report(loss=smoothed)


best_loss = math.inf
global_step = 0


def log_step():
    global global_step
    global_step += 1


def counters_in_globals(config):
    global best_loss
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)
    for epoch in bw.steps(4, model=model):
        for x, y in loader:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            log_step()
        loss = validate(model)
        model.train()
        is_best = loss < best_loss
        best_loss = min(loss, best_loss)
        bw.report(loss=loss, best=best_loss, is_best=int(is_best), updates=global_step)


def progress_bars_and_a_log_file(config):
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    history = defaultdict(list)
    with open(bw.context().dir / "log.csv", "a", newline="") as log_file:
        writer = csv.writer(log_file)
        progress = tqdm(bw.steps(4, model=model), desc="epochs")
        for epoch in progress:
            batches = tqdm(loader, leave=False)
            history["train"].append(train_one_epoch(model, batches, optimizer))
            history["val"].append(validate(model))
            progress.set_postfix(loss=history["val"][-1])
            writer.writerow([epoch, history["train"][-1], history["val"][-1]])
            log_file.flush()
            logger.info("epoch %d done", epoch)
            bw.report(loss=history["val"][-1])
    return {"best_epoch": int(np.argmin(history["val"])), "mean": np.mean(history["train"])}


def best_model_in_a_file(config):
    model = Net()
    loader = make_loader()
    optimizer = torch.optim.Adam(model.parameters(), config["lr"])
    path = bw.context().dir / "best.pt"
    best = float("inf")
    for epoch in bw.steps(4, model=model):
        train_one_epoch(model, loader, optimizer)
        loss = validate(model)
        if loss < best:
            best = loss
            torch.save(model.state_dict(), path)
        bw.report(loss=loss)
    model.load_state_dict(torch.load(path))
    return {"test_loss": validate(model), "best": best}


def distillation_with_hooks(config):
    teacher = Net(hidden=12).eval().requires_grad_(False)
    student = Net()
    adapter = nn.Linear(8, 12)
    temperature = nn.Parameter(torch.tensor(2.0))
    features = {}
    teacher.backbone.register_forward_hook(lambda m, i, out: features.update(teacher=out))
    student.backbone.register_forward_hook(lambda m, i, out: features.update(student=out))
    params = [*student.parameters(), *adapter.parameters(), temperature]
    optimizer = torch.optim.Adam(params, config["lr"])
    for epoch in bw.steps(4, model=student):
        soft = F.softmax(teacher(X) / 2, dim=1)
        loss = F.cross_entropy(student(X) / temperature, soft)
        loss = loss + F.mse_loss(adapter(features["student"]), features["teacher"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        bw.report(loss=loss.item(), temperature=temperature.item())


def one_loop_for_all_folds(config):
    n_folds, epochs = 2, 2
    folds = torch.randperm(len(X)).chunk(n_folds)
    out_of_fold = torch.zeros(len(X), 2)
    scores = []
    model = Net()
    for step in bw.steps(n_folds * epochs, model=model):
        fold, epoch = divmod(step, epochs)
        if epoch == 0:
            val_ix = folds[fold]
            train_ix = torch.cat([f for i, f in enumerate(folds) if i != fold])
            loader = DataLoader(TensorDataset(X[train_ix], Y[train_ix]), 8, shuffle=True)
            model = Net()
            optimizer = torch.optim.Adam(model.parameters(), config["lr"])
        bw.report(train_loss=train_one_epoch(model, loader, optimizer))
        if epoch == epochs - 1:
            model.eval()
            out_of_fold[val_ix] = model(X[val_ix]).detach()
            scores.append(F.cross_entropy(out_of_fold[val_ix], Y[val_ix]).item())
    return {"loss": np.mean(scores), "accuracy": (out_of_fold.argmax(1) == Y).float().mean()}


class EarlyStopping:
    def __init__(self, patience, min_delta):
        self.patience, self.min_delta = patience, min_delta
        self.best = None
        self.counter = 0

    def __call__(self, loss):
        if self.best is None or loss < self.best - self.min_delta:
            self.best, self.counter = loss, 0
        else:
            self.counter += 1
        return self.counter >= self.patience


class Trainer:
    def __init__(self, model, lr, callbacks=()):
        self.model = model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr)
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.loader = make_loader()
        self.callbacks = list(callbacks)
        self.logger = logging.getLogger("trainer")
        self.global_step = 0
        self.history = []

    def train_epoch(self):
        self.model.train()
        for x, y in self.loader:
            self.loss = F.cross_entropy(self.model(x), y)
            self.optimizer.zero_grad()
            self.loss.backward()
            self.optimizer.step()
            self.global_step += 1
        self.scheduler.step()

    def fit(self, epochs):
        for self.epoch in bw.steps(epochs, model=self.model):
            self.train_epoch()
            self.history.append(validate(self.model))
            self.logger.info("epoch %d: %.3f", self.epoch, self.history[-1])
            bw.report(loss=self.history[-1], updates=self.global_step)
            if any(callback(self.history[-1]) for callback in self.callbacks):
                break
        return self


def trainer_class_with_callbacks(config):
    trainer = Trainer(Net(), config["lr"], [EarlyStopping(patience=3, min_delta=0.5)]).fit(5)
    return {"best": min(trainer.history), "epochs": trainer.epoch + 1}


class Lookahead:
    """A wrapper of an optimizer whose state dict, as is common, is only that of the inner one."""

    def __init__(self, optimizer, k=2, alpha=0.5):
        self.optimizer, self.k, self.alpha = optimizer, k, alpha
        self.fast = [p for group in optimizer.param_groups for p in group["params"]]
        self.slow = [p.detach().clone() for p in self.fast]
        self.counter = 0

    def zero_grad(self):
        self.optimizer.zero_grad()

    def step(self):
        self.optimizer.step()
        self.counter += 1
        if self.counter % self.k == 0:
            for slow, fast in zip(self.slow, self.fast):
                slow += self.alpha * (fast.data - slow)
                fast.data.copy_(slow)

    def state_dict(self):
        return self.optimizer.state_dict()

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state)


def wrapped_optimizer_and_annealed_dropout(config):
    model = Net(dropout=0.4)
    loader = make_loader()
    optimizer = Lookahead(torch.optim.Adam(model.parameters(), config["lr"]))
    for epoch in bw.steps(4, model=model):
        train_one_epoch(model, loader, optimizer)
        bw.report(loss=validate(model))
        model.dropout.p *= 0.5
