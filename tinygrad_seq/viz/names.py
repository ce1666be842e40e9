"""What to call each value.

A name given with `.named` comes first. Then come a parameter's place in its module, the Python
variable that a result was assigned to, and the caller's variables. The rest are numbered.
"""

from __future__ import annotations

import dis
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.nn import Parameter
from tinygrad_seq.ops.slicing import Slice
from tinygrad_seq.viz.notation import number
from tinygrad_seq.viz.run import Run
from tinygrad_seq.viz.timeline import Block


class Names:
    """Labels and kinds for the variables of `run`, and titles for its loops.

    Attributes:
        kinds: "parameter", "input", "constant", "named" or "plain".
        paths: for a module's parameter, its name in the outermost module.
    """

    def __init__(self, run: Run, namespace: Mapping[str, Any]) -> None:
        self.run = run
        self.paths: dict[Variable, str] = {}
        self.kinds: dict[Variable, str] = {}
        self._labels: dict[Variable, str] = {}
        self._unnamed: set[Variable] = set()
        self._members: dict[Any, dict[int, str]] = {}
        # Notebooks keep old results under names such as `_` and `_3`.
        public = {name: v for name, v in namespace.items() if not name.startswith("_")}
        self._held = {v.node: name for name, v in public.items() if isinstance(v, Tensor)}
        self._arrays = {name: v for name, v in public.items() if type(v) is np.ndarray}
        self._has_parameters = any(isinstance(self._owner(v), Parameter) for v in run.variables)

        outside, constants = _Numbering("u"), _Numbering("k")
        for block in run.blocks:
            if not block.folded:
                self._name_results(block, _Numbering("v") if block.loop else outside)
        for node in run.shown:
            for variable in node.inputs:
                if variable in run.variables and variable not in self._labels:
                    self._name_source(variable, node, constants)
        if run.root.creator is None:
            self._name_source(run.root, None, constants)
        self._name_initial_states()

    def label(self, variable: Variable, seen_from: Block | None = None) -> str:
        """The name of `variable`. Seen from another block, it says which step made it."""
        label, home = self._labels[variable], self.run.home(variable)
        if home is None or home is seen_from or variable.creator is None or not home.steps:
            return label
        step = next(s.step for s in reversed(_scopes(variable.creator)) if s.loop is home.loop)
        return label if label.endswith(f"[{step}]") else f"{label}[{step}]"

    def loop_title(self, block: Block) -> str:
        """The module that a loop runs, and where the model keeps it."""
        candidates = []
        for node in block.nodes:
            scopes = _scopes(node)
            start = next(index for index, scope in enumerate(scopes) if scope.loop is block.loop)
            inside = [scope for scope in scopes[:start] if scope.module]
            around = [scope for scope in scopes[start:] if scope.module]
            # The outermost module that the step calls, or else the one that holds the loop.
            candidates += [(0, inside[-1], node)] if inside else [(1, s, node) for s in around[:1]]
        if not candidates:
            return ""
        _, cell, node = min(candidates, key=lambda candidate: candidate[0])
        path = self._path_in(_modules(node)[0], cell.module()) if _modules(node) else None
        path = (path or "").removesuffix("cell").rstrip(".")
        return f"{path} · {cell.label}" if path else cell.label

    def _name_results(self, block: Block, numbering: _Numbering) -> None:
        given = {self.run.output[node].name for node in block.nodes}
        for node, following in itertools.zip_longest(block.nodes, block.nodes[1:]):
            variable = self.run.output[node]
            name = variable.name
            if name is None:
                ends_call = following is None or following.source != node.source
                guess = _assigned_to(*node.source) if ends_call else None
                if block.loop is None:
                    guess = self._held.get(self.run.originals.get(variable), guess)
                # `f = sigmoid(f).named("f")` has one f worth pointing at.
                name = numbering.distinct(guess) if guess and guess not in given else None
            is_input = block.loop is not None and _is_step_input(node, block)
            self.kinds[variable] = "input" if is_input else "named" if name else "plain"
            self._labels[variable] = name or numbering.next()

    def _name_source(self, variable: Variable, reader: FunctionNode | None, k: _Numbering) -> None:
        """Name a leaf, or a value from a folded step."""
        if variable.creator is not None:
            twins = (n for n in self.run.shown if _same_site(n, variable.creator))
            twin = next((self.run.output[node] for node in twins), None)
            self._labels[variable] = variable.name or (self._labels[twin] if twin else "v")
            self.kinds[variable] = self.kinds[twin] if twin else "plain"
            return
        owner, value = self._owner(variable), self.run.values[variable]
        block = None if reader is None else self.run.block_of[reader]
        name = variable.name
        if owner is not None and reader is not None:
            paths = [self._path_in(module, owner) for module in _modules(reader)]
            if any(paths):
                self.paths[variable] = next(filter(None, paths))
                # A step's frame already says which layer it is in.
                local = paths[len(_modules(reader)) - _modules_in_step(reader) :]
                name = name or next(filter(None, local), self.paths[variable])
        original = self.run.originals.get(variable)
        name = name or self._held.get(original if owner is None else owner.node)
        if name is None and not variable.requires_grad and value.size > 1:
            name = self._array_name(value, block.steps if block else [])

        trained = isinstance(owner, Parameter) or not self._has_parameters
        self.kinds[variable] = "parameter" if variable.requires_grad and trained else "input"
        if name is None and value.size == 1 and not variable.requires_grad:
            self.kinds[variable], name = "constant", number(value)
        self._labels[variable] = name or k.next()
        if name is None:
            self._unnamed.add(variable)

    def _name_initial_states(self) -> None:
        """Name a nameless leaf after the state that takes its place in later steps."""
        states = {}
        for node in self.run.shown:
            block = self.run.block_of[node]
            for index, variable in enumerate(node.inputs):
                home = self.run.home(variable)
                if home and home is not block and home.loop is block.loop and block.loop:
                    states[block.loop, node.source, node.name, index] = variable
        for node in self.run.shown:
            for index, variable in enumerate(node.inputs):
                state = states.get((self.run.block_of[node].loop, node.source, node.name, index))
                if variable in self._unnamed and state in self._labels:
                    self._labels[variable] = f"{self._labels[state]} init"

    def _owner(self, variable: Variable) -> Tensor | None:
        original = self.run.originals.get(variable)
        return original.owner() if original is not None and original.owner is not None else None

    def _path_in(self, module: Any, member: Any) -> str | None:
        if id(module) not in self._members:
            members = module.named_parameters() + module.named_modules()
            self._members[id(module)] = {id(each): path for path, each in members}
        return self._members[id(module)].get(id(member))

    def _array_name(self, value: Any, steps: list[int]) -> str | None:
        """The caller's NumPy array, or its row for this step, that `value` is a copy of."""
        for name, array in self._arrays.items():
            if steps and array.shape[1:] == value.shape and steps[0] < len(array):
                name, array = f"{name}[{steps[0]}]", array[steps[0]]
            comparable = array.shape == value.shape and array.dtype.kind in "biuf"
            # Equal zeros or ones would prove nothing.
            if comparable and (value != value.flat[0]).any():
                if np.array_equal(array.astype(value.dtype), value, equal_nan=True):
                    return name
        return None


class _Numbering:
    def __init__(self, letter: str) -> None:
        self._labels: Iterator[str] = (f"{letter}{n}" for n in itertools.count(1))
        self._taken: Counter[str] = Counter()

    def next(self) -> str:
        return next(self._labels)

    def distinct(self, name: str) -> str | None:
        """`name`, with a prime for each earlier use; None once primes stop being readable."""
        self._taken[name] += 1
        return name + "′" * (self._taken[name] - 1) if self._taken[name] <= 3 else None


@functools.lru_cache(maxsize=1024)
def _assigned_to(code: CodeType, offset: int) -> str | None:
    """The variable that the instruction at `offset` stores its result in, if it does."""
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    for current, following in itertools.pairwise(instructions):
        # Python 3.11 makes some calls from the instruction before CALL.
        if following.offset > offset and current.opname != "PRECALL":
            if not following.opname.startswith(_STORES):
                return None
            name = following.argval
            name = name[0] if isinstance(name, tuple) else name
            return None if name.startswith("_") else name
    return None


_STORES = ("STORE_FAST", "STORE_NAME", "STORE_GLOBAL", "STORE_DEREF")


def _scopes(node: FunctionNode) -> list[Any]:
    """The scopes around `node`, from the innermost."""
    return list(node.scope.outward()) if node.scope else []


def _modules(node: FunctionNode) -> list[Any]:
    """The modules around `node` that are still alive, from the outermost."""
    modules = (scope.module() for scope in reversed(_scopes(node)) if scope.module)
    return [module for module in modules if module is not None]


def _modules_in_step(node: FunctionNode) -> int:
    scopes = _scopes(node)
    loops = [index for index, scope in enumerate(scopes) if scope.loop]
    return sum(1 for s in scopes[: max(loops, default=0)] if s.module and s.module() is not None)


def _is_step_input(node: FunctionNode, block: Block) -> bool:
    return isinstance(node.operation, Slice) and node.operation.window[:1] == (block.steps[0],)


def _same_site(a: FunctionNode, b: FunctionNode) -> bool:
    return (a.source, a.name) == (b.source, b.name)
