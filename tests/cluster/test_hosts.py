"""What holds for hosts, whatever the engine."""

import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import budwood as bw
from budwood import limits
from budwood.backends.cluster import folder_transfer, user_modules
from budwood.backends.cluster.engines.socket_streams import SocketStreams
from tests.cluster.trials import counter, own_agent
from tests.helpers import PauseEveryStep, column, first_time, note, notes, wait_for


def test_a_trial_goes_on_where_its_checkpoint_is(tune, two_hosts):
    options = {"scheduler": PauseEveryStep(), "parallel": 2}
    run = tune(counter, {"x": bw.grid(range(2))}, **options, **two_hosts)
    assert sorted(column(trial, "host") for trial in run.trials) == [["north"] * 4, ["south"] * 4]


@pytest.mark.parametrize("size", [1, 3_000_000])
def test_what_was_announced_as_saved_outlives_its_host(tune, two_hosts, size, capsys):
    """A large checkpoint is written in the background, and counts only once it is home."""

    def each(step):
        note("steps", step)
        if step == 2 and first_time("lost"):
            wait_for(lambda: getattr(bw.load("run").trials[0].latest_checkpoint, "step", 0) == 2)
            (bw.context().dir / "late").touch()
            own_agent().kill()
            time.sleep(1000)
        (bw.context().dir / str(step)).touch()

    job = tune(counter, {"size": size}, args={"each": each}, path="run", **two_hosts).best
    assert notes("steps") == list("01223") and column(job, "loss") == [-1, -2, -3, -4]
    assert sorted(os.listdir(job.dir)) == list("0123")
    assert "the host north was lost: its agent has died" in capsys.readouterr().err


def test_a_frozen_agent_is_given_up_and_replaced(tune, two_hosts, monkeypatch, capsys):
    def each(step):
        if step == 2 and first_time("frozen"):
            note("pids", f"{own_agent().pid}\n{os.getpid()}")
            own_agent().suspend()

    monkeypatch.setattr(limits, "HOST_SILENCE", 3)
    job = tune(counter, args={"each": each}, **two_hosts).best
    assert column(job, "loss") == [-1, -2, -3, -4]
    assert "its agent has said nothing for 3 s" in capsys.readouterr().err
    assert not psutil.pid_exists(int(notes("pids")[0]))


def test_a_busy_driver_gives_no_host_up(tune, two_hosts, monkeypatch, capsys):
    class Slow(bw.Callback):
        def on_report(self, trial, metrics):
            time.sleep(3.5 * (metrics["step"] == 1))

    monkeypatch.setattr(limits, "HOST_SILENCE", 3)
    assert tune(counter, callbacks=[Slow()], step_timeout=3, **two_hosts).best.score == -4
    assert capsys.readouterr().err == ""


def test_a_log_comes_home_while_its_trial_runs(train, two_hosts):
    def fn(config):
        print("early")
        wait_for(lambda: bw.load("job").best.log == "early\n")
        sys.stdout.buffer.write(b"\xff late")

    assert train(fn, path="job", **two_hosts).log == "early\n\ufffd late"


def test_a_trials_folder_keeps_its_form(tune, two_hosts):
    odd = os.fsdecode(b"caf\xe9 1")

    def each(step):
        own = bw.context().dir
        if step == 0:
            (own / "empty").mkdir()
            (own / "changes").write_text("a file")
            (own / odd).write_bytes(bytes(3_000_000))
            (own / odd).chmod(0o755)
        elif step == 1:
            (own / "changes").unlink()
            (own / "changes/deep").mkdir(parents=True)
            (own / "changes/deep/none").touch()
            (own / "link").symlink_to(own / "changes")

    job = tune(counter, args={"each": each}, scheduler=PauseEveryStep(), **two_hosts).best
    assert sorted(str(path.relative_to(job.dir)) for path in job.dir.rglob("*")) == sorted(
        ["empty", odd, "changes", "changes/deep", "changes/deep/none", "link"]
    )
    assert (job.dir / "link/deep/none").exists()
    assert (job.dir / odd).stat().st_size == 3_000_000 and os.access(job.dir / odd, os.X_OK)


def test_a_damaged_checkpoint_is_passed_over(train, two_hosts):
    first = train(counter, path="job", max_steps=2, checkpoint_every=0)
    shutil.rmtree(first.latest_checkpoint.path)
    assert column(train(counter, path="job", **two_hosts), "loss") == [-1, -2, -3, -4]


def test_a_checkpoint_that_loses_a_file_on_its_way_to_a_host_is_sent_again(
    train, two_hosts, monkeypatch
):
    def with_a_hiccup(folder, list_folder=folder_transfer.list_folder):
        is_struck = folder.parent.name == "checkpoints" and first_time("struck")
        return {} if is_struck else list_folder(folder)

    options = {"path": "job", "args": {"each": lambda step: note("steps", step)}}
    train(counter, max_steps=2, **options)
    monkeypatch.setattr(folder_transfer, "list_folder", with_a_hiccup)
    assert column(train(counter, **options, **two_hosts), "loss") == [-1, -2, -3, -4]
    assert notes("steps") == list("0123") and os.path.exists("struck")


def test_a_damaged_copy_is_fetched_again(train, two_hosts):
    def each(step):
        note("steps", step)
        if step == 2 and first_time("harmed"):
            for file in bw.context().dir.parent.parent.glob("checkpoints/*/state.json"):
                file.unlink()
            os.kill(os.getpid(), signal.SIGKILL)

    train(counter, args={"each": each}, checkpoint_every=0, **two_hosts)
    assert notes("steps") == list("01223")


def test_a_slow_line_is_not_the_trials_fault(train, two_hosts, monkeypatch):
    def slowly(self, host, read=SocketStreams._read):
        time.sleep(len(data := read(self, host)) / 4e6)
        return data

    monkeypatch.setattr(SocketStreams, "_read", slowly)
    options = {"step_timeout": 2.5, "max_steps": 1, "path": "job"}
    job = train(counter, {"size": 2_000_000}, **options, **two_hosts)
    assert job.status == "completed" and job.checkpoint.load()["state"]["sum"].all()


def test_the_users_modules_reach_a_host_that_lacks_them(train, two_hosts, monkeypatch):
    Path("code/parts/inner").mkdir(parents=True)
    Path("code/parts/__init__.py").touch()
    Path("code/parts/inner/late.py").write_text("value = 2")
    Path("code/early.py").write_text(
        "def fn(config, remover):\n    from parts.inner import late\n    return late.value"
    )
    monkeypatch.syspath_prepend(os.path.abspath("code"))
    import early

    class Remover:
        def __reduce__(self):
            # The args are first looked at for their revision, and then packed once as a check.
            if not (first_time("looked at") or first_time("rehearsed")):
                shutil.rmtree("code")
            return tuple, ()

    job = train(early.fn, args={"remover": Remover()}, **two_hosts)
    assert column(job, "result") == [2] and not os.path.exists("code")


def test_only_the_users_own_code_is_sent(monkeypatch, tmp_path):
    sent = ["train.py", "package/__init__.py", "package/sub/a.py", "src/plain/b.py"]
    left = ["data/a/b/c/d/e.py", "package/data.csv", ".venv/d.py", "built/e.py", "built/f.so"]
    for name in (*(f"project/{name}" for name in sent + left), "site/g.py", "site/g.dist-info"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    monkeypatch.setattr(sys, "path", ["project", "site", *sys.path])
    roots = user_modules.collect(tmp_path / "copies")
    assert roots[0] == str(tmp_path / "project") and str(tmp_path / "site") not in roots
    copies = (str(path.relative_to("copies/0")) for path in Path("copies/0").rglob("*.*"))
    assert sorted(copies) == sorted(sent)
    assert user_modules.search_path(tmp_path / "copies", roots)[0] == roots[0]
    Path("project/train.py").write_text("older")
    assert user_modules.search_path(tmp_path / "copies", roots)[0] == str(tmp_path / "copies/0")


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ("import budwood; budwood.__version__ = '0.0.1'", "it has Budwood 0.0.1, and the driver"),
        ("import sys; sys.version_info = (3, 99, 0)", "it has Python 3.99, and the driver 3"),
        ("import sys; sys.modules['msgspec'] = None", "msgspec.*install Budwood there"),
        ("import sys; sys.modules['numpy'] = None", "could not load the function.*numpy"),
        ("import os; os._exit(1)", "no agent can be started"),
    ],
)
def test_a_host_that_differs_is_named_before_any_trial(tune, two_hosts, theirs, message):
    with pytest.MonkeyPatch.context() as patch:
        Path("sitecustomize.py").write_text(theirs)
        patch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
        with pytest.raises(bw.BudwoodError, match=f"(?s)on the host \\w+th, .*{message}"):
            tune(lambda config: note("ran", np.pi), **two_hosts)
    assert not notes("ran")


def test_a_long_path_for_scratch_folders_works_and_is_left_empty(train, two_hosts, monkeypatch):
    os.mkdir(folder := os.path.abspath("long" * 20))
    monkeypatch.setattr(tempfile, "tempdir", folder)
    assert len(train(lambda config: bw.barrier() or 1, workers=3, **two_hosts).returned) == 3
    assert os.listdir(folder) == []


def test_a_request_is_checked_against_the_hosts(tune, two_hosts):
    with pytest.raises(ValueError, match="cpus=3 cannot fit: the largest host may use 2"):
        tune(counter, cpus=3, **two_hosts)
    with pytest.raises(ValueError, match=r"workers=3 cannot fit.*room for 2"):
        tune(counter, cpus=1.5, workers=3, **two_hosts)


def test_ranks_on_another_host_get_their_own_state_back(train, two_hosts):
    def fn(config):
        own = np.zeros(100_000)
        for step in bw.steps(3, own=own):
            own += bw.context().world_rank
            bw.report(loss=-step, own=own[-1])

    job = train(fn, workers=3, minimize="loss", scheduler=PauseEveryStep(), **two_hosts)
    last = [job.history_of(rank)[-1] for rank in range(3)]
    assert {entry["host"] for entry in last} == {"north", "south"}
    assert ([entry["own"] for entry in last], job.inexact) == ([0, 3, 6], None)
    assert len(job._record.attempts) > 1


@pytest.mark.slow
def test_a_group_outlives_a_host_that_closes_nothing(train, two_hosts, monkeypatch):
    """All its processes stop, as if the cable were cut. Predictions then need one disk."""
    from budwood.torch import predict
    from tests.parallel.training import Budwood, X, assert_like_a_plain_loop, classifier, network

    class Cutting(Budwood):
        @staticmethod
        def backward(model, loss, batch):
            if batch.index == 15 and bw.context().world_rank == 0 and first_time("cut"):
                others = [*own_agent().children(recursive=True), own_agent()]
                note("fork server", os.getppid())
                for process in sorted(others, key=lambda process: process.pid == os.getpid()):
                    process.send_signal(signal.SIGSTOP)
            return Budwood.backward(model, loss, batch)

    def fn(config):
        classifier(config, Cutting)

    monkeypatch.setattr(limits, "HOST_SILENCE", 4)
    job = train(fn, {"steps": 3}, workers=(2, 4), **two_hosts)
    os.kill(int(notes("fork server")[0]), signal.SIGCONT)
    assert_like_a_plain_loop(classifier, {"steps": 3}, job)
    assert len(job._record.attempts) == 1 and set(column(job, "host")) == {"north", "south"}

    def predicting(config):
        predict(model := network(), model, X, "shared.npy", batch_size=10)
        predict(model, model, X, bw.context().dir / "apart.npy", batch_size=10)

    with pytest.raises(bw.RunFailed, match="a file system that they share"):
        train(predicting, workers=3, **two_hosts)
    assert np.allclose(np.load("shared.npy"), network()(X).detach())
