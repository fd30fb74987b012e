"""Each way in which Windows differs, at the one function of `budwood.system` that knows of it."""

from pathlib import PureWindowsPath

from budwood.system.disk import sqlite_uri


def test_a_tree_is_synced_and_keeps_its_bytes(windows):
    windows.run(r"""
        from budwood import files
        from budwood.system import disk

        Path("source").write_bytes(b"\n\x1a")
        Path("source").chmod(0o444)
        files.copy_path(Path("source"), Path("tree/copy"))
        assert Path("tree/copy").stat().st_mode & 0o200
        files.sync_tree(Path("tree"))
        with disk.open_or_create("tree/copy") as file:
            assert file.read() == b"\n\x1a"
    """)


def test_a_rename_waits_for_a_file_to_be_closed(windows):
    windows.run("""
        import threading
        from budwood.files import write_atomically

        Path("target").write_text("old")
        with write_atomically(Path("target")) as temporary:
            temporary.write_text("new")
            threading.Timer(0.02, open("target").close).start()
        assert Path("target").read_text() == "new"
    """)


def test_one_process_at_a_time_has_a_lock(windows):
    windows.run("""
        import subprocess
        from budwood.system import disk

        descriptor = os.open("lock", os.O_RDWR | os.O_CREAT)
        if sys.argv[1:]:
            sys.exit(7 if disk.try_to_lock(descriptor) else 8)
        assert disk.try_to_lock(descriptor)
        assert subprocess.call([sys.executable, __file__, "other"]) == 8
        disk.unlock_before_closing(descriptor)
        assert subprocess.call([sys.executable, __file__, "other"]) == 7
    """)


def test_a_mapped_drive_is_not_local(windows):
    windows.run("""
        import psutil
        from types import SimpleNamespace
        from budwood.system import file_systems

        drive = SimpleNamespace(mountpoint=Path.cwd().anchor, fstype="NTFS", opts="rw,fixed")
        psutil.disk_partitions = lambda all: [drive]
        assert file_systems.is_local(Path("run"))
        drive.opts = "rw,remote"
        assert not file_systems.is_local(Path("run"))
    """)


def test_sqlite_gets_a_uri_for_a_path_with_a_drive_letter():
    path = PureWindowsPath(r"C:\runs\50% #1\record.sqlite")
    assert sqlite_uri(path, "rw") == "file:///C:/runs/50%25%20%231/record.sqlite?mode=rw"
