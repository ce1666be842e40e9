import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import data


def test_padding_keeps_the_dtype():
    xs, lengths = data.pad_sequences([[1, 2], [], [3]], value=-1)
    assert (xs.tolist(), xs.dtype, lengths.tolist()) == ([[1, -1, 3], [2, -1, -1]], int, [2, 0, 1])
    xs, _ = data.pad_sequences([[], np.ones((3, 4), np.float32)], np.nan, batch_first=True)
    assert (xs.shape, xs.dtype) == ((2, 3, 4), np.float32)
    assert np.isnan(xs[0]).all() and (xs[1] == 1).all()


def test_padding_tensors_passes_gradients():
    seq = ts.tensor([1.0], requires_grad=True)
    xs, _ = data.pad_sequences([seq, [2.0, 3.0], []], value=9)
    (3 * xs).sum().backward()
    assert (xs.tolist(), seq.grad.tolist()) == ([[1, 2, 9], [9, 3, 9]], [3])


@pytest.mark.parametrize("shuffle", [False, True])
def test_buckets_hold_each_sequence_once_with_little_padding(shuffle):
    lengths = np.random.default_rng(0).integers(1, 100, 1003)
    batches = data.bucketed_batches(lengths, 10, shuffle)
    assert sorted(np.concatenate(batches)) == list(range(1003))
    assert sum(lengths[rows].max() * len(rows) for rows in batches) < 1.1 * lengths.sum()
    assert [len(b) for b in data.bucketed_batches(lengths, 10, shuffle, True)] == [10] * 100
    assert data.bucketed_batches([], 3, shuffle) == []


def test_buckets_follow_the_seed_and_change_between_epochs():
    def epoch():
        return [frozenset(rows) for rows in data.bucketed_batches(np.arange(400), 4)]

    first, second = epoch(), epoch()
    ts.seed(0)
    assert epoch() == first and set(first) != set(second)


def test_chunks_continue_each_row():
    chunks = data.bptt_chunks(np.arange(12), batch_size=2, length=3)
    assert [x.T.tolist() for x, _ in chunks] == [[[0, 1, 2], [5, 6, 7]], [[3, 4], [8, 9]]]
    assert all((y == x + 1).all() for x, y in chunks)
    assert data.bptt_chunks(np.ones((9, 5)), 2, 4)[0][1].shape == (4, 2, 5)


def test_windows():
    inputs, targets = data.sliding_windows(np.arange(8), 3, horizon=2, stride=3)
    assert (inputs.T.tolist(), targets.T.tolist()) == ([[0, 1, 2], [3, 4, 5]], [[3, 4], [6, 7]])
    assert [each.shape for each in data.sliding_windows(np.ones((9, 2)), 4)] == [
        (4, 5, 2),
        (1, 5, 2),
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.pad_sequences([]), "at least one"),
        (lambda: data.pad_sequences([1, 2]), "put time first"),
        (lambda: data.pad_sequences([np.ones((2, 3)), np.ones((2, 1))]), "differ only in length"),
        (lambda: data.pad_sequences([[1]], np.nan), "cannot pad int64"),
        (lambda: data.pad_sequences([np.ones(1, np.uint8)], -1), "cannot pad uint8"),
        (lambda: data.pad_sequences(["text"]), "integer ids"),
        (lambda: data.bucketed_batches([[1], [1, 2]], 2), r"len\(seq\)"),
        (lambda: data.bptt_chunks([1, 2], 2, 5), "at least 3 steps"),
        (lambda: data.sliding_windows([1, 2], 2), "at least 3 steps"),
        (lambda: data.sliding_windows([1, 2], 0), "positive integer"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
