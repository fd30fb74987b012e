import os
import time

import psutil
import pytest

import budwood as bw
from budwood.system.cores import usable_cpus
from tests.helpers import WITHOUT_COMPILER, note, notes, statuses, wait_for
from tests.marks import needs_torch


def spans(run):
    """For each trial, the trials that ran at the same time as it."""
    times = [(t.history[0]["from"], t.history[0]["to"]) for t in run.trials]
    return [
        {other for other, (start, end) in enumerate(times) if start < own[1] and own[0] < end}
        for own in times
    ]


def nap(config):
    began = time.monotonic()
    time.sleep(0.05)
    devices = os.environ["CUDA_VISIBLE_DEVICES"]
    return {"loss": 0, "from": began, "to": time.monotonic(), "devices": devices}


@pytest.mark.slow_except("imported early")
@pytest.mark.parametrize("late", [False, True], ids=["imported early", "imported in the trial"])
@needs_torch
def test_thread_pools_have_the_trials_cores(scripts, two_cores, late):
    scripts.run(
        f"""
        import importlib, threadpoolctl
        load = lambda: [importlib.import_module(name) for name in ("numpy", "torch")][1]
        if {not late}:
            load()

        def fn(config):
            sizes = {{load().get_num_threads()}}
            sizes |= {{pool["num_threads"] for pool in threadpoolctl.threadpool_info()}}
            return {{"loss": 0, "sizes": str(sizes)}}

        space = {{"cpus": bw.grid([1, 2]), "x": bw.grid([1, 2])}}
        bw.tune(fn, space, cpus=lambda config: config["cpus"], minimize="loss", path="run")
    """,
        env=WITHOUT_COMPILER,
    )
    assert [t.history[0]["sizes"] for t in bw.load("run").trials] == ["{1}", "{1}", "{2}", "{2}"]


@pytest.mark.linux
def test_a_pinned_driver_runs_one_trial_at_a_time(tune):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        run = tune(nap, {"x": bw.grid(range(3))})
    finally:
        os.sched_setaffinity(0, cores)
    assert spans(run) == [{0}, {1}, {2}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpus": 6400}, "cpus=6400 cannot fit"),
        ({"gpus": 3}, "gpus=3 cannot fit: this process can see 2"),
        ({"gpus": 1.5}, "whole number or a fraction"),
        ({"gpus": 1, "parallel": 3}, "parallel=3 cannot fit.* room for 2"),
    ],
)
def test_a_request_that_cannot_fit_is_refused_at_once(tune, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    with pytest.raises(ValueError, match=message):
        tune(nap, path="run", **options)
    assert not os.path.exists("run")


def test_resources_can_depend_on_the_configuration(tune):
    cores = usable_cpus()
    space = {"cpus": bw.grid([0.4, 0.3, cores, 0.2, cores + 1])}
    run = tune(nap, space, cpus=lambda config: config["cpus"])
    assert "cannot fit" in run.trials.pop().reason
    assert spans(run)[2] == {2}
    assert statuses(run) == ["completed"] * 4


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(0, [""] * 2), (1, ["3", "GPU-b"]), (0.5, ["3", "3", "GPU-b", "GPU-b"]), (2, ["3,GPU-b"])],
)
def test_gpus_are_shared_out_whole_or_in_parts(tune, monkeypatch, gpus, expected):
    def fn(config):
        note("running", 1)
        wait_for(lambda: len(notes("running")) >= len(expected), seconds=20)
        return nap(config)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-b")
    run = tune(fn, {"x": bw.grid(range(len(expected)))}, gpus=gpus, cpus=0.25)
    assert sorted(trial.history[0]["devices"] for trial in run.trials) == expected


@pytest.mark.linux
def test_a_gpu_is_handed_on_only_once_its_last_holder_is_gone(tune, monkeypatch):
    def fn(config):
        earlier = [int(pid) for pid in notes("holders") if int(pid) != os.getpid()]
        note("holders", os.getpid())
        if config["x"] == 1:
            if (child := os.fork()) == 0:
                os.setsid()
                time.sleep(60)
                os._exit(0)
            note("holders", child)
        return sum(map(psutil.pid_exists, earlier))

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    space = {"x": bw.grid(range(6))}
    run = tune(fn, space, gpus=lambda config: 0.6 if config["x"] > 3 else 1)
    assert [trial.score for trial in run.trials] == [0] * 6
    assert len(set(notes("holders"))) == 4


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1),
        ("0::/", {"cpu.max": "300000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("1:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "200000"}, 2),
        ("1:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 8),
    ],
)
@pytest.mark.linux
def test_control_groups_limit_the_cores(tmp_path, monkeypatch, membership, files, limit):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    for name, text in {
        "cgroup": membership,
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cpus(tmp_path / "cgroup", tmp_path) == limit
