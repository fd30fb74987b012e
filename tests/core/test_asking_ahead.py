"""With many workers, a slow searcher works out its next trial before a worker is free."""

from budwood.core.algorithms import DeferredSuggestions, Scheduler
from budwood.protocol.commands import Compute, Launch
from budwood.protocol.events import Computed, Interrupted
from budwood.search.grid import GridSearch
from tests.core.harness import Harness, launched, only, the


class Slow(GridSearch):
    def suggest(self, run, count):
        if len(run.trials) < 7:
            return super().suggest(run, 1)
        return DeferredSuggestions(lambda: 1, super().suggest)


def finish_thinking(run):
    return run.send(Computed(lambda: 1))


def busy_run(trials=20):
    """Returns a run whose eighth trial has just been launched."""
    run = Harness(searcher=Slow(), computes_in_background=True, parallel=8, trials=trials)
    assert the(run.first_commands, Compute)
    assert launched(finish_thinking(run)) == [(7, 1)]
    return run


def test_a_free_worker_gets_its_trial_at_once():
    run = busy_run()
    assert the(run.start(7), Compute)
    assert not only(finish_thinking(run), Launch)
    assert launched(run.complete(0, loss=1)) == [(8, 1)]
    assert the(run.start(8), Compute)


def test_a_worker_that_comes_too_soon_waits_for_the_same_answer():
    run = busy_run()
    run.start(7)
    commands = run.complete(0, loss=1)
    assert not only(commands, Launch) + only(commands, Compute)
    assert launched(finish_thinking(run)) == [(8, 1)]


class CountsQuestions(Scheduler):
    questions = 0

    def on_room(self, run):
        self.questions += 1


def test_steps_ask_nobody_for_work_while_the_searcher_thinks():
    scheduler = CountsQuestions()
    options = {"computes_in_background": True, "parallel": 8, "trials": 20}
    run = Harness(searcher=Slow(), schedulers=(scheduler,), **options)
    before = scheduler.questions
    run.start(0)
    run.step(0, 1, loss=1)
    assert scheduler.questions == before
    assert launched(finish_thinking(run)) == [(7, 1)]


def test_nothing_is_asked_ahead_after_the_last_trial():
    assert not only(busy_run(trials=8).start(7), Compute)


def test_nothing_is_asked_ahead_in_a_run_that_is_ending():
    run = busy_run()
    run.send(Interrupted("by Ctrl-C"))
    assert not only(run.start(7), Compute)


def test_with_few_workers_each_choice_knows_the_latest_result():
    run = Harness(searcher=Slow(), computes_in_background=True, parallel=2, trials=20)
    for trial_id in range(6):
        run.complete(trial_id, loss=1)
    assert launched(finish_thinking(run)) == [(7, 1)]
    assert not only(run.start(7), Compute)
