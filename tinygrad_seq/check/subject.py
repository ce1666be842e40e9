"""The user's call, made into a repeatable float64 function of the tensors to check."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq import nn, ops
from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.nodes import FunctionNode, Variable, functions_behind, next_order
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.check.differences import random_weights
from tinygrad_seq.check.surroundings import Surroundings
from tinygrad_seq.ops.random import get_state, private_stream
from tinygrad_seq.tree import flatten, tree_map

FLOAT64 = np.dtype(np.float64)


@dataclass(eq=False)
class Leaf:
    """A floating tensor that the function may read, and the float64 values it has meanwhile."""

    name: str
    tensor: Tensor
    value: np.ndarray
    checked: bool  # false for buffers, constants and frozen parameters
    listed: bool = False  # whether the report mentions it even if it is unused


class Subject:
    """Runs a function from the same surroundings every time.

    The user's own tensors are given other arrays for the length of a run, because a closure
    cannot be handed copies. `surroundings.restore()` gives them their own again.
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
        self.surroundings = Surroundings()
        self.surroundings.explore(named)
        self.surroundings.explore([("", fn), *self.keywords.items()])
        self._given = {id(each) for each in flatten([value for _, value in named])[0]}
        self._own = {id(each) for each in fn.parameters()} if isinstance(fn, nn.Module) else set()
        self._leaves: dict[int, Leaf] = {}
        self._adopt()
        # For each differentiation inside the function: the output gradients, and the targets.
        self._levels: list[tuple[list[Leaf], list[Leaf]]] = []
        self.start = next_order()

    @property
    def leaves(self) -> list[Leaf]:
        """The tensors whose gradients are to be checked."""
        return [leaf for leaf in self._leaves.values() if leaf.checked]

    def run(
        self, moved: Mapping[Leaf, np.ndarray] | None = None, differentiable: bool = True
    ) -> list[Tensor]:
        """The floating outputs, with some leaves `moved` to other values."""
        self.surroundings.restore()
        for leaf in self._leaves.values():
            leaf.tensor._renew((moved or {}).get(leaf, leaf.value)[()], leaf.checked)
            leaf.tensor.grad = None
        # Taken now, in case the function assigns to a leaf.
        self.variables = {leaf: leaf.tensor.variable() for leaf in self.leaves}
        with private_stream(*self.random_state), override(recording=True, default_float=FLOAT64):
            # Fresh containers, in case the function changes those that it is given.
            inputs = [_fresh(each) for each in self.inputs]
            outputs = _floating_outputs(self.fn(*inputs, **self.keywords))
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
        """Add the leaves and modules that only the graph leads to."""
        outputs = self.run()
        found: dict[int, tuple[str, Any]] = {}
        for node in self.graph(outputs):
            for scope in node.scope.outward() if node.scope else ():
                module = scope.module and scope.module()
                found.setdefault(id(module), (scope.label or "", module))
        for variable in ends_of(self.graph(outputs), outputs):
            owner = variable.owner and variable.owner()
            if variable.creator is None:
                found[id(owner)] = "", owner
        self.surroundings.restore()
        # Modules first, and the outer before the inner, so that tensors get the fuller names.
        for path, value in sorted(found.values(), key=_outermost_first):
            self.surroundings.explore([(path, value)])
        self._adopt()

    def differentiate(self, targets: list[Leaf], random: np.random.Generator) -> None:
        """Become the function whose outputs are this one's gradients, for random output weights."""
        seeds = []
        for index, out in enumerate(self.run()):
            weights = random_weights(random, out.shape) * np.isfinite(out.array)
            seed = Leaf(f"(gradient of output {index})", wrap(weights), np.asarray(weights), True)
            self._leaves[id(seed.tensor)] = seed
            seeds.append(seed)
        self._levels.append((seeds, targets))

    def _adopt(self) -> None:
        for key, (path, tensor) in self.surroundings.tensors.items():
            if key not in self._leaves and isinstance(tensor.array, (np.ndarray, np.generic)):
                given = key in self._given
                if tensor.dtype.kind == "f":
                    name = (tensor.name if given else None) or path or tensor.name or "(unnamed)"
                    value = np.asarray(tensor.array, FLOAT64)
                    checked = given or tensor.requires_grad
                    self._leaves[key] = Leaf(
                        name, tensor, value, checked, given or key in self._own
                    )


def ends_of(graph: Mapping[FunctionNode, Any], outputs: list[Tensor]) -> dict[Variable, None]:
    """The outputs, and every variable that a node of `graph` reads, in a fixed order."""
    read = [variable for node in graph for variable in node.inputs]
    return dict.fromkeys([out.variable() for out in outputs] + read)


def _outermost_first(found: tuple[str, Any]) -> int:
    return -len(list(found[1].parameters())) if isinstance(found[1], nn.Module) else 1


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
    # Handles of our own: an output may be an input, which the next run changes.
    return [wrap(tensor.array, tensor.node) for tensor in tensors]


def _argument_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters
    except ValueError:  # a function written in C
        return [f"input {index}" for index in range(count)]
    names = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [names[index] if index < len(names) else f"input {index}" for index in range(count)]
