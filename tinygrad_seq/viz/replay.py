"""Running a recorded graph again, on leaves of our own.

The user's graph has let go of most values and hides compiled scans in single nodes. The copy has
neither gap, and can be differentiated and released without the user noticing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.graph import Graph
from tinygrad_seq.autograd.mode import Observer, override, thread
from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.operation import Compound, Operation, apply
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ir.scan import Scan
from tinygrad_seq.viz.derived_scans import expanded
from tinygrad_seq.viz.padding import LastReal, PaddingWatch
from tinygrad_seq.viz.python_loops import scopes_in_python_loops
from tinygrad_seq.viz.python_names import settled
from tinygrad_seq.viz.timeline import Selection, moment_of
from tinygrad_seq.viz.traced_functions import restore_arguments

MOST_OPERATIONS = 2000  # in a picture
MOST_IN_A_BLOCK = 500  # in one time step, or in one stretch outside loops
FEW_INPUTS = 8  # a function with more, such as a stack, doesn't list those from folded steps


def too_big(found: str) -> ValueError:
    """The error for a graph that nobody could read."""
    return ValueError(
        f"this graph is too big to read: a picture holds {MOST_OPERATIONS:,} operations, and "
        f"{MOST_IN_A_BLOCK} nodes of each kind in one time step or outside loops, but this one has "
        f"{found}. Show fewer time steps with steps=, such as steps=[0, -1]; write a long loop "
        "with ts.scan, so that it folds; or draw a value from earlier in the computation."
    )


class Replay(Observer):
    """A copy of the graph behind `y`.

    Attributes:
        root: the copy of `y`.
        values: the arrays that the shown operations read and made.
        originals: for each variable of the copy in `values`, the user's, if it has one.
        initial_states: the constants that compiled scans start from.
    """

    def __init__(
        self, y: Tensor, selection: Selection, padding: PaddingWatch, *others: Observer
    ) -> None:
        self.selection, self._padding = selection, padding
        self.values: dict[Variable, Any] = {}
        self.originals: dict[Variable, Variable] = {}
        self.initial_states: set[Variable] = set()
        self._shown = 0
        self._only_for_show: set[Variable] = set()  # recorded, though they need no gradient
        # The copies that an operation has yet to read.
        self._copies: dict[Variable, Tensor] = {}

        graph = Graph([y.variable()])
        scopes = scopes_in_python_loops(graph.functions)
        last_reader = {variable: node for node in graph.functions for variable in node.inputs}
        mode = thread.mode
        with override(recording=True, observers=(padding, self, *others), source=None, scope=None):
            for node in graph.functions:
                mode.source, mode.scope = settled(node.source), scopes.get(node, node.scope)
                self._copy_leaves(node, last_reader)
                self._repeat(node, graph.outputs[node])
                for variable in node.inputs:
                    if last_reader[variable] is node:
                        self._copies.pop(variable, None)
            root = self._copies.pop(y.variable(), None)
            root = _leaf(y.variable(), y.array) if root is None else root
            if root.variable() in padding.sources:
                mode.scope = None
                root = apply(LastReal(), [root])
                root.name = y.name

        for variable in self._only_for_show:
            variable.requires_grad = False
        self.root = root.variable()
        self.values[self.root], self.originals[self.root] = root.array, y.variable()

    def _copy_leaves(self, node: FunctionNode, last_reader: dict[Variable, FunctionNode]) -> None:
        for index, variable in enumerate(node.inputs):
            if variable not in self._copies:
                kept = variable.value if node.arrays is None else node.arrays[index]
                self._copies[variable] = _leaf(variable, still_there(kept, node))
                # Data that no later step reads is this step's own, and has its padding.
                is_own = moment_of(last_reader[variable].scope) == moment_of(node.scope)
                if is_own and not variable.requires_grad:
                    self._padding.mark(self._copies[variable].variable())

    def _repeat(self, node: FunctionNode, outputs: list[Variable]) -> None:
        inputs = [self._copies[variable] for variable in node.inputs]
        if isinstance(node.operation, Scan):
            self._show_initial_state(node, node.operation, inputs)
            results = expanded(node.operation, inputs)
        elif isinstance(node.operation, Compound):
            results = node.operation.expand(*inputs)
        elif type(node.operation) is UserOperation:
            results = [self._recall(node, inputs, outputs[0])]
        else:
            results = [apply(node.operation, inputs)]

        for variable in outputs:
            copy = self._copies[variable] = results[variable.index]
            copy.name = variable.name or copy.name
        for variable in (*node.inputs, *outputs):
            twin = self._copies[variable].variable()
            if twin in self.values:
                self.originals[twin] = variable

    def _show_initial_state(self, node: FunctionNode, scan: Scan, inputs: list[Tensor]) -> None:
        """Have the work on a constant state recorded, so that the first step is like the others."""
        positions = scan.split(range(len(inputs)))[1]
        differentiable = scan.differentiable_results([each.requires_grad for each in inputs])
        for result, position in enumerate(positions, len(scan.body.step.ys)):
            if differentiable[result] and not inputs[position].requires_grad:
                inputs[position] = _leaf(node.inputs[position], inputs[position].array)
                variable = inputs[position].variable()
                variable.requires_grad = True
                self.originals[variable] = node.inputs[position]
                self.initial_states.add(variable)
                self._only_for_show.add(variable)

    def _recall(self, node: FunctionNode, inputs: list[Tensor], output: Variable) -> Tensor:
        """Record a user's function without calling it: it may draw numbers or keep notes."""
        out = still_there(output.value if node.out is None else node.out, node)
        variables, arrays = [each.variable() for each in inputs], [each.array for each in inputs]
        source = settled(node.source)
        twin = FunctionNode(node.operation, variables, arrays, out, source, thread.mode.scope)
        result = wrap(out, Variable(out, twin, True))
        for observer in thread.mode.observers:
            observer.on_forward(node.operation, inputs, result)
        return result

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        if not out.requires_grad:
            return
        node = out.variable().creator
        assert node is not None
        if self._only_for_show.issuperset(each for each in node.inputs if each.requires_grad):
            self._only_for_show.add(out.variable())
        restore_arguments(node, inputs)
        sources = self._padding.sources
        if out.variable() in sources or not self.selection.shows(moment_of(node.scope)):
            return
        self._shown += 1
        if self._shown > MOST_OPERATIONS:
            raise too_big("more")
        for tensor in (*inputs, out, *(sources.get(each.variable(), each) for each in inputs)):
            creator = tensor.variable().creator
            folded = creator is not None and not self.selection.shows(moment_of(creator.scope))
            if not folded or len(inputs) <= FEW_INPUTS:
                self.values[tensor.variable()] = tensor.array


def _leaf(original: Variable, array: Any) -> Tensor:
    leaf = wrap(array, Variable(array, None, original.requires_grad))
    leaf.name = original.name
    return leaf


def still_there(array: Any, node: FunctionNode) -> Any:
    """`array`, which `node` read, unless it has been released."""
    if array is None:
        raise RuntimeError(
            f"backward has released the values that this picture needs ({node.name} at "
            f"{node.line}). Draw before backward, pass retain_graph=True to it, or pass a function "
            "that computes the value again: viz.step_through(lambda: loss_of(model))."
        )
    return array
