"""The settings that decide which ids have a row."""

from __future__ import annotations

from dataclasses import dataclass

from budwood.validate import require_int, require_memory_size

_BOOKKEEPING_BYTES = 40
"""What an entry takes beside its values: 8 bytes for its id, 8 for the number of its last update,
up to 16 in the index, and 8 during the search for the entries to evict."""
_WAITING_ID_BYTES = _BOOKKEEPING_BYTES + 4
_SHARE_OF_WAITING_IDS = 0.25
"""The counts of the ids that wait for a row get this share of `max_memory`."""
_WAITING_IDS_WITHOUT_A_CAP = 4_000_000


@dataclass(frozen=True)
class RowLimits:
    """The arguments of `Embedding` with these names. It is false if it sets no limit."""

    min_count: int = 1
    max_age: int | None = None
    max_memory: int | None = None
    """In bytes, for all the shards of a table together."""

    @classmethod
    def checked(
        cls, min_count: int, max_age: int | None, max_memory: int | str | None
    ) -> RowLimits:
        return cls(
            require_int("min_count", min_count, least=1),
            None if max_age is None else require_int("max_age", max_age, least=1),
            None if max_memory is None else int(require_memory_size("max_memory", max_memory)),
        )

    def __bool__(self) -> bool:
        return self.min_count > 1 or self.max_age is not None or self.max_memory is not None

    @property
    def max_waiting_ids(self) -> int:
        """The most ids without a row that are counted at a time."""
        if self.min_count == 1:
            return 0
        if self.max_memory is None:
            return _WAITING_IDS_WITHOUT_A_CAP
        return int(self.max_memory * _SHARE_OF_WAITING_IDS) // _WAITING_ID_BYTES

    def max_rows(self, row_bytes: int) -> int | None:
        """Return how many rows fit, given the bytes of one row's values and optimizer state."""
        if self.max_memory is None:
            return None
        room = self.max_memory - self.max_waiting_ids * _WAITING_ID_BYTES
        if room < row_bytes + _BOOKKEEPING_BYTES:
            raise ValueError(
                f"max_memory is {self.max_memory:,} bytes, which leaves no room for even one row "
                f"of {row_bytes:,} bytes: raise it"
            )
        return room // (row_bytes + _BOOKKEEPING_BYTES)


NO_LIMITS = RowLimits()
