"""Reading from a loss's graph by what number it was divided, which is its slice's weight."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from budwood.torch.prepared.loss_check import has_another_divisor, is_a_sum, terms_of

_IS_A_SUM = (
    "the loss is a sum, and the workers' gradients are averaged, so they are too small by the "
    "number of workers. Take the mean, and multiply it by the size of the whole batch"
)
_HAS_SEVERAL_DIVISORS = (
    "the loss adds up terms with different divisors, such as a cross-entropy with class weights or "
    "ignored targets, and another mean. Each worker divides by the counts of its own slice, as "
    "under DDP, so the gradient differs from that of one process"
)


def weight_of(loss: Any, samples: int, warn: Callable[[str], None]) -> float:
    """Returns the divisor that all the loss's terms share, such as its tokens, or else `samples`.

    Call this before the backward pass, which frees what the graph has saved.
    """
    terms = terms_of(loss.grad_fn)
    divisors = [divisor for term in terms if (divisor := _divisor_of(term)) is not None]
    has_only_divided_sums = bool(terms) and len(divisors) == len(terms)
    if has_only_divided_sums and math.isclose(min(divisors), max(divisors), rel_tol=1e-5):
        return divisors[0]
    if terms and all(map(is_a_sum, terms)):
        warn(_IS_A_SUM)
    elif any(map(has_another_divisor, terms)):
        warn(_HAS_SEVERAL_DIVISORS)
    return samples


def _divisor_of(term: Any) -> float | None:
    if term.name().startswith("NllLoss") and not is_a_sum(term):
        divisor = term._saved_total_weight
    elif term.name().startswith("DivBackward") and _divides_a_sum_by_a_count(term):
        divisor = term._saved_other
    else:
        return None
    is_a_number = not hasattr(divisor, "numel") or divisor.numel() == 1
    return float(divisor) if is_a_number and divisor >= 0 else None


def _divides_a_sum_by_a_count(division: Any) -> bool:
    dividend, *divisor = (node for node, _ in division.next_functions)
    terms = terms_of(dividend)
    return bool(terms) and all(map(is_a_sum, terms)) and not any(divisor)
