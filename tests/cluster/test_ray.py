import os
import signal
import sys
import textwrap
import time
from functools import partial
from pathlib import Path

import psutil
import pytest

import budwood as bw
from tests.helpers import column, notes, statuses, trials_at, wait_for

PRELUDE = "from tests.helpers import note, notes, wait_for\n"


@pytest.fixture
def start(on, scripts):
    return lambda source: on("ray")(scripts.write(PRELUDE + textwrap.dedent(source)))


def test_a_search_outlives_a_node_and_a_frozen_agent_and_uses_a_new_node(
    start, scripts, ray_cluster
):
    driver = start("""
        import psutil
        from budwood import limits

        def fn(config):
            state = {"sum": 0}
            for step in bw.steps(3, state=state):
                if step == 2 and config["x"] >= 4 and not os.path.exists("go"):
                    note("held", f"{os.getpid()} {psutil.Process().parent().ppid()}")
                    wait_for(Path("go").exists)
                state["sum"] += config["x"]
                note("steps", f"{config['x']} {step}")
                bw.report(loss=state["sum"])

        limits.HOST_SILENCE = 5
        options = {"backend": "ray", "path": "run", "checkpoint_every": 0, "score": "last"}
        bw.tune(fn, {"x": bw.grid(range(12))}, minimize="loss", **options)
    """)

    def held(count):
        wait_for(lambda: len(notes("held")) == count)
        return [tuple(map(int, line.split())) for line in notes("held")]

    lost, frozen = {agent for _, agent in held(4)}
    finished = [repr(trial.history) for trial in trials_at("run")[:4]]
    ray_cluster.remove(ray_cluster.node_of(lost))
    new = ray_cluster.add()
    assert {ray_cluster.node_of(worker) for worker, _ in held(6)[4:]} == {new}

    os.kill(frozen, signal.SIGSTOP)
    os.kill(relay := psutil.Process(frozen).ppid(), signal.SIGSTOP)
    held(8)
    Path("go").touch()  # The frozen agent's workers go on too, and have a result to tell.
    for pid in (frozen, relay):
        os.kill(pid, signal.SIGCONT)
    output = scripts.finish(driver)
    run = bw.load("run")
    assert output.count(" was lost: ") == 2 and statuses(run) == ["completed"] * 12
    assert [repr(trial.history) for trial in run.trials[:4]] == finished
    assert all(column(t, "loss") == [t.id, 2 * t.id, 3 * t.id] for t in run.trials)
    assert len([line for line in notes("steps") if not line.endswith("2")]) == 24
    wait_for(lambda: not psutil.pid_exists(frozen))


@pytest.mark.slow
def test_training_outlives_a_node_and_takes_in_a_new_one(start, scripts, ray_cluster):
    from tests.parallel.training import assert_like_a_plain_loop, classifier

    driver = start("""
        from tests.parallel.training import Budwood, classifier

        class Slowly(Budwood):
            @staticmethod
            def backward(model, loss, batch):
                time.sleep(0 if os.path.exists("hurry") else 0.5)
                return Budwood.backward(model, loss, batch)

        options = {"backend": "ray", "path": "job", "workers": (1, 4)}
        bw.train(classifier, {"steps": 20}, args={"api": Slowly}, **options)
    """)

    def size():
        time.sleep(0.05)  # The nodes need the cores more than this poll does.
        lines = notes("sizes")
        return int(lines[-1].split()[1]) if lines else 0

    wait_for(lambda: size() == 4 and column(trials_at("job")[0], "pid"))
    ray_cluster.remove(ray_cluster.node_of(column(trials_at("job")[0], "pid")[0]))
    wait_for(lambda: size() == 2)
    ray_cluster.add()
    wait_for(lambda: size() == 4)
    Path("hurry").touch()
    scripts.finish(driver)
    assert_like_a_plain_loop(classifier, {"steps": 20}, job := bw.load("job").best)
    assert len(job._record.attempts) == 1


@pytest.mark.slow
def test_it_holds_what_it_uses_and_shows_what_it_wants(start, scripts):
    driver = start("""
        import ray, threading
        from budwood.backends.cluster.engines import ray_reservations

        def groups(state):
            return sum(own["state"] == state for own in ray.util.placement_group_table().values())

        def free():
            return ray.available_resources().get("CPU", 0)

        def fn(config):
            note("began", config["x"])
            wait_for(Path(f"end-{config['x']}").exists)
            return 0

        ray.init()
        other = ray.remote(num_cpus=1)(lambda path: wait_for(path.exists))
        blocker = other.remote(Path("unblock").absolute())
        wait_for(lambda: free() == 3)
        options = {"minimize": "loss", "backend": "ray", "parallel": 6}
        ray_reservations.TURN_SECONDS = 0.5
        arguments = fn, {"x": bw.grid(range(6))}
        run = threading.Thread(target=bw.tune, args=arguments, kwargs=options, daemon=True)
        run.start()
        wait_for(lambda: (len(notes("began")), groups("PENDING"), free()) == (3, 3, 0))

        waiting = other.remote(Path.cwd())  # It gets the place of the next trial that ends.
        time.sleep(1)
        Path("end-0").touch()
        ray.get(waiting, timeout=30)
        for name in ("unblock", "end-1", "end-2", "end-3", "end-4"):
            Path(name).touch()
        wait_for(lambda: (len(notes("began")), groups("PENDING"), free()) == (6, 0, 3))
        Path("end-5").touch()
        run.join()
        wait_for(lambda: free() == 4)
    """)
    assert "6 completed" in scripts.finish(driver)


@pytest.mark.slow
def test_a_run_waits_for_gpus_and_each_trial_sees_its_own(start, scripts, ray_cluster):
    driver = start("""
        from budwood.backends.cluster.driver_side import capacity

        def fn(config):
            note("seen", os.environ["CUDA_VISIBLE_DEVICES"])
            return wait_for(lambda: len(notes("seen")) == 4) * 1

        capacity._SECONDS_BEFORE_EXPLAINING = 0.5
        bw.tune(fn, {"x": bw.grid(range(4))}, minimize="loss", backend="ray", cpus=0.5, gpus=0.5)
    """)
    waiting = next(line for line in driver.stderr if line.startswith("budwood:"))
    assert "cpus=0.5 and gpus=0.5, and holds 0 cores" in waiting and " 0 GPUs" in waiting
    node = ray_cluster.add(num_gpus=2)
    try:
        scripts.finish(driver)
    finally:
        ray_cluster.remove(node)
    assert sorted(notes("seen")) == ["0", "0", "1", "1"]


def test_calls_carry_the_bytes_only_where_no_direct_connection_may(start, scripts):
    scripts.finish(
        start("""
        import ray
        from unittest.mock import patch
        from budwood.backends.cluster.engines import direct_connection, ray_calls

        def calls_of_a_job(path):
            client = ray_calls.RelayClient
            with patch.object(client, "_make", autospec=True, side_effect=client._make) as calls:
                job = bw.train(lambda config: {"y": 3}, backend="ray", path=path).best
            assert job.history[-1]["y"] == 3
            return calls.call_count

        ray.init()
        assert calls_of_a_job("direct") == 0
        with patch.object(direct_connection, "dial", side_effect=TimeoutError):
            assert calls_of_a_job("firewall") > 0
    """)
    )


@pytest.mark.parametrize(
    ("tls", "open_files", "may"), [("0", 1024, True), ("True", 1024, False), ("0", 600, False)]
)
def test_a_direct_connection_neither_undoes_tls_nor_takes_the_last_descriptors(
    monkeypatch, tls, open_files, may
):
    from budwood.backends.cluster.engines import ray_engine

    monkeypatch.setenv("RAY_USE_TLS", tls)
    monkeypatch.setattr(ray_engine.open_files, "raise_limit", partial(min, open_files))
    assert ray_engine.may_connect_directly(host_count=100) == may


def test_a_trial_that_fits_no_node_holds_no_other_up(start, scripts):
    scripts.finish(
        start("""
        class AllOthers(bw.Scheduler):
            def end_reason(self, run):
                return "the others are done" if len(run.ranking()) == 4 else None

        options = {"backend": "ray", "path": "run", "scheduler": AllOthers(), "minimize": "loss"}
        bw.tune(lambda c: 0, {"x": bw.grid([8, 1, 2, 0.5, 0.25])}, cpus=lambda c: c["x"], **options)
    """)
    )
    assert statuses(bw.load("run")) == ["pending", *["completed"] * 4]


@pytest.mark.slow
def test_a_run_moves_from_back_end_to_back_end_through_kills(on, scripts):
    program = scripts.write(f"""
        {PRELUDE}
        def fn(config):
            state = {{"by": ""}}
            for step in bw.steps(6, state=state):
                if state["by"].count(backend[0]) == 2 and step < 5:
                    note(backend, bw.context().dir)
                    time.sleep(1000)
                state["by"] += backend[0]

        backend = sys.argv[1]
        bw.train(fn, backend=backend, path="job", checkpoint_every=0)
    """)
    for backend in ("local", "ray"):
        driver = on(backend)(program, backend)
        wait_for(Path(backend).exists)
        driver.kill()
        wait_for(lambda: not scripts.alive())
    wait_for(lambda: not os.path.exists(notes("ray")[0]))
    scripts.finish(on("mpi")(program, "mpi"))
    assert bw.load("job").best.checkpoint.load()["state"]["by"] == "llrrmm"


def test_with_no_cluster_it_says_how_to_start_one(scripts, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    output = scripts.run("bw.train(print, backend='ray', path='job')", code=1)
    assert "`ray start --head`" in output and not os.path.exists("job")


def test_an_ordered_run_needs_a_number_of_slots(tune):
    with pytest.raises(ValueError, match="ordered=True needs fixed numbers for parallel"):
        tune(print, backend="ray", ordered=True)


@pytest.mark.parametrize(("backend", "module"), [("ray", "ray"), ("mpi", "mpi4py")])
def test_a_missing_extra_is_named(train, monkeypatch, backend, module):
    monkeypatch.setitem(sys.modules, module, None)
    # Another test may have imported the engine, which would then not look for Ray again.
    monkeypatch.delitem(sys.modules, "budwood.backends.cluster.engines.ray_engine", raising=False)
    with pytest.raises(bw.BudwoodError, match=f'pip install "{module}>='):
        train(print, backend=backend)


@pytest.mark.slow
def test_the_scripts_own_handler_of_sigterm_outlasts_the_run(start, scripts):
    driver = start("""
        signal.signal(signal.SIGTERM, lambda *_: note("handled", 1))
        bw.train(lambda config: {"y": 3}, backend="ray", path="run")
        signal.raise_signal(signal.SIGTERM)
    """)
    scripts.finish(driver)
    assert notes("handled") == ["1"]


def test_a_run_folder_in_the_cache_of_a_ray_job_is_warned_of(train, capfd):
    train(lambda config: {"y": 3}, path="runtime_resources/working_dir_files/_ray_pkg_1/run")
    assert "which Ray may remove once the job has ended" in capfd.readouterr().err
