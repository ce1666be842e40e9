"""Moving what follows a scan row by row, such as a loss, into its step.

    before: ys = scan(step);  sum((ys @ W - targets) ** 2)
    after:  terms = scan(step, and then sum((y @ W - target) ** 2));  sum(terms)

Then neither the outputs nor their gradient pass through memory, or from one core to another.
"""

from __future__ import annotations

from dataclasses import replace

from tinygrad_seq.compiler.passes.legalising import HALF
from tinygrad_seq.compiler.passes.regions import Region, fit, for_one_row, leading, viewed
from tinygrad_seq.ir.graph import Builder, Graph, Result, Value
from tinygrad_seq.ir.primitives import LIBRARY_CALL, element_cost
from tinygrad_seq.ir.scan import Body, Scan
from tinygrad_seq.native import target
from tinygrad_seq.native.thresholds import EPILOGUE_FROM, EPILOGUE_MATRIX_UP_TO
from tinygrad_seq.ops.gathering import CheckIndex
from tinygrad_seq.ops.products import Matmul
from tinygrad_seq.ops.reductions import Sum
from tinygrad_seq.ops.shape import Reshape, Transpose

_MOST_NODES = 100  # or the step would be slow to compile


class Epilogue:
    """What is computed from a scan's outputs, each row at each step by itself.

    Attributes:
        ys: the outputs that the nodes may read, each with the result that it is or views.
        is_turned: whether those have the batch axis before time, as with `batch_first`.
        terms: for each sum over all steps and rows, the sum within one. That is among the `nodes`.
    """

    def __init__(self, node: Value) -> None:
        self.node, self.rows = node, node.operation.length * node.operation.rows
        self.results: list[Value] = []
        self.ys: dict[Value, Value] = {}
        self.is_turned = False
        self.nodes: dict[Value, None] = {}
        self.terms: dict[Value, Value] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self.nodes or value in self.ys

    def offer(self, node: Value, latest: dict[Value, int]) -> None:
        """Take a node that depends on this scan, if the step could compute it."""
        scan: Scan = self.node.operation
        operation = node.operation
        if isinstance(operation, Result):
            self.results.append(node)
            if not self.is_turned and self._is_y(node):
                self.ys[node] = node
            return
        if scan.rows > 1 and operation == _turning(node.ndim) and self._is_y(node.inputs[0]):
            if not (self.is_turned or self.nodes):
                self.is_turned, self.ys = True, {}
            if self.is_turned:
                self.ys[node] = node.inputs[0]
            return
        if len(self.nodes) >= _MOST_NODES or not _suits_step(node):
            return
        if (found := fit(node, self.rows)) is None:
            return
        for each, has_rows in zip(node.inputs, found.by_rows):
            if not (has_rows if each in self else latest[each] < self.node.index):
                return
        if not found.is_total:
            self.nodes[node] = None
        elif isinstance(operation, Sum):
            first = leading(node.inputs[0].shape, self.rows) or 0
            within = Sum(tuple(axis for axis in operation.axes if axis >= first), True)
            self.terms[node] = term = Builder().add(within, *node.inputs)
            self.nodes[term] = None

    def _is_y(self, value: Value) -> bool:
        scan, result = self.node.operation, value.operation
        is_sequence = isinstance(result, Result) and result.index < len(scan.axes.ys)
        return is_sequence and (result.axis == 1 or scan.rows == 1)

    def unread(self, needed: set[Value]) -> set[Value]:
        """The scan's results that nothing else needs."""
        return set(self.ys.values()) - needed - {self.ys[y] for y in needed & self.ys.keys()}

    def pays(self, needed: set[Value]) -> bool:
        """Whether much less would pass through memory."""
        read = {viewed(each) for node in self.nodes for each in node.inputs}
        spared = sum(y.size for y in self.unread(needed) & read)
        early = [v for v in read if v not in self and v.inputs and type(v.operation) is not Result]
        stored = early + [node for node in self.nodes if node in needed]
        return spared >= max(EPILOGUE_FROM * self.rows, 2 * sum(each.size for each in stored))


def _turning(ndim: int) -> Transpose:
    return Transpose((1, 0, *range(2, ndim)))


def _suits_step(node: Value) -> bool:
    operation = node.operation
    if operation.is_compound or operation.gives_partial or isinstance(operation, CheckIndex):
        return False
    if any(
        v.dtype == HALF or not (v.size and target.supports(v.dtype)) for v in (node, *node.inputs)
    ):
        return False
    if isinstance(operation, Matmul):  # each job would have its own copy of the gradient
        return node.inputs[1].ndim == 2 and node.inputs[1].size <= EPILOGUE_MATRIX_UP_TO
    return element_cost(operation) < LIBRARY_CALL


def with_epilogues(graph: Graph) -> Graph:
    latest = dict.fromkeys(graph.inputs, -1)  # the index of the last scan that a value depends on
    found: dict[int, Epilogue] = {}
    for node in graph.nodes:
        latest[node] = max(map(latest.__getitem__, node.inputs), default=-1)
        if node.operation.is_compound:
            latest[node], scan = node.index, node.operation
            # Padding's outputs are zeros that no step makes.
            if isinstance(scan, Scan) and not scan.masked and scan.length > 1:
                found[node.index] = Epilogue(node)
        elif latest[node] in found:
            found[latest[node]].offer(node, latest)

    terms = {total: term for each in found.values() for total, term in each.terms.items()}
    inputs = {node: [terms[node]] if node in terms else node.inputs for node in graph.nodes}
    owner = {v: each for each in found.values() for v in (*each.ys, *each.ys.values(), *each.nodes)}
    needed = {v for n in graph.nodes for v in inputs[n] if owner.get(v) is not owner.get(n)}
    needed.update(graph.outputs)
    if not (chosen := {each.node: each for each in found.values() if each.pays(needed)}):
        return graph

    builder, moved = Builder(), {v for v, each in owner.items() if each.node in chosen}
    new = {value: builder.input(value.type) for value in graph.inputs}
    # An epilogue's other inputs must now come before its scan.
    for node in sorted(graph.nodes, key=latest.__getitem__):
        if node in chosen:
            new |= _extended(chosen[node], needed, new, builder)
        elif node not in new and (node in needed or node not in moved):
            operands = inputs[node] if new.keys() >= set(inputs[node]) else node.inputs
            new[node] = builder.add(node.operation, *map(new.__getitem__, operands))
    return Graph([new[each] for each in graph.inputs], [new[each] for each in graph.outputs])


def _extended(
    epilogue: Epilogue, needed: set[Value], new: dict[Value, Value], builder: Builder
) -> dict[Value, Value]:
    """Add the scan with its epilogue in the step. Return what stands for each value read."""
    scan: Scan = epilogue.node.operation
    outputs = [node for node in epilogue.nodes if node in needed]
    one = for_one_row(Region(epilogue.nodes, {epilogue.rows}), outputs, epilogue.rows)
    body, inner = scan.body.step.graph(), Builder()
    step = scan.body.step.with_graph(inner.copy(body, [inner.input(v.type) for v in body.inputs]))

    def turned(value: Value) -> Value:
        return builder.add(_turning(value.ndim), value) if epilogue.is_turned else value

    sizes = (scan.rows, scan.length) if epilogue.is_turned else (scan.length, scan.rows)
    xs, state, consts, _ = scan.split([new[each] for each in epilogue.node.inputs])
    more_xs, given = [], []
    for outer, row in zip(one.xs, one.step.xs):
        if outer in epilogue.ys:
            own = step.ys[epilogue.ys[outer].operation.index]
        else:
            more_xs.append(own := inner.input(((1, *row.shape), row.dtype)))
            xs.append(turned(builder.add(Reshape((*sizes, *row.shape)), new[outer])))
        given.append(inner.add(Reshape(row.shape), own))
    more_consts = [inner.input(each.type) for each in one.step.consts]
    consts += map(new.__getitem__, one.consts)
    made = inner.copy(one.step.graph(), given + more_consts).outputs

    unread = {y.operation.index for y in epilogue.unread(needed)}
    kept = [n for n in range(len(scan.results())) if n not in unread]
    kept_ys = [n for n in kept if n < len(step.ys)]
    step = step._replace(
        xs=step.xs + more_xs,
        consts=step.consts + more_consts,
        ys=[inner.add(Reshape((1, *y.shape)), y) for y in made] + [step.ys[n] for n in kept_ys],
    )
    axes = scan.axes._replace(
        xs=scan.axes.xs + (0,) * len(more_xs),
        consts=scan.axes.consts + (None,) * len(more_consts),
        ys=(0,) * len(made) + tuple(scan.axes.ys[n] for n in kept_ys),
    )
    scan = replace(scan, body=Body.of(step), axes=axes, source=None)
    node = builder.add(scan, *xs, *state, *consts)
    results = [builder.add(each, node) for each in scan.results()]
    found = {v: builder.add(Reshape(v.shape), turned(y)) for v, y in zip(outputs, results)}
    own_results = dict(zip(kept, results[len(made) :]))
    return found | {
        v: own_results[v.operation.index]
        for v in epilogue.results
        if v.operation.index in own_results
    }
