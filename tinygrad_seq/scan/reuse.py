"""Using a trace again, when tracing is sure to give the same.

A short scan spends most of its time being traced. So a step that keeps coming back is recorded with
its premises, and while those hold the recording stands in for a new trace.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from types import FunctionType, MethodType
from typing import Any

from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.compiler.plan import Compiled
from tinygrad_seq.compiler.trace import Traced
from tinygrad_seq.native.lock import compiling
from tinygrad_seq.scan.arguments import Scan
from tinygrad_seq.scan.harmless import Inert
from tinygrad_seq.scan.premises import Unknowable
from tinygrad_seq.scan.recording import Recording, kinds
from tinygrad_seq.scan.tracing import compiled_step

MAX_RECORDINGS = 16  # for one step: one for each batch size and mode
# Recording costs several traces, so a step must earn it. Otherwise one that changes every few
# calls, or has many batch sizes, would be slower than with no reuse at all. In traced calls:
_PRICE, _REUSE_EARNS = 128, 32
_MAX_CREDIT = MAX_RECORDINGS * _PRICE
_ATTRIBUTE = "__recordings__"
_PLAIN = (bool, int, float, str, type(None))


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

    __slots__ = ("credit", "histories", "owner")

    def __init__(self) -> None:
        self.owner: Hashable = None  # which step they are of
        self.histories: dict[Hashable, History] = {}
        self.credit = _MAX_CREDIT

    def __reduce__(self) -> tuple[Any, ...]:
        return Recordings, ()

    def history(self, owner: Hashable, kind_of_call: Hashable) -> History:
        found = self.histories.get((owner, kind_of_call))
        if found is None:
            if owner != self.owner or len(self.histories) >= MAX_RECORDINGS:
                self.owner, self.histories = owner, {}
            found = self.histories[owner, kind_of_call] = History()
        return found

    def pay(self) -> bool:
        """Take the price of one recording from the credit, if there is enough."""
        if self.credit < _PRICE:
            return False
        self.credit = min(self.credit, _MAX_CREDIT) - _PRICE
        return True


def kept_in(recordings: Recordings | None, method: Any, keywords: dict[str, Any]) -> Any:
    """`method` with `keywords`, as a step whose recordings are kept in `recordings`."""
    step = functools.partial(method, **keywords)
    vars(step)[_ATTRIBUTE] = recordings
    return step


def _taken_apart(step: Any) -> tuple[Recordings | None, Any, dict[Any, Any]]:
    """Where a step's recordings are kept, its function, and the arguments that it adds for that.

    They hang on the function, or on the layer that made the step, so that they die with it.
    """
    recordings = None
    arguments: dict[Any, Any] = {}
    if type(step) is functools.partial:
        arguments = dict(enumerate(step.args)) | step.keywords if step.args else step.keywords
        recordings, step = step.__dict__.get(_ATTRIBUTE), step.func
    if type(step) is FunctionType:
        recordings = vars(step).get(_ATTRIBUTE) or vars(step).setdefault(_ATTRIBUTE, Recordings())
    return recordings, step, arguments


def _kind_of_call(call: Scan, arguments: dict[Any, Any]) -> tuple[Hashable, list[Tensor]]:
    """What else a trace depends on, and the tensors that only this call has. None if unknown."""
    mode, flat, given = thread.mode, call.flat, list(call.fresh)
    key: list[Any] = [mode.recording, mode.default_float, mode.source, call.step is flat]
    for name, value in arguments.items():
        if isinstance(value, Tensor):
            key.append(name)
            given.append(value)
        elif type(value) in _PLAIN:
            key.append((name, repr(value)))
        else:
            return None, given
    key += (mode.evaluating, flat.x_structure, flat.state_structure)
    key += kinds(call.xs + call.state + given, len(call.xs))
    return tuple(key), given


def reused_or_traced(call: Scan) -> tuple[Traced, Compiled, list[Tensor]]:
    """`compiled_step` for a call of scan, from a recording if there is one that holds."""
    flat = call.flat
    recordings, function, arguments = _taken_apart(flat.step)
    key, given = (None, []) if recordings is None else _kind_of_call(call, arguments)
    if recordings is None or key is None:
        return compiled_step(call.step, flat.step, call.xs, call.state)

    # If one of these dies, and its id passes to another, the premises have ended too.
    parts = (function.__self__, function.__func__) if type(function) is MethodType else (function,)
    history = recordings.history((id(parts[0]), id(parts[-1])), key)
    recording = history.recording
    if recording is not None and (traced := recording.again(given)):
        history.misses, flat.y_structure = 0, recording.y_structure
        recordings.credit += _REUSE_EARNS
        return traced, recording.compiled, call.state

    history.misses, history.recording = history.misses + 1, None
    recordings.credit += 1
    traced, compiled, state = compiled_step(call.step, flat.step, call.xs, call.state)
    if history.is_due() and state is call.state and recordings.pay():
        with compiling:  # loaded on first use, and never while the process forks
            from tinygrad_seq.scan.reach import premises_of
        with contextlib.suppress(Unknowable):
            # The step also reaches the classes of its arguments, such as a named tuple's methods.
            classes = (flat.x_structure, flat.state_structure, *map(type, given))
            recording = Recording(call, given, premises_of(*parts, classes), compiled)
            is_same_call = _kind_of_call(call, arguments)[0] == key  # the step may name a tensor
            if is_same_call and recording.traced.structure == traced.structure:
                history.recording = recording
    return traced, compiled, state
