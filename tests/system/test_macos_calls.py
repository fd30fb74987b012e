"""Each way in which macOS differs, at the one function of `budwood.system` that knows of it."""

import sys
from subprocess import PIPE

import pytest

from tests.helpers import wait_for


def test_a_queue_does_not_block_on_a_full_socket_or_send_two_gigabytes_at_once(macos):
    macos.run("""
        import mmap, socket
        from budwood.transport.framing import IncomingFrame
        from budwood.transport.send_queue import SendQueue

        sender, receiver = socket.socketpair()
        queue = SendQueue(sender)
        untouched_memory = memoryview(mmap.mmap(-1, 1 << 31))
        queue.add([untouched_memory])
        assert not queue.flush()
        frame = IncomingFrame()
        frame._unfilled = untouched_memory
        assert not frame.read(receiver)
        assert 0 < len(untouched_memory) - len(frame._unfilled) < 100_000
    """)


def test_descriptors_wait_for_room_in_a_full_socket(macos):
    macos.run("""
        import errno, socket, threading
        from budwood.system import sockets

        sender, receiver = socket.socketpair()
        sender.setblocking(False)
        unread = sender.send(bytes(1 << 20))
        try:
            sockets.send_descriptors(sender, b"!", [1], timeout=0)
        except OSError as error:
            assert error.errno in (errno.EMSGSIZE, errno.EAGAIN)
        else:
            sys.exit("the socket was not full")
        threading.Timer(0.02, receiver.recv, [unread, socket.MSG_WAITALL]).start()
        sockets.send_descriptors(sender, b"!", [1])
        data, (descriptor,) = sockets.receive_descriptors(receiver, size=1, count=1)
        assert data == b"!" and os.path.sameopenfile(descriptor, 1)
    """)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows passes no descriptors")
@pytest.mark.parametrize("system", ["scripts", "macos"])
def test_a_descriptor_over_the_limit_on_open_files_is_named_as_the_cause(request, system):
    source = """
        import resource, socket
        from budwood.system import sockets

        sender, receiver = socket.socketpair()
        sockets.send_descriptors(sender, b"!", [1])
        resource.setrlimit(resource.RLIMIT_NOFILE, (receiver.fileno() + 1,) * 2)
        try:
            sockets.receive_descriptors(receiver, size=1, count=1)
        except RuntimeError as error:
            print(error)
    """
    assert "too many open files" in request.getfixturevalue(system).run(source)


def test_a_server_outlives_a_client_that_died_before_it_was_accepted(macos):
    macos.run("""
        import tempfile
        from budwood.system.sockets import new_socket_folder_path
        from budwood.transport.connections import Server
        from budwood.transport.sockets import Sockets

        # The folder of a cluster's host lies too deep for a socket's path.
        folder = new_socket_folder_path(f"{tempfile.gettempdir()}/budwood-host-12345678/run")
        os.mkdir(folder)
        sockets = Sockets("here", folder)
        server = Server(sockets, "1000000-1000-1000")
        sockets.dial("here", "1000000-1000-1000").close()
        while not (received := server.wait(60)):
            pass
        assert [each.message for each in received] == [None]
        server.close()
        os.rmdir(folder)
    """)


def test_a_killed_worker_takes_along_a_child_that_left_its_group(macos):
    worker = macos.start(
        macos.write("""
        import subprocess

        child = subprocess.Popen([sys.executable, "-c", "input()"], start_new_session=True)
        print(child.pid, flush=True)
        time.sleep(600)
    """),
        stdin=PIPE,
    )
    worker.stdout.readline()
    assert len(macos.alive()) == 2
    macos.run(f"""
        from budwood.system.processes import kill_with_descendants

        kill_with_descendants({worker.pid})
    """)
    assert wait_for(lambda: not macos.alive())
    worker.stdin.close()


def test_the_limit_on_open_files_rises_from_256_as_far_as_the_system_allows(macos):
    macos.run("""
        import resource
        from budwood.system import open_files

        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard_limit))
        open_files.require_room_for(2)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024
        assert open_files.raise_limit(1 << 30) >= min(10_240, hard_limit)
    """)


def test_the_drive_is_flushed_after_a_checkpoint_and_again_after_the_record(macos):
    output = macos.run("""
        import fcntl
        from budwood import files
        from budwood.layout import Layout
        from budwood.store.syncer import Syncer

        fcntl.fcntl = lambda descriptor, command: print("flush", command)
        files.sync_file = lambda path: print(path.name)
        layout = Layout.at("run")
        layout.checkpoint("new").mkdir(parents=True)
        syncer = Syncer(layout, lambda ids: print("remove", *ids) or ids)
        syncer._unsynced = ["new"]
        syncer.remove_after_sync("old", 1)
        syncer.flush()
    """)
    expected = "new checkpoints flush 51 record.sqlite-wal run flush 51 remove old"
    assert " ".join(output.split()).startswith(expected)


def test_a_share_is_known_whatever_the_case_of_its_path(macos):
    macos.run("""
        import psutil
        from types import SimpleNamespace as Mount
        from budwood.system import file_systems

        psutil.disk_partitions = lambda all: [
            Mount(mountpoint="/", fstype="apfs", opts="rw"),
            Mount(mountpoint="/Volumes/Team", fstype="smbfs", opts="rw"),
        ]
        assert file_systems.is_local(Path("/Users/ada/run"))
        assert not file_systems.is_local(Path("/volumes/team/run"))
    """)


def test_the_users_process_is_never_forked_to_load_ahead(macos):
    output = macos.run("""
        from budwood.trial.loading import Loader

        bw.batches([1, 2], batch_size=1, prefetch=2)
        sys.modules["torch"] = None
        source = type("SlowSource", (), {"is_slow": True})
        assert Loader(source, None, processes=2, seed=0)._processes == 0
    """)
    assert "prefetch=2 has no effect, as only Linux can safely fork" in output
