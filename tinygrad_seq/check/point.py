"""A function at one point: its gradients, their differences, and the causes of a mismatch."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Compound
from tinygrad_seq.check.comparison import ArrayCheck, Outcome, WeightedSum
from tinygrad_seq.check.cuts import find_cuts, find_unseen_cuts, may_be_cut
from tinygrad_seq.check.diagnosis import check_rules
from tinygrad_seq.check.differences import random_weights
from tinygrad_seq.check.report import Cause, GradcheckError, distinct
from tinygrad_seq.check.subject import Leaf, Subject, ends_of, same
from tinygrad_seq.check.tape import Tape

# A tensor is checked entry by entry if it has few, or not many and the graph is cheap to run.
# The cost is counted in small operations, not timed, so that every machine makes the same check.
FEW_ENTRIES, MANY_ENTRIES, BUDGET = 8, 256, 50_000
ELEMENTS_PER_OPERATION = 500
DIRECTIONS = 4
NUDGE = 1e-3  # how far to step off a kink, relative to the values
# Outputs are calm while a relative change of TREMOR in the leaves moves them by less than CALM.
TREMOR, CALM = 1e-12, 1e-9


class Point:
    """The subject at its leaves' present values, with the gradients that the user would get.

    Args:
        counted: for each output, a mask of the entries to check. By default, all.
    """

    def __init__(
        self, subject: Subject, random: np.random.Generator, counted: list[Any] | None = None
    ) -> None:
        self.subject, self.random = subject, random
        outputs = subject.run()
        self.outputs = [out.array for out in outputs]
        if not any(out.size for out in outputs):
            raise GradcheckError(
                "gradcheck has nothing to check: the function returned no floating values. Return "
                "a tensor, or nested tensors, and give inputs as floats: 2.0, not 2."
            )
        # Random, because with equal weights the errors of a softmax cancel.
        self.weights = [random_weights(random, o.shape) * np.isfinite(o) for o in self.outputs]
        if counted is not None:
            self.weights = [weights * mask for weights, mask in zip(self.weights, counted)]
        graph = subject.graph(outputs)
        ends = ends_of(graph, outputs)
        self.connected = {leaf for leaf, variable in subject.variables.items() if variable in ends}
        self.compiled = [node for node in graph if isinstance(node.operation, Compound)]
        elements = sum(math.prod(variable.shape) for variable in ends)
        self.cost = len(graph) + elements / ELEMENTS_PER_OPERATION
        self.gradients = subject.gradients(outputs, self.weights)
        self.total = WeightedSum(self.outputs, self.weights, lambda: self.stepwise()[0].noise())
        # Not functools' caches: their frames would pass for the user's line.
        self._stepwise: tuple[Tape, dict[Leaf, Any]] | None = None
        self._rules: tuple[list[Cause], list[Cause]] | None = None

    def stepwise(self) -> tuple[Tape, dict[Leaf, Any]]:
        """A run with scans as plain loops, and its gradients."""
        if self._stepwise is None:
            tape = Tape(self.subject)
            self._stepwise = tape, tape.backward(self.weights)
        return self._stepwise

    def rules(self) -> tuple[list[Cause], list[Cause]]:
        """The wrong rules, and the operations on a kink."""
        if self._rules is None:
            self._rules = check_rules(self.stepwise()[0], self.random)
        return self._rules

    def evaluate(self, leaf: Leaf, value: np.ndarray) -> list[Any]:
        """The outputs, with one leaf at another value."""
        try:
            return [out.array for out in self.subject.run({leaf: value}, differentiable=False)]
        except Exception as error:
            error.add_note(
                f"gradcheck had moved {leaf.name} a little. If that must stay as it is, close over "
                "it or pass it by keyword."
            )
            raise

    def require_checkable(self) -> None:
        """Raise unless the outputs are numbers, and the same ones at every call."""
        values = np.concatenate([np.ravel(out) for out in self.outputs])
        if np.isnan(values).any() or np.isinf(values).all():
            raise GradcheckError(
                "gradcheck expected finite outputs, but got NaN or infinity. Run the function "
                "under `with ts.detect_anomaly():` to find where it starts."
            )
        if not same([out.array for out in self.subject.run()], self.outputs):
            raise GradcheckError(
                "gradcheck expected the same outputs from the same inputs, but two calls differed. "
                "Draw random numbers from ts.random, which it holds fixed, and keep counters and "
                "other changing state out of the function."
            )

    def depends_on(self, leaf: Leaf) -> bool:
        """Whether the leaf reaches the outputs, through the graph or around it."""
        if leaf in self.connected:
            return leaf.value.size > 0
        try:
            return not same(self.evaluate(leaf, nudged(leaf.value, self.random)), self.outputs)
        except ValueError:  # a mask given as floats, which must stay 0 or 1
            return False

    def check(self, leaf: Leaf) -> Outcome:
        """Compare one leaf's gradient with finite differences."""
        evaluate = functools.partial(self.evaluate, leaf)
        check = ArrayCheck(evaluate, self.total, leaf.value, self.gradients[leaf])
        if leaf.value.size <= max(FEW_ENTRIES, min(MANY_ENTRIES, BUDGET / max(self.cost, 1))):
            return check.by_entry()
        return check.by_direction(DIRECTIONS, self.random)

    def causes(self, outcomes: dict[Leaf, Outcome]) -> list[Cause]:
        """What explains the mismatches among `outcomes`."""
        tape, stepwise = self.stepwise()
        causes = list(self.rules()[0])
        moves = [(leaf, o.witness) for leaf, o in outcomes.items() if o.witness is not None]
        # Inputs come first and parameters last, and they may pass through different cuts.
        for leaf, move in moves[:2] + moves[2:][-2:]:
            ahead, behind = (self.evaluate(leaf, leaf.value + sign * move) for sign in (1, -1))
            change = (self.total.change(ahead) - self.total.change(behind)) / 2
            missing = change - float(np.sum(stepwise[leaf] * move))
            missing_compiled = change - float(np.sum(self.gradients[leaf] * move))
            if self.compiled and abs(missing) < 0.1 * np.nan_to_num(abs(missing_compiled), nan=1):
                causes.append(self._compiler_fault())
            elif math.isfinite(missing):
                moved = Tape(self.subject, {leaf: leaf.value + move})
                causes += find_cuts(tape, moved, self.weights, missing)
        return distinct(causes)

    def unseen_cuts(self, leaf: Leaf) -> list[Cause]:
        """The cuts that lose some of a leaf's gradient, even where differences cannot show it."""
        tape = self.stepwise()[0]
        if not may_be_cut(tape):
            return []
        direction = (nudged(leaf.value, self.random) - leaf.value) / NUDGE
        try:
            return find_unseen_cuts(tape, leaf, direction, self.weights)
        except ValueError:  # a mask given as floats
            return []

    def prefix(self, leaves: list[Leaf]) -> Point | None:
        """This point with only the first steps of its outputs, before chaos sets in, if any are."""
        moved = {leaf: nudged(leaf.value, self.random, TREMOR) for leaf in leaves}
        outputs = self.subject.run(moved, differentiable=False)
        counted = [_calm_steps(base, out.array) for base, out in zip(self.outputs, outputs)]
        if all(mask.all() for mask in counted) or not any(mask.any() for mask in counted):
            return None
        return Point(self.subject, self.random, counted)

    def _compiler_fault(self) -> Cause:
        node = self.compiled[0]
        text = (
            "The compiled gradient is wrong, although the same operations give the right one step "
            "by step. That is a bug in tinygrad_seq's compiler: please report it, and pass "
            "compile=False meanwhile."
        )
        return Cause("compiler", node.name, node.line, None, text)


def nudged(value: np.ndarray, random: np.random.Generator, by: float = NUDGE) -> np.ndarray:
    """Values nearby. None changes its sign, and zeros rise, so as to stay inside most domains."""
    weights = by * random_weights(random, value.shape)
    return np.asarray(np.where(value == 0, abs(weights), value * (1 + weights)))


def _calm_steps(base: Any, moved: Any) -> np.ndarray:
    """A mask of the first steps that hardly moved. Time may run either way along axis 0 or 1."""
    size = np.abs(base).max(initial=0, where=np.isfinite(base))
    scrambled = np.asarray(abs(moved - base) > CALM * size)
    if not scrambled.any():
        return ~scrambled
    calm = np.zeros(scrambled.shape, bool)
    for axis in range(min(max(scrambled.ndim - 1, 1), scrambled.ndim, 2)):
        first, last = np.nonzero(np.moveaxis(scrambled, axis, 0))[0][[0, -1]]
        steps = np.moveaxis(calm, axis, 0)
        steps[:first] = steps[last + 1 :] = True
    return calm
