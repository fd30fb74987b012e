import os
import shlex
import signal
import sys
import time
from pathlib import Path

import pytest

import budwood as bw
from benchmarks.launch import ROOT
from tests.cluster.launcher import MPICH, OPEN_MPI, RANK, mpiexec
from tests.helpers import column, notes, statuses, wait_for
from tests.system import hardware

BIN = Path(sys.executable).parent


def test_ranks_on_one_host_share_its_cores_and_only_the_first_goes_on(on, scripts, two_cores):
    program = scripts.write("""
        from tests.cluster.launcher import RANK
        from tests.helpers import note, notes, wait_for
        cores = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, [cores[int(os.environ[RANK]) % 2]])

        def fn(config):
            assert "SLURM_NTASKS" not in os.environ
            note("here", os.getpid())
            wait_for(lambda: len(notes("here")) >= 2)
            return len(os.sched_getaffinity(0))

        for name in ("first", "second"):
            bw.tune(fn, {"x": bw.grid(range(6))}, minimize="loss", backend="mpi", path=name)
        note("after", 1)
    """)
    scripts.finish(on("mpi", hosts=1, SLURM_NTASKS="2")(program))
    assert {trial.score for trial in bw.load("second").trials} == {2}
    assert len(set(notes("here"))) == 4 and notes("after") == ["1"]


def test_waiting_does_not_spin_and_no_trial_takes_the_job_down(on, scripts):
    program = scripts.write("""
        from tests.helpers import note

        def fn(config):
            note("waiting", 1)
            while not os.path.exists("go"):
                time.sleep(0.1)
            if config["x"] == 0:
                from mpi4py import MPI
                MPI.COMM_WORLD.Abort(3)
            return os.killpg(0, signal.SIGSEGV) if config["x"] == 1 else 0

        bw.tune(fn, {"x": bw.grid(range(4))}, minimize="loss", backend="mpi", path="run")
    """)
    job = on("mpi")(program)
    wait_for(lambda: len(notes("waiting")) == 4)
    ranks = [p for p in scripts.alive() if RANK in p.environ()]

    def seconds():
        return sum(sum(rank.cpu_times()[:2]) for rank in ranks)

    before = seconds()
    time.sleep(2)
    assert len(ranks) == 3 and seconds() - before < 0.3
    Path("go").touch()
    scripts.finish(job)
    assert statuses(bw.load("run")) == ["failed", "failed", "completed", "completed"]


def test_an_error_of_rank_0_ends_the_job(on, scripts):
    program = scripts.write("bw.train(print, backend='mpi', cpus=6400)")
    assert scripts.finish(on("mpi")(program), code=1).count("cpus=6400 cannot fit") == 1


@pytest.mark.slow
def test_the_slurm_script_saves_on_the_warning_and_goes_on_when_requeued(on, scripts):
    """mpiexec stands in for srun. Slurm sends its warning to every rank."""
    Path("srun").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, mpiexec()))} "$@"')
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >>asked')
    for name in ("srun", "scontrol"):
        os.chmod(name, 0o755)
    program = scripts.write("""
        from tests.helpers import note

        def fn(config):
            state = {"sum": 0}
            for step in bw.steps(500, state=state):
                note("steps", f"{config['x']} {step}")
                time.sleep(0 if os.path.exists("asked") else 0.1)
                state["sum"] += 1
                bw.report(loss=state["sum"])

        bw.tune(fn, {"x": bw.grid(range(4))}, minimize="loss", backend="mpi", path="run")
    """)
    start = on("mpi", PATH=f"{os.getcwd()}:{BIN}:{os.environ['PATH']}", SLURM_JOB_ID="7")

    def submit():
        return start(program, prefix=["bash", "-c", f'bash {ROOT}/examples/slurm.sh "$1"'])

    job = submit()
    wait_for(lambda: len({line[0] for line in notes("steps")}) == 4)
    for rank in [p for p in scripts.alive() if RANK in p.environ()]:
        rank.send_signal(signal.SIGTERM)
    scripts.finish(job, code=143)
    assert notes("asked") == ["requeue 7"] and statuses(bw.load("run")) == ["paused"] * 4
    scripts.finish(submit())
    assert len(notes("steps")) == len(set(notes("steps"))) == 2000 and len(notes("asked")) == 1
    assert all(column(trial, "loss")[-1] == 500 for trial in bw.load("run").trials)


def test_ranks_that_slurm_confines_to_their_own_gpus_are_hosts_of_their_own(on, scripts):
    """With --gpus-per-task and ConstrainDevices, each task sees another GPU as its GPU 0."""
    program = scripts.write("""
        from tests.cluster.launcher import RANK
        from tests.helpers import note, notes, wait_for

        def fn(config):
            note("seen", f"{os.environ['CUDA_VISIBLE_DEVICES']} {os.environ['REACHES']}")
            return wait_for(lambda: len(notes("seen")) == 2) * 0

        if os.environ[RANK] == "1":
            os.environ["REACHES"] = "GPU-b"
        space = {"x": bw.grid([0, 1])}
        bw.tune(fn, space, minimize="loss", backend="mpi", gpus=1, parallel=2)
    """)
    path = hardware.nvidia("GPU 0: NVIDIA L4 (UUID: $REACHES)")
    scripts.finish(
        on("mpi", hosts=1, PATH=path, REACHES="GPU-a", CUDA_VISIBLE_DEVICES="0")(program)
    )
    assert sorted(notes("seen")) == ["0 GPU-a", "0 GPU-b"]


@pytest.mark.parametrize(
    ("variables", "symptom"),
    [
        ({"SLURM_STEP_NUM_TASKS": "2"}, "in which each of the 2 ranks is alone"),
        ({"SLURM_STEP_NUM_TASKS": "2", "PMIX_RANK": "0"}, "without the launcher's protocol, PMIx"),
    ],
    ids=["srun --mpi=none", "srun --mpi=pmix"],
)
def test_a_launcher_that_mpich_does_not_understand_is_named(scripts, variables, symptom):
    output = scripts.run("bw.train(print, backend='mpi', path='run')", env=variables, code=1)
    assert "the launcher does not match the MPI library: srun has started" in output
    assert symptom in output and "srun --mpi=pmi2" in output and not os.path.exists("run")


@pytest.mark.skipif(not OPEN_MPI, reason="needs both libraries: run scripts/open-mpi")
def test_the_launcher_of_the_other_library_is_named(scripts):
    program = "bw.train(print, backend='mpi', path='run')"
    for prefix, env, library in [
        ([MPICH], {"MPI4PY_LIBMPI": f"{OPEN_MPI}/lib/libmpi.so"}, "Open MPI"),
        ([f"{OPEN_MPI}/bin/mpiexec", "--allow-run-as-root", "--oversubscribe"], {}, "MPICH"),
    ]:
        output = scripts.run(program, prefix=[*prefix, "-n", "2"], env=env, code=1)
        assert f"has started the program, but mpi4py has loaded {library}" in output
    assert not os.path.exists("run")
