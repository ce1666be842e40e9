"""The numbers of the folded steps, kept as they go by, so that the page can open any of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_seq.autograd.accumulation import SparseGradient
from tinygrad_seq.autograd.mode import Observer
from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.viz.arrays import Budget, Entry, Padding
from tinygrad_seq.viz.padding import PaddingWatch
from tinygrad_seq.viz.timeline import Selection, moment_of

ROOM = 2_000_000  # bytes of whole arrays


class FoldedNumbers(Observer):
    """The values and gradients that the operations of folded steps read and made.

    Attributes:
        values: by variable and padding, as a state may be read with other rows padded.
        sent: for each node, what its rule sent to each input. For a sparse gradient, which would
            be as large as a whole sequence or embedding, it is what arrived.
    """

    def __init__(self, selection: Selection, padding: PaddingWatch) -> None:
        self._selection, self._padding = selection, padding
        self._budget = Budget(ROOM, always=1, with_maps=False)
        self.values: dict[tuple[Variable, Padding | None], Entry] = {}
        self.grads: dict[Variable, Entry] = {}
        self.sent: dict[FunctionNode, list[Entry | None]] = {}
        self._last_sent: dict[Variable, tuple[Any, Entry]] = {}  # often, it is all that arrives

    def _is_folded(self, result: Variable) -> bool:
        if result.creator is None or result in self._padding.sources:
            return False
        return not self._selection.shows(moment_of(result.creator.scope))

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        if not (out.requires_grad and self._is_folded(out.variable())):
            return
        node, watch = out.variable().creator, self._padding
        assert node is not None
        self._keep(out, watch.of(out.variable()))
        for tensor in inputs:
            if (variable := tensor.variable()) in node.inputs:
                source = watch.sources.get(variable, tensor)
                self._keep(source, watch.of(source.variable()))
                self._keep(tensor, watch.as_read(variable, node.scope))

    def _keep(self, tensor: Tensor, padding: Padding | None) -> None:
        if (key := (tensor.variable(), padding)) not in self.values:
            self.values[key] = self._budget.entry(tensor.array, padding)

    def on_backward(
        self,
        node: FunctionNode,
        outputs: Sequence[Variable],
        arriving: Sequence[Any],
        leaving: Sequence[Any],
    ) -> None:
        out, grad, watch = outputs[0], arriving[0], self._padding
        known, arrived = self._last_sent.pop(out, (None, None))
        if not self._is_folded(out):
            return
        sent = self.sent.setdefault(node, [None] * len(node.inputs))
        if grad is None:
            return
        if arrived is None or known is not grad or arrived.padding != watch.of(out):
            arrived = self._budget.entry(grad, watch.of(out))
        self.grads[out] = arrived
        for index, (variable, part) in enumerate(zip(node.inputs, leaving)):
            padding = watch.as_read(variable, node.scope)
            if isinstance(part, SparseGradient) or (part is grad and padding == arrived.padding):
                sent[index] = arrived
            elif part is not None:
                sent[index] = self._budget.entry(part, padding)
            if (entry := sent[index]) is not None and not isinstance(part, SparseGradient):
                self._last_sent[variable] = part, entry
