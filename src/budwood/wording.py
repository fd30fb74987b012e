"""Putting counts and lists into the words of a message."""

from __future__ import annotations

from collections.abc import Iterable


def plural(count: int, noun: str) -> str:
    """Returns the count with its noun.

    >>> plural(1, "trial"), plural(1200, "step")
    ('1 trial', '1,200 steps')
    """
    return f"{count} {noun}" if count == 1 else f"{count:,} {noun}s"


def abridged(items: Iterable[object], most: int) -> str:
    """Returns the first `most` items with commas between them, and the number of any others.

    >>> abridged("ab", most=2), abridged(range(5), most=2)
    ('a, b', '0, 1 and 3 more')
    """
    texts = [str(item) for item in items]
    shown = ", ".join(texts[:most])
    if len(texts) > most:
        return f"{shown} and {len(texts) - most} more"
    return shown


def quoted(names: Iterable[object]) -> str:
    """Returns the names as Python writes them, with commas between them.

    >>> print(quoted(["loss", "accuracy"]))
    'loss', 'accuracy'
    """
    return ", ".join(map(repr, names))
