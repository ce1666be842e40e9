"""A Tensor's operators and array methods. Each one is a function of `ops` under another name."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tinygrad_seq import ops

if TYPE_CHECKING:
    from tinygrad_seq.autograd.tensor import Tensor


class _Method:
    """Stands for `ops.<name>`, which does not exist yet when the class below is made.

    On first use it puts that function in its own place, so that a method costs no extra call.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.attribute = attribute

    def __get__(self, tensor: Any, owner: type) -> Callable[..., Tensor]:
        function = getattr(ops, self.name)
        setattr(ArrayMethods, self.attribute, function)
        return function.__get__(tensor, owner)


class ArrayMethods:
    __slots__ = ()

    __hash__ = object.__hash__

    __add__ = _Method("add")
    __sub__ = _Method("subtract")
    __mul__ = _Method("multiply")
    __truediv__ = _Method("divide")
    __floordiv__ = _Method("floor_divide")
    __mod__ = _Method("remainder")
    __pow__ = _Method("power")
    __matmul__ = _Method("matmul")
    __and__ = _Method("bitwise_and")
    __or__ = _Method("bitwise_or")
    __xor__ = _Method("bitwise_xor")
    __lt__ = _Method("less")
    __le__ = _Method("less_equal")
    __gt__ = _Method("greater")
    __ge__ = _Method("greater_equal")
    __neg__ = _Method("negative")
    __abs__ = _Method("abs")
    __invert__ = _Method("invert")
    __getitem__ = _Method("index")

    def __radd__(self, other: Any) -> Tensor:
        return ops.add(other, self)

    def __rsub__(self, other: Any) -> Tensor:
        return ops.subtract(other, self)

    def __rmul__(self, other: Any) -> Tensor:
        return ops.multiply(other, self)

    def __rtruediv__(self, other: Any) -> Tensor:
        return ops.divide(other, self)

    def __rfloordiv__(self, other: Any) -> Tensor:
        return ops.floor_divide(other, self)

    def __rmod__(self, other: Any) -> Tensor:
        return ops.remainder(other, self)

    def __rpow__(self, other: Any) -> Tensor:
        return ops.power(other, self)

    def __rmatmul__(self, other: Any) -> Tensor:
        return ops.matmul(other, self)

    def __rand__(self, other: Any) -> Tensor:
        return ops.bitwise_and(other, self)

    def __ror__(self, other: Any) -> Tensor:
        return ops.bitwise_or(other, self)

    def __rxor__(self, other: Any) -> Tensor:
        return ops.bitwise_xor(other, self)

    def __eq__(self, other: Any) -> Any:
        return ops.equal(self, other) if ops.is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return ops.not_equal(self, other) if ops.is_numeric(other) else NotImplemented

    def __pos__(self) -> Tensor:
        return ops.copy(self)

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
    unsqueeze = _Method("expand_dims")
    clamp = _Method("clip")
    pow = _Method("power")

    abs = _Method("abs")
    all = _Method("all")
    any = _Method("any")
    argmax = _Method("argmax")
    argmin = _Method("argmin")
    astype = _Method("astype")
    broadcast_to = _Method("broadcast_to")
    clip = _Method("clip")
    clone = _Method("copy")
    copy = _Method("copy")
    cos = _Method("cos")
    cumsum = _Method("cumsum")
    detach = _Method("detach")
    dot = _Method("dot")
    exp = _Method("exp")
    expand_dims = _Method("expand_dims")
    expm1 = _Method("expm1")
    flip = _Method("flip")
    floor = _Method("floor")
    log = _Method("log")
    log1p = _Method("log1p")
    log_softmax = _Method("log_softmax")
    logaddexp = _Method("logaddexp")
    logsumexp = _Method("logsumexp")
    matmul = _Method("matmul")
    max = _Method("max")
    maximum = _Method("maximum")
    mean = _Method("mean")
    min = _Method("min")
    minimum = _Method("minimum")
    relu = _Method("relu")
    roll = _Method("roll")
    sigmoid = _Method("sigmoid")
    sign = _Method("sign")
    sin = _Method("sin")
    softmax = _Method("softmax")
    split: Any = _Method("split")
    sqrt = _Method("sqrt")
    square = _Method("square")
    squeeze = _Method("squeeze")
    std = _Method("std")
    sum = _Method("sum")
    swapaxes = _Method("swapaxes")
    take_along_axis = _Method("take_along_axis")
    tanh = _Method("tanh")
    var = _Method("var")
