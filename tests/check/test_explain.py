import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import nn

XS = np.zeros((100, 32, 8), np.float32)


def test_it_says_what_was_hoisted_fused_and_saved():
    text = str(ts.explain(nn.LSTMCell(8, 64), XS))
    before, during = text.split("Backward:")[0].split("at each step")
    assert "product with a shared [8, 256] matrix" in before
    assert "product with a shared [64, 256] matrix" in during
    assert "fused loop over [64]: sigmoid x2, tanh" in during
    assert "fused loop over [64]: sigmoid, multiply x3, add, tanh" in during
    assert "Saved for backward" in text and "gradient of a shared [64, 256] matrix" in text


def test_it_says_how_threads_are_used():
    before = ts.get_num_threads()
    try:
        ts.set_num_threads(2)
        assert "2 threads each take up to 16 rows" in str(ts.explain(nn.GRUCell(8, 64), XS))
        assert "2 threads share the columns" in str(ts.explain(nn.GRUCell(8, 512), XS[:, :1]))
        assert "one thread runs it" in str(ts.explain(nn.GRUCell(8, 4), XS[:2, :2]))
    finally:
        ts.set_num_threads(before)


def test_it_names_work_done_once_and_what_joins_the_rows():
    weights = ts.ones((8, 8), requires_grad=True)

    def step(x, h):
        h = x @ ts.tanh(weights) - h.mean(axis=0) + ts.random.uniform(x.shape)
        return h, h

    state = ts.random.get_state()
    explanation = ts.explain(step, XS, ts.zeros((32, 8)))
    assert explanation.compiled and ts.random.get_state() == state
    assert "computed once: tanh" in str(explanation)
    assert "because sum works across the batch axis" in str(explanation)
    assert "= matmul(" in explanation.graphs[0]


def test_it_describes_each_scan_of_a_layer():
    explanation = ts.explain(nn.GRU(8, 4, num_layers=2, bidirectional=True), XS, lengths=[3] * 32)
    assert "Scan 4 of 4" in str(explanation) and len(explanation.graphs) == 4


def test_it_says_why_a_step_does_not_compile():
    explanation = ts.explain(lambda x, h: (x, h * x.sum().item()), XS, ts.zeros(1))
    assert not explanation.compiled
    assert "x.sum().item()" in str(explanation) and "ts.where" in str(explanation)
