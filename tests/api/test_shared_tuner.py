"""Several Tuners with one run folder. `test_killed_tuners.py` has those that are killed."""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from random import Random

import pytest

import budwood as bw
from budwood.api import tuner as tuner_module
from budwood.store.reader import Reader
from budwood.system import file_systems
from tests.helpers import column, essence, statuses

SPACE = {"x": bw.uniform(-3, 3)}


@pytest.fixture
def join():
    """A function that opens one more Tuner, with the locks and the core of another process."""
    with ExitStack() as stack:

        def open_tuner(space=SPACE, **options):
            tuner_module._open_tuners.clear()  # The new Tuner would close the earlier one.
            defaults = {"minimize": "loss", "searcher": "random", "path": "run"}
            return stack.enter_context(bw.Tuner(space, **defaults | options))

        yield open_tuner


def lose_lock(tuner):
    """Drop a Tuner's own lock, as a file server does when it has not heard from a host."""
    tuner._run._presence._locks.close()


def crash(tuner):
    with pytest.raises(MemoryError), tuner:
        raise MemoryError("too big")


@pytest.mark.parametrize(
    "options",
    [
        {"searcher": "auto", "max_steps": 9, "trials": 14},
        {"searcher": "tpe", "max_steps": 9, "repeats": 2, "first": [{"x": 1}, {"x": 2}]},
        {"score": "mean", "confirm": 0.3},
        {"minimize": ["loss", "size"], "constraints": "size <= 2", "max_steps": 9},
    ],
    ids=["default", "repeats", "mean", "front"],
)
def test_three_tuners_decide_as_one_does(join, options):
    def search(tuners):
        """Make the same calls in the same order, each through any of the Tuners."""
        events, choice = Random(0), Random(1).choice
        out, answers = [], []
        while True:
            if len(out) < 3 and (trial := choice(tuners).ask()):
                out.append(trial)
            elif not out:
                return essence(tuners[0].run), answers
            trial = events.choice(out)
            x = trial.config["x"]
            metrics = {"loss": x**2 + events.random(), "size": abs(x - 1)}
            answers.append(choice(tuners).report(trial, metrics))
            if events.random() < 0.02:
                choice(tuners).fail(trial)
            elif not answers[-1] or events.random() < 0.15:
                choice(tuners).tell(trial, metrics if trial.id % 3 else None)
            else:
                continue
            out.remove(trial)

    space = SPACE | {"y": bw.uniform(0, 1)}
    options = {"trials": 30, "seed": 0} | options
    alone = search([join(space, path="alone", **options)])
    assert search([join(space, **options) for _ in range(3)]) == alone


def test_a_call_reads_only_the_trials_that_others_have_changed(join, monkeypatch):
    one, other = join(), join()
    for score in range(20):
        one.tell(one.ask(), score)
    other.tell(other.ask(), 0)
    one.tell(one.ask(), 0)
    read = []
    read_trial = Reader.trial
    monkeypatch.delattr(Reader, "trials")
    monkeypatch.setattr(Reader, "trial", lambda self, id: read.append(id) or read_trial(self, id))
    other.tell(other.ask(), 0)
    assert read == [21]


def test_a_finite_space_is_tried_once_and_each_budget_counts_all_trials(join):
    space = {"x": bw.integer(0, 4)}
    small, large = join(space, trials=2, seed=0), join(space, seed=0)
    asked = [small.ask(), large.ask(), small.ask(), *(large.ask() for _ in range(4))]
    assert [trial and trial.id for trial in asked] == [0, 1, None, 2, 3, 4, None]
    assert sorted(trial.config["x"] for trial in asked if trial) == [0, 1, 2, 3, 4]


def test_an_open_tuner_sets_the_terms_before_it_has_a_trial(join, capsys):
    join(seed=1)
    with pytest.raises(ValueError, match="objective cannot change"):
        join(minimize="other")
    join({"x": bw.uniform(0, 1)}, seed=2)
    warnings = capsys.readouterr().err
    assert "the space has changed" in warnings and "the seed has changed" in warnings


def test_objects_keep_their_names_if_another_tuner_opens_at_the_same_moment(join, monkeypatch):
    double, triple = (lambda: 2), (lambda: 3)
    make_request = tuner_module.make_request
    others = []

    def let_another_in(call):
        request = make_request(call)
        monkeypatch.setattr(tuner_module, "make_request", make_request)
        others.append(join({"f": bw.grid([double])}))
        tuner_module._open_tuners.clear()
        return request

    monkeypatch.setattr(tuner_module, "make_request", let_another_in)
    tuner = join({"f": bw.grid([triple, double])})
    assert others[0].ask().config["f"] is double
    assert (tuner.ask().config["f"], tuner.ask()) == (triple, None)


def test_a_trial_goes_only_to_a_tuner_that_has_its_objects(join):
    first = join({"f": bw.grid([min])}, repeats=2)
    first.ask()
    crash(first)
    other = join({"f": bw.grid([max])})
    assert (other.ask().id, other.ask()) == (2, None)
    again = join({"f": bw.grid([min])})
    assert [again.ask().id, again.ask().id] == [0, 1]


def test_the_trials_of_open_and_of_closed_tuners_stay_out(join):
    closed, busy, other = join(), join(), join()
    closed.ask()
    busy.ask()
    closed.close()
    assert other.ask().id == 2
    other.report(0, loss=1)
    crash(other)
    assert [busy.ask().id, busy.ask().id] == [2, 3]


def test_a_trial_that_ends_every_process_fails(join):
    for _ in range(3):
        tuner = join(restarts=2)
        assert tuner.ask().id == 0
        crash(tuner)
    tuner = join(restarts=2)
    assert tuner.ask().id == 1
    failed = tuner.run.trials[0]
    assert failed.status == "failed"
    assert failed.reason == "its process raised MemoryError: too big (attempt 3, with restarts=2)"


def test_notes_go_with_their_attempt_and_may_follow_the_result(join):
    first, second, third = join(), join(), join()
    first.note(first.ask(), batch="old", oven=1)
    crash(first)
    second.note(second.ask(), {"batch": "new"})
    second.tell(0, 1)
    third.note(0, test_score=2)
    with pytest.raises(TypeError, match="a dict or keywords"):
        third.note(0, "good")
    second.tell(second.ask(), 5)
    best = second.run.best
    assert (best.notes, column(best, "loss")) == ({"batch": "new", "test_score": 2}, [1])


def test_a_process_that_reports_on_an_orphan_becomes_its_owner(join):
    first, second, third = join(), join(), join()
    first.ask()
    crash(first)
    second.report(0, loss=1)
    assert third.ask().id == 1
    crash(second)
    assert third.ask().id == 0


def test_an_orphan_is_found_among_many_owners_before_ask_gives_none(join):
    tuners = [join(trials=20) for _ in range(20)]
    for tuner in tuners:
        tuner.ask()
    crash(tuners[-1])
    assert tuners[0].ask().id == 19


@pytest.mark.parametrize("by_id", [False, True])
def test_a_tuner_that_was_taken_for_dead_adds_nothing_to_the_new_attempt(join, capsys, by_id):
    cut_off, other, onlooker = join(), join(), join()
    old, kept = cut_off.ask(), cut_off.ask()
    old = old.id if by_id else old
    cut_off.report(old, loss=0)
    onlooker.tell(onlooker.ask(), 9)
    lose_lock(cut_off)

    new = other.ask()
    assert (new.id, new.config) == (0, bw.load("run").trials[0].config)
    with pytest.raises(ValueError, match="never reported"):
        other.tell(new)
    other.report(new, loss=5)
    assert cut_off.report(old, loss=0) is False
    cut_off.tell(old, 0)
    with pytest.raises(ValueError, match="which attempt"):
        onlooker.tell(0, 0)
    onlooker.tell(onlooker.run.trials[0])
    cut_off.fail(old)

    assert other.ask().id == 3  # The Tuner that came back has kept its second trial.
    cut_off.tell(kept, 6)
    assert [column(trial, "loss") for trial in bw.load("run").trials] == [[5], [6], [9], []]
    assert bw.load("run").best.score == 5
    warnings = capsys.readouterr().err
    assert "had lost its lock" in warnings and warnings.count("is not recorded") == 3


def test_readers_see_a_live_run_until_the_last_tuner_closes(join):
    one, other = join(), join()
    one.tell(one.ask(), 1)
    other.ask()
    one.close()
    assert statuses(bw.load("run")) == ["completed", "running"]
    assert bw.load("run")._is_live
    other.close()
    assert not bw.load("run")._is_live
    assert not Path("run/record.sqlite-wal").exists()
    assert os.listdir("run/tuners") == ["turn.lock"]


def test_a_tuner_is_refused_while_a_driver_runs(tune, monkeypatch):
    def fn(config):
        with pytest.raises(bw.StorageError, match="a driver is running"):
            bw.Tuner(SPACE, minimize="loss", path="run")
        return 0

    monkeypatch.setattr("budwood.store.lock._WAIT_SECONDS", 0.01)
    assert statuses(tune(fn, path="run", backend="inline")) == ["completed"]


@pytest.fixture
def move_to(monkeypatch):
    """A function that sets the host's name, and how that host has mounted the run folder."""

    def move(host, kind, options=""):
        mount = file_systems._Mount(kind, tuple(options.split(",")))
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.setattr(file_systems, "_mount_of", lambda path: mount)

    return move


@pytest.mark.parametrize(
    ("kind", "options", "is_safe"),
    [
        ("nfs4", "rw,local_lock=none", True),
        ("nfs", "rw,nolock,local_lock=all", False),
        ("lustre", "rw,flock", True),
        ("lustre", "rw,localflock", False),
        ("beegfs", "rw,cfgFile=off.conf", False),
        ("beegfs", "rw,cfgFile=on.conf", True),
        ("fuse.sshfs", "rw", False),
    ],
)
def test_a_second_host_is_refused_where_locks_stay_on_one(join, move_to, kind, options, is_safe):
    Path("on.conf").write_text("tuneUseGlobalFileLocks   = true\n")
    Path("off.conf").write_text("# tuneUseGlobalFileLocks\ntuneUseGlobalFileLocks = false\n")
    move_to("a.example", kind, options)
    first, second = join(), join()
    move_to("b.example", kind, options)
    if not is_safe:
        with pytest.raises(bw.StorageError, match=f"on a.example may have.*{kind}"):
            join()
        first.close()
        second.close()
    assert join().ask().id == 0


def test_the_file_server_and_its_clients_never_share_a_write_ahead_log(join, move_to):
    move_to("server", "ext4")
    on_server = join()
    move_to("client", "nfs4")
    with pytest.raises(bw.StorageError, match="as a local folder"):
        join()
    on_server.close()
    join()
    move_to("server", "ext4")
    join().ask()
    assert not Path("run/record.sqlite-wal").exists()
