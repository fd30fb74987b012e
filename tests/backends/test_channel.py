import socket

import pytest

from budwood.backends.local.channel import FROM_WORKER, TO_WORKER, Channel, ChannelLink, Leaving
from budwood.protocol.commands import Recall, StepReply


@pytest.fixture
def ends():
    agent_end, worker_end = socket.socketpair()
    with agent_end, worker_end:
        yield Channel(agent_end, FROM_WORKER), Channel(worker_end, TO_WORKER)


def test_a_recall_is_never_taken_for_a_reply_and_is_seen_once(ends):
    agent, worker = ends
    link = ChannelLink(worker)
    assert not link.take_recall()
    for command in (Recall(0, 1), StepReply(0, 1, go_on=True), Recall(0, 1)):
        agent.send(command)
    assert link.next_command() == StepReply(0, 1, go_on=True)
    assert [link.take_recall(), link.take_recall()] == [True, False]


def test_a_worker_that_exits_with_a_recall_unread_loses_none_of_its_messages(ends):
    agent, worker = ends
    agent.send(Recall(0, 1))
    worker.send(Leaving())
    worker.socket.close()
    assert agent.receive() == [Leaving()]
    with pytest.raises(EOFError):
        agent.receive()
