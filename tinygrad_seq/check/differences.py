"""Finite differences that know their own error.

No one step suits every function. Too long a step meets curvature, kinks and jumps, and too short a
step meets rounding. So each estimate measures both, and the step moves until the estimate is sharp
or can get no sharper. What error is left is the tolerance: there is no absolute one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum

import numpy as np

EPSILON = float(np.finfo(np.float64).eps)
TOLERANCE = 1e-6  # relative to the derivative itself
# Steps are relative to the size of the values, and powers of two so that they add no rounding.
FIRST_STEP, SHORTEST_STEP, LONGEST_STEP = 2.0**-17, 2.0**-45, 2.0**-5
RATIO = 16


def random_weights(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Numbers of either sign and about 1 in size, so that no term of a weighted sum is lost."""
    unit = random.uniform(-1, 1, shape)
    return np.asarray(unit + np.copysign(0.5, unit))


def norm(values: np.ndarray) -> float:
    """The Euclidean norm of the finite entries, without overflow."""
    sizes = np.abs(values[np.isfinite(values)], dtype=np.float64)
    largest = float(sizes.max(initial=0))
    return largest * math.sqrt(np.sum((sizes / largest) ** 2)) if largest else 0.0


class Verdict(Enum):
    AGREES = "agrees"
    KINK = "kink"  # the slopes to the left and right differ, and the derivative lies between them
    UNSURE = "unsure"  # no step gives a steady slope, as at a jump or the edge of a domain
    WRONG = "wrong"


@dataclass(frozen=True)
class Estimate:
    """The slope of a function of one number at 0, from five values around it."""

    step: float
    slope: float
    bend: float  # how much halving the step changes the central difference
    gap: float  # between the slopes to the right and to the left, curvature aside
    rounding: float  # how large rounding alone can make those two

    @property
    def scatter(self) -> float:
        return self.bend + self.gap

    @property
    def error(self) -> float:
        return 4 * self.scatter + self.rounding

    @property
    def sharp(self) -> bool:
        return self.error <= TOLERANCE * abs(self.slope)

    @property
    def settled(self) -> bool:
        """Whether a shorter step has nothing to offer. False if any value was not finite."""
        return math.isfinite(self.error) and (self.sharp or self.scatter <= 2 * self.rounding)


@dataclass(frozen=True)
class Comparison:
    """A derivative from the backward pass beside one from finite differences."""

    verdict: Verdict
    analytic: float
    numerical: float
    step: float
    at_kink: bool = False

    @property
    def relative_error(self) -> float:
        size = max(abs(self.analytic), abs(self.numerical))
        return abs(self.analytic - self.numerical) / size if size else abs(self.numerical)


class Section:
    """A function along one line through its inputs.

    Args:
        change: how much the function rises from 0 to a given position.
        size: the size of the function's values.
        shortest, longest: the range of steps worth trying.
    """

    def __init__(
        self, change: Callable[[float], float], size: float, shortest: float, longest: float
    ) -> None:
        self.change = functools.cache(change)
        self.size, self.shortest, self.longest = size, shortest, longest

    def central(self, step: float) -> float:
        """The central difference."""
        return (self.change(step) - self.change(-step)) / (2 * step)

    def compare(self, analytic: float, noise: float) -> Comparison:
        """Judge a derivative, given how much rounding may disturb one value of the function."""
        step = FIRST_STEP
        slope = self.central(step)
        if not math.isfinite(analytic):
            return Comparison(Verdict.WRONG, analytic, slope, step)
        # Two values are enough for most entries.
        if _close(analytic, slope) and abs(self._turn(step)) <= 1e-3 * abs(slope):
            return Comparison(Verdict.AGREES, analytic, slope, step)

        ladder = [self._estimate(step, noise)]
        while not ladder[-1].settled and ladder[-1].step > self.shortest:
            if _steady_gap(ladder):
                return _at_kink(analytic, ladder[-1])
            ladder.append(self._estimate(ladder[-1].step / RATIO, noise))
        best = ladder[-1]
        # At a flat point, such as that of x³, the scatter vanishes but never meets the rounding.
        if not best.settled and not best.scatter < 1e-6 * ladder[0].scatter:
            return Comparison(Verdict.UNSURE, analytic, slope, step)

        best = self._sharpened(best, analytic, noise)
        if _close(analytic, best.slope, best.error):
            verdict = Verdict.AGREES
        elif best.scatter > max(1e-4 * self.size / best.step, 0.01 * abs(best.slope)):
            verdict = Verdict.UNSURE  # chaos: even this step scrambles the outputs
        elif coarse := self._agreement_over_stairs(ladder, analytic):
            verdict, best = Verdict.AGREES, coarse
        else:
            verdict = Verdict.WRONG
        return Comparison(verdict, analytic, best.slope, best.step)

    def _turn(self, step: float) -> float:
        """The slope to the right minus the slope to the left."""
        return (self.change(step) + self.change(-step)) / step

    def _estimate(self, step: float, noise: float) -> Estimate:
        wide, narrow = self.central(step), self.central(step / 2)
        # Curvature's share of the turn halves with the step, and a kink's does not.
        gap = abs(2 * self._turn(step / 2) - self._turn(step))
        noise += EPSILON * abs(self.change(step))
        # Richardson's extrapolation cancels the error in the square of the step.
        return Estimate(step, (4 * narrow - wide) / 3, abs(wide - narrow), gap, 8 * noise / step)

    def _sharpened(self, best: Estimate, analytic: float, noise: float) -> Estimate:
        """Lengthen the step while that helps, so that rounding hides as little as it can."""
        while not best.sharp and not _close(analytic, best.slope) and best.step < self.longest:
            longer = self._estimate(best.step * RATIO, noise)
            if not (longer.error < best.error and _close(longer.slope, best.slope, best.error)):
                break
            best = longer
        return best

    def _agreement_over_stairs(self, ladder: list[Estimate], analytic: float) -> Estimate | None:
        """Rounding that we cannot see, inside a user's Function, makes stairs of a slope.

        Their height shows in the scatter of short steps, in a disagreement with longer ones, or as
        the first change after a flat. A step across many of them may then find the slope.
        """
        last, longer = ladder[-1], []
        step = last.step * 0.6180339887  # an irregular step, which cannot keep pace with the stairs
        while step < LONGEST_STEP:
            step *= RATIO
            longer.append(self._estimate(step, 0))
        longer = [each for each in longer if math.isfinite(each.error)]
        short = [each for each in ladder + longer if each.step <= FIRST_STEP * RATIO]
        heights = [each.scatter * each.step for each in short if math.isfinite(each.scatter)]
        heights += [(abs(each.slope - last.slope) - each.error) * last.step for each in longer]
        if not last.slope:
            heights += [abs(each.slope) * each.step for each in longer if each.slope][:1]
        errors = [(each.error + 4 * max(heights) / each.step, each) for each in longer]
        # A few tall stairs are real jumps, and must not excuse a surrogate gradient.
        most = 0.05 * abs(last.slope - analytic)
        for error, each in sorted(errors, key=lambda pair: pair[0])[:2]:
            if _close(analytic, each.slope, min(error, max(most, 1e-3 * abs(analytic)))):
                return each
        return None


def _close(a: float, b: float, error: float = 0.0) -> bool:
    return abs(a - b) <= TOLERANCE * min(abs(a), abs(b)) + error


def _steady_gap(ladder: list[Estimate]) -> bool:
    """Whether the last three steps all found the same gap."""
    last = ladder[-1].gap
    return len(ladder) >= 3 and all(abs(each.gap - last) < 0.2 * last for each in ladder[-3:])


def _at_kink(analytic: float, best: Estimate) -> Comparison:
    between = _close(analytic, best.slope, 0.51 * best.gap + 4 * best.bend + best.rounding)
    verdict = Verdict.KINK if between else Verdict.WRONG
    return Comparison(verdict, analytic, best.slope, best.step, at_kink=True)
