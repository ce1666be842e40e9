"""Turning arguments into Tensors of one dtype.

Only a float64 Tensor widens a float32 one. Scalars, NumPy arrays, and integer or boolean tensors
take the floating Tensor's dtype.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_seq import ops
from tinygrad_seq.autograd.mode import thread, varies
from tinygrad_seq.autograd.operation import Operation, Shape, apply
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.native import memory
from tinygrad_seq.ops.unsupported import NO_COMPLEX, why_not_numbers

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class Elementwise(Operation):
    """An operation on corresponding elements of inputs that broadcast together."""

    __slots__ = ()
    elementwise = True

    def infer(self, *inputs: Any) -> tuple[Shape, np.dtype]:
        """On no elements at all, since a result of the full size would take time and memory."""
        dtype = Operation.infer(self, *[np.empty(0, each.dtype) for each in inputs])[1]
        return np.broadcast_shapes(*[each.shape for each in inputs]), dtype


@dataclass(unsafe_hash=True, slots=True)
class Cast(Elementwise):
    dtype: np.dtype
    name = "astype"

    def forward(self, x: Any) -> Any:
        return memory.copy(x, self.dtype)

    def backward(self, grad: Any, out: Any, x: Any) -> Any:
        return grad  # the engine casts it back


def astype(x: Any, dtype: Any) -> Tensor:
    """`x` with another dtype. The gradient passes between floating dtypes."""
    cast = as_tensor(x, as_dtype(dtype))
    return unchanged(cast) if cast is x else cast


def unchanged(x: Tensor) -> Tensor:
    """The result of an operation that had nothing to do: `x`, but outside the graph in no_grad."""
    if thread.mode.recording or not (x.is_tracked() or varies(x)):
        return x
    return ops.copy(x)


def as_dtype(dtype: Any) -> np.dtype:
    """`dtype` as one that a tensor can have, in native byte order."""
    if isinstance(dtype, int):
        raise TypeError(
            f"expected a dtype, but got {dtype}; give the shape as one tuple: ts.zeros((2, 3))"
        )
    dtype = np.dtype(dtype)
    if dtype.kind not in "biuf":
        raise TypeError(
            f"a tensor's dtype must be boolean, integer or floating, but got {dtype}"
            + f". {NO_COMPLEX}" * (dtype.kind == "c")
        )
    return dtype if dtype.isnative else np.dtype(dtype.type)


def unmasked(data: Any) -> np.ndarray:
    """`np.asarray(data)`, unless that would take masked entries for numbers."""
    # Importing numpy.ma takes long, and until someone has, there is no masked array.
    if type(data) is not np.ndarray and "numpy.ma" in sys.modules and _has_masked(data):
        raise TypeError(
            "expected plain numbers, but got a NumPy masked array, whose masked entries would "
            "count as data. Pass a.filled(0), and give the loss or the layer "
            "mask=~np.ma.getmaskarray(a), which is true where an entry counts."
        )
    try:
        return np.asarray(data)
    except (TypeError, ValueError) as error:  # it would lose a gradient, or the shapes differ
        if isinstance(data, tuple) and len(data) == 2 and isinstance(data[0], Tensor):
            raise TypeError(
                "expected one tensor, but got a pair in a tuple. A cell or a recurrent layer "
                "returns (output, state), and an LSTM's state is (h, c): pass the part that you "
                "want. To join tensors and keep their gradient, use ts.stack."
            ) from error
        raise


def _has_masked(data: Any, depth: int = 0) -> bool:
    if isinstance(data, np.ndarray):
        return isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data)
    if not isinstance(data, (list, tuple)) or _SCALARS.issuperset(map(type, data)):
        return False
    return depth < _MOST_AXES and any(_has_masked(each, depth + 1) for each in data)


def to_array(data: Any, dtype: Any = None) -> Any:
    """A copy of `data` that is ours alone, in native byte order."""
    try:
        array = unmasked(data)
    except ValueError as error:
        error.add_note("A tensor needs rows of one length; data.pad_sequences pads ragged ones.")
        raise
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"a tensor holds booleans, integers or floats, but got {type(data).__name__} data of "
            f"dtype {array.dtype}. {why_not_numbers(data, array) or 'Convert it to numbers first.'}"
        )
    dtype = as_dtype(array.dtype if dtype is None else dtype)
    # NumPy's scalars compute several times faster than its 0-d arrays.
    return memory.copy(array, dtype) if array.ndim else array.astype(dtype)[()]


def as_tensor(value: Any, dtype: np.dtype | None = None) -> Tensor:
    """`value` if it is a Tensor, and otherwise a constant copy of it; cast if `dtype` is given."""
    if isinstance(value, Tensor):
        if dtype is None or value.array.dtype == dtype:
            return value
        cast = apply(Cast(dtype), (value,))
        cast.__class__ = Tensor  # a dtype that was asked for is not weak
        return cast
    if dtype is not None and type(value) in _PYTHON_SCALARS:
        return wrap(dtype.type(value))
    return wrap(to_array(value, dtype))


def as_leaf(value: Any) -> Tensor:
    """`value` as a Tensor that promotes as `value` would, for handing to a user's function."""
    if isinstance(value, Tensor):
        return value
    tensor = as_tensor(value)
    if tensor.array.dtype == np.float64:
        tensor.__class__ = WeakTensor
    return tensor


_PYTHON_SCALARS = (float, int, bool)
_SCALARS = {*_PYTHON_SCALARS, np.float32, np.float64}
_MOST_AXES = 64  # NumPy's limit


def is_numeric(value: Any) -> bool:
    """Whether `value` is of a type that can become a tensor."""
    return isinstance(value, (Tensor, int, float, np.ndarray, np.generic, list, tuple))


def as_floating(value: Any, beside: Sequence[Any] = ()) -> Tensor:
    """`value` as a floating Tensor. If it is not one, any Tensors `beside` it decide the dtype."""
    if isinstance(value, Tensor) and value.array.dtype.kind == "f":
        return value
    others = [each for each in beside if isinstance(each, Tensor)]
    return promote_all([value, *others], floating=True)[0]


def is_half(x: Tensor) -> bool:
    """Whether a floating tensor is float16, which is too narrow for a formula's inner values.

    Such a formula calls itself on float32, and rounds the result once.
    """
    return x.array.dtype.itemsize == 2


def promote(a: Any, b: Any, floating: bool = False) -> Sequence[Tensor]:
    """`promote_all` for two values, with the common cases first."""
    if isinstance(a, Tensor):
        dtype = a.array.dtype
        if isinstance(b, Tensor):
            if b.array.dtype is dtype and (not floating or dtype.kind == "f"):
                return a, b
        elif type(b) in _SCALARS and dtype.kind == "f" and type(a) is not WeakTensor:
            return a, _constant(b, a.array)
        elif type(b) is int and dtype.kind == "i" and type(a) is Tensor and not floating:
            return a, wrap(dtype.type(b))
    elif type(a) in _SCALARS and type(b) is Tensor and b.array.dtype.kind == "f":
        return _constant(a, b.array), b
    return promote_all((a, b), floating)


def typed(bit: int, partner: Any) -> Any:
    """0 or 1, in the dtype of the floats that it will meet. NumPy is slow to convert a number."""
    return _BITS[partner.dtype.char][bit] if type(partner) is np.ndarray else bit


_BITS = {char: (np.zeros((), char), np.ones((), char)) for char in np.typecodes["Float"]}


def _constant(number: Any, partner: Any) -> Tensor:
    """`number` in its partner's dtype. Beside an array, a 0-d array is faster than a scalar."""
    dtype = partner.dtype
    return wrap(dtype.type(number) if isinstance(partner, np.generic) else np.array(number, dtype))


def promote_all(values: Sequence[Any], floating: bool = False) -> list[Tensor]:
    """`values` as Tensors of their common dtype, which is a floating one if `floating`."""
    values = list(values)
    for value in values:  # the common case first
        if type(value) is not Tensor or value.array.dtype is not values[0].array.dtype:
            break
    else:
        if values and (not floating or values[0].array.dtype.kind == "f"):
            return values
    values = [v if isinstance(v, (Tensor, int, float, np.generic)) else _array(v) for v in values]
    dtype = common_dtype(values, floating)
    tensors = [as_tensor(value, dtype) for value in values]
    weak = [type(value) is WeakTensor for value in values if isinstance(value, Tensor)]
    if weak and all(weak):
        for tensor in tensors:
            tensor.__class__ = WeakTensor
    return tensors


def as_arguments(values: Sequence[Any]) -> list[Tensor]:
    """`values` as Tensors. Floats that are not Tensors take the Tensors' precision."""
    values = [v if isinstance(v, (Tensor, int, float, np.generic)) else _array(v) for v in values]
    precision = common_dtype(values, floating=True)
    return [
        as_tensor(value, precision if _is_float(value) and not _is_strong(value) else None)
        for value in values
    ]


def _array(value: Any) -> np.ndarray:
    array = unmasked(value)
    return array if array.dtype.kind in "biuf" else to_array(value)


def _is_strong(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) is not WeakTensor


def _is_float(value: Any) -> bool:
    return value.dtype.kind == "f" if hasattr(value, "dtype") else isinstance(value, float)


def _are_integer_arrays(tensors: list[Tensor]) -> bool:
    return not any(map(_is_strong, tensors)) and any(each.dtype.kind in "iu" for each in tensors)


def common_dtype(values: Sequence[Any], floating: bool) -> np.dtype:
    """The dtype in which `values` are combined."""
    floats = [value for value in values if _is_float(value)]
    if not floats and not floating:
        return np.result_type(*[getattr(value, "dtype", value) for value in values])
    deciding = [value for value in floats if _is_strong(value)]
    deciding = deciding or [value for value in floats if isinstance(value, (Tensor, np.ndarray))]
    if not deciding and not any(isinstance(value, Tensor) for value in values):
        deciding = [value for value in floats if isinstance(value, np.generic)]
    if not deciding and _are_integer_arrays([v for v in values if isinstance(v, Tensor)]):
        return np.dtype(np.float64)  # as NumPy has it
    if not deciding:
        return thread.mode.default_float
    return np.result_type(*{value.dtype for value in deciding})
