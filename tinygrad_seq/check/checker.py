"""`ts.gradcheck`."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.operation import Compound
from tinygrad_seq.check.comparison import ArrayCheck, Outcome, WeightedSum
from tinygrad_seq.check.diagnosis import check_rules, find_cuts, user_functions
from tinygrad_seq.check.differences import TOLERANCE, Verdict, random_weights
from tinygrad_seq.check.report import Cause, GradcheckError, Report, Row
from tinygrad_seq.check.subject import Leaf, Subject, ends_of
from tinygrad_seq.check.tape import Tape
from tinygrad_seq.errors import NotCompiledWarning
from tinygrad_seq.tree import describe

# A tensor is checked entry by entry if it has few, or not many and the graph is cheap to run.
# The cost is counted in small operations, not timed, so that every machine makes the same check.
FEW_ENTRIES, MANY_ENTRIES, BUDGET = 8, 256, 50_000
ELEMENTS_PER_OPERATION = 500
DIRECTIONS = 4
NUDGE = 1e-3  # how far to step off a kink, relative to the values


def gradcheck(fn: Callable[..., Any], /, *inputs: Any, order: int = 1, **kwargs: Any) -> Report:
    """Compare the gradients of `fn(*inputs, **kwargs)` with finite differences.

    It checks the floating inputs, a `state=`, and every parameter that the outputs depend on, those
    in closures too. It works in float64 and holds randomness fixed. The model, its `.grad` and the
    random state end as they began; while it runs, no other thread should use the model.

    Args:
        fn: a function, a module, or a cell, which is run over the sequence.
        inputs: tensors, arrays or numbers, nested or not. Only the floating ones are varied.
        order: 2 checks second derivatives too, and so on.
        kwargs: passed to `fn`, such as `lengths=` or `compile=`.

    Returns:
        A report, which shows as a table.

    Raises:
        GradcheckError: if a gradient is wrong, with the entry, the operation and the line; or if
            there is nothing to check.
    """
    if not callable(fn):
        raise TypeError(
            f"gradcheck expected a function, module or cell first, but got {describe(fn)}; write "
            "ts.gradcheck(lambda x: ..., x)"
        )
    if not isinstance(order, (int, np.integer)) or order < 1:
        raise ValueError(f"gradcheck expected an order of 1 or more, but got {order!r}")
    report, random = Report(), np.random.default_rng(0)
    subject = Subject(fn, inputs, kwargs)
    try:
        with override(observers=()), np.errstate(all="ignore"):
            subject.discover()
            with _warned_once():
                for level in range(1, order + 1):
                    used = _check_order(subject, level, random, report)
                    if not report.passed:
                        raise GradcheckError(str(report), report)
                    if level < order:
                        subject.differentiate(used, random)
    finally:
        subject.surroundings.restore()
    return report


@contextmanager
def _warned_once() -> Iterator[None]:
    """The first run has already said if a step does not compile."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotCompiledWarning)
        yield


class Point:
    """The subject at its leaves' present values, with the gradients that the user would get."""

    def __init__(self, subject: Subject, random: np.random.Generator) -> None:
        self.subject, self.random = subject, random
        outputs = subject.run()
        self.outputs = [out.array for out in outputs]
        if not any(out.size for out in outputs):
            raise GradcheckError(
                "gradcheck has nothing to check: the function returned no floating values. Return "
                "a tensor, or nested tensors."
            )
        # Random, because with equal weights the errors of a softmax cancel.
        self.weights = [random_weights(random, o.shape) * np.isfinite(o) for o in self.outputs]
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

    def depends_on(self, leaf: Leaf) -> bool:
        """Whether the leaf reaches the outputs, through the graph or around it."""
        if leaf in self.connected:
            return leaf.value.size > 0
        return not _same(self.evaluate(leaf, _nudged(leaf.value, self.random)), self.outputs)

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
        return list({(each.kind, each.operation, each.line): each for each in causes}.values())

    def _compiler_fault(self) -> Cause:
        node = self.compiled[0]
        text = (
            "The compiled gradient is wrong, although the same operations give the right one step "
            "by step. That is a bug in tinygrad_seq's compiler: please report it, and pass "
            "compile=False meanwhile."
        )
        return Cause("compiler", node.name, node.line, None, text)


def _check_order(
    subject: Subject, order: int, random: np.random.Generator, report: Report
) -> list[Leaf]:
    """Add one order's rows and causes to the report. Return the leaves that the outputs use."""
    point = Point(subject, random)
    if order == 1:
        _require_checkable(point)
    outcomes = {leaf: point.check(leaf) for leaf in subject.leaves if point.depends_on(leaf)}
    if order == 1 and not outcomes:
        raise GradcheckError(
            "gradcheck has nothing to check: the outputs depend on no floating input and on no "
            "tensor that needs a gradient. Pass floats, such as x.astype(float), or unfreeze the "
            "parameters."
        )
    rows = {leaf: _row(leaf, order, outcome, point) for leaf, outcome in outcomes.items()}
    doubtful = {leaf: outcomes[leaf] for leaf, row in rows.items() if row.status != "ok"}
    mismatched = any(outcome.count(Verdict.WRONG) for outcome in doubtful.values())
    report.causes = point.causes(doubtful) if mismatched else []
    if doubtful and not report.causes:
        # Several kinks can hide each other, as in relu(x) - relu(-x), and leave a bare mismatch.
        excusable = not mismatched or bool(point.rules()[1])
        if excusable:
            rows |= _off_the_kinks(point, order, doubtful, report)
    blind = [leaf for leaf, outcome in outcomes.items() if outcome.blind]
    if blind and all(row.status != "WRONG" for row in rows.values()):
        # Rounding in the whole function hides a rule, which can still be checked alone.
        report.causes = point.rules()[0]
        if report.causes:
            rows |= {leaf: _row(leaf, order, outcomes[leaf], point, "WRONG") for leaf in blind}
    if order > 1 and not report.causes and any(row.status == "WRONG" for row in rows.values()):
        report.causes = user_functions(point.stepwise()[0])

    for leaf in subject.leaves:
        if leaf in rows:
            report.rows.append(rows[leaf])
        elif order == 1 and leaf.listed:
            report.rows.append(Row(leaf.name, leaf.value.shape, order, "unused", ""))
    return list(outcomes)


def _off_the_kinks(
    point: Point, order: int, doubtful: dict[Leaf, Outcome], report: Report
) -> dict[Leaf, Row]:
    """Check some leaves again at a random point nearby: a kink is gone there, and a bug is not."""
    values = {leaf: leaf.value for leaf in point.subject.leaves}
    for leaf, value in values.items():
        leaf.value = _nudged(value, point.random)
    nearby = Point(point.subject, point.random)
    outcomes = {leaf: nearby.check(leaf) for leaf in doubtful}
    unresolved = any(outcome.count(Verdict.UNSURE) for outcome in outcomes.values())
    if any(outcome.count(Verdict.WRONG) for outcome in outcomes.values()):
        report.causes = nearby.causes(outcomes)
    elif unresolved:
        report.causes = nearby.rules()[0]

    rows = {}
    for leaf, outcome in outcomes.items():
        if outcome.count(Verdict.WRONG):
            rows[leaf] = _row(leaf, order, outcome, nearby)
        elif outcome.count(Verdict.UNSURE):
            rows[leaf] = _row(leaf, order, outcome, nearby, "WRONG" if report.causes else None)
        else:
            both = replace(outcome, comparisons=doubtful[leaf].comparisons)
            rows[leaf] = _row(leaf, order, both, point, "kink")
    for leaf, value in values.items():
        leaf.value = value
    return rows


def _nudged(value: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Values nearby. None changes its sign, and zeros rise, so as to stay inside most domains."""
    weights = NUDGE * random_weights(random, value.shape)
    return np.asarray(np.where(value == 0, abs(weights), value * (1 + weights)))


def _same(first: list[Any], second: list[Any]) -> bool:
    pairs = zip(first, second)
    return len(first) == len(second) and all(np.array_equal(*p, equal_nan=True) for p in pairs)


def _require_checkable(point: Point) -> None:
    values = point.outputs
    if any(np.isnan(out).any() for out in values) or not any(np.isfinite(o).any() for o in values):
        raise GradcheckError(
            "gradcheck expected finite outputs, but got NaN or infinity. Run the function under "
            "`with ts.detect_anomaly():` to find where it starts."
        )
    if not _same([out.array for out in point.subject.run()], values):
        raise GradcheckError(
            "gradcheck expected the same outputs from the same inputs, but two calls differed. "
            "Draw random numbers from ts.random, which it holds fixed, and keep counters and other "
            "changing state out of the function."
        )


_STATUSES = {Verdict.WRONG: "WRONG", Verdict.KINK: "kink", Verdict.UNSURE: "unresolved"}


def _row(leaf: Leaf, order: int, outcome: Outcome, point: Point, status: str | None = None) -> Row:
    count, one, many = (
        (outcome.entries, "entry", "entries")
        if outcome.entries
        else (outcome.directions, "direction", "directions")
    )
    start = leaf.name, leaf.value.shape, order
    method = f"{count} {one if count == 1 else many}"
    notable = next(filter(None, map(outcome.first, _STATUSES)), None)
    if notable is None and status is None:
        errors = [each.relative_error for _, each in outcome.comparisons]
        return Row(*start, "ok", method, max((e for e in errors if e <= TOLERANCE), default=None))
    position, found = notable or max(outcome.comparisons, key=lambda each: abs(each[1].analytic))
    status = status or _STATUSES[found.verdict]
    entry = None if position is None else tuple(map(int, np.unravel_index(position, start[1])))
    if status != "WRONG":
        return Row(*start, status, method, None, entry)
    # For a scalar output, show its own derivative, which the user can work out by hand.
    weight = float(point.total.weights[0]) if point.total.weights.size == 1 else 1.0
    numbers = found.analytic / weight + 0.0, found.numerical / weight + 0.0
    return Row(*start, status, method, found.relative_error, entry, *numbers)
