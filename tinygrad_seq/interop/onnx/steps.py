"""A scan's step as ONNX needs it: for the whole batch, and with any mask as its last x."""

from __future__ import annotations

import itertools

import numpy as np

from tinygrad_seq.compiler.passes.inner_scans import plain_step
from tinygrad_seq.ir.graph import Builder, Step, Value
from tinygrad_seq.ir.scan import Scan
from tinygrad_seq.ops.selection import WHERE
from tinygrad_seq.ops.shape import Reshape


def whole_step(scan: Scan) -> tuple[Step, list[int]]:
    """The step, and for each of its consts, which of the scan's it is."""
    source = scan.source
    if source is None or source.rows is not source.traced.rows or source.rows.size != scan.rows:
        return plain_step(scan), list(range(len(scan.axes.consts)))
    # As the user wrote it, which is faster than the body for one row with the batch put back.
    step, consts = source.traced.step, source.rows.consts
    if scan.masked:
        step = _selecting(step, scan.rows)
    return step, [consts.index(n) for n in range(len(step.consts))]


def _selecting(step: Step, batch: int) -> Step:
    """Padded rows run too. They neither mix with the others nor raise, so they are just dropped."""
    builder, graph = Builder(), step.graph()
    builder.numbers = itertools.count(1 + max(each.index for each in graph.inputs + graph.nodes))
    real = builder.input(((batch,), np.dtype(bool)))

    def select(chosen: Value, other: Value) -> Value:
        rows = builder.add(Reshape((batch, *[1] * (chosen.ndim - 1))), real)
        return builder.add(WHERE, rows, chosen, other)

    ys = [select(y, builder.literal(0, ((), y.dtype))) for y in step.ys]
    new_state = list(map(select, step.new_state, step.state))
    return step._replace(xs=[*step.xs, real], ys=ys, new_state=new_state)
