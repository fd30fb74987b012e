"""`Verification`, the result of `bw.verify`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from budwood import terminal

Verdict = Literal["exact", "incomplete", "not deterministic", "stateless", "untested"]


@dataclass(frozen=True, kw_only=True, repr=False)
class Verification:
    """The result of `bw.verify`, which is true only if the function resumed exactly.

    `str(result)` is the text that `bw.verify` prints.
    """

    verdict: Verdict
    """One of "exact", "incomplete", "not deterministic", "stateless" and "untested"."""
    reason: str
    """What was seen and what to do about it, in sentences."""
    step: int | None = None
    """The first step at which anything differed, counted from 1, or None."""
    metric: str | None = None
    """The first metric that differed."""
    variables: tuple[str, ...] = ()
    """The variables that were the first to differ."""
    found: tuple[str, ...] = ()
    """The variables that were saved although the function did not name them."""
    noise: tuple[str, ...] = ()
    """The variables that were not compared, because they differ even with no restart."""
    warnings: tuple[str, ...] = ()
    """The warnings that a run of the function would give."""

    def __bool__(self) -> bool:
        return self.verdict == "exact"

    def __str__(self) -> str:
        lines = [f"{self.verdict.capitalize()}: {self.reason}"]
        if self.found:
            lines.append(f"Also saved automatically: {', '.join(self.found)}")
        if self.noise:
            skipped = ", ".join(self.noise)
            lines.append(f"Skipped, because even uninterrupted runs differ in them: {skipped}")
        lines += [f"Warning: {text}" for text in self.warnings]
        return terminal.lines("\n".join(lines))

    def __repr__(self) -> str:
        facts = {"step": self.step, "metric": self.metric, "variables": self.variables}
        known = [f"{name}={value!r}" for name, value in facts.items() if value]
        return f"Verification({', '.join([repr(self.verdict), *known])})"
