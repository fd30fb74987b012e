import os
import shutil
import subprocess
from pathlib import Path

import pytest

import budwood as bw
from benchmarks.offline import go_offline
from budwood.backends.host import free_port
from tests.cluster.trials import counter, own_agent
from tests.helpers import PauseEveryStep, checkpoints_on_disk, column, first_time, wait_for


@pytest.fixture
def url(tmp_path):
    return f"file://{tmp_path}/store"


def stored():
    return sorted(path.stem for path in Path("store").glob("*/*.tar"))


def test_checkpoints_are_kept_at_the_url_and_the_best_comes_home(tune, two_hosts, url):
    def each(step):
        if step == 2 and first_time("lost"):
            own_agent().kill()

    options = {"scheduler": PauseEveryStep(), "keep_checkpoints": 2, "args": {"each": each}}
    space = {"x": bw.grid(range(5))}
    run = tune(counter, space, path="run", checkpoint_url=url, **options, **two_hosts)
    assert all(column(trial, "loss") == [-1, -2, -3, -4] for trial in run.trials)
    assert checkpoints_on_disk("run") == [run.best.checkpoint.path.name] and len(stored()) == 2
    shutil.move("run", "moved")
    assert bw.load("moved").trials[1].checkpoint.load()["state"]["sum"] == 4


def test_a_run_takes_up_a_url_and_then_needs_it(train, url):
    train(counter, path="job", max_steps=1)
    assert train(counter, path="job", max_steps=2, checkpoint_url=url).step == 2
    for other in (None, f"{url}-2"):
        with pytest.raises(ValueError, match=f"it needs checkpoint_url='{url}'"):
            train(counter, path="job", checkpoint_url=other)
    shutil.rmtree("job/checkpoints")
    os.rename("store", "unmounted")
    for call in (
        lambda: train(counter, path="job", checkpoint_url=url),
        lambda: bw.load("job").best.checkpoint,
    ):
        with pytest.raises(bw.StorageError, match="that storage is not mounted"):
            call()
    os.rename("unmounted", "store")
    job = train(counter, path="job", checkpoint_url=f"{url}/")
    assert column(job, "loss") == [-1, -2, -3, -4] and job._record.attempts[-1].from_step == 2
    again = train(counter, start_from=job.checkpoint, checkpoint_url=url)
    assert again.step == 4 and stored() == [job.checkpoint.path.name]


def test_a_store_that_fails_ends_the_run_and_loses_nothing(train, url):
    def each(step):
        if step == 2 and first_time("broken"):
            os.rename("store", "aside")
            Path("store").touch()

    options = {"path": "job", "checkpoint_url": url, "checkpoint_every": 0, "args": {"each": each}}
    with pytest.raises(bw.StorageError, match=r"cannot write the checkpoints at.*To continue"):
        train(counter, **options)
    os.unlink("store")
    os.rename("aside", "store")
    job = train(counter, **options)
    assert column(job, "loss") == [-1, -2, -3, -4] and job._record.attempts[-1].from_step == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint_url": "folder"}, "must be a URL like"),
        ({"checkpoint_url": "file:///a::b"}, "must be a URL like"),
        ({"checkpoint_url": "file://folder"}, "an absolute path"),
        ({"checkpoint_url": "nosuch://folder"}, "Protocol not known"),
        ({"checkpoint_url": "memory://folder"}, "not the same for every host"),
        ({"checkpoint_url": "file:///dev/null/folder"}, "cannot write the checkpoints"),
        ({"checkpoint_url": "file:///folder", "backend": "inline"}, "needs worker processes"),
    ],
)
def test_a_url_that_cannot_work_is_refused(train, options, message):
    with pytest.raises((ValueError, bw.StorageError), match=message):
        train(lambda config: first_time("ran"), **options)
    assert not os.path.exists("ran")


@pytest.fixture
def s3(scripts):
    """Starts a server that imitates S3, and returns the variables that lead to it."""
    port = free_port()
    with open("server.log", "w") as log:
        arguments = "-m", "moto.server", "-H", "127.0.0.1", "-p", port
        scripts.start(*arguments, env=go_offline(), stdout=log, stderr=subprocess.STDOUT)
    wait_for(lambda: "Running on" in Path("server.log").read_text())
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@pytest.mark.slow
def test_a_mistyped_bucket_is_refused_and_not_created(on, scripts, s3):
    program = scripts.write("""
        import fsspec, pytest, s3fs
        from tests.cluster.trials import counter

        store = fsspec.filesystem("s3")
        store.mkdir("bucket")
        with pytest.raises(bw.StorageError, match="there is no bucket 'bukcet'"):
            bw.train(lambda config: Path("ran").touch(), path="run", checkpoint_url="s3://bukcet/a")
        assert store.ls("", refresh=True) == ["bucket"] and not os.path.exists("ran")

        # These credentials may use their own prefix, and nothing else of the bucket.
        async def call(self, method, *given, original=s3fs.S3FileSystem._call_s3, **named):
            if not named.get("Key", named.get("Prefix", "")).startswith("own/"):
                raise PermissionError("Access Denied")
            return await original(self, method, *given, **named)

        s3fs.S3FileSystem._call_s3 = call
        store.clear_instance_cache()
        assert bw.train(counter, path="run", checkpoint_url="s3://bucket/own").best.step == 4
    """)
    scripts.finish(on("local", **s3)(program))


@pytest.mark.slow
def test_on_s3(on, scripts, s3):
    start = on("mpi", **s3)
    program = scripts.write("""
        import fsspec
        from tests.cluster.trials import counter

        fsspec.filesystem("s3").makedirs("bucket", exist_ok=True)
        pbt = bw.PBT(population=4, interval=2, synchronous=True, copy_values=False)
        space = {"size": 1_500_000, "x": bw.uniform(0, 1)}
        options = {"backend": "mpi", "path": "run", "checkpoint_url": "s3://bucket/runs"}
        run = bw.tune(counter, space, minimize="loss", scheduler=pbt, **options)
        names = [name.rpartition("/")[2] for name in fsspec.filesystem("s3").find("bucket/runs")]
        kept = {c.id for trial in run.trials for c in trial._record.checkpoints}
        assert sorted(names) == [*sorted(f"{name}.tar" for name in kept), "run"], (names, kept)
        assert len(os.listdir("run/checkpoints")) == 1
        for trial in run.trials:
            assert trial.status == "stopped" or trial.checkpoint.load()["state"]["sum"][-1] == 4
    """)
    scripts.finish(start(program))
    assert bw.load("run").best.checkpoint.load()["state"]["sum"][-1] == 4
