"""A loss on the CPU whose value stays on the device until the loop uses it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch


class DeferredLoss(torch.Tensor):  # type: ignore[misc]
    """A float64 scalar that reads its value at its first use, and is a plain tensor from then on.

    Reading a number from a GPU waits for all the work that is queued there.
    """

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        _settle([*args, *kwargs.values()])
        return function(*args, **kwargs)


def defer(read: Callable[[], float]) -> torch.Tensor:
    """Returns a tensor with the value of `read()`, which is called when the value is needed."""
    loss = torch.scalar_tensor(math.nan, dtype=torch.float64, device="cpu")
    loss.__class__ = DeferredLoss
    vars(loss)["_read"] = read
    return loss


def _settle(argument: Any) -> None:
    """Make a plain tensor of each deferred loss that the argument is or holds."""
    if isinstance(argument, list | tuple):
        for item in argument:
            _settle(item)
    elif type(argument) is DeferredLoss:
        loss: Any = argument
        value = loss._read()
        del loss._read
        loss.__class__ = torch.Tensor
        loss.fill_(value)
