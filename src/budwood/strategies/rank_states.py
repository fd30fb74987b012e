"""Bringing the state of the other ranks to the leader, in a group that is not elastic.

Only the leader knows whether a step is saved. So at the end of a step each *follower*, which is
any other rank, waits for the leader's *verdict*: go on, or send your state first. A follower never
waits long, as the leader may need it to go on. If no verdict comes in time, the follower sends its
state unasked, and the leader keeps that until it has come to the same step.

These messages have connections of their own, so the ranks' other calls need not be in step.
"""

from __future__ import annotations

import pickle
import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from budwood.protocol.commands import Launch
from budwood.transport.framing import NO_SIGPIPE, IncomingFrame, encode_header
from budwood.transport.sockets import Sockets, states_socket_name
from budwood.trial.exit_state import ExitState

if TYPE_CHECKING:
    from budwood.trial.checkpointing.ranks import RankState

_VERDICT_SECONDS = 1.0
"""How long a follower waits for a verdict."""
_ABSENT_SECONDS = 10.0
"""How long a rank waits for another that is outside the loop, and may never come."""
_LEAVING_SECONDS = 2.0
"""How long a leader that leaves its loop waits for the followers. It may be leaving by an error."""
_MOST_HELD_BYTES = 1 << 30
"""The leader drops the further states of a follower that is ahead by this many bytes."""
_SMALLEST_SHARED_BLOCK = 1 << 14


class _Message(Enum):
    """What a follower says. It adds its rank, a step, and for the two kinds of state the state."""

    ENTERED_LOOP = auto()
    ENDED_STEP = auto()
    STATE = auto()
    STATE_ON_LEAVING = auto()
    FINISHED = auto()


class _Verdict(NamedTuple):
    """The leader wants no state of a step before this one."""

    step: int
    known_blocks: set[str] | None
    """If this step's state is wanted, the digests of the blocks that need not be sent."""


def _name(launch: Launch) -> str:
    return states_socket_name(launch.trial, launch.attempt)


def _send(sock: socket.socket, message: Any) -> None:
    """Raises OSError if the peer is gone, or takes nothing for `_ABSENT_SECONDS`."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    for piece in (encode_header(len(body)), body):
        unsent = memoryview(piece)
        while unsent:
            try:
                unsent = unsent[sock.send(unsent, NO_SIGPIPE) :]
            except BlockingIOError:
                poller = select.poll()
                poller.register(sock, select.POLLOUT)
                if not poller.poll(_ABSENT_SECONDS * 1000):
                    raise TimeoutError from None


def _hang_up(sock: socket.socket) -> None:
    # Closing alone would not end the connection if a forked data loader holds it too.
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
    sock.close()


class StateSender:
    """A follower's side. Once the leader has hung up, the follower runs on by itself."""

    def __init__(
        self, launch: Launch, sockets: Sockets, capture: Callable[[], RankState | None]
    ) -> None:
        assert launch.place is not None
        self._launch = launch
        self._rank = launch.place.rank
        self._leaders_host = launch.place.hosts[0]
        self._sockets = sockets
        self._capture = capture
        self._socket: socket.socket | None = None
        self._frame = IncomingFrame()
        self._verdict = _Verdict(0, None)
        self._last_step = 0
        """The last step that this rank has ended in this attempt."""
        self._has_left = False
        self._has_dialled = False

    def enter_loop(self) -> None:
        deadline = time.monotonic() + _ABSENT_SECONDS
        while not self._dial() and time.monotonic() < deadline:
            time.sleep(0.02)  # The leader's process has not started yet.
        self._say(_Message.ENTERED_LOOP, 0)

    def _dial(self) -> bool:
        self._has_dialled = True
        try:
            self._socket = self._sockets.dial(self._leaders_host, _name(self._launch))
        except OSError:
            return False
        self._socket.setblocking(False)
        return True

    def end_step(self, step: int) -> None:
        self._has_left = False
        self._say(_Message.ENDED_STEP, step)
        self._read_verdicts(step, 0)
        is_far_ahead = self._verdict.step < self._last_step
        if not is_far_ahead:
            self._read_verdicts(step, _VERDICT_SECONDS)
        self._last_step = step
        if self._socket is None:
            return
        if self._verdict.step < step:
            self._say(_Message.STATE, step, self._capture())
        elif self._verdict.step == step and self._verdict.known_blocks is not None:
            state = self._capture()
            if state is not None:
                state = state.without(self._verdict.known_blocks)
            self._say(_Message.STATE, step, state)

    def leave_loop(self, step: int) -> None:
        """The leader takes this state only if it leaves its own loop in the same step."""
        if self._socket is not None and not self._has_left:
            self._has_left = True
            self._say(_Message.STATE_ON_LEAVING, step, self._capture())

    def finish(self) -> None:
        """Tell the leader that no more states will come, and that this is no fault."""
        if not self._has_dialled:
            self._dial()
        self._say(_Message.FINISHED, 0)
        self.close()

    def close(self) -> None:
        if self._socket is not None:
            _hang_up(self._socket)
            self._socket = None

    def _say(self, kind: _Message, step: int, state: RankState | None = None) -> None:
        if self._socket is None:
            return
        try:
            _send(self._socket, (kind, self._rank, step, state))
        except OSError:
            self.close()

    def _read_verdicts(self, step: int, seconds: float) -> None:
        """Read until the verdict on this step has come, or the time is up."""
        deadline = time.monotonic() + seconds
        try:
            while self._socket is not None and self._verdict.step < step:
                if self._frame.read(self._socket):
                    self._verdict = pickle.loads(self._frame.body)
                    self._frame = IncomingFrame()
                    continue
                poller = select.poll()
                poller.register(self._socket, select.POLLIN)
                if not poller.poll(max(deadline - time.monotonic(), 0) * 1000):
                    return
        except OSError:
            self.close()


class _Follower:
    """What the leader knows of one follower."""

    def __init__(self) -> None:
        self.socket: socket.socket | None = None
        self.is_in_loop = False
        self.has_finished = False
        self.is_gone = False
        self.is_awaited = True
        """False once the leader has waited for it in vain, until it has caught up."""
        self.step = 0
        """The last step that the follower has ended."""
        self.settled_step = 0
        """The last step for which the follower has sent its state, whether or not that was kept."""
        self.answered_step = 0
        self.states: dict[tuple[int, bool], tuple[RankState | None, int]] = {}
        """Each state with its size, by its step and by whether the follower has left in it."""

    def tell(self, verdict: _Verdict) -> None:
        if self.socket is not None and self.answered_step < verdict.step:
            self.answered_step = verdict.step
            with suppress(OSError):
                _send(self.socket, verdict)


class StateCollector:
    """The leader's side. A thread reads the connections, so that no follower waits to send."""

    def __init__(
        self, launch: Launch, sockets: Sockets, exit_state: ExitState, hang_timeout: float
    ) -> None:
        assert launch.place is not None
        self._sockets = sockets
        self._name = _name(launch)
        self._exit_state = exit_state
        self._hang_timeout = hang_timeout
        self._listener = sockets.listen(self._name)
        self._followers = {rank: _Follower() for rank in range(1, launch.place.size)}
        self._verdict = _Verdict(0, None)
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._alarm: socket.socket | None = None

    def enter_loop(self) -> None:
        self._alarm, woken = socket.socketpair()
        self._thread = threading.Thread(
            target=self._serve, args=[woken], name="budwood-ranks", daemon=True
        )
        self._thread.start()

    def end_step(self, step: int) -> None:
        """The step is saved, or will not be. The followers may go on."""
        with self._changed:
            self._verdict = _Verdict(step, None)
            for follower in self._followers.values():
                follower.states = {key: s for key, s in follower.states.items() if key[0] > step}
                # Any other follower is told when it asks, so that no socket fills up with verdicts.
                if follower.step in (step - 1, step):
                    follower.tell(self._verdict)

    def collect(self, step: int, own: RankState, is_leaving: bool) -> dict[int, RankState | None]:
        """Returns each follower's state at this step, or None for one that has not given it."""
        began = time.monotonic()
        known = {key for key, block in own.blocks.items() if len(block) >= _SMALLEST_SHARED_BLOCK}
        states: dict[int, RankState | None] = {}
        with self._changed:
            if not is_leaving:
                self._verdict = _Verdict(step, known)
                for follower in self._followers.values():
                    if follower.step == step:
                        follower.tell(self._verdict)
            for rank, follower in self._followers.items():
                while (step, is_leaving) not in follower.states:
                    patience = self._patience(follower, step, is_leaving, bool(own.shards))
                    seconds_left = began + patience - time.monotonic()
                    if seconds_left <= 0:
                        break
                    self._changed.wait(seconds_left)
                states[rank], _ = follower.states.get((step, is_leaving), (None, 0))
                has_died = follower.is_gone and not follower.has_finished
                if states[rank] is None and has_died and not is_leaving:
                    self._exit_state.fail("lost", f"Connection closed by rank {rank} in a save")
                follower.is_awaited = states[rank] is not None
        return states

    def _patience(
        self, follower: _Follower, step: int, is_leaving: bool, has_shards: bool
    ) -> float:
        if follower.has_finished or follower.settled_step >= step:
            return 0
        if follower.is_gone:
            # The driver ends the attempt meanwhile, and knows the true cause.
            return 0 if is_leaving else _ABSENT_SECONDS
        if is_leaving:
            return _ABSENT_SECONDS if has_shards else _LEAVING_SECONDS
        if not follower.is_awaited and follower.step < step:
            return 0
        return self._hang_timeout if follower.is_in_loop or has_shards else _ABSENT_SECONDS

    def stop(self) -> None:
        """Collect no more. The listener stays, as a follower would wait for one to appear."""
        if self._thread is not None and self._alarm is not None:
            _hang_up(self._alarm)
            self._thread.join()
            self._thread = None
        self._followers.clear()

    def close(self) -> None:
        self.stop()
        self._listener.close()
        self._sockets.remove(self._name)

    # The thread.

    def _serve(self, woken: socket.socket) -> None:
        frames: dict[socket.socket, IncomingFrame] = {}
        try:
            while True:
                sockets = {sock.fileno(): sock for sock in (woken, self._listener, *frames)}
                poller = select.poll()
                for descriptor in sockets:
                    poller.register(descriptor, select.POLLIN)
                for descriptor, _ in poller.poll():
                    sock = sockets[descriptor]
                    if sock is woken:
                        return
                    if sock is not self._listener:
                        self._read(sock, frames)
                    else:
                        connection, _ = sock.accept()
                        connection.setblocking(False)
                        frames[connection] = IncomingFrame()
        finally:
            for sock in (woken, *frames):
                _hang_up(sock)

    def _read(self, sock: socket.socket, frames: dict[socket.socket, IncomingFrame]) -> None:
        try:
            if not frames[sock].read(sock):
                return
        except OSError:
            del frames[sock]
            with self._changed:
                for follower in self._followers.values():
                    if follower.socket is sock:
                        follower.socket = None
                        follower.is_gone = True
                sock.close()
                self._changed.notify()
            return
        body = frames[sock].body
        frames[sock] = IncomingFrame()
        kind, rank, step, state = pickle.loads(body)
        with self._changed:
            follower = self._followers[rank]
            follower.socket = sock
            self._note(follower, kind, step, (state, len(body)))
            self._changed.notify()

    def _note(
        self, follower: _Follower, kind: _Message, step: int, state: tuple[RankState | None, int]
    ) -> None:
        follower.is_in_loop = kind not in (_Message.STATE_ON_LEAVING, _Message.FINISHED)
        if kind is _Message.FINISHED:
            follower.has_finished = True
        elif kind is _Message.STATE_ON_LEAVING:
            follower.states[step, True] = state
        elif kind is _Message.ENDED_STEP:
            follower.step = step
            if step <= self._verdict.step:
                follower.tell(self._verdict)
        elif kind is _Message.STATE:
            follower.settled_step = step
            held_bytes = sum(size for _, size in follower.states.values())
            if step >= self._verdict.step and held_bytes < _MOST_HELD_BYTES:
                follower.states[step, False] = state
