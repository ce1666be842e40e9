"""`ts.gradcheck`."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.check.comparison import Outcome
from tinygrad_seq.check.diagnosis import user_functions
from tinygrad_seq.check.differences import TOLERANCE, Verdict
from tinygrad_seq.check.forward_mode import check_forward_mode
from tinygrad_seq.check.point import Point, nudged
from tinygrad_seq.check.report import GradcheckError, Report, Row, distinct
from tinygrad_seq.check.subject import Leaf, Subject
from tinygrad_seq.errors import NotCompiledWarning
from tinygrad_seq.tree import describe


def gradcheck(fn: Callable[..., Any], /, *inputs: Any, order: int = 1, **kwargs: Any) -> Report:
    """Compare the gradients of `fn(*inputs, **kwargs)` with finite differences.

    It checks the floating inputs, a `state=`, and every parameter that the outputs depend on, those
    in closures too. It works on a float64 copy of the model, and holds randomness fixed. The model,
    its `.grad` and the random state stay as they are. Forward mode is then checked against those
    gradients, unless a rule is not linear.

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
    with override(observers=()), np.errstate(all="ignore"):
        with _without_compile_warnings():
            subject.discover()
        subject.run()  # which says, once, if a step does not compile
        with _without_compile_warnings():
            for level in range(1, order + 1):
                used = _check_order(subject, level, random, report)
                if level == 1 and report.passed:
                    check_forward_mode(subject, np.random.default_rng(1), report)
                if not report.passed:
                    raise GradcheckError(str(report), report)
                if level < order:
                    subject.differentiate(used, random)
    return report


@contextmanager
def _without_compile_warnings() -> Iterator[None]:
    """On this thread only. `catch_warnings` would silence all, and drop the filters they add."""
    here = threading.get_ident()
    any_text_here = SimpleNamespace(match=lambda text: threading.get_ident() == here)
    filters: Any = warnings.filters
    ours = "ignore", any_text_here, NotCompiledWarning, None, 0
    try:
        filters.insert(0, ours)
        yield
    finally:
        with suppress(ValueError):
            filters.remove(ours)


def _check_order(
    subject: Subject, order: int, random: np.random.Generator, report: Report
) -> list[Leaf]:
    """Add one order's rows and causes to the report. Return the leaves that the outputs use."""
    point = Point(subject, random)
    if order == 1:
        point.require_checkable()
    outcomes = {leaf: point.check(leaf) for leaf in subject.leaves if point.depends_on(leaf)}
    rows = {leaf: _row(leaf, order, outcome, point) for leaf, outcome in outcomes.items()}
    doubtful = {leaf: each for leaf, each in outcomes.items() if each.count(*_STATUSES)}
    mismatched = any(outcome.count(Verdict.WRONG) for outcome in doubtful.values())
    report.causes = point.causes(doubtful) if mismatched else []
    if doubtful and not report.causes:
        # Several kinks can hide each other, as in relu(x) - relu(-x), and leave a bare mismatch.
        excusable = not mismatched or bool(point.rules()[1])
        if excusable:
            rows |= _off_the_kinks(point, order, doubtful, report)
    if not report.causes:
        rows |= _on_a_prefix(point, order, rows, report)
    if not report.causes:
        rows |= _piece_by_piece(point, order, rows, outcomes, report)
    if order == 1 and not rows:
        raise GradcheckError(
            "gradcheck has nothing to check: the outputs depend on no floating input and on no "
            "tensor that needs a gradient. Pass floats, such as x.astype(float), or unfreeze the "
            "parameters."
        )
    if order > 1 and not report.causes and any(row.status == "WRONG" for row in rows.values()):
        report.causes = user_functions(point.stepwise()[0])

    for leaf in subject.leaves:
        if leaf in rows:
            report.rows.append(rows[leaf])
        elif order == 1 and leaf.listed:
            report.rows.append(_unused(leaf, order))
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
    if any(outcome.count(Verdict.WRONG) for outcome in outcomes.values()):
        report.causes = nearby.causes(outcomes)

    rows = {}
    for leaf, outcome in outcomes.items():
        if outcome.count(Verdict.WRONG, Verdict.UNSURE) or outcome.vague:
            rows[leaf] = _row(leaf, order, outcome, nearby)
        else:
            both = replace(outcome, comparisons=doubtful[leaf].comparisons)
            rows[leaf] = _row(leaf, order, both, point, "kink")
    for leaf, value in values.items():
        leaf.value = value
    return rows


def _on_a_prefix(
    point: Point, order: int, rows: dict[Leaf, Row], report: Report
) -> dict[Leaf, Row]:
    """Check what chaos left unresolved on the first steps alone. It stays unresolved at best."""
    leaves = [leaf for leaf, row in rows.items() if row.status == "unresolved"]
    prefix = point.prefix(leaves) if leaves else None
    if prefix is None:
        return {}
    outcomes = {leaf: prefix.check(leaf) for leaf in leaves}
    if any(outcome.count(Verdict.WRONG) for outcome in outcomes.values()):
        report.causes = prefix.causes(outcomes)
    rows = {}
    for leaf, outcome in outcomes.items():
        row = _row(leaf, order, outcome, prefix)
        if row.status == "ok" or (row.status == "WRONG" and report.causes):
            status = row.status.replace("ok", "unresolved")
            rows[leaf] = replace(row, status=status, method=f"{row.method}, first steps")
    return rows


def _piece_by_piece(
    point: Point, order: int, rows: dict[Leaf, Row], outcomes: dict[Leaf, Outcome], report: Report
) -> dict[Leaf, Row]:
    """Where differences cannot vouch for a gradient, check each rule and each cut on its way."""
    unresolved = [leaf for leaf, row in rows.items() if row.status in ("unresolved", "WRONG")]
    causes = dict.fromkeys(unresolved, point.rules()[0]) if unresolved else {}
    # A lost gradient is zero, and so is the difference, if the leaf's effect has died out.
    for leaf in point.subject.leaves:
        if not causes.get(leaf) and (leaf in unresolved or _may_be_lost(outcomes.get(leaf))):
            causes[leaf] = point.unseen_cuts(leaf)
    report.causes = distinct(cause for each in causes.values() for cause in each)
    return {
        leaf: replace(rows.get(leaf) or _unused(leaf, order), status="WRONG")
        for leaf, found in causes.items()
        if found
    }


def _may_be_lost(outcome: Outcome | None) -> bool:
    return outcome is None or any(outcome.zeros)


_STATUSES = {Verdict.WRONG: "WRONG", Verdict.KINK: "kink", Verdict.UNSURE: "unresolved"}


def _unused(leaf: Leaf, order: int) -> Row:
    return Row(leaf.name, leaf.value.shape, order, "unused", "")


def _row(leaf: Leaf, order: int, outcome: Outcome, point: Point, status: str | None = None) -> Row:
    count, one, many = (
        (outcome.entries, "entry", "entries")
        if outcome.entries
        else (outcome.directions, "direction", "directions")
    )
    start = leaf.name, leaf.value.shape, order
    method = f"{count} {one if count == 1 else many}"
    notable = next(filter(None, map(outcome.first, _STATUSES)), None)
    if notable is None:
        errors = [each.relative_error for _, each in outcome.comparisons]
        error = max((each for each in errors if each <= TOLERANCE), default=None)
        if outcome.vague or all(outcome.zeros):
            return Row(*start, "unresolved", method)
        return Row(*start, "ok", method, error)
    position, found = notable
    if status is None:
        # A corner is only called one if all else is resolved.
        unsure = outcome.vague or outcome.count(Verdict.UNSURE)
        is_kink = found.verdict is Verdict.KINK
        status = "unresolved" if is_kink and unsure else _STATUSES[found.verdict]
    entry = None if position is None else tuple(map(int, np.unravel_index(position, start[1])))
    if status != "WRONG":
        return Row(*start, status, method, None, entry)
    # For a scalar output, show its own derivative, which the user can work out by hand.
    weight = float(point.total.weights[0]) if point.total.weights.size == 1 else 1.0
    numbers = found.analytic / weight + 0.0, found.numerical / weight + 0.0
    return Row(*start, status, method, found.relative_error, entry, *numbers)
