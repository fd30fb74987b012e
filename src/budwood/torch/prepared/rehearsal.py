"""Getting back to the top of the batch that is under way, although no copy was taken there.

A lost worker is mostly noticed in the batch's first backward pass. The body has then changed only
counters, gradients and buffers, as a rule. So the state at that moment, with a guess at what those
were, is likely as good as the state at the top. A *rehearsal* puts that to the test: the body runs
on the same slice once more, and must come to its backward pass in the very same state.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch

from budwood.torch.group_sums import GroupSums
from budwood.torch.replicas import Replica
from budwood.trial.checkpointing.marks import Mark
from budwood.trial.parts import AttemptParts

Stamp = tuple[int, int] | None
"""This tells whether a gradient has changed. It is None for a parameter with no gradient."""


def stamps_of(parameters: list[Any]) -> list[Stamp]:
    gradients = [parameter.grad for parameter in parameters]
    return [None if each is None else (id(each), each._version) for each in gradients]


class SharedPass(NamedTuple):
    """The result of a backward pass, and the stamps of the gradients that it has left."""

    sums: GroupSums
    stamps: list[Stamp]

    @classmethod
    def copied_from(cls, parameters: list[Any], replica: Replica) -> SharedPass:
        """A new worker has had no backward pass, but has been given what the last one left."""
        gradients = [parameter.grad for parameter in parameters]
        copies = [None if each is None else each.to("cpu", copy=True) for each in gradients]
        return cls(GroupSums(copies, [], replica.all_buffers()), stamps_of(parameters))


class BatchTop:
    """The little that a loop notes before each batch, from which the guess is made."""

    def __init__(self, parameters: list[Any], last_pass: SharedPass | None, mark: Mark) -> None:
        self.mark = mark
        """The worker's latest mark."""
        self.parameters = parameters
        self.thread = threading.get_ident()
        self.buffers = last_pass.sums.leaders_buffers if last_pass else {}
        self._stamps = stamps_of(parameters)
        self._last_pass = last_pass
        self._loop_frame, liveness = next(reversed(mark.liveness.items()))
        self._numbers = self._loop_frame.read_numbers(liveness.saved)

    def put_numbers_back(self) -> None:
        for name, value in self._numbers.items():
            self._loop_frame.write(name, value)

    def guess_gradients(self) -> list[Any]:
        """After the batch's first backward pass: returns what the gradients were at the top."""
        last_pass = self._last_pass
        last_sums = {}
        if last_pass is not None:
            last_sums = dict(zip(last_pass.stamps, last_pass.sums.gradients, strict=False))
        guesses: list[Any] = []
        present_stamps = stamps_of(self.parameters)
        for parameter, stamp, now in zip(
            self.parameters, self._stamps, present_stamps, strict=True
        ):
            if stamp is None:
                guesses.append(None)
            elif stamp == now:
                guesses.append(parameter.grad.clone())
            elif last_sums.get(stamp) is not None:
                guesses.append(last_sums[stamp].to(parameter.device, copy=True))
            else:
                guesses.append(torch.zeros_like(parameter))
        return guesses


class Rehearsal:
    """Make this in the backward pass that has noticed the loss, before any sum is put in place.

    Attributes:
        has_passed: The body has come to its backward pass again, and in the same state.
    """

    def __init__(
        self, parts: AttemptParts, top: BatchTop, replica: Replica, sums: GroupSums
    ) -> None:
        self._parts = parts
        self._top = top
        self._replica = replica
        self._sums = sums
        self._mark = Mark(parts, top.mark)
        self._digest = self._present_digest()
        self._gradients = top.guess_gradients()
        self.has_passed = False

    def _present_digest(self) -> object:
        found = self._parts.finder.found
        if found is None:
            return object()
        of_variables = found.digest_inside_a_batch(self._mark.liveness, self._top.thread)
        return of_variables, self._parts.data_position.batches

    def rewind(self) -> bool:
        """Go to the state that stands in for the top of the batch. Returns False if that fails."""
        if not self._mark.rewind():
            return False
        self._top.put_numbers_back()
        try:
            for parameter, gradient in zip(self._top.parameters, self._gradients, strict=True):
                parameter.grad = None if gradient is None else gradient.clone()
            self._replica.set_buffers(self._top.buffers)
        except (
            RuntimeError,
            IndexError,
            ValueError,
        ):  # The body has given the model another shape.
            return False
        return True

    def on_gradients(self) -> None:
        """The rest of the body gets the sums that it got before, so that the ranks stay in step."""
        self.has_passed = self._present_digest() == self._digest
        self._sums.put_into(self._top.parameters, self._replica)
