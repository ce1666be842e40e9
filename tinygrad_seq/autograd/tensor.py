"""The Tensor: an immutable array, and a link into the graph that computed it."""

from __future__ import annotations

import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, Never, NoReturn, Self

import numpy as np

from tinygrad_seq import autograd, ops
from tinygrad_seq.autograd.exits import Exits
from tinygrad_seq.autograd.exits import read_only as read_only
from tinygrad_seq.autograd.methods import ArrayMethods
from tinygrad_seq.autograd.mode import report_effect, report_read, thread, varies
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.guesses import (
    TENSORS,
    explain_attributes,
    for_attribute,
    is_calling,
    present_names,
    refuse_keywords,
    wants_values_and_indices,
)
from tinygrad_seq.native.lock import updating


def _augmenting(combine: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if self._is_updated_in_place():
            with updating:  # or another thread's update could be lost
                self._catch_up()
                return self._augmented(combine(self, other), other)
        if getattr(self, "_is_gradient", False):
            with updating:
                return self._become(combine(self, other))
        return self._augmented(combine(self, other), other)

    return method


class Tensor(ArrayMethods, Exits):
    """An array that remembers how it was computed. Make one with `ts.tensor`.

    Nothing writes to a tensor's array, so graphs and views share arrays freely. Updating a
    parameter gives it a new array.
    """

    __slots__ = ("__weakref__", "_grad", "_is_gradient", "_origin", "array", "node")

    array: Any  # an ndarray or a NumPy scalar; inside the compiler, a symbol for one
    node: Variable | None
    _grad: Tensor | None
    # Most tensors leave these two unset.
    _is_gradient: bool  # a `.grad`, or a result of `ts.grad`
    _origin: Any  # the parameter behind a `.data`, or the total behind a float16 `.grad`

    def __init__(
        self, data: Any, dtype: Any = None, requires_grad: bool = False, name: str | None = None
    ) -> None:
        array = ops.to_array(data, dtype)
        if requires_grad and dtype is None and array.dtype.kind != "f":
            array = array.astype(np.float64)
        self.array, self.node, self._grad = array, None, None
        if requires_grad:
            self.requires_grad = True
        if name is not None:
            self.named(name)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype

    @property
    def ndim(self) -> int:
        return self.array.ndim

    @property
    def size(self) -> int:
        if is_calling(sys._getframe(1)):
            raise TypeError(f"size is the number of elements. {for_attribute(['x'], 'size')}")
        return self.array.size

    # The graph

    def variable(self) -> Variable:
        """This tensor's node in the graph."""
        if self.node is None:
            fresh = Variable(self.array, None, False)
            self.node = self.node or fresh  # another thread may have made one meanwhile
        return self.node

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded operation made this tensor."""
        return self.node is None or self.node.creator is None

    def is_tracked(self) -> bool:
        """`requires_grad`, for code whose results do not depend on the answer."""
        return self.node is not None and self.node.requires_grad

    @property
    def requires_grad(self) -> bool:
        """Whether gradients flow to this tensor, or through it."""
        if varies(self):
            report_effect("reads requires_grad, which may differ between steps", "leave that out")
        return self.is_tracked()

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if wanted == self.is_tracked() and (wanted or not varies(self)):
            return
        if (
            wanted and self.dtype.kind == "f" and varies(self)
        ):  # a trace must see where it came from
            self.node = ops.copy(self).variable()
            self.node.requires_grad = True
            return
        report_effect("sets requires_grad", "use ts.value_and_grad, or make the parameter outside")
        self._require_leaf("change requires_grad of", "use .detach() to get a leaf")
        if wanted and self.dtype.kind != "f":
            raise TypeError(
                f"only floating tensors have gradients, but this one is {self.dtype}; "
                "use .astype(float) first"
            )
        self._renew(self.array, bool(wanted))

    def requires_grad_(self, wanted: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = wanted
        return self

    @property
    def name(self) -> str | None:
        """The label that pictures, reports and `ts.record` use."""
        return None if self.node is None else self.node.name

    @name.setter
    def name(self, name: str | None) -> None:
        self.variable().name = name

    def named(self, name: str) -> Self:
        """Give this tensor a name, and return it."""
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, but got {name!r}")
        self.variable().name = name
        for observer in thread.mode.observers:
            observer.on_named(self, name)
        return self

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated. Set it to None to clear it."""
        if (grad := self._grad) is not None:
            grad._is_gradient = True
        return grad

    @grad.setter
    def grad(self, value: Any) -> None:
        if value is not None and value is not self._grad:
            value = ops.as_tensor(value, self.dtype)
            self._require_shape(value.shape, ".grad")
            value = wrap(value.array, value.node)  # ours alone, since `*=` will change it
        report_effect("sets a gradient", "do that outside")
        with updating:
            self._grad = value

    def backward(
        self,
        grad: Any = None,
        retain_graph: bool = False,
        create_graph: bool = False,
        **guesses: Never,
    ) -> None:
        """Add the gradient of this tensor to the `.grad` of every leaf behind it.

        Args:
            grad: the gradient that arrives here. Not needed for a scalar.
            retain_graph: keep the saved values, for another backward pass.
            create_graph: record this pass too, so that `.grad` can be differentiated.
        """
        if guesses:
            refuse_keywords(Tensor.backward, guesses)
        autograd.gradients.backward(self, grad, retain_graph, create_graph)

    def retain_grad(self) -> Self:
        """Have `backward` fill this tensor's `.grad` even though it is not a leaf."""
        report_effect("calls retain_grad", "name the value and use ts.record")
        if not self.requires_grad:
            raise RuntimeError(
                "retain_grad expected a tensor that needs a gradient; "
                "make one of its inputs with requires_grad=True"
            )
        if (creator := (variable := self.variable()).creator) is not None:
            if creator.operation.reads_result(variable.index):
                raise RuntimeError(
                    "retain_grad cannot see the uses of this tensor inside the compiled function "
                    "that returned it. Use ts.grad(loss, tensor), or call the function uncompiled."
                )
            variable.owner = weakref.ref(self)
        return self

    # Updating a leaf

    def assign(self, value: Any) -> Self:
        """Give a leaf new values, in its own dtype. Graphs already recorded keep the old ones."""
        self._require_leaf("assign to", "compute a new tensor instead")
        array = ops.as_tensor(value, self.dtype).array
        if array.shape == ():
            array = np.broadcast_to(array, self.shape) if self.shape else array
        self._require_shape(array.shape, "assign")
        with updating:
            self._renew(array, self.requires_grad)
        return self

    @property
    def data(self) -> Tensor:
        """The same values outside the graph. `p.data -= step` updates a leaf."""
        return autograd.handles.Data.of(self) if self._is_updated_in_place() else self.detach()

    @data.setter
    def data(self, value: Any) -> None:
        with updating:  # half of another thread's update would make `value` look out of date
            is_done = type(value) is autograd.handles.Data and value.has_updated(self)
        if not is_done:
            self.assign(value)

    def _renew(self, array: Any, requires_grad: bool) -> None:
        """Become a new variable node. Older graphs keep the old one, which still feeds `.grad`."""
        node = Variable(array, None, requires_grad)
        node.name, node.owner, node.writer = self.name, weakref.ref(self), get_ident()
        self.array, self.node = array, node

    def _is_updated_in_place(self) -> bool:
        """Whether this is a parameter, frozen or not, or a handle that `-=` writes through."""
        node = self.node
        if node is not None and node.creator is not None:
            return False
        trainable = node is not None and node.requires_grad and node.owner is not None
        return trainable or type(self) not in (Tensor, WeakTensor)

    def _become(self, result: Tensor) -> Tensor:
        """Change a gradient under every name, so that `for g in grads: g *= 0.5` scales them."""
        if self.is_leaf and not result.is_tracked():
            return self.assign(result)
        self._require_shape(result.shape, "a gradient")
        result = ops.as_tensor(result, self.dtype)
        self.array, self.node = result.array, result.node
        return self

    def _catch_up(self) -> None:
        """Called before an update in place."""

    def _augmented(self, result: Tensor, operand: Any) -> Tensor:
        """`+=` and its kin update a parameter under no_grad, and otherwise only rebind."""
        if not self._is_updated_in_place():
            return result
        if not thread.mode.recording:
            return self.assign(result)
        report_read(self, "updates a tensor in place", "write `h = h + x`")  # its `.grad`, below
        if self._grad is not None and not getattr(operand, "requires_grad", False):
            raise RuntimeError(
                "this looks like a parameter update while gradients are recorded, which would "
                "leave the parameter as it was. Put it under `with ts.no_grad():`, or write "
                "`p.data -= ...`. For a new tensor, write `h = h + x`."
            )
        return result

    __iadd__ = _augmenting(operator.add)
    __isub__ = _augmenting(operator.sub)
    __imul__ = _augmenting(operator.mul)
    __itruediv__ = _augmenting(operator.truediv)
    __ifloordiv__ = _augmenting(operator.floordiv)
    __imod__ = _augmenting(operator.mod)
    __ipow__ = _augmenting(operator.pow)
    __imatmul__ = _augmenting(operator.matmul)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "tensors cannot be changed in place. For `x[index] = v`, write "
            "`x = x.at[index].set(v)`, or for a parameter, `p.assign(p.at[index].set(v))`. To fill "
            "rows in a loop, gather them in a list for ts.stack."
        )

    def _require_leaf(self, action: str, remedy: str) -> None:
        report_effect(
            "updates a tensor in place",
            "update weights outside, and carry other values in the state",
        )
        if not self.is_leaf:
            raise RuntimeError(f"cannot {action} the result of an operation; {remedy}")

    def _require_shape(self, shape: tuple[int, ...], what: str) -> None:
        if shape != self.shape:
            raise ValueError(f"{what} expected shape {self.shape}, but got {shape}; reshape it")

    # Python's protocols

    def __repr__(self) -> str:
        is_internal = type(self).__module__.startswith(autograd.__name__)
        kind = "tensor" if is_internal else type(self).__name__
        parts = [np.array2string(self.numpy(), separator=", ", prefix=f"{kind}(")]
        if self.dtype not in (np.float64, np.int64, np.bool_):
            parts.append(f"dtype={self.dtype}")
        if self.size == 0 or self.size > np.get_printoptions()["threshold"]:
            parts.append(f"shape={self.shape}")
        if self.is_tracked():
            parts.append("requires_grad=True")
        if self.name is not None:
            parts.append(f"name={self.name!r}")
        return f"{kind}({', '.join(parts)})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar tensor has no length; use .item() for its value")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if self.shape[:1] != (2,) and wants_values_and_indices(sys._getframe(1)):
            raise ValueError(
                f"expected a pair to unpack, but got one tensor of shape {self.shape}. max, min "
                "and sort give only the values; the indices come from argmax, argmin and argsort."
            )
        return (self[index] for index in range(len(self)))

    __dir__ = present_names

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy or a pickle is a leaf: the graph stays behind."""
        return self.numpy(), self.requires_grad and self.is_leaf, self.name, self._grad

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        array, requires_grad, name, grad = state
        Tensor.__init__(self, array, None, requires_grad, name)
        self._grad = grad


explain_attributes(TENSORS, Tensor)


class WeakTensor(Tensor):
    """A NumPy array that `scan` hands to a step. Like an array, it takes on a Tensor's dtype."""

    __slots__ = ()


def wrap(array: Any, node: Variable | None = None) -> Tensor:
    """A Tensor around an array that nothing else will write to, without a copy or a check."""
    tensor = _new(Tensor)
    tensor.array = array
    tensor.node = node
    tensor._grad = None
    return tensor


_new = object.__new__
