"""The text of a derivative rule, taken from the rule itself.

A rule is written in our own operations. So we run it on Tensors, and write down what it does.
"""

from __future__ import annotations

import functools
import inspect
import textwrap
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ops.gathering import GatherGradient
from tinygrad_seq.ops.slicing import SliceGradient
from tinygrad_seq.viz.gate import Gate
from tinygrad_seq.viz.notation import COMPARISON, Term, literal, window_text, written
from tinygrad_seq.viz.traced_functions import TracedFunction

LONGEST = 240  # characters; a longer formula says less than the rule's source does


def rule_of(operation: Operation) -> Callable[..., Any]:
    """The method that holds the rule: ours, or the user's."""
    return (operation.function if type(operation) is UserOperation else operation).backward


def source_of(operation: Operation) -> str:
    """The rule's source code, or nothing if Python has not kept it."""
    if isinstance(operation, Gate):  # it only runs the rules of its operations
        return ""
    if isinstance(operation, TracedFunction):
        return _source(operation.traced.source)
    return _source(getattr(rule_of(operation), "__func__", None))


@functools.lru_cache(maxsize=128)
def _source(function: Any) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function)).rstrip()
    except (OSError, TypeError):
        return ""


class Transcript(Observer):
    """What a rule does with `arguments`: the gradient, the output, then the inputs."""

    def __init__(self, operation: Operation, arguments: Sequence[Any]) -> None:
        # Each needs a gradient, so that a rule which leaves our operations raises.
        self._arguments = [wrap(a, Variable(a, None, a.dtype.kind == "f")) for a in arguments]
        self._steps: list[tuple[Operation, Sequence[Tensor], Tensor]] = []
        self._results: list[Any] = []
        try:
            with override(recording=True, observers=(self,), default_float=arguments[0].dtype):
                results = rule_of(operation)(*self._arguments)
                results = results if isinstance(results, (tuple, list)) else [results]
                self._results = [r() if isinstance(r, FunctionType) else r for r in results]
        except Exception:
            # A user's rule may work on arrays alone. It has run on those; its source is shown.
            self._steps = []

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        self._steps.append((operation, inputs, out))

    def formulas(self, arguments: Sequence[Term]) -> list[str | None]:
        """Each input's gradient in terms of `arguments`; None where it can't be written so."""
        terms: dict[int, Term | None] = dict(zip(map(id, self._arguments), arguments))

        def term_of(value: Any) -> Term | None:
            if id(value) in terms:
                return terms[id(value)]
            if not isinstance(value, (Tensor, np.ndarray, np.generic, float, int)):
                return None
            array = np.asarray(value.array if isinstance(value, Tensor) else value)
            return literal(array.flat[0]) if array.size and array.min() == array.max() else None

        for operation, inputs, out in self._steps:
            operands = [term for term in map(term_of, inputs) if term is not None]
            if len(operands) < len(inputs):
                terms[id(out)] = None
            elif operation.name in ("astype", "reshape") and _changes_nothing(inputs[0], out):
                terms[id(out)] = operands[0]
            else:
                whole = written(operation, operands, inputs[0].shape)
                terms[id(out)] = whole if len(whole.text) <= LONGEST else None

        texts: list[str | None] = [None] * (len(arguments) - 2)
        for index, (result, of) in enumerate(zip(self._results, self._arguments[2:])):
            term = term_of(getattr(result, "grad", result) if _is_sparse(result) else result)
            if term is not None and isinstance(result, SliceGradient):
                texts[index] = f"{term.text} at {window_text(result.window, of.shape)}, 0 elsewhere"
            elif term is not None and isinstance(result, GatherGradient):
                texts[index] = f"{term.text} added at the positions {arguments[3].text}"
            elif term is not None:
                texts[index] = term.within(COMPARISON)
        return texts

    def compute(self, index: int, *arguments: Any) -> Any:
        """The gradient of one input, as its formula gives it from other `arguments`."""
        values = dict(zip(map(id, self._arguments), arguments))
        for operation, inputs, out in self._steps:
            values[id(out)] = operation.forward(*(values.get(id(t), t.array) for t in inputs))
        result = self._results[index]
        result = result.grad if _is_sparse(result) else result
        return values.get(id(result), getattr(result, "array", result))

    def was_broadcast(self, index: int) -> bool:
        """Whether the engine sums this input's gradient down to the input's shape."""
        result = self._results[index] if index < len(self._results) else None
        return isinstance(result, Tensor) and result.size > self._arguments[2 + index].size


def _is_sparse(result: Any) -> bool:
    return isinstance(result, (SliceGradient, GatherGradient))


def _changes_nothing(before: Tensor, after: Tensor) -> bool:
    """Whether a cast or a reshape would only clutter the formula."""
    return before.shape == after.shape or before.size == 1
