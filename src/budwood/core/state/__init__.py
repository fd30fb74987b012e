"""The state of a run: its trials, and the indexes over them.

- `run` has `RunState`, through which the rest of the core reads and changes the run.
- `lines` says which trials are paused, wait for a slot or hold one.
- `histories` has what each trial has reported, and gives the trial its score.
- `rankings` keeps the trials in order of merit.
- `progress` sums up how far the trials that are due to run have got.
"""

from budwood.core.state.histories import PastReport
from budwood.core.state.run import RunState

__all__ = ["PastReport", "RunState"]
