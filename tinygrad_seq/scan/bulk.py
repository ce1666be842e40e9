"""Running a loop-free formula through the compiler: as a scan with no state, along its rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_seq.autograd.gradients import grad
from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.operation import Compound, apply_compound
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.compiler.plan import CACHED_STEPS, Recent, compile_step
from tinygrad_seq.compiler.run import Run
from tinygrad_seq.compiler.schedule import independent_rows
from tinygrad_seq.compiler.trace import trace_step
from tinygrad_seq.errors import CompileError
from tinygrad_seq.native import float_errors, target
from tinygrad_seq.native.threads import get_num_threads
from tinygrad_seq.ops.bulk import Formula

_compiled = Recent(CACHED_STEPS)


class CompiledFormula(Compound):
    name = "formula"

    def __init__(
        self, formula: Formula, tensors: Sequence[Tensor], leading: int, width: int | None
    ) -> None:
        """The `leading` axes become rows; if `width` is given, rows of that many elements."""
        self.formula = formula
        self.leading = tensors[0].shape[:leading]
        self.rows = (
            (math.prod(self.leading),) if width is None else (tensors[0].size // width, width)
        )
        rows = [wrap(self._as_rows(each.array), each.node) for each in tensors]
        traced = trace_step(lambda x, _: (self.expand(*x), []), rows, [])
        self.wanted = wanted = [thread.mode.recording and each.requires_grad for each in rows]
        self.consts = [each.array for each in traced.consts]
        self.compiled = _compiled.get(traced.structure) or _compiled.put(
            traced.structure, compile_step(traced, wanted + [False] * len(self.consts), whole=True)
        )
        self.run: Run | None = None

    def _as_rows(self, array: Any) -> Any:
        return array.reshape(self.rows + array.shape[len(self.leading) :])

    def _from_rows(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(self.leading + array.shape[len(self.rows) :])

    def forward(self, *arrays: Any) -> list[np.ndarray]:
        schedule = independent_rows(self.rows[0], self.compiled.plan.work, get_num_threads())
        self.run = Run(self.compiled, schedule, self.rows[0], has_gaps=False)
        results = self.run.forward(list(map(self._as_rows, arrays)), [], self.consts)
        return list(map(self._from_rows, results))

    def backward(self, grads: dict[int, np.ndarray], *arrays: Any) -> list[Any]:
        if float_errors.are_trapped():
            return self._backward_by_numpy(grads, arrays)
        assert self.run is not None
        grads = {n: self._as_rows(each) for n, each in grads.items()}
        found = self.run.backward(grads, len(arrays))
        return [None if each is None else self._from_rows(each) for each in found]

    def _backward_by_numpy(self, grads: dict[int, np.ndarray], arrays: Sequence[Any]) -> list[Any]:
        inputs = [wrap(each).requires_grad_(wanted) for each, wanted in zip(arrays, self.wanted)]
        with override(recording=True):
            outs = self.expand(*inputs)
        leaves = {n: each for n, each in enumerate(inputs) if self.wanted[n]}
        found = grad([outs[n] for n in grads], leaves, list(grads.values()))
        return [found[n].array if n in found else None for n in range(len(inputs))]

    def carries_gradient(self, index: int) -> bool:
        return self.compiled.plan.differentiable[index]

    def release(self) -> None:
        self.run = None

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        result = self.formula(*inputs)
        self.gives_one = isinstance(result, Tensor)
        return [result] if self.gives_one else list(result)


def accelerate(formula: Formula, tensors: Sequence[Tensor], leading: int, width: int | None) -> Any:
    """See `ops.bulk`."""
    mode = thread.mode
    if mode.trace is not None or mode.observers:
        return None
    if not (target.compiles_by_default() and target.available()) or float_errors.are_trapped():
        return None
    try:
        operation = CompiledFormula(formula, tensors, leading, width)
    except CompileError:  # it uses extended precision
        return None
    if operation.compiled.has_halves:  # converting would cost the passes that it saves
        return None
    results = apply_compound(operation, tensors)
    return results[0] if operation.gives_one else tuple(results)
