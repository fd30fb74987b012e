"""Bringing the state of the other ranks to the leader, in a group that is not elastic.

Only the leader knows whether a step is saved. So at the end of a step each *follower*, which is
any other rank, waits for the leader's *verdict*: go on, or send your state first. A follower never
waits long, as the leader may need it to go on. If no verdict comes in time, the follower sends its
state unasked, and the leader keeps that until it has come to the same step.

A follower's shards of sharded tensors go to the leader's disk instead, through `shard_spool.py`.

These messages have connections of their own, so the ranks' other calls need not be in step.
"""

from __future__ import annotations

import pickle
import select
import socket
import threading
import time
from collections.abc import Callable, Container
from contextlib import suppress
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from budwood.protocol.commands import Launch
from budwood.strategies.shard_spool import ShardSpool, SpooledFile, send_file
from budwood.system.sockets import send_pieces
from budwood.transport.framing import IncomingFrame, encode_header
from budwood.transport.sockets import Sockets, states_socket_name
from budwood.trial.exit_state import ExitState

if TYPE_CHECKING:
    from budwood.trial.checkpointing.ranks import RankState
    from budwood.trial.state.sharded import ShardedTensors

Capture = Callable[[], "tuple[RankState | None, ShardedTensors | None]"]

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
    """What a follower says. It adds its rank, a step, and for some kinds a content."""

    ENTERED_LOOP = auto()
    ENDED_STEP = auto()
    BEGAN_SHARDS = auto()
    PIECE_OF_SHARDS = auto()
    """The content is the name of a file, and its next bytes."""
    STATE = auto()
    """The content is the state, and the file of its shards. So it is for the next kind."""
    STATE_ON_LEAVING = auto()
    FINISHED = auto()


class _Verdict(NamedTuple):
    """The leader wants no state of a step before this one."""

    step: int
    known_blocks: set[str] | None
    """If this step's state is wanted, the digests of the blocks that need not be sent."""


class _HeldState(NamedTuple):
    """A follower's state, which the leader keeps until it has settled the step."""

    state: RankState | None
    file: SpooledFile | None
    nbytes: int


def _name(launch: Launch) -> str:
    return states_socket_name(launch.trial, launch.attempt)


def _send(sock: socket.socket, message: Any) -> None:
    """Raises OSError if the peer is gone, or takes nothing for `_ABSENT_SECONDS`."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    for piece in (encode_header(len(body)), body):
        unsent = memoryview(piece)
        while unsent:
            try:
                unsent = unsent[send_pieces(sock, [unsent]) :]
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
        self, launch: Launch, sockets: Sockets, spool: ShardSpool, capture: Capture
    ) -> None:
        assert launch.place is not None
        self._launch = launch
        self._rank = launch.place.rank
        self._leaders_host = launch.place.hosts[0]
        self._sockets = sockets
        self._spool = spool
        self._shares_leaders_disk = sockets.host == self._leaders_host
        self._files_written = 0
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
            self._give_state(_Message.STATE, step)
        elif self._verdict.step == step and self._verdict.known_blocks is not None:
            self._give_state(_Message.STATE, step, self._verdict.known_blocks)

    def leave_loop(self, step: int) -> None:
        """The leader takes this state only if it leaves its own loop in the same step."""
        if self._socket is not None and not self._has_left:
            self._has_left = True
            self._give_state(_Message.STATE_ON_LEAVING, step)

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

    def _give_state(self, kind: _Message, step: int, known_blocks: Container[str] = ()) -> None:
        state, tensors = self._capture()
        if state is not None:
            state = state.without(known_blocks)
        file = None if tensors is None else self._give_shards(step, tensors)
        self._say(kind, step, (state, file))
        if file is not None and self._socket is None:
            self._spool.remove(file)

    def _give_shards(self, step: int, tensors: ShardedTensors) -> SpooledFile:
        self._say(_Message.BEGAN_SHARDS, step)
        self._files_written += 1
        name = f"{self._launch.attempt}-{self._rank}-{self._files_written}"
        if self._shares_leaders_disk:
            return self._spool.write(name, tensors.file_content())

        def send(piece: bytes) -> None:
            self._say(_Message.PIECE_OF_SHARDS, step, (name, piece))

        return send_file(name, tensors.file_content(), send)

    def _say(self, kind: _Message, step: int, content: Any = None) -> None:
        if self._socket is None:
            return
        try:
            _send(self._socket, (kind, self._rank, step, content))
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
        self.is_writing_shards = False
        self.states: dict[tuple[int, bool], _HeldState] = {}
        """Each state, by its step and by whether the follower has left in it."""

    def tell(self, verdict: _Verdict) -> None:
        if self.socket is not None and self.answered_step < verdict.step:
            self.answered_step = verdict.step
            with suppress(OSError):
                _send(self.socket, verdict)


class StateCollector:
    """The leader's side. A thread reads the connections, so that no follower waits to send."""

    def __init__(
        self,
        launch: Launch,
        sockets: Sockets,
        spool: ShardSpool,
        exit_state: ExitState,
        hang_timeout: float,
    ) -> None:
        assert launch.place is not None
        self._sockets = sockets
        self._name = _name(launch)
        self._exit_state = exit_state
        self._hang_timeout = hang_timeout
        self._spool = spool
        spool.clear()  # An attempt that was killed may have left files.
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
                for key in [key for key in follower.states if key[0] <= step]:
                    self._drop(follower.states.pop(key))
                # Any other follower is told when it asks, so that no socket fills up with verdicts.
                if follower.step in (step - 1, step):
                    follower.tell(self._verdict)

    def collect(
        self, step: int, own: RankState, is_leaving: bool, meanwhile: Callable[[], None]
    ) -> dict[int, RankState | None]:
        """Returns each follower's state at this step, or None for one that has not given it."""
        known = {key for key, block in own.blocks.items() if len(block) >= _SMALLEST_SHARED_BLOCK}
        states: dict[int, RankState | None] = {}
        with self._changed:
            if not is_leaving:
                self._verdict = _Verdict(step, known)
                for follower in self._followers.values():
                    if follower.step == step:
                        follower.tell(self._verdict)
        meanwhile()
        began = time.monotonic()
        with self._changed:
            for rank, follower in self._followers.items():
                while (step, is_leaving) not in follower.states:
                    patience = self._patience(follower, step, is_leaving, bool(own.shards))
                    seconds_left = began + patience - time.monotonic()
                    if seconds_left <= 0:
                        break
                    self._changed.wait(seconds_left)
                held = follower.states.get((step, is_leaving))
                states[rank] = None if held is None else self._with_shard_file(rank, held)
                has_died = follower.is_gone and not follower.has_finished
                if states[rank] is None and has_died and not is_leaving:
                    self._exit_state.fail("lost", f"Connection closed by rank {rank} in a save")
                follower.is_awaited = states[rank] is not None
        return states

    def _with_shard_file(self, rank: int, held: _HeldState) -> RankState | None:
        if held.state is None or held.file is None:
            return held.state
        from budwood.checkpoints.shards import ShardFile, file_name

        if (error := self._spool.error_of(held.file)) is not None:
            self._exit_state.fail("storage", f"cannot write the shards of rank {rank}: {error}")
        part = replace(held.file.part, name=file_name(rank))
        return held.state._replace(shard_file=ShardFile(self._spool.path(held.file), part))

    def _drop(self, held: _HeldState) -> None:
        if held.file is not None:
            self._spool.remove(held.file)

    def _patience(
        self, follower: _Follower, step: int, is_leaving: bool, has_shards: bool
    ) -> float:
        if follower.has_finished or follower.settled_step >= step:
            return 0
        if follower.is_gone:
            # The driver ends the attempt meanwhile, and knows the true cause.
            return 0 if is_leaving else _ABSENT_SECONDS
        if follower.is_writing_shards:
            return self._hang_timeout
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
            self._spool.clear()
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
        kind, rank, step, content = pickle.loads(body)
        if kind is _Message.PIECE_OF_SHARDS:
            self._spool.append(*content)
            return
        with self._changed:
            follower = self._followers[rank]
            follower.socket = sock
            if kind in (_Message.STATE, _Message.STATE_ON_LEAVING):
                state, file = content
                nbytes = len(body) + (file.part.size if file else 0)
                self._hold(follower, kind, step, _HeldState(state, file, nbytes))
            self._note(follower, kind, step)
            self._changed.notify()

    def _note(self, follower: _Follower, kind: _Message, step: int) -> None:
        follower.is_in_loop = kind not in (_Message.STATE_ON_LEAVING, _Message.FINISHED)
        follower.is_writing_shards = kind is _Message.BEGAN_SHARDS
        if kind is _Message.FINISHED:
            follower.has_finished = True
        elif kind is _Message.ENDED_STEP:
            follower.step = step
            if step <= self._verdict.step:
                follower.tell(self._verdict)
        elif kind is _Message.STATE:
            follower.settled_step = step

    def _hold(self, follower: _Follower, kind: _Message, step: int, held: _HeldState) -> None:
        is_leaving = kind is _Message.STATE_ON_LEAVING
        has_room = sum(each.nbytes for each in follower.states.values()) < _MOST_HELD_BYTES
        # No checkpoint can do without a rank's shards, so those of the next step are always kept.
        is_needed_soon = held.file is not None and step <= self._verdict.step + 2
        if is_leaving or (step >= self._verdict.step and (has_room or is_needed_soon)):
            follower.states[step, is_leaving] = held
        else:
            self._drop(held)
