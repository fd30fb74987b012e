"""One simulated run with parameter servers."""

from budwood.protocol.events import MonitorReported
from simulator import world
from simulator.servers import invariants
from simulator.servers.network import Switchboard
from simulator.servers.process import ServerEnvironment, ServerGroupProcess
from simulator.workers import Workers


class _ServerGroups(Workers):
    """Servers are killed as often as workers are."""

    process_class = ServerGroupProcess
    network_class = Switchboard


class ServerWorld(world.World):
    """Also checks the monitors' results, and that no attempt starts before a saved version."""

    workers_class = _ServerGroups

    def __init__(self, scenario, tell=None):
        super().__init__(scenario, tell)
        self._saved_versions = {}
        """For each trial, the latest version that the record has ever had a checkpoint of."""

    def run(self):
        record = super().run()
        invariants.at_end(record, self.scenario.function)
        return record

    def _environment(self):
        return ServerEnvironment(**vars(super()._environment()), faults=self._faults)

    def _emit(self, event):
        if isinstance(event, MonitorReported):
            invariants.of_scores(event.report.metrics, event.report.step)
        super()._emit(event)

    def _maybe_kill_driver(self):
        for trial in self.record.trials.values():
            versions = [each.version for each in trial.own_checkpoints if each.committed]
            self._saved_versions[trial.id] = max([self._saved_versions.get(trial.id, 0), *versions])
        super()._maybe_kill_driver()

    def _check_launch(self, launch):
        super()._check_launch(launch)
        is_coordinator = launch.process_number == 0
        if is_coordinator and not (launch.is_retraining or self.scenario.faults.damage):
            version = launch.continues_from.version if launch.continues_from else 0
            saved = self._saved_versions.get(launch.trial, 0)
            assert version >= saved, (
                f"an attempt starts at version {version}, but {saved} was saved"
            )


def check(scenario, tell=None):
    """Run the scenario. Returns its world, and raises AssertionError if an invariant breaks."""
    return world.check(scenario, tell, ServerWorld)
