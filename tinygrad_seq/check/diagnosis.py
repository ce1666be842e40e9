"""Why a gradient is wrong: a derivative rule, or a place where the graph was cut."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import apply
from tinygrad_seq.autograd.place import line_of, time_step
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.check.comparison import ArrayCheck, Outcome, WeightedSum
from tinygrad_seq.check.differences import Verdict
from tinygrad_seq.check.report import Cause
from tinygrad_seq.check.tape import Entry, Escape, Tape
from tinygrad_seq.ops.gradient_flow import CLIP_GRADIENT, DETACH

MAX_INPUTS = 4  # of one operation, checked in turn; a stack has one for every time step


def check_rules(tape: Tape, random: np.random.Generator) -> tuple[list[Cause], list[Cause]]:
    """Check each operation alone, with the gradient that really reached it.

    Returns the wrong rules, and the operations that sit on a kink: each once for its line.
    """
    wrong: dict[Any, Cause] = {}
    kinks: dict[Any, Cause] = {}
    for entry in reversed(tape.entries):
        key = entry.operation.name, entry.source
        if key in wrong or entry.arriving is None or not np.isfinite(entry.arriving).all():
            continue
        for index, outcome in _check_entry(entry, random):
            mismatch = outcome.first(Verdict.WRONG)
            # Along a direction, several kinks add up to anything.
            if mismatch and not (mismatch[0] is None and mismatch[1].at_kink):
                wrong[key] = _wrong_rule(entry, index, mismatch[1].analytic, mismatch[1].numerical)
                break
            if mismatch or outcome.count(Verdict.KINK, Verdict.UNSURE):
                kinks[key] = _cause("kink", entry, f"{key[0]} has no derivative at this point")
    return _once_per_line(wrong), _once_per_line(kinks)


def _once_per_line(causes: dict[Any, Cause]) -> list[Cause]:
    return list({(each.operation, each.line): each for each in causes.values()}.values())


def _check_entry(entry: Entry, random: np.random.Generator) -> Iterator[tuple[int, Outcome]]:
    wanted = [i for i, each in enumerate(entry.variables) if each.requires_grad and all(each.shape)]
    total = WeightedSum([entry.out], [entry.arriving], entry.noise)
    for index in wanted[:: max(len(wanted) // MAX_INPUTS, 1)]:

        def evaluate(value: np.ndarray, index: int = index) -> list[Any]:
            arrays = list(entry.arrays)
            arrays[index] = value.astype(arrays[index].dtype)[()]
            return [entry.operation.forward(*arrays)]

        check = ArrayCheck(evaluate, total, entry.arrays[index], entry.sent(index))
        yield index, check.by_direction(1, random)


def _wrong_rule(entry: Entry, index: int, analytic: float, numerical: float) -> Cause:
    name = entry.operation.name
    if entry.operation is CLIP_GRADIENT:
        advice = "clip_gradient changed the gradient, as it is meant to. Check the rest without it."
        return _cause("clip_gradient", entry, advice)
    which = f" for input {index}" if len(entry.variables) > 1 else ""
    text = (
        f"The backward rule of {name} sends back {analytic:.7g}{which}, where differences of its "
        f"forward give {numerical:.7g}"
    )
    if not np.isfinite(analytic):
        text += (
            ". Keep its input inside its domain, for instance with a small epsilon. Discarding "
            "the result with ts.where is not enough, because 0 × ∞ is NaN."
        )
    elif numerical:
        text += f": {analytic / numerical:.7g} times as much."
    elif isinstance(entry.operation, UserOperation):
        text += ". If that is a surrogate gradient, finite differences cannot confirm it."
    return _cause("rule", entry, text)


def _cause(kind: str, entry: Entry, text: str, operation: str | None = None) -> Cause:
    name = operation or entry.operation.name
    return Cause(kind, name, line_of(entry.source), time_step(entry.scope), text)


def find_cuts(tape: Tape, moved: Tape, weights: Sequence[Any], missing: float) -> list[Cause]:
    """The places where a change flows on although no gradient flows back.

    `moved` is a second run with one input moved a little, which changes the weighted outputs by
    `missing` more than the gradient says. The tape is replayed with a new leaf at every cut. That
    leaf's gradient, times the change in its value, is the cut's share of what is missing. So a
    harmless cut, such as a detached maximum that cancels, is not blamed.
    """
    if [e.operation.name for e in tape.entries] != [e.operation.name for e in moved.entries]:
        return []
    values: dict[Variable, Tensor] = {}
    cuts: dict[Variable, tuple[Any, Cause]] = {}

    def cut(before: Any, after: Any, cause: Cause) -> Tensor:
        leaf = wrap(before).requires_grad_()
        cuts[leaf.variable()] = after - before, cause
        return leaf

    with override(recording=True):
        for position, (entry, twin) in enumerate(zip(tape.entries, moved.entries)):
            for variable, before, after in zip(entry.variables, entry.arrays, twin.arrays):
                known = variable in values or variable in tape.leaves or variable.creator
                if not known and _moved(before, after):
                    cause = _escape(tape, moved, position, before)
                    values[variable] = cut(before, after, cause)
            severs = entry.operation is DETACH or not entry.recording
            tracked = any(variable.requires_grad for variable in entry.variables)
            if severs and tracked and _moved(entry.out, twin.out):
                values[entry.result] = cut(entry.out, twin.out, _severed(entry))
            else:
                pairs = zip(entry.variables, entry.arrays)
                inputs = [values[v] if v in values else wrap(array) for v, array in pairs]
                values[entry.result] = apply(entry.operation, inputs)

    outputs = [values[out.variable()] for out in tape.outputs]
    seeds = [(out.variable(), weight.astype(out.dtype)) for out, weight in zip(outputs, weights)]
    shares: dict[Any, float] = {}
    causes: dict[Any, Cause] = {}
    for variable, grad in propagate(seeds, set(cuts)).items():
        if variable in cuts:
            change, cause = cuts[variable]
            key = cause.kind, cause.line
            shares[key] = shares.get(key, 0) + float(np.nansum(grad * change))
            causes[key] = cause
    ranked = sorted(shares, key=lambda key: -abs(shares[key]))
    return [causes[key] for key in ranked if abs(shares[key]) > 0.01 * abs(missing)]


def _moved(before: Any, after: Any) -> bool:
    comparable = before.dtype.kind == "f" and before.shape == after.shape
    return comparable and not np.array_equal(before, after, equal_nan=True)


def _severed(entry: Entry) -> Cause:
    if entry.operation is DETACH:
        text = (
            "detach stops the gradient, but the outputs still depend on the detached value. "
            "Remove it, or if it is meant, check the rest without it."
        )
        return _cause("detach", entry, text)
    text = (
        f"{entry.operation.name} ran under no_grad, but the outputs depend on its result. Move it "
        "out of the block, or if it is meant, compute it before the check."
    )
    return _cause("no_grad", entry, text, "no_grad")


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
        return _cause("escape", entry, text, "constant")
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


def user_functions(tape: Tape) -> list[Cause]:
    """The user's rules, as suspects when only a higher derivative is wrong."""
    text = (
        "The first derivative of {0} is right, but its backward may not be differentiable. Write "
        "it with operators and ts functions of its arguments, without .numpy() or saved arrays."
    )
    return _once_per_line(
        {
            entry.source: _cause("rule", entry, text.format(entry.operation.name))
            for entry in tape.entries
            if isinstance(entry.operation, UserOperation) and entry.result.requires_grad
        }
    )
