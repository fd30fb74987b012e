"""All that the user is told about found state."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from budwood.trial.driver_client import DriverClient
from budwood.trial.found.notes import Source
from budwood.trial.found.obstacles import Problem


class Notices:
    """Words the warnings, the reasons for marking a trial as inexact, and the lines of its log.

    Each text is sent only once in an attempt.
    """

    def __init__(self, driver: DriverClient, write_to_log: Callable[[str], None]) -> None:
        self._driver = driver
        self._write_to_log = write_to_log
        self._sent: set[str] = set()

    def _once(self, send: Callable[[str], None], text: str) -> None:
        if text not in self._sent:
            self._sent.add(text)
            send(text)

    def _warn(self, text: str) -> None:
        self._once(self._driver.warn, text)

    def _log(self, text: str) -> None:
        self._once(self._write_to_log, f"budwood: {text}")

    def inexact(self, reason: str) -> None:
        self._once(self._driver.report_inexact, reason)

    # As the loop begins.

    def named_but_shared(self, name: str) -> None:
        self._warn(
            f"{name} was created outside your function, so a trial may begin with the values that "
            "an earlier trial left behind. Create or copy it inside the function, with no cache"
        )

    def too_many_objects(self, name: str) -> None:
        self._warn(
            f"the function builds so many objects, as in {name}, that looking through them for "
            "state is slow. Give such data in args or, if the loop does not change it, call "
            f"bw.ignore({name!r}) above the loop"
        )

    # At a save.

    def found(self, names: Iterable[str]) -> None:
        self._log(f"also saving these variables, so that the trial can resume: {', '.join(names)}")

    def cannot_save(self, problem: Problem) -> None:
        label, (reason, cure) = problem
        self._warn(
            f"{label} changes in the loop, and cannot be saved: {reason}. So trials are not "
            f"paused, and a trial that must resume from a checkpoint is marked as inexact. {cure}. "
            f"If it does not matter, call bw.ignore({label!r})"
        )

    def saved_only_at_step_ends(self, cause: str) -> None:
        self._log(
            f"the trial is saved at the ends of steps, and not between batches, since {cause}"
        )

    def ignores_nothing(self, name: str) -> None:
        self._warn(f"bw.ignore({name!r}) names no variable of the loop")

    # At a restore.

    def began_without(self, names: Iterable[str]) -> None:
        self.inexact(f"its checkpoint was saved without {', '.join(names)}")

    def joined_without(self, names: Iterable[str]) -> None:
        self.inexact(f"a worker has joined without {', '.join(names)}")

    def built_differently(self, name: str) -> None:
        self.inexact(
            f"the function has built {name} differently than before the trial resumed. Seed "
            "whatever makes it, or give it to bw.steps"
        )

    def differs_by_rank(self, name: str) -> None:
        self.inexact(f"{name} differs from rank to rank, and only the leader's was saved")

    def not_inherited(self, name: str) -> None:
        self._warn(
            f"{name} is not inherited, since this trial has built it differently than the trial "
            "that it starts from. Give it to bw.steps to inherit it all the same"
        )

    def keeps_the_donors_setting(self, name: str) -> None:
        self._warn(
            f"{name} was computed from the configuration in an earlier step, so it keeps the "
            "donor's setting. Compute it above the loop, or in each step"
        )

    def not_restored(self, names: Iterable[str], source: Source) -> None:
        listed = ", ".join(sorted(names))
        self._gap(f"the state of {listed} was not restored, as the function has changed", source)

    def only_named_restored(self, missing: str, source: Source) -> None:
        cause = f"the function no longer builds {missing} as it did"
        self._gap(f"only the named objects were restored, since {cause}", source)

    def _gap(self, text: str, source: Source) -> None:
        """Only a trial that lacks state of its own has an unbroken twin to differ from."""
        if source.is_own:
            self.inexact(text)
        else:
            self._warn(text)
