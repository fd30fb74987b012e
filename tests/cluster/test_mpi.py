import os
import signal
import sys
import time
from pathlib import Path

import budwood as bw
from benchmarks.launch import ROOT
from tests.helpers import column, notes, statuses, wait_for

BIN = Path(sys.executable).parent


def test_ranks_on_one_host_share_its_cores_and_only_the_first_goes_on(on, scripts, two_cores):
    program = scripts.write("""
        from tests.helpers import note, notes, wait_for
        cores = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, [cores[int(os.environ["PMI_RANK"]) % 2]])

        def fn(config):
            assert "SLURM_NTASKS" not in os.environ
            note("here", os.getpid())
            wait_for(lambda: len(notes("here")) >= 2)
            return len(os.sched_getaffinity(0))

        for name in ("first", "second"):
            bw.tune(fn, {"x": bw.grid(range(6))}, minimize="loss", backend="mpi", path=name)
        note("after", 1)
    """)
    scripts.finish(on("mpi", MPIR_CVAR_NUM_CLIQUES="1", SLURM_NTASKS="2")(program))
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
    ranks = [p for p in scripts.alive() if "PMI_RANK" in p.environ()]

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


def test_the_slurm_script_saves_on_the_warning_and_goes_on_when_requeued(on, scripts):
    """mpiexec stands in for srun. Slurm sends its warning to every rank."""
    Path("srun").write_text(f'#!/bin/sh\nexec {BIN}/mpiexec -n 3 "$@"')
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
    for rank in [p for p in scripts.alive() if "PMI_RANK" in p.environ()]:
        rank.send_signal(signal.SIGTERM)
    scripts.finish(job, code=143)
    assert notes("asked") == ["requeue 7"] and statuses(bw.load("run")) == ["paused"] * 4
    scripts.finish(submit())
    assert len(notes("steps")) == len(set(notes("steps"))) == 2000 and len(notes("asked")) == 1
    assert all(column(trial, "loss")[-1] == 500 for trial in bw.load("run").trials)
