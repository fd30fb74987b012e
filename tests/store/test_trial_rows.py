"""A trial comes back from the record as it was written, in one row or split."""

from contextlib import closing
from pathlib import Path

from budwood.layout import Layout
from budwood.protocol.commands import WriteTrial
from budwood.protocol.records import Attempt, Note, ProcessRecord, TrialRecord
from budwood.store.shared_record import ChangesSeen, SharedRecord
from budwood.store.writer import Store


def test_a_trial_is_whole_whenever_it_is_split_and_whoever_writes_next():
    long_notes = (Note("text", "x" * 5000),)
    processes = tuple(ProcessRecord("a", pid) for pid in range(30))
    attempts = tuple(Attempt(number, outcome="obeyed") for number in range(1, 8))
    changes_by_driver = [
        [{"attempts": (Attempt(1),)}, {"notes": long_notes}, {"attempts": attempts[:2]}],
        [{"notes": ()}, {"attempts": (*attempts[:2], Attempt(3, members=processes))}],
        [{"step": 1}, {"attempts": attempts}, {"notes": long_notes}, {"notes": ()}],
    ]
    trial = TrialRecord(0, "{}", seed=0)
    for changes in changes_by_driver:
        with closing(Store(Layout(Path("run")))) as store:
            for change in changes:
                for name, value in change.items():
                    setattr(trial, name, value)
                store.write(WriteTrial(trial))
                store.commit()
                assert store.reader.trials() == [store.reader.trial(0)] == [trial]


def test_a_tuner_writes_notes_again_that_another_tuner_has_changed():
    layout = Layout(Path("run"))
    layout.root.mkdir()
    trial = TrialRecord(0, "{}", seed=0, attempts=tuple(Attempt(n) for n in range(1, 8)))
    with (
        closing(SharedRecord(layout, ChangesSeen(), uses_log=False)) as one,
        closing(SharedRecord(layout, ChangesSeen(), uses_log=False)) as other,
    ):
        for record, notes in ((one, ()), (other, (Note("text", "1"),)), (one, ())):
            record.begin()
            trial.notes = notes
            record.write(WriteTrial(trial))
            record.commit()
            assert other.reader.trial(0) == trial
