"""Asking a server several things without waiting, so that a worker needs no thread to overlap."""

from __future__ import annotations

from collections import deque
from typing import Any

from budwood.transport.connections import ServerConnection


class Pipeline:
    """Matches a server's answers with the questions. A server answers in the order of asking."""

    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection
        self._awaited: deque[Answer] = deque()

    def tell(self, message: object) -> None:
        """Send a message that has no answer."""
        self._connection.send(message)

    def ask(self, message: object) -> Answer:
        """Send a message. Its answer may be waited for at any later time, or never."""
        self._connection.send(message)
        answer = Answer(self)
        self._awaited.append(answer)
        return answer

    def receive_one(self) -> None:
        value = self._connection.receive()
        answer = self._awaited.popleft()
        answer.value = value
        answer.has_come = True


class Answer:
    """The answer to one message, which may still be on its way."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.has_come = False
        self.value: Any = None
        self._pipeline = pipeline

    def wait(self) -> Any:
        while not self.has_come:
            self._pipeline.receive_one()
        return self.value
