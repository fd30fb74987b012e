import fcntl
import socket

import pytest

from budwood.system.open_files import raise_limit
from budwood.transport.mesh import Mesh, PeerLost


def test_a_death_is_seen_on_a_descriptor_that_select_would_refuse():
    if raise_limit(2048) < 2048:
        pytest.skip("needs 2,048 open files")
    ours, theirs = socket.socketpair()
    mesh = Mesh(rank=0, size=2)
    with ours, socket.socket(fileno=fcntl.fcntl(ours, fcntl.F_DUPFD, 1500)) as high:
        mesh._outgoing[1] = high
        with theirs:
            mesh.require_peers_alive()
        with pytest.raises(PeerLost):
            mesh.require_peers_alive()
