"""Frames, the send queue and the pickling of arrays, over socket pairs in this process."""

import os
import socket

import numpy as np
import pytest

from budwood import limits
from budwood.transport import array_pickling, framing
from budwood.transport.send_queue import SendQueue

BODIES = [b"first", b"", b"x" * 300]
STREAM = b"".join(map(framing.frame, BODIES))


@pytest.fixture
def pair():
    sender, receiver = socket.socketpair()
    with sender, receiver:
        yield sender, receiver


def deliver(queue, receiver):
    """Returns the body of the next frame, sending the queue's bytes as they find room."""
    incoming = framing.IncomingFrame()
    while not incoming.read(receiver):
        queue.flush()
    return incoming.body


@pytest.mark.parametrize("read_size", [1, 7, 8, 13, len(STREAM)])
def test_the_decoder_finds_each_frame_however_the_stream_is_cut(read_size):
    decoder = framing.FrameDecoder(bytes)
    bodies = []
    for start in range(0, len(STREAM), read_size):
        bodies += decoder.feed(STREAM[start : start + read_size])
    assert bodies == BODIES


def test_a_receiver_reads_nothing_beyond_its_frame(pair):
    sender, receiver = pair
    sender.sendall(STREAM + b"rest")
    assert framing.receive_frame(receiver, max_bytes=10) == BODIES[0]
    for body in BODIES[1:]:
        incoming = framing.IncomingFrame()
        assert incoming.read(receiver)
        assert incoming.body == body
    assert receiver.recv(10) == b"rest"


def test_a_connection_that_ends_inside_a_frame_is_an_error(pair):
    sender, receiver = pair
    sender.sendall(STREAM[:10])
    incoming = framing.IncomingFrame()
    assert not incoming.read(receiver)
    sender.close()
    with pytest.raises(framing.ConnectionClosed):
        incoming.read(receiver)


def test_a_message_has_a_bound(pair):
    sender, receiver = pair
    header = framing.encode_header(limits.MESSAGE_BYTES + 1)
    sender.sendall(header)
    with pytest.raises(RuntimeError, match="over the limit"):
        framing.IncomingFrame().read(receiver)
    with pytest.raises(RuntimeError, match="over the limit"):
        framing.FrameDecoder(bytes).feed(header)


def test_the_queue_sends_more_pieces_and_bytes_than_one_call_takes(pair):
    sender, receiver = pair
    pieces = [os.urandom(size) for size in range(3000)]
    queue = SendQueue(sender)
    queue.add(framing.frame_pieces(pieces))
    assert not queue.flush()
    assert deliver(queue, receiver) == b"".join(pieces)
    assert queue.is_empty


def test_a_buffer_may_change_once_the_queue_has_copied_it(pair):
    sender, receiver = pair
    buffer = bytearray(5_000_000)
    queue = SendQueue(sender)
    queue.add(framing.frame_pieces([buffer]))
    queue.flush()
    queue.copy_unsent()
    buffer[-1] = 1
    assert deliver(queue, receiver) == bytes(5_000_000)


def test_a_broken_connection_empties_the_queue(pair):
    sender, receiver = pair
    receiver.close()
    queue = SendQueue(sender)
    queue.add([b"lost"])
    with pytest.raises(ConnectionError):
        queue.flush()
    assert queue.is_empty


def test_large_arrays_arrive_aligned_and_are_not_copied():
    arrays = [np.ones(20_001, np.uint8), np.arange(5000.0), np.arange(3)]
    encoded = bytearray(b"".join(array_pickling.encode(arrays)))
    decoded = array_pickling.decode(encoded)
    assert all(map(np.array_equal, decoded, arrays))
    assert all(array.flags.aligned for array in decoded)
    is_view = [np.shares_memory(array, np.frombuffer(encoded, np.uint8)) for array in decoded]
    assert is_view == [True, True, False]
