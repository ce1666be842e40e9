"""Getting a trace that can be trusted to stand for every step, and its compiled code."""

from __future__ import annotations

import traceback
import weakref
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.place import caller, is_ours, line_of
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor
from tinygrad_seq.compiler.plan import CACHED_STEPS, Compiled, Recent, compile_step
from tinygrad_seq.compiler.trace import Refusal, Traced, trace_step
from tinygrad_seq.errors import CompileError
from tinygrad_seq.native import target
from tinygrad_seq.scan.arguments import Step
from tinygrad_seq.scan.purity import Snapshot
from tinygrad_seq.scan.watches import Change

# All that follows a trace is cached by the trace's structure. Each batch size has an entry, but
# they share a plan, and only the compiler's smaller cache keeps its machine code alive.
_compiled = Recent(4 * CACHED_STEPS)

_BE_PURE = (
    "To compile it, carry what changes in the state, pass what varies in xs, draw noise with "
    "ts.random, and return or ts.record what you want to keep."
)


class Spoiled(CompileError):
    """Tracing changed something that cannot be put back, so the plain loop would be wrong too."""


class StepFailed(CompileError):
    """The step raised on placeholders. If it also raises on values, that is the error to show."""


def compiled_step(
    step: Step, reach: Any, xs: list[Tensor], state: list[Tensor], whole: bool = False
) -> tuple[Traced, Compiled, list[Tensor]]:
    """Trace and compile `step`, or raise CompileError with all as it was before.

    `reach` is the user's function behind `step`. The state is returned in the dtypes that the step
    gives it.
    """
    if not target.available():
        raise CompileError("llvmlite is not installed.\nTo compile, run `pip install llvmlite`.")
    snapshot = Snapshot(reach)
    if snapshot.consumes_iterator():
        raise CompileError(
            f"the step takes values from an iterator, at {_start(snapshot)}\n{_BE_PURE}"
        )
    traced = _pure_trace(step, xs, state, snapshot)
    # A promotion may pass from one part of the state to the next. Dtypes only widen, so this ends.
    while [old.type for old in traced.step.state] != [new.type for new in traced.step.new_state]:
        state = [
            _promoted(old, new.dtype, snapshot) for old, new in zip(state, traced.step.new_state)
        ]
        traced = _pure_trace(step, xs, state, snapshot)

    key = (traced.structure, whole, *map(id, snapshot.codes))
    plan, rest, _ = _compiled.get(key) or (None, (), None)
    plan = plan and plan()
    if plan is None or snapshot.is_partial:
        _require_repeatable(traced, _pure_trace(step, xs, state, snapshot), snapshot)
    if plan is None:
        plan, *rest = _compile(traced, [*xs, *state], len(xs), whole, snapshot)
        # The code objects are kept so that their ids stay theirs.
        _compiled.put(key, (weakref.ref(plan), rest, snapshot.codes))
    return traced, Compiled(plan, *rest), state


def _compile(
    traced: Traced, varying: list[Tensor], xs: int, whole: bool, snapshot: Snapshot
) -> Compiled:
    wanted = [thread.mode.recording and each.requires_grad for each in varying + traced.consts]
    wanted[xs:xs] = [False] * traced.draws
    try:
        return compile_step(traced, wanted, whole)
    except CompileError as error:  # the passes know the cause, but not whose step it is
        cause, _, remedy = str(error).partition("\n")
        raise CompileError(f"{cause.rstrip('.')}, in {_start(snapshot)}\n{remedy}") from None


def _start(snapshot: Snapshot) -> str:
    """The line where the step is defined."""
    codes = [code for code in snapshot.codes if code.co_name == "forward"] or snapshot.codes
    return str(line_of((codes[0], -1) if codes else caller()))


def _located(change: Change, snapshot: Snapshot) -> str:
    source = snapshot.source(change)
    return f"{change.what}, at {line_of(source) if source else _start(snapshot)}"


def _pure_trace(step: Step, xs: list[Tensor], state: list[Tensor], snapshot: Snapshot) -> Traced:
    try:
        traced = trace_step(step, xs, state)
    except BaseException as error:
        _undo(snapshot)
        if isinstance(error, Refusal) or not isinstance(error, Exception):
            raise
        frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_ours(f.filename)]
        place = _start(snapshot)
        if frames:
            place = f"{frames[0].filename}:{frames[0].lineno}: {frames[0].line}"
        raise StepFailed(
            f"the step raised {error!r} while it was traced, at {place}\n"
            "To compile it, use only ts operations on its tensors."
        ) from error
    if changes := snapshot.changes():
        _undo(snapshot)
        raise CompileError(f"the step changes {_located(changes[0], snapshot)}\n{_BE_PURE}")
    return traced


def _undo(snapshot: Snapshot) -> None:
    if not snapshot.restore():
        raise Spoiled(
            "tracing the step made a change that cannot be undone: to "
            f"{_located(snapshot.changes()[0], snapshot)}\nPass compile=False. {_BE_PURE}"
        )


def _require_repeatable(first: Traced, second: Traced, snapshot: Snapshot) -> None:
    def same(a: Tensor, b: Tensor) -> bool:
        return a.array is b.array or np.array_equal(a.array, b.array, equal_nan=True)

    # The trie of structures may have started afresh between the two traces.
    is_alike = first.structure == second.structure
    is_alike = is_alike or first.step.graph().key() == second.step.graph().key()
    if not is_alike or not all(map(same, first.consts, second.consts)):
        raise Spoiled(
            "the step did something different when it was traced a second time, so it depends on "
            f"more than its inputs, in {_start(snapshot)}\nPass compile=False. {_BE_PURE}"
        )


def _promoted(old: Tensor, dtype: np.dtype, snapshot: Snapshot) -> Tensor:
    keeps_values = np.can_cast(old.dtype, dtype) or (dtype.kind == "f" and old.dtype.kind != "f")
    if not (keeps_values or (type(old) is WeakTensor and dtype.kind == "f")):
        raise CompileError(
            f"the step narrows the dtype of its state, in {_start(snapshot)}\n"
            "To compile it, start from a state of the dtype that the step returns."
        )
    return old.astype(dtype)
