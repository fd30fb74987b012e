"""The virtual processes of one driver, and the faults that befall them."""

from dataclasses import dataclass
from functools import partial

from budwood.backends.base import end_of
from budwood.protocol.commands import Abort, Recall
from budwood.protocol.events import UNORDERED, AttemptEnded, AttemptStarted
from budwood.protocol.records import ProcessRecord
from simulator.worker.network import Network
from simulator.worker.process import VirtualProcess
from simulator.worker.requests import Send, WaitForPeers, Work

_SECONDS_TO_NOTICE_A_DEATH = 0.01
_LATEST_RECALL = 20
_REFUSALS = ("unreadable checkpoint", "unusable checkpoint")


@dataclass(eq=False)
class _Running:
    """A live process, and the request that it is waiting on."""

    process: VirtualProcess
    network: Network | None
    awaited: Send | WaitForPeers | None = None

    @property
    def launch(self):
        return self.process.launch


class Workers:
    """Starts and resumes processes, and passes each event to `emit` at its virtual time.

    Processes are killed, events are repeated or come late, and checkpoints are damaged, all with
    the chances that `faults` gives.
    """

    process_class = VirtualProcess
    network_class = Network

    def __init__(self, environment, timeline, faults, emit):
        self._environment = environment
        self._timeline = timeline
        self._faults = faults
        self._emit = emit
        self._rng = environment.rng
        self._running = {}
        """The live processes, by their trial and process number."""
        self._networks = {}
        self._unreported_deaths = []

    @property
    def launches(self):
        return [running.launch for running in self._running.values()]

    def start(self, launch, *, is_host_lost):
        if launch.checkpoint and self._happens(self._faults.damage):
            self._environment.disk.damage(launch.checkpoint.id)
        refusal = None
        if launch.own_checkpoint and self._happens(self._faults.refusal):
            refusal = self._rng.choice(_REFUSALS)
        if launch.is_retraining and refusal == "unusable checkpoint":
            refusal = None  # A function that raises is rightly not retrained, and keeps no winner.
        network = self._network_of(launch) if launch.place else None
        process = self.process_class(launch, self._environment, network, refusal)
        running = _Running(process, network)
        self._running[launch.trial, launch.process_number] = running
        if is_host_lost:
            self._kill(running)
            return
        self._timeline.after(0, partial(self._announce_start, running))
        self._resume_later(running, delay=self._environment.function.start_seconds)

    def deliver(self, command):
        """Give a process the driver's reply, or recall or abort the process."""
        running = self._running.get((command.trial, command.process_number))
        if running is None:
            return
        assert running.launch.attempt == command.attempt
        if isinstance(command, Recall):
            delay = self._rng.uniform(0, _LATEST_RECALL) if self._is_late() else 0
            self._timeline.after(delay, running.process.recall)
        elif not isinstance(command, Abort):
            assert isinstance(running.awaited, Send), f"no process has asked for {command}"
            self._resume_later(running, command)
        elif command.kill or self._happens(0.5):  # Otherwise the process ignores the signal.
            self._kill(running)

    def lose_host(self, host):
        """The deaths of a host's processes are reported at once, with the loss of the host."""
        for running in list(self._running.values()):
            if running.launch.host == host:
                self._kill(running)
        for launch in list(self._unreported_deaths):
            if launch.host == host:
                self._report_death(launch, "host")

    def close(self):
        """Processes do not outlive their driver."""
        running_processes = list(self._running.values())
        self._running.clear()
        self._unreported_deaths.clear()
        for running in running_processes:
            running.process.kill()

    def _happens(self, chance):
        return self._rng.random() < chance

    def _is_late(self):
        """How far an ordered run's trials get after its end depends on when they hear of that."""
        return not self._environment.plan.ordered and self._happens(self._faults.duplicate)

    def _is_alive(self, running):
        return self._running.get((running.launch.trial, running.launch.process_number)) is running

    def _network_of(self, launch):
        attempt = launch.trial, launch.attempt
        if attempt not in self._networks:
            self._networks[attempt] = self.network_class(partial(self._wake, launch.trial))
        return self._networks[attempt]

    def _announce_start(self, running):
        if self._is_alive(running):
            launch = running.launch
            sender = launch.trial, launch.attempt, launch.process_number
            self._emit(AttemptStarted(*sender, 0, (ProcessRecord("host", 1),)))

    def _resume_later(self, running, value=None, delay=0):
        running.awaited = None
        latency = self._rng.expovariate(1) * self._environment.function.latency
        self._timeline.after(delay + latency, partial(self._resume, running, value))

    def _resume(self, running, value):
        if not self._is_alive(running):
            return
        request = running.process.resume(value)
        if self._strikes_now(running, request):
            return
        match request:
            case Send():
                self._send(running, request)
            case Work(seconds):
                self._resume_later(running, delay=seconds)
            case WaitForPeers(timeout):
                running.awaited = request
                self._timeline.after(timeout, partial(self._time_out, running, request))

    def _strikes_now(self, running, request):
        """Maybe kill the process, now or within a second. Returns whether it is dead."""
        # A rank makes many more requests in a step than a single process does.
        chance = self._faults.worker_kill / (20 if running.launch.place else 4)
        if self._happens(chance):
            self._timeline.after(self._rng.random(), partial(self._kill, running))
        if not self._happens(chance):
            return False
        self._kill(running)
        if isinstance(request, Send):  # Its last event may turn up after the news of its death.
            self._timeline.after(self._rng.uniform(0.02, 5), partial(self._emit, request.event))
        return True

    def _send(self, running, request):
        event = request.event
        if isinstance(event, AttemptEnded):
            del self._running[event.trial, event.process_number]
        elif request.awaits_reply:
            running.awaited = request
        else:
            self._resume_later(running)
        self._emit(event)
        if self._happens(self._faults.duplicate) and event.sequence != UNORDERED:
            self._timeline.after(self._rng.choice([0, 1, 20]), partial(self._emit, event))

    def _wake(self, trial, process_number):
        running = self._running.get((trial, process_number))
        if running is not None and isinstance(running.awaited, WaitForPeers):
            self._resume_later(running, True)

    def _time_out(self, running, request):
        if running.awaited is request:
            self._resume_later(running, False)

    def _kill(self, running):
        if not self._is_alive(running):
            return
        launch = running.launch
        del self._running[launch.trial, launch.process_number]
        if running.network is not None:
            running.network.cut_off(launch.process_number, self._rng)
        running.process.kill()
        self._unreported_deaths.append(launch)
        report = partial(self._report_death, launch, "killed")
        self._timeline.after(_SECONDS_TO_NOTICE_A_DEATH, report)

    def _report_death(self, launch, reason):
        if launch in self._unreported_deaths:
            self._unreported_deaths.remove(launch)
            self._emit(end_of(launch, "lost", reason))
