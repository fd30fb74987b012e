"""The training function of the virtual workers."""

from functools import partial
from random import Random

import numpy as np

import budwood as bw
from budwood.trial import calls
from simulator.worker.requests import Work

SPACE = {name: bw.uniform(0, 1) for name in ("a", "b", "c", "d")}
GROUP_SIZE = 4
_STEPS_OF_A_TRIAL = 27
_BATCHES_OF_A_STEP = 20


class TrainingFunction:
    """A loop with state, which prints a line at each step. Each process has an instance."""

    def __init__(self, world, _description, suspender, rng):
        self._world = world
        self._suspender = suspender
        self._rng = rng

    def __call__(self, config):
        world = self._world
        launch = calls.current().launch
        self._work(world.costs.start if launch.checkpoint is None else world.costs.restore)
        # The ranks of a group must agree on the pace and on the scores.
        shared_rng = Random(launch.trial)
        pace = shared_rng.uniform(0.8, 1.2)
        noises = [shared_rng.gauss(0, 0.01) for _ in range(_STEPS_OF_A_TRIAL)]
        distance = sum((value - 0.3) ** 2 for value in config.values())
        for index in bw.steps(_STEPS_OF_A_TRIAL, weights=np.zeros(1)):
            step_seconds = pace * world.tally.at(world.now).step_seconds
            if launch.place is None:
                self._train_alone(step_seconds * self._rng.uniform(0.95, 1.05))
            else:
                self._train_in_a_group(step_seconds)
            loss = distance + 1 / (index + 1) + noises[index]
            world.hosts[launch.host].print(launch, f"epoch {index + 1}: the loss is {loss}\n")
            bw.report(loss=loss)

    def _work(self, seconds):
        self._suspender.request(Work(seconds))

    def _train_alone(self, seconds):
        self._world.tally.add_training(self._world.now, self._world.now + seconds)
        self._work(seconds)

    def _train_in_a_group(self, step_seconds):
        """A step takes `step_seconds` in a whole group, and longer in a smaller group."""
        strategy = calls.current().strategy
        worker_seconds = step_seconds * GROUP_SIZE / _BATCHES_OF_A_STEP
        for batch in bw.batches(np.arange(_BATCHES_OF_A_STEP), batch_size=1, shuffle=False):
            batch.data  # noqa: B018  # Only a batch that was used counts as trained on.
            strategy.before_backward()
            communicator = strategy.communicator
            communicator.run(partial(self._share_a_batch, communicator, worker_seconds))
            # A batch is begun again if a worker joins meanwhile, and must count only once.
            now = self._world.now
            self._world.tally.add_training(now - worker_seconds / communicator.size, now)

    def _share_a_batch(self, communicator, worker_seconds):
        self._work(worker_seconds / communicator.size)
        communicator.gather("gradients", None)
