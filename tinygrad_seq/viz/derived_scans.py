"""Step by step through a scan that a transformation made, such as the gradient of another.

Its body is for one row. A picture wants one loop for the whole batch, so the body runs under
`vmap`, in the plain loop, where each value has the rows as one more axis in front.
"""

from __future__ import annotations

from tinygrad_seq import ops
from tinygrad_seq.autograd.place import Loop
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ir.scan import Axis, Scan
from tinygrad_seq.scan.loop import run_loop
from tinygrad_seq.scan.steps import Pair
from tinygrad_seq.transforms.batching import batched, with_axis


def expanded(scan: Scan, inputs: list[Tensor]) -> list[Tensor]:
    """The results of `scan`, from one operation after another."""
    (xs, state, consts, masks), axes, rows = scan.split(inputs), scan.axes, scan.rows
    mask = masks[0].numpy() if masks else None
    if scan.source or rows < 2 or not (scan.length if mask is None else mask.any()):
        return scan.expand(*inputs)
    step, graph = scan.body.step, scan.body.step.graph()
    xs = [_rows_at(1, x, axis, rows) for x, axis in zip(xs, axes.xs)]
    state = [_rows_at(0, part, axis, rows) for part, axis in zip(state, axes.state)]
    consts = [c if a is None else _rows_at(0, c, a, rows) for c, a in zip(consts, axes.consts)]
    flags = [True] * len(xs + state) + [axis is not None for axis in axes.consts]

    def all_rows(x: list[Tensor], carried: list[Tensor]) -> Pair:
        outputs = batched(graph, x + carried[: len(state)] + consts, flags, rows)
        y, new, terms = scan.split_results(with_axis(*outputs, rows))
        return y, new + [total + term for total, term in zip(carried[len(state) :], terms)]

    sums = [ops.zeros((rows, *each.shape), each.dtype) for each in step.sums]
    ys, final = run_loop(all_rows, xs, state + sums, Loop(scan.length, scan.reverse, mask))
    pairs = zip(final[len(state) :], axes.sums)
    return [
        *[_rows_back(1, y, axis) for y, axis in zip(ys, axes.ys)],
        *[_rows_back(0, part, axis) for part, axis in zip(final, axes.state)],
        *[total.sum(0) if axis is None else _rows_back(0, total, axis) for total, axis in pairs],
    ]


def _rows_at(place: int, tensor: Tensor, axis: Axis, rows: int) -> Tensor:
    """`tensor` with a new axis for the rows at `place`. `axis` counts from there."""
    if axis == 0:
        return ops.expand_dims(tensor, place + 1)
    wider = ops.expand_dims(tensor, place)
    if axis is None:
        return ops.broadcast_to(wider, (*tensor.shape[:place], rows, *tensor.shape[place:]))
    return ops.swapaxes(wider, place, place + 1 + axis)


def _rows_back(place: int, tensor: Tensor, axis: Axis) -> Tensor:
    """The inverse of `_rows_at`."""
    if axis is None:
        return tensor[(slice(None),) * place + (0,)]
    if axis == 0:
        return ops.squeeze(tensor, place + 1)
    return ops.squeeze(ops.swapaxes(tensor, place, place + 1 + axis), place)
