import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import nn


def test_a_step_that_reads_requires_grad_gets_the_loop_s_answer():
    weight = ts.ones(1, requires_grad=True)

    def step(x, h):
        return x * (2 if h.requires_grad else 3), h * weight

    with pytest.warns(ts.NotCompiledWarning, match="requires_grad"):
        ys, _ = ts.scan(step, np.ones((3, 1)), ts.ones(1))
    assert ys.tolist() == [[3], [2], [2]]


def test_a_tape_beyond_any_machine_is_refused_before_it_is_filled():
    weights = nn.Parameter(np.ones((64, 1 << 18)))
    with pytest.raises(MemoryError, match="checkpoint=True"):
        ts.scan(lambda _, h: (None, ts.tanh(h * weights)), None, ts.ones(weights.shape), 1 << 16)
