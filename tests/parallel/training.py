"""Training functions for groups, the plain loops that they must equal, and ways to harm them."""

import os
import random
import signal
import threading
import time
from contextlib import contextmanager, suppress

import torch
from torch import nn

import budwood as bw
from budwood.torch import backward, evaluate
from tests.helpers import first_time, note, notes

_generator = torch.Generator().manual_seed(0)
X = torch.randn(103, 5, dtype=torch.float64, generator=_generator)
Y = (X[:, 0] * X[:, 1] > 0).long()


def network(outputs=2, inputs=5, seed=1):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)).double()


def flat(*states):
    return torch.cat([tensor.flatten().double() for state in states for tensor in state.values()])


class Plain:
    """Stands in for Budwood: `loss.backward()` over the batches that a run has noted."""

    def __init__(self):
        noted = dict(line.split(" ", 1) for line in notes("batches"))
        self._ids = iter([list(map(int, noted[str(n)].split())) for n in range(len(noted))])
        self.index = -1

    def steps(self, count, **objects):
        self.objects = objects
        return range(count)

    def batches(self, data, batch_size, count=None):
        for _ in range(count or -(-len(X) // batch_size)):
            self.ids, self.index, self.part = next(self._ids), self.index + 1, slice(None)
            self.data = tuple(column[self.ids] for column in data)
            yield self

    def backward(self, model, loss, batch):
        model.zero_grad()
        (value := loss(batch.data)).backward()
        return value.detach()


class Budwood:
    steps, batches = staticmethod(bw.steps), staticmethod(bw.batches)

    @staticmethod
    def backward(model, loss, batch):
        note("batches", " ".join(map(str, [batch.index, *batch.ids])))
        note("sizes", f"{batch.index} {bw.context().world_size} {os.getpid()}")
        time.sleep(float(os.environ.get("TEST_BATCH_SECONDS", 0)))
        if bw.context().world_size < int(os.environ.get("TEST_FULL_SIZE", 0)):
            time.sleep(0.3)
        return backward(model, loss, batch)


def classifier(config, api=Budwood):
    """With momentum, clipping, a schedule for each batch, and code above and below the batches."""
    model, totals = network(), {"loss": 0.0, "epochs": 0}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 200)
    state = {"model": model, "optimizer": optimizer, "schedule": schedule, "totals": totals}

    def score(data):
        return {"accuracy": (model(data[0]).argmax(1) == data[1]).double().mean()}

    random.seed(0)
    for _ in api.steps(config["steps"], **state):
        totals["loss"], totals["epochs"] = 0.0, totals["epochs"] + 1
        with torch.no_grad():
            model[0].bias *= 0.9
        before = evaluate(model, score, (X, Y), batch_size=40)["accuracy"]
        smoothing = random.random() / 10

        def loss(data, smoothing=smoothing):
            return nn.functional.cross_entropy(model(data[0]), data[1], label_smoothing=smoothing)

        for batch in api.batches(
            (X, Y), batch_size=config.get("size", 10), count=config.get("count")
        ):
            totals["loss"] += api.backward(model, loss, batch).item()
            nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
            schedule.step()
        bw.report(before=before, **totals, **evaluate(model, score, (X, Y), batch_size=40))


def gan(config, api=Budwood):
    maker, judge = network(5, 3, seed=2), network(1)
    optimizers = [torch.optim.Adam(part.parameters(), lr=0.01) for part in (judge, maker)]
    torch.manual_seed(0)
    for _ in api.steps(config["steps"], maker=maker, judge=judge, optimizers=optimizers):
        for batch in api.batches((X,), batch_size=10):
            noise = torch.randn(len(batch.ids), 3, dtype=torch.float64)

            def judge_loss(data, batch=batch, noise=noise):
                fakes = judge(maker(noise[batch.part]).detach())
                return (
                    nn.functional.softplus(-judge(data[0])) + nn.functional.softplus(fakes)
                ).mean()

            def maker_loss(data, batch=batch, noise=noise):
                return nn.functional.softplus(-judge(maker(noise[batch.part]))).mean()

            for part, loss, optimizer in zip(
                (judge, maker), (judge_loss, maker_loss), optimizers, strict=True
            ):
                api.backward(part, loss, batch)
                optimizer.step()


def assert_like_a_plain_loop(fn, config, job):
    plain, saved = Plain(), job.latest_checkpoint.load()
    fn(config, plain)
    names = [name for name, value in plain.objects.items() if isinstance(value, nn.Module)]
    ours, theirs = (
        flat(*(saved[n] for n in names)),
        flat(*(plain.objects[n].state_dict() for n in names)),
    )
    assert job.status == "completed" and (ours - theirs).abs().max() < 1e-9
    assert len(set(notes("batches"))) == plain.index + 1, "a batch differed"


def strike(at, rank, how=signal.SIGKILL):
    """A stand-in for Budwood, in which that rank is sent a signal in each of those batches."""

    class Striking(Budwood):
        @staticmethod
        def backward(model, loss, batch):
            def fatal(data):
                due = batch.index in at and bw.context().world_rank == rank
                if due and first_time(f"struck-{batch.index}"):
                    os.kill(os.getpid(), how) if how else time.sleep(1000)
                return loss(data)

            return Budwood.backward(model, fatal, batch)

    return Striking


class Workers(bw.Callback):
    def __init__(self):
        self.pids = []

    def on_worker_start(self, worker):
        self.pids.append(worker.pid)

    def on_worker_stop(self, worker):
        self.pids.remove(worker.pid)


class Chaos(Workers):
    """Kills, stops and resizes a run's processes at random, from a thread of the driver."""

    MOST_HARMS_WITHOUT_PROGRESS = 4
    """Without this limit, a busy machine would lose its processes faster than it starts them."""
    BATCHES_PER_HARM = 4
    """A busy machine would otherwise suffer many more harms than an idle one, and take minutes."""

    def __init__(self, path, seed, batch_indexes):
        super().__init__()
        self._path = path
        self._random = random.Random(seed)
        self._batch_indexes = batch_indexes
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def on_trial_start(self, trial):
        # With a thread running any earlier, the driver could not fork its fork server.
        if self._thread.ident is None:
            self._thread.start()

    def stop(self):
        self._done.set()
        self._thread.join()

    def _run(self):
        batches_reached = 0
        harms = 0
        harms_without_progress = 0
        while not self._done.wait(self._random.uniform(0.02, 0.25)):
            batches = len(set(self._batch_indexes()))
            if batches > batches_reached:
                batches_reached = batches
                harms_without_progress = 0
            most_harms = self.MOST_HARMS_WITHOUT_PROGRESS + batches // self.BATCHES_PER_HARM
            if harms < most_harms and harms_without_progress < self.MOST_HARMS_WITHOUT_PROGRESS:
                harms += 1
                harms_without_progress += 1
                with suppress(ProcessLookupError, IndexError, bw.BudwoodError):
                    self._harm()

    def _harm(self):
        draw = self._random.random()
        if draw < 0.25:
            bw.resize(self._path, self._random.randint(2, 3))
        else:
            how = signal.SIGSTOP if draw < 0.3 else signal.SIGKILL
            os.kill(self._random.choice(self.pids), how)


@contextmanager
def chaos(path, seed, batch_indexes):
    """Gives a `Chaos` callback. `batch_indexes` returns those of the batches begun so far."""
    callback = Chaos(path, seed, batch_indexes)
    try:
        yield callback
    finally:
        callback.stop()
