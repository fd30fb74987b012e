"""Starting, signalling and dismissing a worker, from the agent's side."""

from __future__ import annotations

import math
import os
import signal
import socket
from contextlib import suppress

from budwood.backends.local.channel import FROM_WORKER, Channel, StartWorker
from budwood.backends.local.forkserver import WorkerDescriptors
from budwood.backends.local.forkserver_handle import ForkServerHandle
from budwood.backends.local.worker import ABORT
from budwood.protocol.commands import Launch
from budwood.protocol.events import AttemptEnded
from budwood.system import processes
from budwood.system.disk import anonymous_file

_MAX_STACK_DUMP_BYTES = 1 << 18


class WorkerHandle:
    """The agent's end of a worker, with all that the agent knows about that worker."""

    def __init__(
        self, worker_id: int, launch: Launch, visible_gpus: list[str], fork_server: ForkServerHandle
    ) -> None:
        """Ask the fork server for a new worker, which is to run `launch` first."""
        self.id = worker_id
        self.pid: int | None = None
        """The process id, which is None until the worker has said that it is ready."""
        self.launch: Launch | None = launch
        """The attempt that the worker runs, or will run once it is ready. None if it is idle."""
        self.slot = launch.slot
        """The slot of the worker's latest attempt."""
        self.gpus = launch.gpus
        self._gpu_share = launch.resources.gpus
        self.is_leaving = False
        """True once the worker has died or is about to exit. It then gets no more attempts."""
        self.pending_end: AttemptEnded | None = None
        """The end of the attempt, which is held back until the worker and its children are gone."""
        self.kill_at = math.inf
        """The time at which an aborted worker is killed if it is still there."""
        self.times_found_stopped = 0
        """How many inspections in a row have found the worker stopped by a signal."""

        self._stack_dump = anonymous_file()
        agent_end, self._worker_end = socket.socketpair()
        self.channel = Channel(agent_end, FROM_WORKER)
        lifeline_reader, self._lifeline_writer = os.pipe()
        descriptors = WorkerDescriptors(
            self._worker_end.fileno(), lifeline_reader, self._stack_dump.fileno()
        )
        fork_server.request_worker(StartWorker(worker_id, visible_gpus), descriptors)
        os.close(lifeline_reader)

    def note_ready(self, pid: int) -> None:
        """The worker has its end of the channel, and only now may the agent let go of that end."""
        self.pid = pid
        self._worker_end.close()

    def can_take(self, launch: Launch) -> bool:
        """Returns whether this worker, when it is idle, could run the attempt."""
        # CUDA reads its devices once, so a worker keeps the GPUs that it began with.
        has_same_gpus = self.gpus == launch.gpus and self._gpu_share == launch.resources.gpus
        return has_same_gpus and not self.is_leaving

    def dismiss(self) -> None:
        """End the worker's channel, which makes an idle worker exit."""
        self.is_leaving = True
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def send_signal(self, number: int) -> None:
        if self.pid is not None:
            processes.send_signal(self.pid, number)

    def kill(self) -> None:
        self.is_leaving = True
        if self.pid is not None:
            processes.kill_with_descendants(self.pid)

    def abort(self) -> None:
        """Have the worker dump its stacks and exit, even if a signal has stopped it."""
        self.is_leaving = True
        self.send_signal(ABORT)
        self.send_signal(signal.SIGCONT)

    def read_stack_dump(self) -> str:
        """Returns what faulthandler wrote when the worker crashed or was aborted."""
        dump = os.pread(self._stack_dump.fileno(), _MAX_STACK_DUMP_BYTES, 0)
        return dump.decode(errors="replace")

    def close(self) -> None:
        """Close the agent's descriptors. Closing the lifeline kills the worker if it is alive."""
        self.channel.socket.close()
        self._worker_end.close()
        self._stack_dump.close()
        os.close(self._lifeline_writer)
