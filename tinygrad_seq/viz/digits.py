"""How many digits a worked sum needs to be true. With four, 1.0001 − 1 = 0.0001 is not."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.viz.notation import DIGITS
from tinygrad_seq.viz.run import Run
from tinygrad_seq.viz.traced_functions import TracedFunction

MOST_DIGITS = 17
TOLERANCE = 1e-3  # what four digits lose anyway


def enough_digits(compute: Callable[..., Any], scalars: Sequence[Any], result: Any) -> int:
    """The fewest with which a reader can get `result` from `scalars`; the usual four if none do."""
    for digits in range(DIGITS, MOST_DIGITS + 1):
        worked = compute(*(_rounded(each, digits) for each in scalars))
        if math.isclose(np.asarray(worked).item(), result.item(), rel_tol=TOLERANCE):
            return digits
    return DIGITS


def _rounded(scalar: Any, digits: int) -> Any:
    if scalar.dtype.kind != "f":
        return scalar
    return np.full(scalar.shape, float(f"{scalar.item():.{digits}g}"))[()]


def digits_of_scalars(run: Run) -> dict[Variable, int]:
    """For each scalar, the digits that the most demanding of the operations that read it needs."""
    digits = dict.fromkeys(run.variables, DIGITS)
    for node in run.shown:
        *scalars, out = (run.value_or_blank(v) for v in (*node.inputs, run.output[node]))
        # A user's function may draw numbers or keep notes, so it is not called again.
        is_ours = not isinstance(node.operation, (UserOperation, TracedFunction))
        if is_ours and all(each.size == 1 for each in (*scalars, out)):
            needed = enough_digits(node.operation.forward, scalars, out)
            digits |= {v: max(digits[v], needed) for v in node.inputs if v in digits}
    return digits
