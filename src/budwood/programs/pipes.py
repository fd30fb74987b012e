"""Waiting for a running program's output and messages."""

from __future__ import annotations

import json
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress

from budwood import limits
from budwood.programs.listener import Listener
from budwood.transport import framing
from budwood.trial import program_client

_LONGEST_WAIT_SECONDS = 0.25
"""How late an exit may be noticed, if a process that was left behind holds the output open."""
_SHORTEST_WAIT_SECONDS = 0.0005
"""The first wait after the output has closed. The exit usually follows at once."""

_CHUNK_BYTES = 1 << 16
_LONGEST_LINE_BYTES = 1 << 22
_PROGRESS_BAR_BYTES = 1 << 12
_TAIL_BYTES = 1 << 15


class _Stream:
    """Copies the chunks of one stream to the log, and gives each line to the listener."""

    def __init__(self, listener: Listener, is_stderr: bool) -> None:
        self._listener = listener
        self._is_stderr = is_stderr
        self._unfinished = b""
        self.tail = b""
        """The last bytes of the stream."""

    def feed(self, chunk: bytes) -> None:
        write_to_log(chunk)
        self.tail = (self.tail + chunk)[-_TAIL_BYTES:]
        self._split(chunk)

    def end_line(self) -> None:
        """Pass on a last line that lacks its line end."""
        self._split(b"\n")

    def _split(self, chunk: bytes) -> None:
        # A progress bar may never end its line, so only its last states are kept.
        start = max(self._unfinished.rfind(b"\r", 0, -_PROGRESS_BAR_BYTES), 0)
        data = self._unfinished[start:][-_LONGEST_LINE_BYTES:] + chunk
        *lines, self._unfinished = data.split(b"\n")
        for line in lines:
            # Each line is decoded by itself, because each command of a script may print a BOM.
            self._listener.on_line(line.decode("utf-8-sig", errors="replace"), self._is_stderr)


def listen(process: subprocess.Popen[bytes], server: socket.socket, listener: Listener) -> str:
    """Give the program's output and messages to the listener, until the program has exited.

    Output is read before messages are, so that a message follows what was printed before it.
    Returns the end of the program's standard error.
    """
    assert process.stdout is not None
    assert process.stderr is not None
    errors = _Stream(listener, is_stderr=True)
    streams = {
        process.stdout.fileno(): _Stream(listener, is_stderr=False),
        process.stderr.fileno(): errors,
    }
    poller = select.poll()
    for descriptor in (*streams, server.fileno()):
        poller.register(descriptor, select.POLLIN)
    wait_seconds = _LONGEST_WAIT_SECONDS
    while True:
        has_exited = process.poll() is not None
        timeout_ms = 0 if has_exited else 1000 * wait_seconds
        ready = [descriptor for descriptor, _ in poller.poll(timeout_ms)]
        ready_streams = [descriptor for descriptor in streams if descriptor in ready]
        if ready_streams:
            for descriptor in ready_streams:
                if chunk := os.read(descriptor, _CHUNK_BYTES):
                    streams[descriptor].feed(chunk)
                else:
                    streams[descriptor].end_line()
                    poller.unregister(descriptor)
                    wait_seconds = _SHORTEST_WAIT_SECONDS
        elif ready:
            _answer_message(server, listener)
        elif has_exited:
            for stream in streams.values():
                stream.end_line()
            return errors.tail.decode(errors="replace")
        else:
            wait_seconds = min(2 * wait_seconds, _LONGEST_WAIT_SECONDS)


def write_to_log(output: bytes) -> None:
    """Copy a program's output to this worker's standard output, which is the trial's log."""
    sys.stdout.buffer.write(output)
    sys.stdout.flush()


def _answer_message(server: socket.socket, listener: Listener) -> None:
    connection, _ = server.accept()
    with connection:
        try:
            body = framing.receive_frame(connection, limits.MESSAGE_BYTES)
        except framing.ConnectionClosed:
            return  # The sender was killed in the middle of the message.
        answer = listener.on_message(*json.loads(body))
        with suppress(OSError):
            connection.sendall(program_client.YES if answer else program_client.NO)
