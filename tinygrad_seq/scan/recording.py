"""A trace that can be given again without running the step.

The values of tensors are not among its premises. What the step computed from them outside the loop,
such as `U * mask`, is written in a journal and computed afresh.
"""

from __future__ import annotations

from collections.abc import Sequence
from operator import call as called
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.operation import Operation, apply
from tinygrad_seq.autograd.place import MovedScopes, Scope, Source, caller
from tinygrad_seq.autograd.placeholder import Placeholder
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.compiler.plan import Compiled
from tinygrad_seq.compiler.trace import Traced, trace_step
from tinygrad_seq.scan.arguments import Scan
from tinygrad_seq.scan.premises import Premises, require

_NO_NODE = SimpleNamespace(requires_grad=False, name=None)


def kinds(tensors: list[Any], sequences: int = 0) -> list[Any]:
    """All that a trace can tell of the tensors without reading their values.

    It does not see the time axis of the first few, the `sequences`.
    """
    found: list[Any] = []
    for each in tensors:
        array, node, shape = each.array, each.node or _NO_NODE, each.array.shape
        if sequences:
            shape, sequences = shape[1:], sequences - 1
        found += type(each), type(array), shape, array.dtype, node.requires_grad, node.name
    return found


class Hoisted(NamedTuple):
    """An operation that ran once during the trace, since no input of it was a placeholder."""

    operation: Operation
    inputs: Sequence[Any]  # tensors in a journal, and their positions in a recording
    recording: bool
    source: Source
    scope: Scope | None
    name: str | None = None


class Journal:
    """Follows what a trace does with tensors whose values may be different at the next call."""

    def __init__(self, changing: list[Tensor]) -> None:
        self.changing = {id(each): each for each in changing}
        self.hoisted: list[tuple[Hoisted, Tensor]] = []  # each with its result
        self.is_complete = len(self.changing) == len(changing)

    def changes(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any of `tensors` may have other values at the next call."""
        others = [each for each in tensors if id(each) not in self.changing]
        # A scan inside the step makes second handles on its state.
        arrays = {id(each.array) for each in self.changing.values()}
        self.is_complete &= not any(id(each.array) in arrays for each in others)
        return len(others) < len(tensors)

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        if any(isinstance(each.array, Placeholder) for each in inputs):
            return
        self.is_complete &= type(operation) is not UserOperation  # which works on bare arrays
        if self.changes(inputs) and not isinstance(out.array, Placeholder):
            mode = thread.mode
            hoisted = Hoisted(operation, inputs, mode.recording, caller(), mode.scope)
            self.hoisted.append((hoisted, out))
            self.changing[id(out)] = out

    def on_read(self, tensor: Tensor) -> None:
        """Python saw a tensor's values, so the trace may depend on them."""
        if self.changes([tensor]):
            self.is_complete = False

    def on_floating_error(self, *details: Any) -> None:
        """NumPy would warn or raise, as it is set to at each call."""
        self.is_complete = False


class Recording:
    """A trace, and how to get its consts again. Raises `Unknowable` if there is no way.

    Tensors are known by their position among: those that the step reaches, those `given` to this
    call alone, the constants that the step makes, and the results of hoisted operations.
    """

    def __init__(
        self, call: Scan, given: list[Tensor], premises: Premises, compiled: Compiled
    ) -> None:
        reached: list[Any] = list(map(called, premises.tensors))
        self.premises, self.kinds = premises, kinds(reached)
        journal = Journal(reached + given)
        with override(journal=journal), np.errstate(all="call", call=journal.on_floating_error):
            traced = trace_step(call.step, call.xs, call.state)
        journal.changes(traced.consts)
        require(journal.is_complete and kinds(reached) == self.kinds)

        used = [*traced.consts, *(each for entry, _ in journal.hoisted for each in entry.inputs)]
        constants = list({id(t): t for t in used if id(t) not in journal.changing}.values())
        known = [*reached, *given, *constants, *(out for _, out in journal.hoisted)]
        positions = {id(each): position for position, each in enumerate(known)}
        self.constants = [(each.array, each.name) for each in constants]
        self.hoisted = [
            entry._replace(inputs=[positions[id(each)] for each in entry.inputs], name=out.name)
            for entry, out in journal.hoisted
        ]
        self.consts = [positions[id(each)] for each in traced.consts]
        self.traced = traced._replace(consts=[])
        self.y_structure, self.compiled = call.flat.y_structure, compiled

        # Our own operations, such as those of resets, are put down to the line that called scan.
        sources = [each.source for each in traced.step.graph().nodes]
        sources += [each.source for each in self.hoisted]
        self.line = caller() if caller() in sources else None

    def again(self, given: list[Tensor]) -> Traced | None:
        """What a new trace would give, or None if it takes one to tell."""
        known: list[Any] = list(map(called, self.premises.tensors))
        if not self.premises.hold() or kinds(known) != self.kinds:
            return None
        known += given
        is_aliased = given and len(set(map(id, known))) < len(known)
        if is_aliased or (self.line and self.line != caller()):
            return None
        for array, name in self.constants:  # new tensors, or graphs would share their nodes
            known.append(wrap(array) if name is None else wrap(array).named(name))
        if self.hoisted and not self._add_hoisted(known):
            return None
        step, draws, _, structure, scope = self.traced
        consts = list(map(known.__getitem__, self.consts))
        return tuple.__new__(Traced, (step, draws, consts, structure, scope))  # twice as quick

    def _add_hoisted(self, known: list[Tensor]) -> bool:
        mode = thread.mode
        before = mode.recording, mode.source, mode.scope
        scopes = MovedScopes(self.traced.scope, mode.scope)
        try:
            for operation, inputs, mode.recording, mode.source, scope, name in self.hoisted:
                mode.scope = scopes[scope]
                known.append(apply(operation, list(map(known.__getitem__, inputs))))
                if name is not None:
                    known[-1].name = name
        except Exception:  # such as a bad index, which a trace reports from the user's own line
            return False
        finally:
            mode.recording, mode.source, mode.scope = before
        return True
