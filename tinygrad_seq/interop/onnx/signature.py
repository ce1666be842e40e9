"""What an exported graph takes: its inputs, their free axes, and a recurrent layer's state."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq import nn, ops
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.interop.errors import ExportError
from tinygrad_seq.nn.arguments import cast
from tinygrad_seq.nn.module import parameter_dtype
from tinygrad_seq.nn.sequence_layer import SequenceLayer
from tinygrad_seq.nn.standard import StandardStack
from tinygrad_seq.tree import describe, flatten, unflatten

Axes = tuple[str | None, ...]


class Input(NamedTuple):
    name: str
    example: np.ndarray  # for a part of the state, the initial one for a batch of one
    axes: Axes  # a name for each axis that is free, and None for the others

    def shape(self, sizes: dict[str, int]) -> tuple[int, ...]:
        return tuple(sizes.get(a or "", n) for a, n in zip(self.axes, self.example.shape))


def numbered(stem: str, count: int) -> list[str]:
    """Names for the parts of a nested value."""
    return [stem] if count == 1 else [f"{stem}_{n}" for n in range(count)]


class Signature:
    """Calls a module with flat lists of values.

    Attributes:
        sizes: the example's size along each free axis.
        places: for each free axis, an input that has it, and where.
    """

    def __init__(self, module: nn.Module, example: Any, axes: Any) -> None:
        self.module = module
        parameters = inspect.signature(module.forward).parameters
        recurrent = isinstance(module, (nn.Cell, SequenceLayer)) or (
            hasattr(module, "initial_state") and list(parameters)[1:2] == ["state"]
        )
        spread = type(example) is tuple and not recurrent and _takes(module, example)
        arguments = example if spread else (example,)
        leaves, self.structure = flatten(arguments)
        if not leaves or not all(isinstance(each, (Tensor, np.ndarray)) for each in leaves):
            raise TypeError(
                f"to_onnx expected an array or tensor as the example, or nested ones, but got "
                f"{describe(example)[:200]}; convert it with np.array"
            )
        arrays = [ops.as_tensor(each).numpy() for each in leaves]
        if any(each.size == 0 for each in arrays):
            raise ValueError(
                f"to_onnx expected an example with values, but got {describe(example)}"
            )
        if axes is None:
            names = [*parameters, *[""] * len(arguments)]
            roles = [name for name, each in zip(names, arguments) for _ in flatten(each)[0]]
            axes = _usual_axes(module, arrays, roles)
        self.inputs = list(map(Input, numbered("input", len(arrays)), arrays, _each(axes, arrays)))

        self.sizes: dict[str, int] = {}
        self.places: dict[str, tuple[str, int]] = {}
        for each in self.inputs:
            for position, (axis, size) in enumerate(zip(each.axes, each.example.shape)):
                if axis is not None:
                    self.places.setdefault(axis, (each.name, position))
                    if self.sizes.setdefault(axis, size) != size:
                        raise ValueError(
                            f"to_onnx expected one size for the axis {axis!r}, but the example has "
                            f"{self.sizes[axis]} and {size}. Name each input's axes with axes=."
                        )
        self.state: list[Input] = []
        self.state_structure: Any = None
        if recurrent:
            self._find_state()

    def _find_state(self) -> None:
        # The batch axis of each part is the one that grows with the batch.
        module: Any = self.module
        self.batch_axis = "batch" if "batch" in self.sizes else None
        if self.batch_axis is None:
            batch_first = isinstance(module, nn.Cell) or getattr(module, "batch_first", False)
            position = 0 if batch_first else 1
            self.batch_axis = self.inputs[0].axes[position]
            self.fixed_batch = self.inputs[0].example.shape[position]
        dtype = parameter_dtype(module)
        one, self.state_structure = flatten(cast(module.initial_state(1), dtype))
        several = flatten(cast(module.initial_state(3), dtype))[0]
        for name, *pair in zip(numbered("state", len(one)), one, several):
            row, rows = (ops.as_tensor(each).numpy() for each in pair)
            axes = tuple("batch" if n != m else None for n, m in zip(row.shape, rows.shape))
            part = Input(name, row, axes)
            repeated = np.broadcast_to(row, part.shape({"batch": 3}))
            if not np.array_equal(repeated, rows, equal_nan=True):
                raise ExportError(
                    "to_onnx expected initial_state to be the same in every row and call, but "
                    f"{name} varies. Draw a random one only `if self.training`."
                )
            self.state.append(part)

    def tensors(self, arrays: list[np.ndarray]) -> list[Tensor]:
        """What `call` takes: these inputs, and one row of the initial state."""
        return [*map(_argument, arrays), *[wrap(each.example) for each in self.state]]

    def call(self, tensors: list[Tensor], sizes: dict[str, int]) -> dict[str, Tensor]:
        """The module's results, by their names in the graph."""
        inputs, state = tensors[: len(self.inputs)], tensors[len(self.inputs) :]
        arguments = unflatten(self.structure, inputs)
        if not self.state:
            return _named("output", self.module(*arguments))
        rows = {"batch": sizes[self.batch_axis] if self.batch_axis else self.fixed_batch}
        state = [ops.broadcast_to(x, part.shape(rows)) for x, part in zip(state, self.state)]
        ys, final = self.module(*arguments, unflatten(self.state_structure, state))
        return _named("output", ys) | _named("final_state", final)


def _argument(array: Any) -> Tensor:
    """An input, which like a NumPy array takes on the precision of the weights."""
    tensor = wrap(array)
    if array.dtype == np.float64:
        tensor.__class__ = WeakTensor
    return tensor


def _named(stem: str, result: Any) -> dict[str, Tensor]:
    leaves = flatten(result)[0]
    return dict(zip(numbered(stem, len(leaves)), map(ops.as_tensor, leaves)))


def _takes(module: nn.Module, arguments: tuple[Any, ...]) -> bool:
    try:
        inspect.signature(module.forward).bind(*arguments)
    except TypeError:
        return False
    return True


def _each(axes: Any, arrays: list[np.ndarray]) -> list[Axes]:
    """`axes=` as a name or None for every axis of every input."""
    is_list = isinstance(axes, (tuple, list))
    nested = is_list and axes and all(isinstance(each, (tuple, list)) for each in axes)
    each = axes if nested else [axes] * len(arrays)
    if not (is_list and len(each) == len(arrays)) or not all(
        len(names) <= array.ndim and all(n is None or (n and isinstance(n, str)) for n in names)
        for names, array in zip(each, arrays)
    ):
        raise ValueError(
            "to_onnx expected axes= to name the leading axes, such as ('time', 'batch'), or to "
            f"hold such a tuple for each input, but got {axes!r} for {describe(arrays)}"
        )
    return [(*names, *[None] * (array.ndim - len(names))) for names, array in zip(each, arrays)]


def _usual_axes(module: nn.Module, arrays: list[np.ndarray], roles: Sequence[str]) -> list[Axes]:
    """A guess at the free axes. A wrong one fails when the module is traced at other sizes."""
    if isinstance(module, nn.Cell):
        return [("batch",)[: array.ndim] for array in arrays]
    layers = [each for each in module.modules() if isinstance(each, SequenceLayer)]
    batch_first = bool(layers) and layers[0].batch_first
    stacked = any(isinstance(each, StandardStack) for each in layers)
    times: dict[int, str] = {}  # sequences of different lengths in the example are independent
    found: list[Axes] = []
    for array, role in zip(arrays, roles):
        has_features = array.dtype.kind == "f" and not isinstance(module, SequenceLayer)
        if role == "state":
            found.append(
                (None, "batch") if stacked and array.ndim == 3 else ("batch",)[: array.ndim]
            )
        elif array.ndim - has_features >= 2 or (times and array.shape == arrays[0].shape[:2]):
            length = array.shape[batch_first]
            time = times.setdefault(length, f"time_{len(times)}" if times else "time")
            found.append(("batch", time) if batch_first else (time, "batch"))
        else:
            found.append(("batch",)[: array.ndim - has_features])
    return found
