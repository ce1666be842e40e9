"""Using a trace again, when tracing is sure to give the same.

A short scan spends most of its time being traced. So a step that keeps coming back is recorded with
its `Premises`, and while those hold the recording stands in for a new trace. The values of tensors
are not among the premises: what the step computed from them outside the loop is computed afresh.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.operation import Operation, apply
from tinygrad_seq.autograd.place import MovedScopes, Scope, Source, caller
from tinygrad_seq.autograd.placeholder import Placeholder
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.compiler.plan import Compiled
from tinygrad_seq.compiler.trace import Traced, trace_step
from tinygrad_seq.scan.arguments import Scan
from tinygrad_seq.scan.premises import Inert, Premises, Unknowable
from tinygrad_seq.scan.tracing import compiled_step

MAX_RECORDINGS = 16  # for one step: one for each batch size and mode
_ATTRIBUTE = "__recordings__"
_PLAIN = (bool, int, float, str, type(None))

# A tensor that is the same object at every call, or the position of one that is not.
Operand = Tensor | int


class Hoisted(NamedTuple):
    """An operation that ran once during the trace, since no input of it was a placeholder."""

    operation: Operation
    operands: list[Operand]
    recording: bool
    source: Source
    scope: Scope | None


class Journal:
    """Follows what a trace does with tensors whose values may be different at the next call."""

    def __init__(self, reached: list[Tensor], given: list[Tensor]) -> None:
        self.changing = {id(each): each for each in reached + given}
        self.positions = {id(each): position for position, each in enumerate(given)}
        self.hoisted: list[Hoisted] = []
        self.results: list[Tensor] = []
        self.is_complete = len(self.changing) == len(reached) + len(given)

    def operands(self, tensors: Sequence[Tensor]) -> list[Operand]:
        """How to find each of `tensors` at a later call."""
        for tensor in tensors:
            # A scan inside the step makes second handles on its state.
            if id(tensor) not in self.changing:
                self.is_complete &= all(tensor.array is not t.array for t in self.changing.values())
        return [self.positions.get(id(tensor), tensor) for tensor in tensors]

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        operands, mode = self.operands(inputs), thread.mode
        if any(isinstance(each.array, Placeholder) for each in inputs):
            return
        self.is_complete &= type(operation) is not UserOperation  # which works on bare arrays
        if not isinstance(out.array, Placeholder) and any(id(t) in self.changing for t in inputs):
            self.hoisted.append(Hoisted(operation, operands, mode.recording, caller(), mode.scope))
            self.changing[id(out)], self.positions[id(out)] = out, len(self.positions)
            self.results.append(out)

    def on_read(self, tensor: Tensor) -> None:
        """Python saw a tensor's values, so the trace may depend on them."""
        self.operands([tensor])
        self.is_complete &= id(tensor) not in self.changing


def _kinds(tensors: list[Tensor], skipped_axes: int = 0) -> list[Hashable]:
    """All that a trace can tell of each tensor without reading its values."""
    return [
        (
            type(each),
            type(array := each.array),
            array.shape[skipped_axes:],
            array.dtype,
            each.node is not None and each.node.requires_grad,
        )
        for each in tensors
    ]


class Recording:
    """A trace, and how to get its consts again."""

    def __init__(
        self, call: Scan, given: list[Tensor], premises: Premises, compiled: Compiled
    ) -> None:
        self.premises, self.kinds = premises, _kinds(premises.tensors)
        journal = Journal(premises.tensors, given)
        with override(journal=journal):
            traced = trace_step(call.step, call.xs, call.state)
        self.consts = journal.operands(traced.consts)
        if not journal.is_complete:
            raise Unknowable
        self.traced = traced._replace(consts=[])
        self.hoisted = list(zip(journal.hoisted, [each.name for each in journal.results]))
        self.y_structure, self.compiled = call.flat.y_structure, compiled

    def holds(self) -> bool:
        return self.premises.hold() and _kinds(self.premises.tensors) == self.kinds

    def again(self, given: list[Tensor]) -> Traced:
        """What a new trace would give."""
        known = self._with_hoisted(given) if self.hoisted else given
        step, draws, _, structure, scope = self.traced
        return Traced(step, draws, _found(self.consts, known), structure, scope)

    def _with_hoisted(self, given: list[Tensor]) -> list[Tensor]:
        known, mode = given.copy(), thread.mode
        before = mode.recording, mode.source, mode.scope
        scopes = MovedScopes(self.traced.scope, mode.scope)
        try:
            for (operation, operands, mode.recording, mode.source, scope), name in self.hoisted:
                mode.scope = scopes[scope]
                known.append(apply(operation, _found(operands, known)))
                if name is not None:
                    known[-1].name = name
        finally:
            mode.recording, mode.source, mode.scope = before
        return known


def _found(operands: list[Operand], known: list[Tensor]) -> list[Tensor]:
    return [known[each] if type(each) is int else each for each in operands]  # type: ignore[misc]


class History:
    """What became of one kind of call."""

    __slots__ = ("misses", "recording")

    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.misses = 0  # calls in a row that were traced

    def is_due(self) -> bool:
        """Recording takes time, so it is tried at the 2nd, 4th, 8th... miss in a row."""
        return self.misses > 1 and (self.misses.bit_count() == 1 or self.misses % 1024 == 0)


class Recordings(Inert):
    """The recordings of one step. A copy or a pickle of this is empty."""

    __slots__ = ("histories", "owner")

    def __init__(self) -> None:
        self.owner: Hashable = None  # which step they are of
        self.histories: dict[Hashable, History] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Recordings, ()

    def history(self, owner: Hashable, kind_of_call: Hashable) -> History:
        found = self.histories.get((owner, kind_of_call))
        if found is None:
            if owner != self.owner or len(self.histories) >= MAX_RECORDINGS:
                self.owner, self.histories = owner, {}
            found = self.histories[owner, kind_of_call] = History()
        return found


def kept_in(recordings: Recordings | None, method: Any, keywords: dict[str, Any]) -> Any:
    """`method` with `keywords`, as a step whose recordings are kept in `recordings`."""
    step = functools.partial(method, **keywords)
    vars(step)[_ATTRIBUTE] = recordings
    return step


def _taken_apart(step: Any) -> tuple[Recordings | None, Any, dict[str, Any]]:
    """Where a step's recordings are kept, its function, and the keywords that it passes to that.

    They hang on the function, or on the layer that made the step, so that they die with it.
    """
    recordings, keywords = None, {}
    if type(step) is functools.partial and not step.args:
        recordings, keywords, step = vars(step).get(_ATTRIBUTE), step.keywords, step.func
    if type(step) is FunctionType:
        recordings = vars(step).get(_ATTRIBUTE) or vars(step).setdefault(_ATTRIBUTE, Recordings())
    return recordings, step, keywords


def _kind_of_call(call: Scan, keywords: dict[str, Any]) -> tuple[Hashable, list[Tensor]]:
    """What else a trace depends on, and the tensors that only this call has. None if unknown."""
    mode, flat, given = thread.mode, call.flat, list(call.fresh)
    key: list[Any] = [mode.recording, mode.default_float, flat.x_structure, flat.state_structure]
    for name, value in keywords.items():
        if isinstance(value, Tensor):
            key.append((name, next((n for n, each in enumerate(given) if each is value), None)))
            given.append(value)
        elif type(value) in _PLAIN:
            key.append((name, repr(value)))
        else:
            return None, given
    return (*key, call.step is flat, *_kinds(call.xs, 1), *_kinds(call.state + given)), given


def reused_or_traced(call: Scan) -> tuple[Traced, Compiled, list[Tensor]]:
    """`compiled_step` for a call of scan, from a recording if there is one that holds."""
    recordings, function, keywords = _taken_apart(call.flat.step)
    key, given = (None, []) if recordings is None else _kind_of_call(call, keywords)
    if recordings is None or key is None:
        return compiled_step(call.step, call.flat.step, call.xs, call.state)

    # A recording that holds keeps these objects alive, so their ids cannot pass to others.
    is_method = type(function) is MethodType
    owner = (id(function.__self__), id(function.__func__)) if is_method else id(function)
    history = recordings.history(owner, key)
    recording = history.recording
    if recording is not None and recording.holds():
        history.misses, call.flat.y_structure = 0, recording.y_structure
        return recording.again(given), recording.compiled, call.state

    history.misses, history.recording = history.misses + 1, None
    traced, compiled, state = compiled_step(call.step, call.flat.step, call.xs, call.state)
    if history.is_due() and state is call.state:
        with contextlib.suppress(Unknowable):
            recording = Recording(call, given, Premises(function), compiled)
            if recording.traced.structure == traced.structure and recording.holds():
                history.recording = recording
    return traced, compiled, state
