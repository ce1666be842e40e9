"""One run of a function, step by step, with every value and every gradient kept."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.accumulation import SparseGradient
from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import Observer, override, thread
from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.operation import Operation, apply
from tinygrad_seq.autograd.place import Scope, Source, caller
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.check.differences import norm
from tinygrad_seq.check.probe import WAYS_OUT, watching_calls
from tinygrad_seq.check.subject import Leaf, Subject


@dataclass(eq=False, slots=True)
class Entry:
    """One operation that ran, whether or not the graph recorded it."""

    operation: Operation
    variables: list[Variable]
    arrays: list[Any]
    result: Variable
    out: Any
    source: Source
    scope: Scope | None
    recording: bool
    # Filled by the backward pass.
    arriving: Any = None
    leaving: Sequence[Any] = ()

    def sent(self, index: int) -> Any:
        """The gradient that the rule sent to an input, as an array. None counts as zeros."""
        grad, shape = self.leaving[index], self.variables[index].shape
        if isinstance(grad, SparseGradient):
            return grad.combine([grad], shape)
        return np.zeros(shape) if grad is None else grad

    def noise(self) -> float:
        """How much rounding here disturbs the weighted outputs.

        Each value is rounded in its last digit, and its gradient says how much that matters. The
        inputs count too, because their terms may cancel in the result.
        """
        terms = [self.epsilon() * norm(np.asarray(self.arriving * self.out))]
        for grad, array in zip(self.leaving, self.arrays):
            if isinstance(grad, (np.ndarray, np.generic)):
                terms.append(float(np.finfo(array.dtype).eps) * norm(np.asarray(grad * array)))
        return math.hypot(*terms)

    def epsilon(self) -> float:
        """The relative rounding of the result."""
        out = self.out
        # A user's Function may compute in float32 elsewhere. Simple results, such as 0 and 1, prove
        # nothing, and they fit in float16 too.
        if isinstance(self.operation, UserOperation):
            single, half = (np.array_equal(out, out.astype(kind), True) for kind in ("f4", "f2"))
            if single and not half:
                return float(np.finfo(np.float32).eps)
        return float(np.finfo(out.dtype).eps)


@dataclass(slots=True)
class Escape:
    """A call of `.numpy()` or `.item()` on a tensor that needs a gradient."""

    method: str
    source: Source
    position: int  # how many entries came before it
    array: Any


class Tape(Observer):
    """Runs a subject forward under observation. `backward` then adds the gradients."""

    def __init__(self, subject: Subject, moved: Mapping[Leaf, np.ndarray] | None = None) -> None:
        self.subject = subject
        self.entries: list[Entry] = []
        self.escapes: list[Escape] = []
        self.sees_escapes = sys.getprofile() is None
        self._by_node: dict[FunctionNode, Entry] = {}
        with override(observers=(self,), recording=True):
            with watching_calls(self._on_call):
                outputs = subject.run(moved)
            self.leaves = set(subject.variables.values())
            # So that every output is the result of an entry, even a gradient that is all zeros.
            self.outputs = [apply(ops.IDENTITY, [out]) for out in outputs]

    def backward(self, weights: Sequence[np.ndarray]) -> dict[Leaf, Any]:
        """Return the gradients of the weighted outputs. Call it before the subject runs again."""
        with override(observers=(self,)):
            return self.subject.gradients(self.outputs, weights)

    def noise(self) -> float:
        """How much rounding disturbs the weighted outputs."""
        return math.hypot(*[each.noise() for each in self.entries if each.arriving is not None])

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        mode = thread.mode
        entry = Entry(
            operation,
            [tensor.variable() for tensor in inputs],
            [tensor.array for tensor in inputs],
            out.variable(),
            out.array,
            mode.source or caller(),
            mode.scope,
            mode.recording,
        )
        self.entries.append(entry)
        if entry.result.creator is not None:
            self._by_node[entry.result.creator] = entry

    def on_backward(
        self,
        node: FunctionNode,
        outputs: Sequence[Variable],
        arriving: Sequence[Any],
        leaving: Sequence[Any],
    ) -> None:
        if node in self._by_node:
            entry = self._by_node[node]
            entry.arriving, *entry.leaving = (
                each.array if isinstance(each, Tensor) else each for each in (arriving[0], *leaving)
            )

    def _on_call(self, frame: FrameType) -> None:
        if frame.f_code in WAYS_OUT and (tensor := frame.f_locals["self"]).requires_grad:
            escape = Escape(frame.f_code.co_name, caller(), len(self.entries), tensor.array)
            self.escapes.append(escape)
