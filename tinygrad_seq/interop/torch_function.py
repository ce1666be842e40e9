"""A call of one of our modules, as one node in PyTorch's graph.

PyTorch writes to its tensors in place, and our graphs count on arrays that never change. So what a
graph may keep is copied on the way in, and what PyTorch may write to is copied on the way out.
What is only read during the call (arriving gradients, and inputs under `no_grad`) is not copied.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.operation import Shape
from tinygrad_seq.autograd.tensor import Tensor, wrap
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


def fill(tensor: Tensor, source: torch.Tensor, recording: bool) -> Tensor:
    """Make `tensor` a new leaf with the values of `source`."""
    array = copied(borrowed(source)) if recording else borrowed(source)
    tensor._renew(array, recording and source.requires_grad)
    return tensor


class _Ticket(np.ndarray):
    """A number whose memory owns one of our graphs.

    PyTorch frees a node's saved tensors after backward unless `retain_graph` is set, and keeps the
    node's attributes for as long as any output lives. Saved as a tensor, the ticket gives our graph
    the life of PyTorch's own, also under `torch.utils.checkpoint`.
    """

    inputs: Sequence[Variable]
    outputs: list[Variable]


# By the address of their memory, which is all that a saved tensor tells.
_tickets: weakref.WeakValueDictionary[int, _Ticket] = weakref.WeakValueDictionary()


class Bridge(torch.autograd.Function):
    """Links the PyTorch tensors behind our `inputs` to copies of our `outputs`, and a ticket.

    Under `create_graph`, backward is recorded by our engine, and its results cross another bridge.
    That one must lead back to the same PyTorch tensors, but keeping those would forbid writing to
    them. So the ticket stands for them: it is repeated, at no cost, once for each of their
    elements, and its gradient is passed on as theirs.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: Sequence[Variable],
        outputs: Sequence[Tensor],
        *originals: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        context.shapes, context.linked = [each.shape for each in inputs], set()
        size = 1 + sum(map(math.prod, context.shapes))
        ticket = _Ticket((size,), np.float64, np.zeros(1), strides=(0,))
        ticket.inputs, ticket.outputs = inputs, [each.variable() for each in outputs]
        saved = torch.from_numpy(ticket)
        _tickets[saved.data_ptr()] = ticket
        context.save_for_backward(saved)
        context.set_materialize_grads(False)
        results = [handed_over(each.array) for each in outputs]
        context.mark_non_differentiable(
            *[result for result, each in zip(results, outputs) if not each.requires_grad]
        )
        return (*results, saved)

    @staticmethod
    @torch.compiler.disable
    def backward(context: Any, *arriving: Any) -> tuple[Any, ...]:
        *grads, of_ticket = arriving
        leaving: list[Any] = [None] * len(context.shapes)
        if any(grad is not None for grad in grads):
            leaving = _pulled_back(context, grads)
        if of_ticket is not None:
            parts = _parts(of_ticket, context.shapes)
            for n in context.linked:
                leaving[n] = parts[n] if leaving[n] is None else leaving[n] + parts[n]
        return (None, None, *leaving)


def _pulled_back(context: Any, grads: list[Any]) -> list[Any]:
    """The gradient of each of a bridge's inputs, from those of its outputs."""
    (saved,) = context.saved_tensors
    ticket = _tickets.get(saved.data_ptr())
    if ticket is None:
        raise RuntimeError(
            "to_torch lost its graph, because a saved-tensor hook replaced what it saved with "
            "a copy. Call this module outside saved_tensors_hooks."
        )
    given = [(variable, grad) for variable, grad in zip(ticket.outputs, grads) if grad is not None]
    if not torch.is_grad_enabled():
        found = _gradients(ticket, [(variable, borrowed(grad)) for variable, grad in given], False)
        return [handed_over(found[n]) if n in found else None for n in range(len(ticket.inputs))]

    seeds = [(variable, fill(wrap(None), grad, True)) for variable, grad in given]
    found = _gradients(ticket, seeds, True)
    context.linked.update(found)
    parts = _parts(saved, context.shapes)
    links = [(ticket.inputs[n], parts[n]) for n in found]
    links += [(s.variable(), g) for (_, s), (_, g) in zip(seeds, given) if g.requires_grad]
    ours, theirs = [each for each, _ in links], [each for _, each in links]
    made = dict(zip(found, Bridge.apply(ours, list(found.values()), *theirs)))
    return [made.get(n) for n in range(len(ticket.inputs))]


def _gradients(ticket: _Ticket, seeds: list[Any], create_graph: bool) -> dict[int, Any]:
    """By position, for the inputs that have one."""
    found = propagate(seeds, create_graph=create_graph)
    gradients = {n: found.pop(each) for n, each in enumerate(ticket.inputs) if each in found}
    for variable in found:
        if variable.creator is None and variable.requires_grad:
            raise RuntimeError(
                f"to_torch expected the module to use only its own parameters, but it reads "
                f"{variable}, which PyTorch cannot train. Make that an attribute. A lambda "
                "that closes over `self` still sees the module from before it was copied: "
                "write a method."
            )
    return gradients


def _parts(ticket: torch.Tensor, shapes: list[Shape]) -> list[torch.Tensor]:
    """The part of a ticket, or of its gradient, that stands for each input."""
    _, *parts = ticket.split([1, *map(math.prod, shapes)])
    return [part.reshape(shape) for part, shape in zip(parts, shapes)]
