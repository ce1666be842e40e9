"""A call of one of our modules, as one node in PyTorch's graph.

PyTorch writes to its tensors in place, and our graphs count on arrays that never change. So what a
graph may keep is copied on the way in, and what PyTorch may write to is copied on the way out.
What is only read during the call (arriving gradients, and inputs under `no_grad`) is not copied.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native import memory


def borrowed(tensor: torch.Tensor) -> np.ndarray:
    """The memory of a PyTorch tensor, as an array."""
    if not tensor.is_cpu:
        raise RuntimeError(
            f"to_torch runs on the CPU, but got a tensor on {tensor.device}. Keep this module "
            "there, and move its arguments with .cpu()."
        )
    if tensor.dtype == torch.bfloat16 or tensor.is_complex():
        raise TypeError(
            f"to_torch expected booleans, integers, float32 or float64, but got {tensor.dtype}; "
            "convert it with .float()"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(
            "to_torch has no forward-mode derivative, but got a dual tensor. Use backward()."
        )
    try:
        return tensor.numpy(force=True)
    except RuntimeError as error:
        raise RuntimeError(
            "to_torch expected a tensor with values, but got a stand-in, as torch.func and "
            "torch.export pass. Use backward() for gradients, and interop.to_onnx to export."
        ) from error


def copied(array: Any) -> np.ndarray:
    """A contiguous copy, in recycled memory."""
    return memory.copy(array, array.dtype) if array.ndim else np.array(array)


def handed_over(array: Any) -> torch.Tensor:
    """A PyTorch tensor of the same values, which is PyTorch's to change."""
    return torch.from_numpy(copied(array))


class _Ticket(np.ndarray):
    """A number whose memory owns one of our graphs.

    PyTorch frees a node's saved tensors after backward unless `retain_graph` is set, and keeps the
    node's attributes for as long as any output lives. Saved as a tensor, the ticket gives our graph
    the life of PyTorch's own, also under `torch.utils.checkpoint`.
    """

    inputs: list[Variable]
    outputs: list[Variable]


_tickets: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()
_next_number = itertools.count().__next__


class Bridge(torch.autograd.Function):
    """Links the PyTorch tensors behind our `inputs` to copies of our `outputs`, and a ticket."""

    @staticmethod
    def forward(
        context: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *originals: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        number = _next_number()
        ticket = _tickets[number] = np.array([number], np.float64).view(_Ticket)
        ticket.inputs = [each.variable() for each in inputs]
        ticket.outputs = [each.variable() for each in outputs]
        saved = torch.from_numpy(ticket)
        context.save_for_backward(saved)
        context.set_materialize_grads(False)
        results = [handed_over(each.array) for each in outputs]
        context.mark_non_differentiable(
            *[result for result, each in zip(results, outputs) if not each.requires_grad]
        )
        return (*results, saved)

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *arriving: torch.Tensor | None) -> tuple[Any, ...]:
        (saved,) = context.saved_tensors
        ticket = _tickets.get(int(saved.item()))
        if ticket is None:
            raise RuntimeError(
                "to_torch lost its graph, because a saved-tensor hook replaced what it saved with "
                "a copy. Call this module outside saved_tensors_hooks."
            )
        pairs = zip(ticket.outputs, arriving)
        found = propagate([(v, borrowed(grad)) for v, grad in pairs if grad is not None])
        leaving = [handed_over(found.pop(v)) if v in found else None for v in ticket.inputs]
        for variable in found:
            if variable.creator is None and variable.requires_grad:
                raise RuntimeError(
                    f"to_torch expected the module to use only its own parameters, but it reads "
                    f"{variable}, which PyTorch cannot train. Make that an attribute. A lambda "
                    "that closes over `self` still sees the module from before it was copied: "
                    "write a method."
                )
        if torch.is_grad_enabled():  # as under create_graph=True
            leaving = [g if g is None else _Final.apply(g, saved, *arriving) for g in leaving]
        return (None, None, *leaving)


class _Final(torch.autograd.Function):
    """A gradient that raises if it is differentiated, where a constant would give zero."""

    @staticmethod
    def forward(context: Any, gradient: torch.Tensor, *depends_on: Any) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(context: Any, *arriving: Any) -> NoReturn:
        raise RuntimeError(
            "to_torch has no double backward. For higher derivatives, call the tinygrad_seq "
            "module itself and use ts.grad(..., create_graph=True)."
        )
