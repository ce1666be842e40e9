"""The user's call, made into a repeatable float64 function of the tensors to check."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq import nn, ops
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.nodes import FunctionNode, Variable, functions_behind, next_order
from tinygrad_seq.autograd.operation import apply
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.capture.generators import (
    GLOBAL_GENERATORS,
    is_generator,
    replaying,
    rewind,
    state_of,
)
from tinygrad_seq.capture.parts import Found
from tinygrad_seq.check.differences import random_weights
from tinygrad_seq.check.probe import Probe
from tinygrad_seq.check.replica import find_model, replica
from tinygrad_seq.ops.random import get_state, private_stream
from tinygrad_seq.tree import flatten, tree_map

FLOAT64 = np.dtype(np.float64)
_ARRAYS = np.ndarray, np.generic


@dataclass(eq=False)
class Leaf:
    """A floating tensor that the function may read, and the float64 values it has meanwhile."""

    name: str
    tensor: Tensor
    value: np.ndarray
    checked: bool  # false for buffers, constants and frozen parameters
    listed: bool = False  # whether the report mentions it even if it is unused
    borrowed: bool = False  # the tensor is the user's own, and not a copy


class Subject:
    """Runs a copy of a function, from the same state every time.

    What the function finds by a way that cannot be copied, such as a weak reference or a cache, is
    borrowed for the length of each run.
    """

    def __init__(self, fn: Callable[..., Any], inputs: Sequence[Any], keywords: dict[str, Any]):
        self.fn = nn.Recurrent(fn) if isinstance(fn, nn.Cell) else fn
        self.inputs = [_as_input(each) for each in inputs]
        self.keywords = dict(keywords)
        named = list(zip(_argument_names(self.fn, len(inputs)), self.inputs))
        if "state" in keywords:
            self.keywords["state"] = _as_input(keywords["state"])
            named.append(("state", self.keywords["state"]))

        self.random_state = get_state()
        self._reached = find_model(named, [("", fn), *self.keywords.items()], [("", self.fn)])
        self._given = {id(each) for each in flatten([value for _, value in named])[0]}
        self._own = {id(each) for each in fn.parameters()} if isinstance(fn, nn.Module) else set()
        self._generators: list[tuple[Any, bytes]] = []  # borrowed, each with its state
        self._copy({})
        # For each differentiation inside the function: the output gradients, and the targets.
        self._levels: list[tuple[list[Leaf], list[Leaf]]] = []
        self.start = next_order()

    @property
    def leaves(self) -> list[Leaf]:
        """The tensors whose gradients are to be checked."""
        return [leaf for leaf in self._leaves if leaf.checked]

    def run(
        self, moved: Mapping[Leaf, np.ndarray] | None = None, differentiable: bool = True
    ) -> list[Tensor]:
        """The floating outputs, with some leaves `moved` to other values."""
        self._replica.reset()
        with ExitStack() as loans:
            for generator, state in self._generators:
                loans.enter_context(replaying(generator, state))
            for leaf in self._leaves:
                value = (moved or {}).get(leaf, leaf.value)[()]
                if leaf.borrowed:
                    loans.enter_context(_holding(leaf, value))
                else:
                    leaf.tensor._renew(value, leaf.checked)
            # Taken now, in case the function assigns to a leaf.
            self.variables = {leaf: leaf.tensor.variable() for leaf in self.leaves}
            with private_stream(*self.random_state):
                return self._outputs(differentiable)

    def _outputs(self, differentiable: bool) -> list[Tensor]:
        copy = self._replica.of
        # Fresh containers, in case the function changes those that it is given.
        inputs = [_fresh(copy(each)) for each in self.inputs]
        keywords = {name: copy(each) for name, each in self.keywords.items()}
        with override(recording=True, default_float=FLOAT64):
            outputs = _floating_outputs(copy(self.fn)(*inputs, **keywords))
            for level, (seeds, targets) in enumerate(self._levels, 1):
                recorded = differentiable or level < len(self._levels)
                arriving = [seed.tensor if recorded else seed.tensor.array for seed in seeds]
                found = self.gradients(outputs, arriving, recorded)
                outputs = [ops.as_tensor(found[leaf]) for leaf in targets]
        return outputs

    def gradients(
        self, outputs: list[Tensor], arriving: Sequence[Any], recorded: bool = False
    ) -> dict[Leaf, Any]:
        """Go backward through the latest run. No `.grad` changes."""
        seeds = [
            (out.variable(), grad.astype(out.dtype))
            for out, grad in zip(outputs, arriving)
            if out.requires_grad
        ]
        targets = set(self.variables.values()) if recorded else None
        found = propagate(seeds, targets, create_graph=recorded, after=self.start)
        return {
            leaf: found[variable] if variable in found else np.zeros(variable.shape)
            for leaf, variable in self.variables.items()
        }

    def graph(self, outputs: list[Tensor]) -> dict[FunctionNode, list[Variable]]:
        """The function nodes behind the outputs of a run."""
        return functions_behind([out.variable() for out in outputs], self.start)

    def discover(self) -> None:
        """Run the function, and from now on borrow what it used of the user's own objects."""
        probe = Probe()
        states = [(each, state_of(each)) for each in GLOBAL_GENERATORS]
        try:
            with probe.watching():
                self.run()
        finally:
            drawn = [(each, state) for each, state in states if state_of(each) != state]
            # The draws may have been another thread's.
            alone = threading.active_count() == 1
            self._hold([pair for pair in drawn if alone or probe.names(pair[0])])
        self._borrow(probe)
        if any(pair not in self._generators for pair in drawn) and not self.is_repeatable():
            self._hold(drawn)

    def is_repeatable(self) -> bool:
        """Whether two runs give the same outputs."""
        return same(*([out.array for out in self.run()] for _ in range(2)))

    def _hold(self, generators: list[tuple[Any, bytes]]) -> None:
        for generator, state in generators:
            rewind(generator, state)
        self._generators += [pair for pair in generators if pair not in self._generators]

    def _borrow(self, probe: Probe) -> None:
        self._replica.reset()  # which frees what the run left in the copy
        copies = set(map(id, self._replica.twins.values()))
        modules = [(type(each).__name__, each) for each in probe.modules.values()]
        tensors = [
            ("", each)
            for key, each in probe.tensors.items()
            if each.is_tracked() or key in self._reached
        ]
        # The outer modules come first, so that tensors get the fuller names.
        used = find_model(*[[root] for root in modules + tensors if id(root[1]) not in copies])
        borrowed = {
            key: found
            for key, found in used.items()
            if key not in copies and (isinstance(found.value, Tensor) or is_generator(found.value))
        }
        if borrowed:
            self._copy(borrowed)
            generators = [each.value for each in borrowed.values() if is_generator(each.value)]
            self._generators += [
                (each, state_of(each)) for each in generators if each not in GLOBAL_GENERATORS
            ]

    def differentiate(self, targets: list[Leaf], random: np.random.Generator) -> None:
        """Become the function whose outputs are this one's gradients, for random output weights."""
        seeds = []
        for index, out in enumerate(self.run()):
            weights = random_weights(random, out.shape) * np.isfinite(out.array)
            seed = Leaf(f"(gradient of output {index})", wrap(weights), np.asarray(weights), True)
            self._leaves.append(seed)
            seeds.append(seed)
        self._levels.append((seeds, targets))

    def _copy(self, borrowed: dict[int, Found]) -> None:
        """Copy all but `borrowed`, and make a leaf of every floating tensor."""
        self._replica = replica(self._reached, borrowed)
        self._leaves: list[Leaf] = []
        unseen = {key: found for key, found in borrowed.items() if key not in self._reached}
        for key, found in (self._reached | unseen).items():
            tensor, given = self._replica.of(found.value), key in self._given
            is_tensor = issubclass(type(tensor), Tensor)
            if is_tensor and isinstance(tensor.array, _ARRAYS) and tensor.dtype.kind == "f":
                name = (tensor.name if given else None) or found.path or tensor.name or "(unnamed)"
                value = np.asarray(tensor.array, FLOAT64)
                checked, listed = given or tensor.requires_grad, given or key in self._own
                leaf = Leaf(name, tensor, value, checked, listed, tensor is found.value)
                self._leaves.append(leaf)


@contextmanager
def _holding(leaf: Leaf, value: Any) -> Iterator[None]:
    """Give one of the user's own tensors another value inside the block."""
    tensor = leaf.tensor
    array, node = tensor.array, tensor.node
    ours = Variable(value, None, leaf.checked)  # with no owner, so that `.grad` stays as it is
    ours.name = tensor.name
    try:
        tensor.array, tensor.node = value, ours
        yield
    finally:
        if tensor.node is ours or not leaf.checked:
            tensor.array, tensor.node = array, node
        else:  # a parameter was updated meanwhile, and keeps that update
            tensor._renew(tensor.array.astype(array.dtype), tensor.requires_grad)


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists of arrays are equal."""
    pairs = zip(first, second)
    return len(first) == len(second) and all(np.array_equal(*p, equal_nan=True) for p in pairs)


def ends_of(graph: Mapping[FunctionNode, Any], outputs: list[Tensor]) -> dict[Variable, None]:
    """The outputs, and every variable that a node of `graph` reads, in a fixed order."""
    read = [variable for node in graph for variable in node.inputs]
    return dict.fromkeys([out.variable() for out in outputs] + read)


def _as_input(value: Any) -> Any:
    """`value` with its floats as Tensors. A list of plain numbers is one array."""
    leaves = flatten(value)[0]
    if isinstance(value, list) and {float} <= set(map(type, leaves)) <= {float, int}:
        value = np.array(value)
    elif not any(map(_is_plain_float, leaves)):
        return value
    return tree_map(lambda leaf: ops.as_tensor(leaf) if _is_plain_float(leaf) else leaf, value)


def _is_plain_float(value: Any) -> bool:
    return (
        isinstance(value, (float, np.ndarray, np.generic)) and np.asarray(value).dtype.kind == "f"
    )


def _fresh(value: Any) -> Any:
    return tree_map(lambda leaf: leaf, value) if type(value) in (list, dict) else value


def _floating_outputs(result: Any) -> list[Tensor]:
    values = [ops.as_tensor(each) if _is_plain_float(each) else each for each in flatten(result)[0]]
    tensors = [each for each in values if isinstance(each, Tensor) and each.dtype.kind == "f"]
    # Copies, because an output may be an input, which the next run changes, or may have left the
    # graph. Either way, observers then see it as the result of an operation.
    return [apply(ops.IDENTITY, [tensor]) for tensor in tensors]


def _argument_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters
    except ValueError:  # a function written in C
        return [f"input {index}" for index in range(count)]
    names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"input {index}" for index in range(count)]
