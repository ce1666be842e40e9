"""Finding the places where a change flows on although no gradient flows back.

A tape is replayed with a new leaf at every cut. That leaf's gradient, times the change of its value
in a second run, is the cut's share of what the gradient misses. So a harmless cut, such as a
detached maximum that cancels, is not blamed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import Operation, apply
from tinygrad_seq.autograd.place import line_of, time_step
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.check.diagnosis import cause_at
from tinygrad_seq.check.differences import EPSILON, norm
from tinygrad_seq.check.report import Cause
from tinygrad_seq.check.subject import Leaf
from tinygrad_seq.check.tape import Entry, Escape, Tape
from tinygrad_seq.ops.gradient_flow import DETACH

# Relative changes in a steadied run. Below FADED, a change may be rounding, and is left alone.
FADED, SMALLEST, STEADY, LARGEST = 1e-13, 1e-10, 1e-7, 1e-5
CLEAR = 1e4  # how far above rounding a share must be, where no difference confirms it


class Share(NamedTuple):
    """What the gradient misses at one cut."""

    cause: Cause
    amount: float
    slope: float  # the amount for each unit of relative change in the value that is cut
    rounding: float  # how large rounding alone could make the slope


def find_cuts(tape: Tape, moved: Tape, weights: Sequence[Any], missing: float) -> list[Cause]:
    """The cuts that explain why `moved` changes the weighted outputs by `missing` too much."""
    return _blamed(list(_shares(tape, moved, weights).values()), missing)


def find_unseen_cuts(
    tape: Tape, leaf: Leaf, direction: np.ndarray, weights: Sequence[Any]
) -> list[Cause]:
    """The cuts on a leaf's way to the outputs, where its effect on them cannot be measured."""
    ahead, behind = (
        _shares(tape, _SteadiedTape(tape, {leaf: leaf.value + step * direction}), weights)
        for step in (STEADY, -STEADY)
    )
    shares = [
        share
        for place, share in ahead.items()
        if abs(share.slope) > CLEAR * share.rounding
        # A slope shows on both sides, and a jump on only one.
        if place in behind and math.isclose(share.slope, -behind[place].slope, rel_tol=0.1)
    ]
    missing = sum(share.amount for share in shares)
    cancelled = abs(missing) <= 1e-2 * max((abs(share.amount) for share in shares), default=0)
    return [] if cancelled else _blamed(shares, missing)


class _SteadiedTape(Tape):
    """A run with a leaf moved, in which the change can neither blow up nor die out.

    Whenever it nears either, it is scaled back, as when a Lyapunov exponent is measured. So every
    stretch of a long recurrence is as easy to check as its first steps.
    """

    def __init__(self, base: Tape, moved: Mapping[Leaf, np.ndarray]) -> None:
        self._base = iter(base.entries)
        super().__init__(base.subject, moved)

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        twin = next(self._base, None)
        if twin and _moved(twin.out, out.array) and (size := norm(np.asarray(twin.out))):
            change = np.nan_to_num(out.array - twin.out, posinf=0, neginf=0)
            relative = norm(np.asarray(change)) / size
            if relative > LARGEST or FADED < relative < SMALLEST:
                out.array = twin.out + change * (STEADY / relative)
        super().on_forward(operation, inputs, out)


def _blamed(shares: list[Share], missing: float) -> list[Cause]:
    """The lines that account for some of what is missing, the largest first."""
    totals: dict[Any, float] = {}
    causes: dict[Any, Cause] = {}
    for cause, amount, *_ in shares:
        key = cause.kind, cause.line
        totals[key] = totals.get(key, 0) + amount
        causes.setdefault(key, cause)
    ranked = sorted(totals, key=lambda key: -abs(totals[key]))
    return [causes[key] for key in ranked if abs(totals[key]) > 0.01 * abs(missing)]


def _shares(tape: Tape, moved: Tape, weights: Sequence[Any]) -> dict[Variable, Share]:
    """The share of each cut, by the variable of `tape` that comes out of it."""
    if [e.operation.name for e in tape.entries] != [e.operation.name for e in moved.entries]:
        return {}
    values: dict[Variable, Tensor] = {}
    cuts: dict[Variable, tuple[int, Any, Cause]] = {}
    beyond_a_cut: set[Variable] = set()  # these would need a gradient, and can be cut again

    def cut(variable: Variable, position: int, before: Any, after: Any, cause: Cause) -> None:
        values[variable] = wrap(before).requires_grad_()
        cuts[variable] = position, after - before, cause

    with override(recording=True):
        for position, (entry, twin) in enumerate(zip(tape.entries, moved.entries)):
            for variable, before, after in zip(entry.variables, entry.arrays, twin.arrays):
                known = variable in values or variable in tape.leaves or variable.creator
                if not known and _moved(before, after):
                    cut(variable, position, before, after, _escape(tape, moved, position, before))
            if _severs(entry, beyond_a_cut) and _moved(entry.out, twin.out):
                cut(entry.result, position, entry.out, twin.out, _severed(entry))
            else:
                pairs = zip(entry.variables, entry.arrays)
                inputs = [values[v] if v in values else wrap(array) for v, array in pairs]
                values[entry.result] = apply(entry.operation, inputs)
                if entry.recording and values[entry.result].requires_grad:
                    beyond_a_cut.add(entry.result)

    outputs = [values[out.variable()] for out in tape.outputs]
    seeds = [(out.variable(), weight.astype(out.dtype)) for out, weight in zip(outputs, weights)]
    grads = propagate(seeds, {each.variable() for each in values.values() if each.requires_grad})

    def rounding(entry: Entry) -> float:
        grad = grads.get(values[entry.result].variable())
        return 0.0 if grad is None else entry.epsilon() * norm(np.asarray(grad * entry.out))

    # Only what comes after a cut can disturb its gradient.
    later = list(itertools.accumulate(map(rounding, reversed(tape.entries)), math.hypot))[::-1]
    shares = {}
    for variable, (position, change, cause) in cuts.items():
        if (grad := grads.get(values[variable].variable())) is not None:
            size = norm(np.asarray(values[variable].array))
            relative = max(norm(np.asarray(change)) / size, EPSILON) if size else STEADY
            amount = float(np.nansum(grad * change))
            shares[variable] = Share(cause, amount, amount / relative, later[position])
    return shares


def may_be_cut(tape: Tape) -> bool:
    """Whether any value leaves the graph."""
    return bool(tape.escapes) or not tape.sees_escapes or any(map(_severs, tape.entries))


def _severs(entry: Entry, beyond_a_cut: Container[Variable] = ()) -> bool:
    tracked = any(each.requires_grad or each in beyond_a_cut for each in entry.variables)
    return tracked and (entry.operation is DETACH or not entry.recording)


def _moved(before: Any, after: Any) -> bool:
    comparable = before.dtype.kind == "f" and before.shape == after.shape
    return comparable and not np.array_equal(before, after, equal_nan=True)


def _severed(entry: Entry) -> Cause:
    if entry.operation is DETACH:
        text = (
            "detach stops the gradient, but the outputs still depend on the detached value. "
            "Remove it, or if it is meant, check the rest without it."
        )
        return cause_at("detach", entry, text)
    text = (
        f"{entry.operation.name} ran under no_grad, but the outputs depend on its result. Move it "
        "out of the block, or if it is meant, compute it before the check."
    )
    return cause_at("no_grad", entry, text, "no_grad")


def _escape(tape: Tape, moved: Tape, position: int, returned: Any) -> Cause:
    """Blame the call that took out the value which came back as a constant at `position`."""
    entry = tape.entries[position]
    suspects: list[Escape] = [
        escape
        for escape, twin in zip(tape.escapes, moved.escapes)
        if escape.position <= position and _moved(escape.array, twin.array)
    ]
    remedy = "Keep it in tensors with ts operations, or wrap the outside code in a ts.Function."
    if not suspects:
        text = f"A value that left the graph enters {entry.operation.name} as a constant. {remedy}"
        return cause_at("escape", entry, text, "constant")
    same = [each for each in suspects if np.array_equal(each.array, returned)]
    alike = [each for each in suspects if each.array.shape == returned.shape]
    escape = (same or alike or suspects)[-1]
    others = {line_of(each.source) for each in suspects} - {line_of(escape.source)}
    if others and not same:
        remedy += f" Values also leave at {'; '.join(map(str, sorted(others)))}"
    text = (
        f".{escape.method}() takes a value out of the graph, and the outputs depend on it, so its "
        f"gradient is lost. {remedy}"
    )
    return Cause("escape", escape.method, line_of(escape.source), time_step(entry.scope), text)
