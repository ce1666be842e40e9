"""`ts.gradcheck`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.check.comparison import Outcome
from tinygrad_seq.check.diagnosis import user_functions
from tinygrad_seq.check.differences import TOLERANCE, Verdict
from tinygrad_seq.check.point import Point, nudged
from tinygrad_seq.check.report import GradcheckError, Report, Row
from tinygrad_seq.check.subject import Leaf, Subject
from tinygrad_seq.errors import NotCompiledWarning
from tinygrad_seq.tree import describe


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


def _check_order(
    subject: Subject, order: int, random: np.random.Generator, report: Report
) -> list[Leaf]:
    """Add one order's rows and causes to the report. Return the leaves that the outputs use."""
    point = Point(subject, random)
    if order == 1:
        point.require_checkable()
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
        leaf.value = nudged(value, point.random)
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
