"""The processes of a shared search end in every way, and no result is lost or doubled."""

import signal
from pathlib import Path

import pytest

import budwood as bw
from tests.helpers import column, notes, query, statuses

PROGRAM = Path(__file__).with_name("killed_tuners.py")
SPACE = {"x": bw.uniform(0, 1)}


@pytest.mark.slow_except("ext4-400")
@pytest.mark.parametrize(("file_system", "trials"), [("ext4", 400), ("nfs4", 60)])
def test_eight_processes_share_a_search_while_they_are_killed(scripts, file_system, trials):
    """The name "nfs4" only selects the journal that a network file system gets."""
    output = scripts.finish(scripts.start(PROGRAM, "kill_at_random", file_system, trials))
    assert notes("errors") == []
    assert len(notes("kills")) > trials / 15
    assert "is not recorded" not in output and "lost its lock" not in output

    run = bw.load("run")
    assert statuses(run) == ["completed"] * trials
    assert len({trial.config["x"] for trial in run.trials}) == trials
    assert sum(len(trial._record.attempts) > 1 for trial in run.trials) >= trials // 100
    for trial in run.trials:
        assert column(trial, "loss") == [1, trial.config["x"]]
        assert len(set(column(trial, "mark"))) == 1
    # A process may be killed after its `tell` has returned, and before it has noted that.
    told = notes("told")
    assert len(set(told)) == len(told) >= trials - len(notes("kills"))
    assert set(told) <= {f"{trial.id} {trial.history[-1]['mark']}" for trial in run.trials}
    assert query("run", "PRAGMA integrity_check") == [("ok",)]


def test_a_folder_whose_first_process_was_killed_at_any_statement_goes_on(scripts):
    scripts.finish(scripts.start(PROGRAM, "kill_at_each_statement", "ext4", 2))
    assert notes("errors") == []
    assert {"CREATE", "INSERT", "COMMIT"} <= set(notes("statements"))
    for path in Path().glob("run-*"):
        assert statuses(bw.load(path)) in (["completed"], ["completed"] * 2)


@pytest.mark.parametrize(
    ("ending", "code", "is_handed_out_again"),
    [
        ("pass", 0, False),
        ("with tuner: sys.exit()", 0, False),
        ("with tuner: sys.exit(143)", 143, True),
        ("1 / 0", 1, True),
        ("os.kill(os.getpid(), signal.SIGTERM)", -signal.SIGTERM, True),
    ],
)
def test_only_a_script_that_ends_well_leaves_its_trial_out(
    scripts, ending, code, is_handed_out_again
):
    source = f"""
        tuner = bw.Tuner({{"x": bw.uniform(0, 1)}}, minimize="loss", searcher="random", path="run")
        tuner.ask()
        {ending}
    """
    scripts.run(source, code=code)
    with bw.Tuner(SPACE, minimize="loss", searcher="random", path="run") as tuner:
        assert tuner.ask().id == (0 if is_handed_out_again else 1)


def test_a_forked_child_is_a_process_of_its_own(scripts):
    source = """
        def in_child(work):
            if not (pid := os.fork()):
                work()
                sys.exit()
            os.waitpid(pid, 0)

        def ask_and_die():
            tuner.report(tuner.ask(), loss=0)
            os.kill(os.getpid(), signal.SIGKILL)

        tuner = bw.Tuner({"x": bw.uniform(0, 1)}, minimize="loss", searcher="random", path="run")
        first, second = tuner.ask(), tuner.ask()
        in_child(lambda: None)
        in_child(lambda: tuner.tell(first, 1))
        in_child(ask_and_die)
        tuner.tell(tuner.ask(), 3)

        # A child that outlives its parent, as a data loader's may, keeps no trial from others.
        if not os.fork():
            os.close(1)
            os.close(2)
            time.sleep(60)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    assert "lost its lock" not in scripts.run(source, code=-9)
    with bw.Tuner(SPACE, minimize="loss", searcher="random", path="run") as tuner:
        tuner.tell(tuner.ask(), 2)
        assert [column(trial, "loss") for trial in tuner.run.trials] == [[1], [2], [3]]
