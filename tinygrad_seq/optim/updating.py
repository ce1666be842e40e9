"""Applying an optimiser's rule to many parameters, as a few compiled functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.native.thresholds import COMPILED_UPDATE_FROM, COMPILED_UPDATE_FROM_STEP, LARGE
from tinygrad_seq.ops import formulas

# `rule(parameter, gradient, *state, **scalars)` returns `(parameter, *state)`. It is pure and
# elementwise, works on arrays and on Tensors alike, and never branches on a scalar.
Rule = Callable[..., tuple[Any, ...]]

_BUNDLED = 16  # parameters in one list of launches; the time to record one grows with the square


class FixedRule:
    """A rule that is hashable, and equal to those that compute the same. It is traced only once."""

    __slots__ = ()


def is_finite(array: Any) -> bool:
    """Whether an array is free of NaN and infinity."""
    return np.count_nonzero(np.isfinite(array)) == array.size  # quicker than `.all()`


class _Update(NamedTuple):
    """Takes a vector of the scalars, and then each parameter with its gradient and state."""

    rule: Rule
    names: tuple[str, ...]
    width: int  # arrays for each parameter

    def __call__(self, scalars: Any, *arrays: Any) -> list[Any]:
        """The last result is zero if all gradients are finite."""
        grads = arrays[1 :: self.width]
        zero = sum((grad - grad).astype(np.float64).sum() for grad in grads)
        return [*self.results(dict(zip(self.names, scalars)), arrays), zero]

    def results(self, scalars: dict[str, Any], arrays: Any) -> list[Any]:
        starts = range(0, len(arrays), self.width)
        return [new for n in starts for new in self.rule(*arrays[n : n + self.width], **scalars)]


def updated(
    rule: Rule, scalars: dict[str, float], arrays: list[Any], width: int, streak: int
) -> list[Any] | None:
    """Each parameter and its state after a step; or None if a gradient is not finite.

    `arrays` has `width` entries for each parameter, as the rule takes them, all of one dtype. Just
    these parameters have come together in the last `streak` steps.
    """
    update, is_fixed = _Update(rule, tuple(scalars), width), isinstance(rule, FixedRule)
    # Both ways give the same bits, so small parameters can wait and see whether compiling will pay.
    # One more bundle of them is compiled after each wait.
    bundle = _BUNDLED * width
    bundled = bundle * (streak // COMPILED_UPDATE_FROM_STEP) if is_fixed else 0
    if len(arrays) <= bundle <= bundled and formulas.can_compile():  # the usual case
        return _compiled(update, scalars, arrays, is_fixed)
    large = COMPILED_UPDATE_FROM if is_fixed else LARGE
    start, results = 0, []
    while start < len(arrays):
        part = arrays[start : start + (bundle if start < bundled else width)]
        if (start < bundled or part[0].size >= large) and formulas.can_compile():
            new = _compiled(update, scalars, part, is_fixed)
        else:
            new = _with_numpy(update, scalars, part)
        if new is None:
            return None
        results += new
        start += len(part)
    return results


def _compiled(update: _Update, scalars: dict[str, float], arrays: Any, is_fixed: bool) -> Any:
    given = [np.array([*scalars.values()], arrays[0].dtype), *arrays]
    operation = formulas.compiler(update, [(each.shape, each.dtype) for each in given], is_fixed)
    *results, zero = operation.forward((False,) * len(given), *given)[0]
    return None if zero else results


def _with_numpy(update: _Update, scalars: dict[str, float], arrays: Any) -> Any:
    if not all(map(is_finite, arrays[1 :: update.width])):
        return None
    # NumPy's float64 scalars, unlike Python's floats, would widen a float32 parameter.
    return update.results({name: float(value) for name, value in scalars.items()}, arrays)
