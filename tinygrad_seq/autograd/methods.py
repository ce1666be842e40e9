"""A Tensor's operators and array methods. Each one is a function of `ops` under another name."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tinygrad_seq import ops

if TYPE_CHECKING:
    from tinygrad_seq.autograd.tensor import Tensor


def _method(name: str) -> Any:
    """A method that calls `ops.<name>`, which does not exist yet when this class is made."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return getattr(ops, name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"See `ts.{name}`."
    return method


class ArrayMethods:
    __slots__ = ()

    __hash__ = object.__hash__

    def __add__(self, other: Any) -> Tensor:
        return ops.add(self, other)

    def __radd__(self, other: Any) -> Tensor:
        return ops.add(other, self)

    def __sub__(self, other: Any) -> Tensor:
        return ops.subtract(self, other)

    def __rsub__(self, other: Any) -> Tensor:
        return ops.subtract(other, self)

    def __mul__(self, other: Any) -> Tensor:
        return ops.multiply(self, other)

    def __rmul__(self, other: Any) -> Tensor:
        return ops.multiply(other, self)

    def __truediv__(self, other: Any) -> Tensor:
        return ops.divide(self, other)

    def __rtruediv__(self, other: Any) -> Tensor:
        return ops.divide(other, self)

    def __floordiv__(self, other: Any) -> Tensor:
        return ops.floor_divide(self, other)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return ops.floor_divide(other, self)

    def __mod__(self, other: Any) -> Tensor:
        return ops.remainder(self, other)

    def __rmod__(self, other: Any) -> Tensor:
        return ops.remainder(other, self)

    def __pow__(self, other: Any) -> Tensor:
        return ops.power(self, other)

    def __rpow__(self, other: Any) -> Tensor:
        return ops.power(other, self)

    def __matmul__(self, other: Any) -> Tensor:
        return ops.matmul(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return ops.matmul(other, self)

    def __and__(self, other: Any) -> Tensor:
        return ops.bitwise_and(self, other)

    def __rand__(self, other: Any) -> Tensor:
        return ops.bitwise_and(other, self)

    def __or__(self, other: Any) -> Tensor:
        return ops.bitwise_or(self, other)

    def __ror__(self, other: Any) -> Tensor:
        return ops.bitwise_or(other, self)

    def __xor__(self, other: Any) -> Tensor:
        return ops.bitwise_xor(self, other)

    def __rxor__(self, other: Any) -> Tensor:
        return ops.bitwise_xor(other, self)

    def __lt__(self, other: Any) -> Tensor:
        return ops.less(self, other)

    def __le__(self, other: Any) -> Tensor:
        return ops.less_equal(self, other)

    def __gt__(self, other: Any) -> Tensor:
        return ops.greater(self, other)

    def __ge__(self, other: Any) -> Tensor:
        return ops.greater_equal(self, other)

    def __eq__(self, other: Any) -> Any:
        return ops.equal(self, other) if ops.is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return ops.not_equal(self, other) if ops.is_numeric(other) else NotImplemented

    def __neg__(self) -> Tensor:
        return ops.negative(self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Tensor:
        return ops.abs(self)

    def __invert__(self) -> Tensor:
        return ops.invert(self)

    def __getitem__(self, key: Any) -> Tensor:
        return ops.index(self, key)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return ops.call_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return ops.call_function(function, args, kwargs)

    @property
    def T(self) -> Tensor:
        """This tensor with its axes reversed."""
        return ops.transpose(self)

    @property
    def mT(self) -> Tensor:
        """This tensor with its last two axes swapped."""
        return ops.swapaxes(self, -1, -2)

    def reshape(self, *shape: Any) -> Tensor:
        """See `ts.reshape`. Takes a tuple, or the sizes one by one."""
        return ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        """See `ts.transpose`. Takes a tuple, or the axes one by one."""
        return ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Tensor:
        """The elements along one axis."""
        return ops.reshape(self, -1)

    ravel = flatten
    permute = transpose
    unsqueeze = _method("expand_dims")
    clamp = _method("clip")
    pow = _method("power")

    abs = _method("abs")
    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    astype = _method("astype")
    broadcast_to = _method("broadcast_to")
    clip = _method("clip")
    cos = _method("cos")
    cumsum = _method("cumsum")
    detach = _method("detach")
    dot = _method("dot")
    exp = _method("exp")
    expand_dims = _method("expand_dims")
    expm1 = _method("expm1")
    flip = _method("flip")
    floor = _method("floor")
    log = _method("log")
    log1p = _method("log1p")
    log_softmax = _method("log_softmax")
    logaddexp = _method("logaddexp")
    logsumexp = _method("logsumexp")
    matmul = _method("matmul")
    max = _method("max")
    maximum = _method("maximum")
    mean = _method("mean")
    min = _method("min")
    minimum = _method("minimum")
    relu = _method("relu")
    roll = _method("roll")
    sigmoid = _method("sigmoid")
    sign = _method("sign")
    sin = _method("sin")
    softmax = _method("softmax")
    split = _method("split")
    sqrt = _method("sqrt")
    square = _method("square")
    squeeze = _method("squeeze")
    std = _method("std")
    sum = _method("sum")
    swapaxes = _method("swapaxes")
    take_along_axis = _method("take_along_axis")
    tanh = _method("tanh")
    var = _method("var")
