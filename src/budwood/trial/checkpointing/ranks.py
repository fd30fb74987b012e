"""One checkpoint out of the states of all ranks, and each rank's own state out of that checkpoint.

The leader's state is stored like that of a trial of one process. A rank whose state differs from
the leader's adds a rank part, and each rank adds a file with its shards of any sharded tensors.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from budwood.checkpoints import rank_parts
from budwood.checkpoints.rank_parts import Blocks, RankPart
from budwood.checkpoints.shards import ShardFile
from budwood.trial.checkpointing.snapshot import Notes, RankNotes, Snapshot
from budwood.trial.state.sharded import ShardedTensors, Shards

_NOTES_THAT_ARE_STATE = ("training", "switched")
_LACKS_SHARDS = (
    "the state has sharded tensors, and rank {rank} gave no shards for this checkpoint. Every rank "
    "must go through the same steps of bw.steps, and no state may be reported after the loop"
)


class RankState(NamedTuple):
    """What a rank sends to the leader for one checkpoint."""

    part: RankPart
    blocks: Blocks
    notes: Notes
    shards: Shards
    shard_file: ShardFile | None = None
    """The leader fills this in, once the rank's shards are on the leader's disk."""

    @classmethod
    def of(cls, snapshot: Snapshot, files: Container[str]) -> RankState:
        """The names in `files` are left out, as only the leader's files are saved."""
        tree = {name: value for name, value in snapshot.tree().items() if name not in files}
        try:
            part, blocks = rank_parts.pack(tree)
        except Exception as error:
            raise TypeError(f"the state cannot be saved in a checkpoint: {error}") from None
        return cls(
            part, blocks, snapshot.notes, snapshot.sharded.shards if snapshot.sharded else {}
        )

    def without(self, digests: Container[str]) -> RankState:
        blocks = {digest: block for digest, block in self.blocks.items() if digest not in digests}
        return self._replace(blocks=blocks)

    def differs_from(self, other: RankState, ignored_streams: Container[str] = ()) -> bool:
        if self.part != other.part:
            return True
        if any(self.notes.get(key) != other.notes.get(key) for key in _NOTES_THAT_ARE_STATE):
            return True
        return any(name not in ignored_streams for name in _streams_that_differ(other, [self]))


def add_other_ranks(
    snapshot: Snapshot, own: RankState, others: dict[int, RankState | None]
) -> None:
    """Complete the leader's snapshot. None stands for a rank that has not given its state."""
    given = {rank: state for rank, state in others.items() if state is not None}
    lacking = sorted(others.keys() - given.keys())
    if lacking and own.shards:
        raise RuntimeError(_LACKS_SHARDS.format(rank=lacking[0]))
    add_shards(snapshot, given)

    differing = {rank: state for rank, state in given.items() if state.differs_from(own)}
    snapshot.rank_parts = {rank: state.part for rank, state in differing.items()}
    snapshot.blocks = dict(own.blocks)
    for state in differing.values():
        snapshot.blocks |= state.blocks
    unsaved = [f"the state of rank {rank}" for rank in lacking]
    for state in given.values():
        unsaved += state.notes["found"]["unsaved"] if "found" in state.notes else ()
    snapshot.notes["ranks"] = RankNotes(
        size=len(others) + 1,
        notes={str(rank): state.notes for rank, state in differing.items()},
        differ=any(
            state.differs_from(own, state.notes.get("unseeded", ())) for state in differing.values()
        ),
        streams=_streams_that_differ(own, differing.values()),
        lacking=lacking,
        unsaved=unsaved,
    )


def add_shards(snapshot: Snapshot, others: dict[int, RankState]) -> None:
    """Note where the shards of all ranks are, and have the other ranks' files taken in."""
    shards = {rank: state.shards for rank, state in others.items()}
    if snapshot.sharded is None and not any(shards.values()):
        return
    snapshot.notes["sharded"] = (snapshot.sharded or ShardedTensors({})).notes(shards)
    snapshot.shard_files = [state.shard_file for state in others.values() if state.shard_file]


def _streams_that_differ(own: RankState, others: Iterable[RankState]) -> list[str]:
    streams: dict[str, Any] = own.notes["streams"]
    return sorted(
        {
            name
            for other in others
            for name, state in other.notes["streams"].items()
            if state != streams.get(name, state)
        }
    )
