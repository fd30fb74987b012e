import os
import subprocess
from pathlib import Path

import pytest

import budwood as bw
from budwood import files
from tests.helpers import column, note, notes, query, statuses, wait_for

GRID = {"x": bw.grid([1, 2])}


def simple(config):
    return config["x"]


def counting(config):
    state = {"count": 0}
    for step in bw.steps(6, state=state):
        state["count"] += 1
        note("steps", step)
        bw.report(state)


@pytest.fixture
def own_mounts():
    """A command prefix under which a program can mount file systems that only it sees."""
    prefix = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    Path("disk").mkdir()
    try:
        subprocess.run([*prefix, "mount", "-t", "tmpfs", "none", "disk"], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs a private mount namespace")
    return prefix


@pytest.mark.parametrize("filler", ["checkpoint", "record", "log"])
def test_a_full_disk_is_a_clear_error_and_the_run_goes_on_later(scripts, own_mounts, filler):
    output = scripts.run(
        f"""
        os.system("mount -t tmpfs -o size=3m none disk")

        def fn(config):
            state = {{}}
            for step in bw.steps(4, state=state):
                large = "x" * 9000 * (config["x"] > 2)
                state["data"] = large * 400 * ({filler!r} == "checkpoint")
                print(large * 200 * ({filler!r} == "log"))
                count = 100 * ({filler!r} == "record")
                bw.report({{f"m{{n}}": large for n in range(count)}}, loss=-step)

        def tune():
            space = {{"x": bw.grid(range(4))}}
            return bw.tune(fn, space, minimize="loss", parallel=1, path="disk/run")

        try:
            tune()
        except bw.StorageError as error:
            print("error:", error)
        print([trial.status for trial in bw.load("disk/run").trials][:3])
        os.system("mount -o remount,size=100m disk")
        print([len(trial.history) for trial in tune().trials if trial.status == "completed"])
        """,
        prefix=own_mounts,
    )
    error = next(line for line in output.splitlines() if line.startswith("error:"))
    assert "No space left" in error or "disk is full" in error
    assert "['completed', 'completed', 'completed']" in output
    assert "[4, 4, 4, 4]" in output


def test_a_read_only_folder_is_refused_but_can_be_read(scripts, own_mounts):
    output = scripts.run(
        """
        os.system("mount -t tmpfs none disk")
        tune = lambda path: bw.tune(lambda c: 7, minimize="loss", path=path, quiet=True)
        tune("disk/run")
        assert os.system("mount -o remount,ro disk") == 0
        for path in ("disk/run", "disk/new"):
            try:
                tune(path)
            except bw.StorageError as error:
                print(error)
        print(bw.load("disk/run").best.score)
        """,
        prefix=own_mounts,
    )
    old, new, score = output.splitlines()
    assert "read-only" in old.lower()
    assert "read-only" in new.lower()
    assert score == "7.0"


def test_a_second_driver_is_refused(scripts, tune):
    name = scripts.write("""
        def fn(config):
            Path("started").touch()
            while not os.path.exists("go"):
                time.sleep(0.01)
            return config["x"]

        bw.tune(fn, {"x": bw.grid([1, 2])}, minimize="loss", path="run")
    """)
    process = scripts.start(name)
    wait_for(Path("started").exists)
    with pytest.raises(bw.StorageError, match="another driver"):
        tune(simple, GRID, path="run")
    Path("go").touch()
    scripts.finish(process)
    assert statuses(bw.load("run")) == ["completed"] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("run", "is a file"),
        ("run/notes.txt", "holds 'notes.txt'"),
        ("run/record.sqlite", "not a database"),
    ],
)
def test_what_is_not_a_run_is_left_alone(tune, name, message):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("my own words, which must stay as they are")
    with pytest.raises(bw.StorageError, match=message):
        tune(simple, GRID, path="run")
    assert Path(name).read_text() == "my own words, which must stay as they are"


def test_a_newer_format_is_refused(tune):
    tune(simple, GRID, path="run")
    query("run", "PRAGMA user_version = 99")
    before = Path("run/record.sqlite").read_bytes()
    for call in (lambda: bw.load("run"), lambda: tune(simple, GRID, path="run")):
        with pytest.raises(bw.StorageError, match=r"format 99.*upgrade Budwood"):
            call()
    assert Path("run/record.sqlite").read_bytes() == before


@pytest.mark.parametrize(("damaged", "redone"), [(1, "345"), (2, "012345")])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, capsys, damaged, redone):
    job = train(counting, total_steps=4, checkpoint_every=0, path="run")
    for folder in sorted(Path("run/checkpoints").iterdir())[-damaged:]:
        state = folder / "state.json"
        state.write_text(state.read_text().replace('"count": ', '"count":1'))
    with pytest.raises(bw.StorageError, match=r"state\.json does not match its checksum"):
        job.latest_checkpoint.load()
    assert column(train(counting, path="run"), "count") == [1, 2, 3, 4, 5, 6]
    assert "".join(notes("steps")) == "0123" + redone
    assert capsys.readouterr().err.count("is damaged") == damaged


def test_checkpoints_and_the_record_are_synced_while_the_run_goes_on(train, monkeypatch):
    def fn(config):
        bw.report(checkpoint={"a": 1})
        wait_for(lambda: {"state.json", "checkpoints", "record.sqlite-wal"} <= set(notes("synced")))

    monkeypatch.setattr(files, "sync_file", lambda path: note("synced", path.name))
    assert train(fn).status == "completed"
