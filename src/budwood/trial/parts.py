"""Building the parts that one process of an attempt is made of."""

from __future__ import annotations

import os
import time
from collections import ChainMap
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from budwood.data.position import DataPosition
from budwood.layout import Layout
from budwood.protocol.commands import Launch
from budwood.space.fields import Fields, assembled, with_items
from budwood.space.values import WorkerConfigCodec
from budwood.trial.checkpointing.checkpointer import Checkpointer
from budwood.trial.checkpointing.mid_step import MidStepState
from budwood.trial.checkpointing.policy import SavePolicy
from budwood.trial.checkpointing.restorer import Restorer
from budwood.trial.checkpointing.snapshot import Notes, mid_step_of
from budwood.trial.checkpointing.storage import CheckpointStorage
from budwood.trial.driver_client import DriverClient, Link
from budwood.trial.exit_state import ExitState
from budwood.trial.found.finder import StateFinder
from budwood.trial.job import Job
from budwood.trial.monitor_set import MonitorSet
from budwood.trial.reporter import StepReporter
from budwood.trial.step_loop import Phase, StepLoop
from budwood.trial.step_replay import StepReplay
from budwood.trial.stopwatch import Activity, Clock, Stopwatch

OpenStorage = Callable[[Layout, Launch, str, ExitState], CheckpointStorage]
_OTHER_STRATEGY = (
    "the trial was saved in mid-step under another strategy: finish that step with the old one "
    "(by max_steps), or give the checkpoint to a new run as start_from"
)


class AttemptParts:
    """The parts that strategies work with, and the few actions that take several of them.

    Each part owns its state, and knows only the parts that are built before it. The simulator
    gives its own `clock` and `open_storage`.
    """

    def __init__(
        self,
        job: Job,
        launch: Launch,
        link: Link,
        host: str,
        *,
        clock: Clock | None = None,
        open_storage: OpenStorage = CheckpointStorage,
    ) -> None:
        self.job = job
        self.launch = launch
        self._pid = os.getpid()
        codec = WorkerConfigCodec(job.objects)
        self._recorded_config = codec.loads(launch.config)
        self._has_structures = codec.has_fields
        self.config: dict[str, Any] = dict(self._recorded_config.items())
        self._config_values = ChainMap(self.config)
        """The configuration with each structure as a dict, in which mutations can be found."""
        self.suggested = {suggested.name: suggested for suggested in launch.suggested}
        """The answers to `bw.suggest` that the trial has had, in any attempt."""
        for name in self.suggested:  # Each joins the configuration when the function asks again.
            del self.config[name]

        start = launch.continues_from
        self.exit_state = ExitState()
        self.stopwatch = Stopwatch(clock or time.monotonic)
        if start is not None and launch.own_checkpoint:
            self.stopwatch.set_trial_seconds(start.seconds)
        self.driver = DriverClient(link, launch, self.stopwatch, self.exit_state)
        self.loop = StepLoop(start.step if start else 0, job.max_steps, self.stopwatch)
        self.data_position = DataPosition(launch.seed)
        self.replay = StepReplay()
        self.open_batch = ExitStack()
        """While a group is in a batch of `prepare`, the global RNGs are the worker's own."""
        self.monitors = MonitorSet()
        self.storage = open_storage(job.layout, launch, host, self.exit_state)
        self.restorer = Restorer(job.layout, launch, self._config_values, self.storage, self.driver)
        self.finder = StateFinder(job, launch, self.driver)
        self.checkpointer = Checkpointer(
            job=job,
            launch=launch,
            config=self._config_values,
            loop=self.loop,
            data_position=self.data_position,
            storage=self.storage,
            restorer=self.restorer,
            finder=self.finder,
            stopwatch=self.stopwatch,
            exit_state=self.exit_state,
        )
        self.policy = SavePolicy(
            job=job,
            launch=launch,
            driver=self.driver,
            loop=self.loop,
            checkpointer=self.checkpointer,
            storage=self.storage,
            stopwatch=self.stopwatch,
            exit_state=self.exit_state,
        )
        self.reporter = StepReporter(
            driver=self.driver,
            loop=self.loop,
            checkpointer=self.checkpointer,
            policy=self.policy,
            storage=self.storage,
            stopwatch=self.stopwatch,
            exit_state=self.exit_state,
        )

    @property
    def is_in_forked_child(self) -> bool:
        """A process that the function forks, such as a data loader's, has a copy of the parts."""
        return os.getpid() != self._pid

    def config_for_function(self) -> Any:
        """Returns the configuration with its dataclasses and other structures put together."""
        if not self._has_structures:
            return self.config
        recorded = self._recorded_config
        is_a_structure = isinstance(recorded, Fields)
        config = assembled(with_items(recorded, self.config) if is_a_structure else self.config)
        # The function finds the values of `bw.suggest` in its own dict.
        if isinstance(config, dict) and not isinstance(config, Fields):
            self.config = config
            self._config_values.maps.append(config)
        return config

    def move_to_step(self, step: int) -> None:
        self.loop.move_to(step)
        self.policy.forget_step()
        self.checkpointer.drop_given_state()

    def open_step(self, step: int) -> None:
        """Begin a step of the loop over `bw.steps`."""
        self.move_to_step(step)
        self.loop.open_step()
        self.data_position.next_step()

    def complete_loop(self) -> None:
        self.loop.complete()
        self.checkpointer.drop_given_state()

    def leave_loop(self, *, saves: bool) -> None:
        """The function has left its loop early, if it is still in it."""
        if self.loop.phase is not Phase.IN_LOOP or self.is_in_forked_child:
            return
        self.open_batch.close()
        self.loop.break_off()
        if saves:
            self.policy.save_on_leaving_loop()

    def plan_loop(self, count: int, notes: Notes, *, has_servers: bool) -> MidStepState | None:
        """Set the loop's range from the restored notes. Returns any step to enter midway."""
        self.loop.set_range(notes.get("loop_start", self.loop.step), count)
        if self.loop.steps_left == 0:
            return None
        mid_step = mid_step_of(notes)
        if mid_step is None or has_servers == (mid_step.coordinator is not None):
            return mid_step
        if self.launch.own_checkpoint:
            raise ValueError(_OTHER_STRATEGY)
        return None  # The checkpoint is another trial's, so this trial begins the step anew.

    def finish_as_leader(self, has_returned_metrics: bool) -> None:
        """The function has returned. Save what is left, and check that the run got its state."""
        self.policy.save_on_return(has_returned_metrics)
        self.restorer.warn_if_weights_were_ignored()
        has_saved_nothing = self.policy.is_state_wanted_by_others and self.storage.newest is None
        if self.checkpointer.lacks_needed_state or has_saved_nothing:
            self.checkpointer.refuse_as_stateless()

    def close(self) -> None:
        self.complete_loop()  # A loop that is still open must not save when it is collected.
        self.open_batch.close()
        self.finder.close()
        self.storage.close()
        self.restorer.close()
        self.stopwatch.lap(Activity.TRAINING)
