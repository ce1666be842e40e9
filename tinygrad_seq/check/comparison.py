"""Checking the gradient of one array: entry by entry, or along random directions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tinygrad_seq.check.differences import (
    EPSILON,
    LONGEST_STEP,
    SHORTEST_STEP,
    TOLERANCE,
    Comparison,
    Section,
    Verdict,
    norm,
    random_weights,
)

ENOUGH_MISMATCHES = 3  # in one array; looking further would only take time
RESOLVED = 1e-3  # a difference confirms a derivative if it is this close, relative to that


class WeightedSum:
    """One number made of some outputs, with a weight for each of their finite entries.

    Args:
        noise: finds how much rounding inside the function disturbs the sum. It is slow, so it is
            called only if the rounding of the outputs does not explain a difference.
    """

    def __init__(
        self,
        outputs: Sequence[Any],
        weights: Sequence[Any],
        noise: Callable[[], float] = lambda: 0.0,
    ) -> None:
        base = _joined(outputs)
        self.counted = slice(None) if np.isfinite(base).all() else np.isfinite(base)
        self.base, self.weights = base[self.counted], _joined(weights)[self.counted]
        self.size = norm(self.weights * self.base)
        self.noise = EPSILON * self.size
        self._inner_noise: Callable[[], float] | None = noise

    def change(self, outputs: Sequence[Any]) -> float:
        """How far the sum has moved. Subtracting first lets unchanged entries add no rounding."""
        return float(np.sum(self.terms(outputs)))

    def terms(self, outputs: Sequence[Any]) -> np.ndarray:
        """How far each of its terms has moved."""
        return self.weights * (_joined(outputs)[self.counted] - self.base)

    def refine_noise(self) -> bool:
        """Count the rounding inside the function too. Return whether that was new."""
        measure, self._inner_noise = self._inner_noise, None
        if measure is not None:
            self.noise = max(self.noise, measure())
        return measure is not None


def _joined(arrays: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)


@dataclass
class Outcome:
    """What checking one array found."""

    entries: int = 0
    directions: int = 0
    # Each with the flat position of its entry, or None if it was along a direction.
    comparisons: list[tuple[int | None, Comparison]] = field(default_factory=list)
    witness: np.ndarray | None = None  # a small move of the array that shows the first mismatch

    def count(self, *verdicts: Verdict) -> int:
        """How many comparisons ended in one of these ways."""
        return sum(each.verdict in verdicts for _, each in self.comparisons)

    @property
    def vague(self) -> bool:
        """Whether some derivative agrees only because chaos or rounding leaves it room to."""
        return any(
            each.verdict is Verdict.AGREES and each.relative_error > RESOLVED
            for _, each in self.comparisons
        )

    @property
    def zeros(self) -> list[bool]:
        """Whether each derivative is exactly zero, as one that is lost or has underflowed is."""
        return [not each.analytic for _, each in self.comparisons]

    def first(self, verdict: Verdict) -> tuple[int | None, Comparison] | None:
        """The first comparison that ended this way."""
        return next((each for each in self.comparisons if each[1].verdict is verdict), None)


class ArrayCheck:
    """Compares `gradient` with differences of `total`. `evaluate(value)` gives the outputs."""

    def __init__(
        self,
        evaluate: Callable[[np.ndarray], Sequence[Any]],
        total: WeightedSum,
        value: Any,
        gradient: Any,
    ) -> None:
        self.evaluate, self.total, self.shape = evaluate, total, np.shape(value)
        self.value, self.gradient = _joined([value]), _joined([gradient])
        sizes = np.where(np.isfinite(self.value), np.abs(self.value), 0)
        typical = min(norm(sizes) / np.sqrt(max(sizes.size, 1)), 1) or 1
        # An entry moves in proportion to its size, but no less than its neighbours do.
        self.scale = np.maximum(sizes, typical)
        self.closeness = np.where(sizes > 0, sizes / self.scale, 1)
        self.longest = LONGEST_STEP / max(typical, 2.0**-100)

    def by_entry(self) -> Outcome:
        """Compare every entry."""
        outcome, mismatches = Outcome(), 0
        for position in range(self.value.size):
            outcome.entries += 1
            mismatches += self._add_entry(outcome, position)
            if mismatches == ENOUGH_MISMATCHES:
                break
        return outcome

    def by_direction(self, count: int, random: np.random.Generator) -> Outcome:
        """Compare along random directions, and narrow a mismatch down to an entry."""
        outcome = Outcome()
        everything = slice(0, self.value.size)
        for _ in range(count):
            outcome.directions += 1
            direction = self.scale * random_weights(random, self.value.shape)
            found = self._compare(everything, direction)
            if found.verdict is Verdict.WRONG:
                narrowed = Outcome(0, outcome.directions, outcome.comparisons.copy())
                if self._add_entry(narrowed, self._worst_entry(direction, found)):
                    return narrowed
                outcome.witness = (found.step * direction).reshape(self.shape)
            outcome.comparisons.append((None, found))
            if found.verdict is not Verdict.AGREES:
                break
        return outcome

    def _add_entry(self, outcome: Outcome, position: int) -> bool:
        """Compare one entry, and return whether it is wrong."""
        scale = float(self.scale[position])
        found = self._compare(slice(position, position + 1), self.scale)
        found = replace(found, analytic=found.analytic / scale, numerical=found.numerical / scale)
        outcome.comparisons.append((position, found))
        if found.verdict is Verdict.WRONG and outcome.witness is None:
            outcome.witness = np.zeros(self.shape)
            outcome.witness.flat[position] = found.step * scale
        return found.verdict is Verdict.WRONG

    def _worst_entry(self, direction: np.ndarray, found: Comparison) -> int:
        """Halve the entries again and again, keeping the half with more of the mismatch."""
        if not np.isfinite(self.gradient).all():
            return int(np.argmin(np.isfinite(self.gradient)))
        start, stop, mismatch = 0, self.value.size, found.analytic - found.numerical
        while stop - start > 1:
            half = slice(start, (start + stop) // 2)
            numerical = self._section(half, direction).central(found.step)
            share = self._analytic(half, direction) - numerical
            if abs(share) >= abs(mismatch - share):
                stop, mismatch = half.stop, share
            else:
                start, mismatch = half.stop, mismatch - share
        return start

    def _compare(self, part: slice, direction: np.ndarray) -> Comparison:
        section, analytic = self._section(part, direction), self._analytic(part, direction)
        # The moved values are rounded too.
        own = EPSILON * norm(self.gradient[part] * self.value[part])
        found = section.compare(analytic, self.total.noise + own)
        plain = found.verdict is Verdict.AGREES and found.relative_error <= TOLERANCE
        if not plain and found.verdict is not Verdict.KINK and self.total.refine_noise():
            found = section.compare(analytic, self.total.noise + own)
        if found.verdict is Verdict.WRONG:
            # Terms that cancel leave both derivatives with nothing but their rounding.
            terms = self.total.terms(self._moved(part, direction, found.step))
            if abs(analytic - found.numerical) * found.step <= 64 * EPSILON * norm(terms):
                return replace(found, verdict=Verdict.AGREES)
        return found

    def _analytic(self, part: slice, direction: np.ndarray) -> float:
        return float(np.sum(self.gradient[part] * direction[part]))

    def _moved(self, part: slice, direction: np.ndarray, step: float) -> Sequence[Any]:
        moved = self.value.copy()
        moved[part] += step * direction[part]
        return self.evaluate(moved.reshape(self.shape))

    def _section(self, part: slice, direction: np.ndarray) -> Section:
        def change(step: float) -> float:
            return self.total.change(self._moved(part, direction, step))

        shortest = SHORTEST_STEP * max(float(self.closeness[part].min()), 2.0**-100)
        return Section(change, self.total.size, shortest, self.longest)
