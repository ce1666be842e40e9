"""Checking forward mode against gradients that finite differences have confirmed.

For any direction v and weights w, going forward gives w·(Jv), and going backward (Jᵀw)·v. They must
be the same number, so no more differences are needed.
"""

from __future__ import annotations

import numpy as np

from tinygrad_seq.autograd.backward import propagate
from tinygrad_seq.autograd.function import UserOperation
from tinygrad_seq.autograd.mode import Observer, override
from tinygrad_seq.autograd.nodes import FunctionNode
from tinygrad_seq.autograd.place import time_step
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.check.differences import random_weights
from tinygrad_seq.check.report import Cause, Report, distinct
from tinygrad_seq.check.subject import Subject
from tinygrad_seq.transforms.derivatives import require_linear_rules
from tinygrad_seq.transforms.forward import NotLinear, transposed

RELATIVE, ROUNDING = 1e-4, 1e-9  # of the terms of the two sums, and of the outputs

_LOSES_TANGENTS = (
    "Forward mode goes backward through this rule, and there the gradient leaves the graph. "
    "Compute the results from `grad` with ts operations, and do not detach it."
)


def check_forward_mode(subject: Subject, random: np.random.Generator, report: Report) -> None:
    """Set `report.forward_mode`, and the causes of a mismatch."""
    with override(observers=(Observer(),)):  # so scans run step by step, and nothing compiles
        outputs = subject.run()
    inputs = [wrap(leaf.value, variable) for leaf, variable in subject.variables.items()]
    try:
        require_linear_rules(outputs, subject.start)
        agrees = _agrees(outputs, inputs, random)
    except NotLinear as error:
        report.forward_mode = f"not checked: the rule of {error.name} is not linear in the gradient"
    except Exception as error:  # a rule written for arrays alone, for which `jvp` raises too
        report.forward_mode = f"not checked: it raises {error!r}"
    else:
        verdicts = {True: "ok", False: "WRONG", None: "not checked: it is not finite here"}
        report.forward_mode = verdicts[agrees]
        if agrees is False:
            report.causes = distinct(
                Cause("rule", node.name, node.line, time_step(node.scope), _LOSES_TANGENTS)
                for node in subject.graph(outputs)
                if isinstance(node.operation, UserOperation) and _is_wrong(node, random)
            )


def _agrees(outs: list[Tensor], inputs: list[Tensor], random: np.random.Generator) -> bool | None:
    directions = [random_weights(random, x.shape).astype(x.dtype) for x in inputs]
    weights = [
        (random_weights(random, y.shape) * np.isfinite(y.array)).astype(y.dtype) for y in outs
    ]
    seeds = [(y.variable(), w) for y, w in zip(outs, weights) if y.is_tracked()]
    with override(recording=False):
        grads = propagate(seeds, {x.variable() for x in inputs})
        tangents = transposed(outs, inputs, list(map(wrap, directions)))
    terms = [np.where(w, w * t.array, 0) for w, t in zip(weights, tangents) if t is not None]
    terms += [-v * grads.get(x.variable(), 0) for x, v in zip(inputs, directions)]
    mismatch, size = sum(map(np.sum, terms)), sum(np.abs(each).sum() for each in terms)
    scale = 1 + sum(np.abs(y.array).sum(where=w != 0) for y, w in zip(outs, weights))
    return bool(abs(mismatch) <= RELATIVE * size + ROUNDING * scale) if np.isfinite(size) else None


def _is_wrong(node: FunctionNode, random: np.random.Generator) -> bool:
    inputs = [wrap(array) for array in node.arrays or ()]
    floating = [each.requires_grad_() for each in inputs if each.dtype.kind == "f"]
    with override(recording=True):
        return _agrees([node.operation(*inputs)], floating, random) is False
