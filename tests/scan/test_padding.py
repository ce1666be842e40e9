"""Lengths, masks and resets, against running each row by itself."""

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.scan.helpers import (
    assert_close,
    assert_compiles_alike,
    leaf,
    loss_of,
    normal,
    sum_cell,
    with_gradients,
)
from tinygrad_seq import nn

LENGTHS = [2, 0, 5, 1, 5, 3]
PREFIXES = np.arange(6)[:, None] < LENGTHS
HOLES = (normal(6, 6) > -0.3) & (np.arange(6)[:, None] != 2) & (np.arange(6) != 1)


def row_by_row(step, xs, state, mask, reverse=False, resets=None, fresh=None):
    """Never touches the padding."""
    columns, finals = [], []
    for row in range(mask.shape[1]):
        h, ys = state[row : row + 1], {}
        for time in np.flatnonzero(mask[:, row])[:: -1 if reverse else 1]:
            if resets is not None and resets[time, row]:
                h = fresh[row : row + 1]
            ys[time], h = step(xs[time, row : row + 1], h)
        columns.append(ts.stack([ys.get(time, ts.zeros_like(h)) for time in range(len(mask))]))
        finals.append(h)
    return ts.concatenate(columns, 1), ts.concatenate(finals)


@pytest.mark.parametrize("pad", [0.0, 99.0, np.nan, np.inf])
def test_the_reverse_pass_does_not_read_padding(compile, pad):
    xs = ts.tensor(np.array([[1, 2, 3], [4, 5, pad]]).T, requires_grad=True)
    ys, final = ts.scan(sum_cell, xs, np.zeros(2), lengths=[3, 2], reverse=True, compile=compile)
    ys.sum().backward()
    assert ys.T.tolist() == [[6, 5, 3], [9, 5, 0]]
    assert final.tolist() == [6, 9]
    assert xs.grad.T.tolist() == [[1, 2, 3], [1, 2, 0]]


TOUCHY = {
    "log": lambda x: ts.log(x),
    "unit_length": lambda x: x / ts.sqrt((x * x).sum(-1, keepdims=True)),
    "merged_rows": lambda x: ts.log(x.reshape(-1)).reshape(-1, 4),
    "merged_groups": lambda x: (1 / x.reshape(-1, 2).sum(-1)).reshape(-1, 2)[:, [0, 1, 1, 0]],
    "batch_last": lambda x: ts.sqrt(x.T).T,
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("pad", [np.nan, 0.0, -1.0])
@pytest.mark.parametrize("name", TOUCHY)
def test_padding_reaches_nothing(name, pad, reverse, compile):
    gain, U, state = leaf(4), leaf(4, 4), leaf(6, 4)

    def step(x, h):
        return (ts.tanh(TOUCHY[name](x * gain**2) + h @ U),) * 2

    for mask, option in (PREFIXES, {"lengths": LENGTHS}), (HOLES, {"mask": HOLES}):
        values = np.where(mask[..., None], 1 + abs(normal(6, 6, 4)), pad)
        xs = ts.tensor(values, requires_grad=True)
        runs = (
            lambda: ts.scan(step, xs, state, reverse=reverse, compile=compile, **option),  # noqa: B023
            lambda: row_by_row(step, xs, state, mask, reverse),  # noqa: B023
        )
        assert_close(*[with_gradients(run, [gain, U, state, xs]) for run in runs])


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("pad", [-1, 10**9])
def test_padded_ids_are_not_looked_up(pad, merged, compile):
    table, state = nn.Embedding(5, 4).astype(np.float64), leaf(6, 4)
    ids = np.where(PREFIXES, np.arange(36).reshape(6, 6) % 5, pad)

    def step(x, h):
        h = ts.tanh(table(x) + h)
        return (h.reshape(-1).reshape(-1, 4) if merged else h), h

    runs = (
        lambda: ts.scan(step, ids, state, lengths=LENGTHS, compile=compile),
        lambda: row_by_row(step, ids, state, PREFIXES),
    )
    assert_close(*[with_gradients(run, [table.W, state]) for run in runs])
    with pytest.raises(IndexError):
        ts.scan(step, ids, state, compile=compile)


@pytest.mark.parametrize("merged", [False, True])
def test_a_state_of_which_the_step_would_make_nan_is_only_kept(merged, compile):
    w = leaf(3)
    state = ts.tensor([[1.0, 2, 3], [0, 0, 0]], requires_grad=True)

    def step(x, h):
        h = h.reshape(-1).reshape(-1, 3) if merged else h
        return ts.log(h * w**2), h + x

    xs, mask = np.ones((2, 2, 3)), np.array([[True, False]] * 2)
    runs = (
        lambda: ts.scan(step, xs, state, mask=mask, compile=compile),
        lambda: row_by_row(step, xs, state, mask),
    )
    assert_close(*[with_gradients(run, [w, state]) for run in runs])


def test_compiled_code_does_not_read_what_an_empty_row_closes_over():
    w = leaf(3)
    memory = ts.tensor([[1.0, 2, 3], [0, 0, 0]])

    def step(x, h):
        return (h + w * x / memory.sum(-1, keepdims=True),) * 2

    with np.errstate(all="ignore"):
        ys, _ = ts.scan(step, np.ones((1, 2, 3)), np.zeros((2, 3)), lengths=[1, 0], compile=True)
        ys.sum().backward()
    np.testing.assert_allclose(w.grad.numpy(), 1 / 6)


def test_nan_in_the_gradient_of_padded_outputs_reaches_nothing(compile):
    w, xs = leaf(4), leaf(6, 6, 4)
    ys, _ = ts.scan(lambda x, h: (x * w, h), xs, None, lengths=LENGTHS, compile=compile)
    ys.backward(np.where(PREFIXES[..., None], np.ones(4), np.nan))
    np.testing.assert_allclose(w.grad.numpy(), xs.numpy()[PREFIXES].sum(0))


@pytest.mark.parametrize(
    ("length", "options"),
    [(0, {}), (0, {"lengths": [0, 0]}), (3, {"lengths": [0, 0]}), (3, {"mask": np.zeros((3, 2))})],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_no_steps_give_the_initial_state(length, options, reverse, compile):
    state, xs = leaf(2, 3), np.full((length, 2, 3), np.nan)
    ys, final = ts.scan(sum_cell, xs, state, reverse=reverse, compile=compile, **options)
    assert_close((ys, final), (ts.zeros(xs.shape, np.float64), state))
    (ys.sum() + final.sum()).backward()
    assert state.grad.tolist() == [[1] * 3] * 2


def test_a_loss_on_no_steps_can_be_differentiated(compile):
    layer = nn.Recurrent(nn.GRUCell(3, 4))
    ys, _ = layer(np.ones((2, 2, 3)), lengths=[0, 0], compile=compile)
    ys.sum().backward()
    assert all(p.grad is None or not p.grad.numpy().any() for p in layer.parameters())


@pytest.mark.parametrize("options", [{}, {"lengths": []}, {"resets": np.zeros((4, 0), bool)}])
def test_an_empty_batch(options, compile):
    U = leaf(3, 3)
    xs, state = leaf(4, 0, 3), leaf(0, 3)
    ys, final = ts.scan(lambda x, h: (x + h @ U,) * 2, xs, state, compile=compile, **options)
    assert (ys.shape, final.shape) == ((4, 0, 3), (0, 3))
    assert not ts.grad(ys.sum() + final.sum(), U).numpy().any()


@pytest.mark.parametrize("mask", [None, HOLES])
@pytest.mark.parametrize("own_reset_state", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_resets(reverse, own_reset_state, mask, compile):
    U, xs, state = leaf(4, 4), leaf(6, 6, 4), leaf(6, 4)
    given = leaf(4) if own_reset_state else None
    fresh = ts.broadcast_to(given, (6, 4)) if own_reset_state else state
    resets = normal(6, 6, seed=2) > 0.5

    def step(x, h):
        return (ts.tanh(x + h @ U),) * 2

    options = {"resets": resets, "reset_state": given, "mask": mask, "reverse": reverse}
    real = np.ones((6, 6), bool) if mask is None else mask
    runs = (
        lambda: ts.scan(step, xs, state, compile=compile, **options),
        lambda: row_by_row(step, xs, state, real, reverse, resets, fresh),
    )
    wrt = [U, xs, state, given]
    assert_close(*[with_gradients(run, wrt) for run in runs])


def test_a_layer_resets_to_the_initial_state_and_not_the_carried_one(compile):
    layer, xs = nn.Recurrent(nn.GRUCell(3, 4)), normal(2, 1, 3)
    ys, _ = layer(xs, np.ones((1, 4)), resets=[[False], [True]], compile=compile)
    assert_close(ys[1], layer(xs[1:], compile=compile)[0][0], 1e-6)


def test_outputs_that_ignore_the_row_are_still_zero_at_padding():
    bias = leaf(6, 2)

    def step(x, state):
        return (bias, x > 0, ts.ones(6)), (state[0] + 1, bias * 2)

    state = np.zeros(6, int), leaf(6, 2, seed=1)
    assert_compiles_alike(step, normal(6, 6), state, [bias, state[1]], lengths=LENGTHS)
    ys, (count, _) = ts.scan(step, normal(6, 6), state, lengths=LENGTHS, compile=True)
    assert count.tolist() == LENGTHS
    np.testing.assert_array_equal(ys[2].numpy(), PREFIXES)


def test_lengths_without_input(compile):
    ys, _ = ts.scan(lambda _, n: (n + 1,) * 2, None, ts.zeros(2), 3, [1, 3], compile=compile)
    assert ys.T.tolist() == [[1, 0, 0], [1, 2, 3]]


def test_changing_the_options_arrays_after_the_call_changes_nothing(compile):
    xs, mask, resets = leaf(3, 2), np.ones((3, 2), bool), np.zeros((3, 2), bool)
    ys, _ = ts.scan(sum_cell, xs, np.zeros(2), mask=mask, resets=resets, compile=compile)
    mask[:], resets[:] = False, True
    assert ts.grad(ys.sum(), xs, create_graph=True).T.tolist() == [[3, 2, 1]] * 2


XS, H = np.zeros((3, 2, 4)), np.zeros((2, 4))


@pytest.mark.parametrize(
    ("step", "state", "options", "message"),
    [
        (sum_cell, H, {"lengths": [1, 4]}, "from 0 to 3"),
        (sum_cell, H, {"lengths": [-1, 2]}, "from 0 to 3"),
        (sum_cell, H, {"lengths": [1.0, 2.0]}, "2 integers"),
        (sum_cell, H, {"lengths": [1, 2, 3]}, "2 integers"),
        (sum_cell, H, {"mask": np.ones((2, 3))}, r"\(3, 2\), but got \(2, 3\)"),
        (sum_cell, H, {"mask": np.full((3, 2), 0.5)}, "booleans"),
        (sum_cell, H, {"resets": np.ones(3)}, "resets="),
        (sum_cell, H, {"mask": np.ones((3, 2)), "lengths": [1, 1]}, "both"),
        (sum_cell, H, {"resets": np.ones((3, 2)), "reset_state": (H, H)}, "like the state"),
        (sum_cell, H, {"resets": np.ones((3, 2)), "reset_state": H.T}, "like the state"),
        (lambda x, s: (x, s), (H, 0.0), {"lengths": [1, 2]}, "batch axis"),
        (lambda x, h: (x.sum(), h), H, {"lengths": [1, 2]}, "batch axis"),
        (lambda x, h: (x.sum(), h), H, {"lengths": [3, 3]}, "batch axis"),
        (lambda x, h: (x.sum(), h), H, {"lengths": [0, 0]}, "batch axis"),
    ],
)
def test_mistakes(step, state, options, message, compile):
    with pytest.raises(ValueError, match=message):
        ts.scan(step, XS, state, compile=compile, **options)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("resets", [None, normal(6, 6, seed=2) > 0.5])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mask", [PREFIXES, HOLES])
def test_a_padded_row_suits_what_the_step_closes_over(mask, reverse, resets, merged, compile):
    """Each row has its own sign and its own range of ids, so no other row's values would do."""
    mask = mask | (np.arange(6)[:, None] == 4) & ~mask.any(0)
    sign, offset = np.array([[1.0], [-1]] * 3), 10 * np.arange(6)
    w, table = leaf(3), leaf(4, 3)
    state = ts.tensor(sign * (1 + abs(normal(6, 3))), requires_grad=True)
    xs = np.where(mask[..., None], sign * (1 + abs(normal(6, 6, 3))), np.nan)
    xs, ids = ts.tensor(xs, requires_grad=True), np.where(mask, offset + np.arange(6) % 4, -99)

    def step(inputs, h, sign=sign, offset=offset):
        x, ids = inputs
        h = h.reshape(-1).reshape(-1, 3) if merged else h
        h = ts.sqrt(sign * x * w**2) + ts.sqrt(sign * h * w**2) + table[ids - offset] ** 2
        return sign * h, sign * h

    def all_in_the_input(x, h):
        return step((x[:, :3], x[:, 3].astype(int)), h, x[:, 4:5], x[:, 5].astype(int))

    columns = np.stack(np.broadcast_arrays(ids, sign[:, 0], offset), -1)
    options = {"mask": mask, "reverse": reverse, "resets": resets}
    runs = (
        lambda: ts.scan(step, (xs, ids), state, compile=compile, **options),
        lambda: row_by_row(
            all_in_the_input, ts.concatenate([xs, columns], -1), state, fresh=state, **options
        ),
    )
    assert_close(*[with_gradients(run, [w, table, state, xs]) for run in runs])


@pytest.mark.parametrize("reverse", [False, True])
def test_a_padded_row_does_not_step_from_its_final_state(reverse, compile):
    """Each row ends with its pointer just past its memory."""
    memory, lengths = leaf(2, 3), np.array([3, 1])

    def step(_, at):
        return ts.take_along_axis(memory, (at + 3 - lengths)[:, None], 1)[:, 0], at + 1

    ys, at = ts.scan(step, None, np.zeros(2, int), 3, lengths, reverse=reverse, compile=compile)
    assert at.tolist() == [3, 1]
    assert ts.grad(ys.sum(), memory).tolist() == [[1, 1, 1], [0, 0, 1]]


def test_a_step_that_mixes_rows_sees_a_padded_rows_nearest_earlier_step(compile):
    def step(x, h):
        return ts.broadcast_to(ts.stack([x, h]), (3, 2, 3)), h + x

    xs = np.array([[1, -1, -1], [2, 20, -1], [3, 30, -1], [4, -1, -1]])
    ys, _ = ts.scan(step, xs, np.array([100, 200, 300]), mask=xs > 0, compile=compile)
    assert ys[:, 0, 0].T.tolist() == [[1, 2, 3, 4], [20, 20, 30, 30], [1] * 4]
    assert ys[:, 0, 1].T.tolist() == [[100, 101, 103, 106], [200, 200, 220, 220], [100] * 4]


def test_second_derivatives_do_not_read_what_an_empty_row_closes_over():
    w, table, ids = leaf(3), ts.ones((4, 3)), np.array([1, 99])
    memory = ts.tensor([[1.0, np.nan], [2, np.nan], [3, np.nan]], np.float64, requires_grad=True)

    def step(x, h):
        return h + ((w * table[x + ids]).T ** 2 * memory).T, h

    ys, _ = ts.scan(step, np.zeros((1, 2), int), np.zeros((2, 3)), lengths=[1, 0], compile=True)
    first = ts.grad(ys.sum(), w, create_graph=True)
    of_w, of_memory = ts.grad(first.sum(), [w, memory])
    assert of_w.tolist() == [2, 4, 6]
    np.testing.assert_allclose(of_memory.numpy().T, [2 * w.numpy(), np.zeros(3)])


def rooted(w, signs):
    """A step with an infinite derivative at a state of zero, and a share for each row."""

    def step(x, h):
        h = w * ts.sqrt(signs * x) + w * ts.sqrt(h)
        return h, h

    return step


@pytest.mark.parametrize("lengths", [[3, 1, 2], [1, 0, 3], [0, 1, 1]])
def test_a_short_row_is_not_differentiated_at_its_initial_state(lengths):
    w, signs = ts.tensor([0.5, 2], requires_grad=True), np.array([[1.0], [-1], [1]])
    xs, state = signs * (1 + abs(normal(3, 3, 2))), np.zeros((3, 2))

    def loss(rows=slice(None), length=3, **options):
        ys, _ = ts.scan(rooted(w, signs[rows]), xs[:length, rows], state[rows], **options)
        return (ys**2).sum()

    def second(total):
        return ts.grad(ts.grad(total, w, create_graph=True).sum(), w).numpy()

    alone = sum(loss([row], length, compile=False) for row, length in enumerate(lengths) if length)
    np.testing.assert_allclose(second(loss(lengths=lengths, compile=True)), second(alone))

    with ts.detect_anomaly():
        found = ts.grad(loss(lengths=lengths), w)
    np.testing.assert_allclose(found.numpy(), ts.grad(alone, w).numpy())


class Dividing(ts.Function):
    def forward(self, x):
        return x

    def backward(self, grad, out, x):
        return grad * grad / grad


class Shifted(Dividing):
    def backward(self, grad, out, x):
        return grad + 3


def merging(h):
    return h.reshape(-1).reshape(h.shape)


# Each has a NaN or an infinity somewhere that no real result depends on.
CORNERS = {
    "root_of_the_initial_state": lambda x, h, w, own: (w * ts.sqrt(h) + x * w,) * 2,
    "root_in_the_final_state": lambda x, h, w, own: (h * w, ts.sqrt(x * w * w - w * w)),
    "nan_in_an_empty_row": lambda x, h, w, own: (h + ts.log(own * w) * x,) * 2,
    "nan_through_a_product": lambda x, h, w, own: (h + (own * x) @ ts.outer(w, w),) * 2,
    "nan_in_a_slice": lambda x, h, w, own: (h + (own * x * w)[:, :1],) * 2,
    "nan_in_hoisted_work": lambda x, h, w, own: (h + x * ts.sqrt(own * w),) * 2,
    "rule_that_divides": lambda x, h, w, own: (Dividing()(h + x * w),) * 2,
    "rule_that_adds": lambda x, h, w, own: (Shifted()(h + x * w),) * 2,
}


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CORNERS)
def test_first_and_second_derivatives_are_those_of_each_row_alone(name, reverse, merged, compile):
    lengths, w = np.array([3, 0, 1, 2]), ts.tensor([0.5, 2], requires_grad=True)
    own = np.where(lengths[:, None] > 0, 1 + abs(normal(4, 2)), np.nan)
    xs = np.where(np.arange(3)[:, None, None] < lengths[:, None], 2 + abs(normal(3, 4, 2)), np.nan)
    xs[np.zeros(4, int) if reverse else lengths - 1, np.arange(4)] = 1

    def loss(rows, length, **options):
        def step(x, h):
            y, h = CORNERS[name](x, h, w, own[rows])
            return (merging(y), merging(h)) if merged else (y, h)

        start = np.zeros((4, 2))[rows]
        return (ts.scan(step, xs[:length, rows], start, reverse=reverse, **options)[0] ** 2).sum()

    def derivatives(total):
        first = ts.grad(total, w, create_graph=True)
        return ts.grad(total, w), first, ts.grad(first.sum(), w)

    alone = sum(loss([row], length, compile=False) for row, length in enumerate(lengths) if length)
    assert_close(
        derivatives(loss(slice(None), 3, lengths=lengths, compile=compile)), derivatives(alone)
    )


def test_an_empty_rows_share_of_an_index_is_not_checked(compile):
    table, offsets = leaf(4, 3), np.array([1, 99, 0])

    def run(lengths):
        def step(x, h):
            return table[x + offsets], h

        return ts.scan(step, np.ones((2, 3), int), None, lengths=lengths, compile=compile)[0]

    assert_close(run([2, 0, 1])[0], ts.stack([table[2], 0 * table[0], table[1]]))
    with pytest.raises(IndexError, match="100"):
        run([2, 1, 0])


def test_padding_is_no_anomaly():
    w, own = leaf(2), np.array([[1.0], [np.nan], [2]])
    with ts.detect_anomaly():
        step = lambda x, h: (Dividing()(x * w * own), h)  # noqa: E731
        ts.scan(step, np.ones((2, 3, 2)), None, lengths=[2, 0, 1])[0].sum().backward()
    assert w.grad.tolist() == [4, 4]


class Centred(ts.Function):
    def forward(self, x):
        return x - x.mean(0)

    def backward(self, grad, out, x):
        return grad - grad.mean(0)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mask", [PREFIXES, HOLES])
@pytest.mark.parametrize("normalise", [lambda z: (z - z.mean(0)) / (z.std(0) + 0.1), Centred()])
def test_batch_statistics_give_the_derivative_of_the_loss(normalise, mask, reverse, compile):
    def outputs(xs, state, U):
        def step(x, h):
            return (ts.tanh(normalise(x + h @ U)),) * 2

        return ts.scan(step, xs, state, mask=mask, reverse=reverse, compile=compile)

    inputs = [leaf(6, 6, 2), leaf(6, 2), leaf(2, 2)]
    gradients = ts.grad(loss_of(outputs(*inputs)), inputs)
    for n, gradient in enumerate(gradients):
        nudge = 1e-6 * normal(*gradient.shape, seed=3)
        up, down = (
            loss_of(outputs(*inputs[:n], inputs[n] + by, *inputs[n + 1 :]))
            for by in (nudge, -nudge)
        )
        np.testing.assert_allclose((gradient * nudge).sum().item(), (up - down).item() / 2, 1e-6)


def test_a_masked_array_of_lengths_is_refused():
    with pytest.raises(TypeError, match="masked"):
        ts.scan(sum_cell, XS, H, lengths=np.ma.array([1, 2], mask=[0, 1]))


@pytest.mark.parametrize("width", [3, 1 << 14, 1 << 17])
@pytest.mark.parametrize("power", [1, 2])
def test_the_plain_loop_pads_a_state_of_any_size(width, power):
    h0 = ts.ones((2, width), requires_grad=True)
    ys, h = ts.scan(lambda _, h: (h, 2 * h), None, h0, steps=3, lengths=[3, 1], compile=False)
    loss = ys.sum() + h.sum() if power == 1 else (ys**2).sum() + (h**2).sum()
    loss.backward()
    expected = [[15], [3]] if power == 1 else [[170], [10]]
    np.testing.assert_array_equal(h0.grad, np.broadcast_to(expected, h0.shape))
