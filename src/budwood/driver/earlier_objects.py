"""Reading what a run's record says about the objects of its space, before the run is opened."""

from __future__ import annotations

from contextlib import suppress

from budwood.errors import StorageError
from budwood.identity.options import UNKNOWN, EarlierObjects
from budwood.layout import Layout
from budwood.space.values import object_names_in
from budwood.store import lock
from budwood.store.reader import snapshot


def read_earlier_objects(layout: Layout) -> EarlierObjects:
    """A folder that holds no usable run gives nothing. Opening it later will say what is wrong."""
    with suppress(StorageError), snapshot(layout) as reader:
        run = reader.run()
        # An open Tuner relies on its names even before it has made a trial.
        if run is None or not (reader.has_trials() or lock.is_held(layout)):
            return EarlierObjects()
        records = run.objects
        if records is None:
            names = (name for trial in reader.trials() for name in object_names_in(trial.config))
            records = dict.fromkeys(names, UNKNOWN)
        return EarlierObjects(records, "\n".join(run.space.values()))
    return EarlierObjects()
