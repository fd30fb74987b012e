"""Noticing a loss that is no mean over the samples, whose gradients the workers would average."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SUM_REDUCTION = 2
"""This is torch's number for `reduction="sum"`."""
_KEEPS_A_SUM = ("AddBackward", "SubBackward", "NegBackward", "MulBackward")
_IS_A_SUM = (
    "the loss is a sum, and the workers' gradients are averaged, so they are too small by the "
    "number of workers. Take the mean, and multiply it by the size of the whole batch"
)
_NEEDS_A_WEIGHT = (
    "the loss has class weights or ignores some targets, so it is not a mean over the samples. For "
    "the gradient of the whole batch, give its divisor to loader.weigh() before backward()"
)


class LossCheck(TorchFunctionMode):  # type: ignore[misc]
    """Looks at each loss on its way to `backward()`. It slows torch down, so one batch must do."""

    def __init__(self, warn: Callable[[str], None], is_weighed: Callable[[], bool]) -> None:
        super().__init__()
        self._warn = warn
        self._is_weighed = is_weighed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.backward:
            terms = terms_of(args[0].grad_fn)
            if terms and all(map(is_a_sum, terms)):
                self._warn(_IS_A_SUM)
            elif any(map(has_another_divisor, terms)) and not self._is_weighed():
                self._warn(_NEEDS_A_WEIGHT)
        return func(*args, **(kwargs or {}))


def terms_of(node: Any) -> list[Any]:
    """Returns the operations whose results the loss adds up."""
    terms = []
    pending = [node] if node is not None else []
    seen: set[Any] = set()
    while pending:
        node = pending.pop()
        if node.name().startswith(_KEEPS_A_SUM):
            inputs = {each for each, _ in node.next_functions if each is not None} - seen
            seen |= inputs
            pending += inputs
        else:
            terms.append(node)
    return terms


def is_a_sum(node: Any) -> bool:
    is_a_summed_loss = getattr(node, "_saved_reduction", None) == _SUM_REDUCTION
    return is_a_summed_loss or node.name().startswith("SumBackward")


def has_another_divisor(node: Any) -> bool:
    if not node.name().startswith("NllLoss") or is_a_sum(node):
        return False
    return bool(node._saved_total_weight != node._saved_target.numel())
