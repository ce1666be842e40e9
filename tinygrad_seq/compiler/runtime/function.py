"""A whole function as one operation, whose forward and backward are lists of launches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tinygrad_seq import ops
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.operation import Compound
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.compiler.passes.epilogues import with_epilogues
from tinygrad_seq.compiler.passes.lookups import with_multiplied_tables
from tinygrad_seq.compiler.passes.regions import viewed
from tinygrad_seq.compiler.passes.rematerialisation import cheapest_to_save
from tinygrad_seq.compiler.passes.top_level import TopLevel
from tinygrad_seq.compiler.runtime.launch_list import LaunchList, Replay
from tinygrad_seq.compiler.runtime.stages import Stages
from tinygrad_seq.ir.graph import Graph, Result, Value, ValueType, evaluate
from tinygrad_seq.ir.symbolic import FinalSymbolic, as_tensors, graph_of, symbol
from tinygrad_seq.native.cache import Recent
from tinygrad_seq.native.lock import compiling
from tinygrad_seq.native.threads import chosen_num_threads
from tinygrad_seq.ops.gathering import CheckIndex
from tinygrad_seq.transforms.scan_gradient import ScanGradient, without_repeats


class CompiledFunction(Compound):
    """The graph's last inputs are the `constants`. Its first `results` outputs are no checks."""

    name = "compiled function"

    def __init__(self, graph: Graph, constants: list[tuple[Any, str | None]], results: int) -> None:
        self.graph, self.constants, self.results = graph, constants, results
        self._versions: dict[tuple[Any, ...], _Version] = {}

    def __call__(self, *values: Any) -> Any:
        if thread.mode.observers:  # a trace has no use for launches
            return self.expand(*map(ops.as_tensor, values))
        return super().__call__(*values)

    def _version(self, wanted: Sequence[bool]) -> _Version:
        if (version := self._versions.get(key := (chosen_num_threads(), *wanted))) is None:
            with compiling:
                version = self._versions[key] = _Version(self, wanted)
        return version

    def forward(self, wanted: Sequence[bool], *arrays: Any) -> tuple[list[Any], Any]:
        return self._version(wanted).forward(arrays)

    def backward(self, grads: dict[int, Any], residuals: Any, *arrays: Any) -> list[Any]:
        return residuals.backward(grads, len(arrays))

    def differentiable_results(self, wanted: Sequence[bool]) -> list[bool]:
        return self._version(wanted).differentiable

    def reads_result(self, index: int) -> bool:
        others = self.graph.outputs[: self.results]
        own = others.pop(index)
        others = [each for each in others if each.dtype.kind == "f"]
        return bool(others) and not self.graph.dependents([own]).isdisjoint(others)

    def launch_lists(self, wanted: Sequence[bool]) -> list[LaunchList]:
        """That of forward and, if a gradient is wanted, that of backward from every result."""
        version = self._version(wanted)
        read = dict.fromkeys(n for n, flag in enumerate(version.differentiable) if flag)
        return [version.launches, version.backward_list(read)[0]] if read else [version.launches]

    def expand(self, *inputs: Tensor) -> list[Tensor]:
        constants = [wrap(a) if name is None else wrap(a).named(name) for a, name in self.constants]
        return as_tensors(evaluate(self.graph, [*inputs, *constants])[: self.results])


_formulas = Recent(512)


def compiled_formula(formula: Any, types: list[ValueType], is_fixed: bool) -> CompiledFunction:
    """One of our own formulas. It is known to be pure, so it runs on symbols, and needs no guards.

    Unless it `is_fixed`, it may depend on more than its arguments, and runs at every call.
    """

    def function(*tensors: Tensor) -> Any:
        return [result] if isinstance(result := formula(*tensors), Tensor) else result

    if is_fixed and (found := _formulas.get((formula, *types))):
        return found
    graph = graph_of(function, types)
    key = (formula, *types) if is_fixed else graph.key()
    return _formulas.get(key) or _formulas.put(key, CompiledFunction(graph, [], len(graph.outputs)))


class _Version(Replay):
    """The lists for one choice of the inputs that need gradients, and one number of threads.

    The engine runs once on symbols. Its backward pass from some results then gives their graph.
    """

    def __init__(self, function: CompiledFunction, wanted: Sequence[bool]) -> None:
        self.constants = [array for array, _ in function.constants]
        self.symbolic = symbolic = FinalSymbolic()
        graph = function.graph
        self.has_gradients = any(isinstance(node.operation, ScanGradient) for node in graph.nodes)
        if self.has_gradients:
            graph = without_repeats(graph, self.constants)
        else:
            graph = with_epilogues(with_multiplied_tables(graph))
        inputs = [symbolic.input(each.type) for each in graph.inputs]
        flags = [*wanted, *[False] * len(self.constants)]
        tensors = list(map(symbol, inputs, flags))
        with symbolic.running():
            outputs = as_tensors(evaluate(graph, tensors))
        self.given = [each.variable() for each in tensors[: len(wanted)]]
        self.made = [each.variable() for each in outputs[: function.results]]
        self.differentiable = [each.requires_grad for each in self.made]
        self.top = TopLevel(inputs)
        self.outputs = self.top.rewritten(list(map(symbolic.value, outputs)))
        self.kept = self._residuals() if True in self.differentiable else []
        self.wanted = dict(self.top.wanted)
        super().__init__()

    def _gradients(self, read: Sequence[int]) -> tuple[list[Value], dict[int, Value]]:
        """A seed for each result that is `read`, and the inputs' gradients by position."""
        symbolic, results = self.symbolic, [self.made[n] for n in read]
        seeds = [symbolic.input((each.shape, each.dtype)) for each in results]
        with symbolic.running():
            targets = {each for each in self.given if each.requires_grad}
            found = propagate(zip(results, map(wrap, seeds)), targets)
        grads = {n: symbolic.value(found[v]) for n, v in enumerate(self.given) if v in found}
        return self.top.rewritten(seeds), dict(zip(grads, self.top.rewritten([*grads.values()])))

    def _residuals(self) -> list[Value]:
        """What forward keeps. Backward computes again whatever else it needs."""
        if self.has_gradients:  # which few differentiate again
            return self.top.inputs
        forward = Graph(self.top.inputs, self.outputs)
        seeds, grads = self._gradients([n for n, flag in enumerate(self.differentiable) if flag])
        # These are in memory anyway.
        results = [n for n in forward.nodes if isinstance(n.operation, (Result, CheckIndex))]
        backward = Graph([*self.top.inputs, *seeds, *self.top.wanted, *results], [*grads.values()])
        early = set(forward.nodes).intersection(backward.nodes)
        read = {each for node in backward.nodes if node not in early for each in node.inputs}
        saved = cheapest_to_save(
            [node for node in backward.nodes if node in early],
            read.union(backward.outputs),
            self.outputs,
        )
        uses = backward.uses()
        results = [each for each in results if uses[each] or each.inputs[0] in self.top.wanted]
        return [*self.top.inputs, *self.top.wanted, *results, *map(viewed, saved)]

    def record_forward(self) -> tuple[Stages, LaunchList]:
        stages, inputs = Stages(self.wanted), self.top.inputs
        arrays = [stages.recorder.input(each.type) for each in inputs[: len(self.given)]]
        stages.known |= zip(inputs, arrays + list(map(stages.recorder.constant, self.constants)))
        stages.record(Graph(inputs, self.outputs + self.kept))
        results = list(map(stages.array, self.outputs[: len(self.made)]))
        return stages, stages.recorder.finish(results, stages.keep_only(self.kept))

    def record_backward(self, stages: Any, grads: dict[int, Any]) -> tuple[LaunchList, list[int]]:
        seeds, found = self._gradients(list(grads))
        stages.wanted = self.top.wanted
        stages.known |= {each: stages.recorder.input(each.type) for each in seeds}
        stages.record(Graph([*stages.known], [*found.values()]))
        return stages.recorder.finish(list(map(stages.array, found.values()))), list(found)
