"""Which notes the core keeps when a trial goes back to a checkpoint."""

from budwood.protocol.events import FunctionNoted
from tests.core.harness import Harness


def note(run, steps_done, **notes):
    run.send(run.event(FunctionNoted, notes=notes, steps_done=steps_done))


def two_noted_steps():
    run = Harness(restarts=3)
    run.start()
    for step in (1, 2):
        note(run, step - 1, best=str(step))
        run.step(0, step, -step)
    return run


def test_a_damaged_checkpoint_brings_back_the_notes_of_the_one_before():
    run = two_noted_steps()
    run.end(0, "lost")
    assert run.trial().current_notes == {"best": "2"}
    run.start()
    run.end(0, "damaged checkpoint")
    assert run.trial().current_notes == {"best": "1"}


def test_an_attempt_that_must_rewind_changes_no_note_until_it_makes_progress():
    run = two_noted_steps()
    run.end(0, "lost")
    run.start()
    run.end(0, "unusable checkpoint")
    run.start()
    note(run, 1, again="true")
    assert run.trial().current_notes == {"best": "2"}
    run.step(0, 2, -2)
    assert run.trial().current_notes == {"best": "1", "again": "true"}


def test_a_note_of_every_step_does_not_make_the_row_grow():
    run = Harness()
    run.start()
    for step in range(1, 30):
        note(run, step - 1, best=str(step))
        run.step(0, step, -step)
    assert len(run.trial().notes) <= len(run.trial().checkpoints) + 1 <= 4
