"""The reasons why something that a loop changes cannot be saved, each with its cure."""

from __future__ import annotations

from typing import NamedTuple


class Obstacle(NamedTuple):
    """Why an object cannot be saved, and what the user can do. Both go into a warning."""

    reason: str
    cure: str


class Problem(NamedTuple):
    """Something that the loop changes, and that a checkpoint lacks."""

    label: str
    obstacle: Obstacle


class Unsaveable(Exception):
    """An object cannot be saved faithfully."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle.reason)
        self.obstacle = obstacle


_WRAP_IT = (
    "Make it anew in each step, or wrap it in an object with state_dict and load_state_dict and "
    "give that to bw.steps"
)
_KEEP_IT_IN_A_DICT = "Keep it in a dict, and give that to bw.steps too"

RUNNING_GENERATOR = Obstacle(
    "it is or holds a running generator",
    "Keep it in a variable that each step sets anew, or take batches from bw.batches(count=...)",
)
WRAPS_THE_STEPS = Obstacle(
    "it wraps bw.steps, and would begin again at its first item",
    "Use the step that bw.steps gives, as in bw.steps(range(1, n + 1), ...)",
)
SHARED = Obstacle(
    "it was made before the function was called, so trials share it", "Make it inside the function"
)
LOADER_WITH_WORKERS = Obstacle(
    "its loader has worker processes that outlast the step",
    "Turn persistent_workers off, and iterate over the loader anew in each step",
)
ANOTHER_PROCESS = Obstacle(
    "it is another process", "Do its work in this process, as a synchronous vector environment does"
)
LOSSY_PICKLE = Obstacle(
    "its pickle leaves out what it needs to resume training",
    "Make a new one in each step, as lightgbm.train(init_model=...) does",
)
FILE_BEING_WRITTEN = Obstacle(
    "it is a file that the loop has opened, and keeps writing to", "Open it above the loop"
)
FILE_BEING_READ = Obstacle(
    "it is an open file that cannot tell how far it has been read", "Read it with readline()"
)
NOT_NAMED = Obstacle("it is saved only if it is given to bw.steps", "Give it to bw.steps too")
UNUSED_ROW_GRADIENTS = Obstacle(
    "it holds gradients of its rows that no update has used yet", "End each step with an update"
)
ON_SERVERS = Obstacle("a parameter server saves only what is given to bw.steps", _KEEP_IT_IN_A_DICT)
UNWRITABLE_FRAMES = Obstacle(
    "this Python does not let Budwood write to a function's variables", _KEEP_IT_IN_A_DICT
)
UNREADABLE_BYTECODE = Obstacle(
    "this Budwood cannot read the bytecode of this Python", _KEEP_IT_IN_A_DICT
)


def cannot_be_pickled(error: Exception) -> Obstacle:
    return Obstacle(f"it cannot be pickled ({error})", _WRAP_IT)
