"""The training function of a run with parameter servers.

It computes its gradients by hand. Autograd keeps its state by thread, and a lookup would hand
that thread to another virtual process in the middle of a forward pass.
"""

import math

import numpy as np
import torch

import budwood as bw
from budwood.data.sources import Source
from budwood.tables.table import SparseGradient
from budwood.torch.inference import run_scorer
from budwood.trial import calls
from budwood.trial.scorer import Cadence, Monitor, Scorer
from simulator.servers import invariants
from simulator.servers.model import RATE_DECAY, Bookkeeper, Ledger, Model, id_of, target_of
from simulator.servers.reference import Reference, residuals_of
from simulator.worker.function import Mishap
from simulator.worker.requests import Work

_MEAN_JOB_SECONDS = 0.1
_STALL_SECONDS = (1.5, 3, math.inf)
_TIMED_METRICS = {"samples_per_second": 0, "staleness": 0, "refused": 0}
"""These replace the coordinator's own, which would differ from those of an unbroken run."""


def learning_rate(config):
    return 0.1 + config["x"] / 2


class TrainingFunction:
    """Behaves as the scenario's `Recommender` describes. Each worker has an instance of its own."""

    def __init__(self, description, faults, suspender, rng):
        self._description = description
        self._faults = faults
        self._suspender = suspender
        self._rng = rng

    def __call__(self, config):
        description = self._description
        self._lr = learning_rate(config)
        self._model = Model(description)
        optimizer = Bookkeeper(self._model, self._lr)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, RATE_DECAY)
        records = np.arange(description.records)
        data = {"id": id_of(records), "clock": np.full_like(records, -1)}
        scorer = Scorer(Source(records), description.records // 2 + 1, self._score, _merge)
        if description.monitor_every is not None:
            cadence = Cadence(description.monitor_every, None)
            calls.current().parts.monitors.add(Monitor(scorer, cadence))

        objects = {"model": self._model, "optimizer": optimizer, "scheduler": scheduler}
        size = description.batch_size
        steps = description.steps + 2 if description.breaks else description.steps
        for index in bw.steps(steps, **objects):
            for batch in bw.batches(data, batch_size=size, shuffle=description.shuffle):
                self._backward(batch)
                optimizer.step()
            scheduler.step()
            scores = run_scorer("evaluate", scorer)
            invariants.of_scores(scores, (index + 1) * description.updates_in_a_step)
            bw.report(loss=scores["loss"], **_TIMED_METRICS)
            if description.breaks and index + 1 == description.steps:
                break

    def _backward(self, batch):
        """Stands in for `budwood.torch.backward`."""
        model = self._model
        calls.current().strategy.before_backward()
        version = model.ledger.latest_version
        ids = batch.data["id"]
        self._work()
        residuals = residuals_of(self._description, model.predict(ids), batch.ids)
        clock_id = batch.data["clock"][:1]
        [[clock]] = model.clock.table.lookup(clock_id)
        assert round(clock) >= version, f"a row of version {clock} is used in version {version}"
        if self._rng.random() < self._faults.bad_batch:
            if self._rng.random() < 0.5:
                raise Mishap
            residuals[0] = math.nan

        model.entries.grad = torch.zeros_like(model.entries)
        entries = Ledger(*model.entries.grad.numpy())
        entries.times[batch.epoch, batch.ids] = 1
        entries.version_seen[batch.epoch, batch.ids] = version
        model.bias.grad = torch.from_numpy(residuals.mean(keepdims=True))
        distinct, inverse = np.unique(ids, return_inverse=True)
        sums = np.bincount(inverse, residuals / len(ids))
        model.rows._set_gradient(SparseGradient(distinct, sums[:, None]))
        model.clock._set_gradient(SparseGradient(clock_id, -np.ones((1, 1))))

    def _score(self, numbers):
        """A worker whose job was revoked may see a mix of versions, so nothing is asserted here."""
        [number] = numbers
        records = np.arange(number, self._description.records, 2)
        self._work()
        ledger = self._model.ledger
        predictions = self._model.predict(id_of(records))
        expected = Reference(self._description, self._lr, ledger).predict(id_of(records))
        score = {
            "loss": float(np.square(predictions - target_of(records)).sum()),
            "error": float(np.abs(predictions - expected).max()),
            "version": ledger.latest_version,
        }
        return [score]

    def _work(self):
        seconds = self._rng.expovariate(1 / _MEAN_JOB_SECONDS)
        if self._rng.random() < self._faults.stall:
            seconds = self._rng.choice(_STALL_SECONDS)
        self._suspender.request(Work(seconds))


def _merge(scores):
    return {
        "loss": sum(score["loss"] for score in scores),
        "error": max(score["error"] for score in scores),
        "first_version": min(score["version"] for score in scores),
        "last_version": max(score["version"] for score in scores),
    }
