"""What `scan` takes and gives, eager and compiled."""

import collections
import gc
import weakref

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.scan.helpers import (
    assert_close,
    assert_compiles_alike,
    leaf,
    loss_of,
    normal,
    python_loop,
    sum_cell,
    threads,
    with_gradients,
)
from tinygrad_seq import nn

State = collections.namedtuple("State", "h count")


def elman(U):
    return lambda x, h: (ts.tanh(x + h @ U),) * 2


@pytest.mark.parametrize("reverse", [False, True])
def test_nested_values_of_any_rank_and_dtype(reverse, compile):
    w, h, x = leaf(), leaf(2, 3, 1, 2), leaf(5, 2)
    xs = {"x": x, "flags": (ts.tensor(normal(5) > 0), None), "n": ts.arange(5, dtype=np.int32)}

    def step(x, state):
        h = ts.where(x["flags"][0], state.h * w, ts.sin(state.h + x["x"]))
        count = state.count + x["n"]
        return [h.sum(), None, {"even": count % 2 == 0, "h": h}], State(h, count)

    state = State(h, ts.tensor(0))
    runs = (
        lambda: ts.scan(step, xs, state, reverse=reverse, compile=compile),
        lambda: python_loop(step, xs, state, reverse),
    )
    assert_close(*[with_gradients(run, [w, h, x]) for run in runs])


def test_steps_without_input(compile):
    def step(x, pair):
        assert x is None
        return pair[0], (pair[1], pair[0] + pair[1])

    ys, final = ts.scan(step, None, (0, 1), steps=8, compile=compile)
    assert ys.tolist() == [0, 1, 1, 2, 3, 5, 8, 13]
    assert final[0].item() == 21
    assert ts.scan(step, None, (0, 1), steps=0, compile=compile)[0].shape == (0,)


def test_steps_that_do_next_to_nothing(compile):
    xs, h, w = leaf(3, 2), leaf(2), leaf(2, seed=1)
    for step in (
        lambda x, h: (x, h),
        lambda x, h: (h, x),
        lambda x, h: (w, w),
        lambda x, h: ((x, x, h), ts.ones_like(h)),
    ):
        runs = lambda: ts.scan(step, xs, h, compile=compile), lambda: python_loop(step, xs, h)  # noqa: B023
        assert_close(*[with_gradients(run, [xs, h, w]) for run in runs])
    assert ts.scan(lambda x, h: (None, None), xs, None, compile=compile) == (None, None)
    assert (
        ts.scan(lambda x, h: (1.5, None), None, None, 2, compile=compile)[0].tolist() == [1.5] * 2
    )


def test_adding_to_the_state_in_place_leaves_a_parameter_alone(compile):
    def step(x, h):
        h += x
        return h, h

    start = nn.Parameter(np.zeros(2))
    with ts.no_grad():
        assert ts.scan(step, np.ones((3, 2)), start, compile=compile)[1].tolist() == [3, 3]
    assert start.tolist() == [0, 0]


@pytest.mark.parametrize("state", [np.zeros((2, 3)), np.zeros((2, 3), int), ts.zeros((2, 3))])
@pytest.mark.parametrize("options", [{}, {"lengths": [4, 2]}, {"resets": np.eye(4, 2)}])
def test_float64_arrays_do_not_widen_float32_weights(state, options, compile):
    U, xs = leaf(3, 3, dtype=np.float32), normal(4, 2, 3)
    found, expected = (
        with_gradients(lambda a=arguments: ts.scan(elman(U), *a, compile=compile, **options), U)
        for arguments in ((xs, state), (ts.tensor(xs, np.float32), ts.zeros((2, 3))))
    )
    assert found[0][0].dtype == found[0][1].dtype == found[1].dtype == np.float32
    assert_close(found, expected, 1e-5)


def test_float64_arrays_alone_keep_their_precision(compile):
    ys, final = ts.scan(sum_cell, np.full(3, 1e-12), 1.0, compile=compile)
    assert ys.dtype == final.dtype == np.float64
    assert final.item() == 1.0 + 1e-12 + 1e-12 + 1e-12


@pytest.mark.parametrize("start", [bool, np.int32, np.int64, np.float32])
def test_the_state_takes_the_dtype_that_the_step_gives_it(start):
    xs, state = leaf(4, 2), (ts.ones(2, start),) * 3

    def step(x, state):  # the promotion takes three steps to reach the last part
        return state[2] * x, (state[0] + x, state[0], state[1])

    assert_compiles_alike(step, xs, state, xs)


def test_a_gradient_has_the_dtype_of_the_promoted_state(compile):
    state = ts.ones(2).requires_grad_()
    ts.scan(sum_cell, leaf(3, 2), state, compile=compile)[0].sum().backward()
    assert_close(state.grad, ts.full(2, 3.0))


def test_a_step_that_narrows_its_state_runs_as_the_loop():
    with pytest.warns(ts.NotCompiledWarning, match="narrows"):
        ys, _ = ts.scan(lambda x, h: (h * 2, h.astype(int)), None, ts.tensor(1.5), steps=2)
    assert ys.tolist() == [3, 2]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "every_other": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "byte_swapped": lambda a: a.astype(">f8"),
    "transposed_tensor": lambda a: ts.tensor(a.T).T,
    "flipped_tensor": lambda a: ts.flip(ts.tensor(np.flip(a))),
    "flipped_in_time": lambda a: ts.flip(ts.tensor(a[::-1]), 0),
    "sliced_tensor": lambda a: ts.tensor(np.repeat(a, 2, 0))[::2],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_strides(name, compile):
    def run(layout):
        U = leaf(3, 3)
        step = elman(U * layout(normal(3, 3)))
        ys, h = ts.scan(step, layout(normal(5, 4, 3)), layout(normal(4, 3)), compile=compile)
        return ys, h, ts.grad(ys, U, layout(normal(5, 4, 3, seed=1)))

    assert_close(run(LAYOUTS[name]), run(np.array))


@pytest.mark.parametrize("shape", [(), (3,), (4, 1), (5, 1, 1), (5, 1, 3)])
def test_broadcast_inputs_and_gradients(shape):
    U, x, state = leaf(3, 3), leaf(*shape), leaf(3)
    xs = ts.broadcast_to(x, (5, 4, 3))

    def run(compile):
        ys, _ = ts.scan(elman(U), xs, ts.broadcast_to(state, (4, 3)), compile=compile)
        return ys, ts.grad(ys, [U, x, state], xs.detach())

    assert_close(run(True), run(False))


def test_weights_computed_before_the_loop(compile):
    U, xs = leaf(3, 3), leaf(5, 2, 3)

    def weights():
        return U * np.tri(3) / ts.sqrt((U * U).sum())

    assert ts.gradcheck(lambda: ts.scan(elman(weights()), xs, xs[0], compile=compile)).passed


def test_calls_do_not_share_buffers(compile):
    U, state = leaf(32, 32, scale=0.1), np.zeros((16, 32))
    inputs = [normal(40, 16, 32, seed=seed) for seed in range(3)]
    expected = [with_gradients(lambda x=xs: python_loop(elman(U), x, state), U) for xs in inputs]
    results = [ts.scan(elman(U), xs, state, compile=compile) for xs in inputs]
    assert_close([(each, ts.grad(loss_of(each), U)) for each in results], expected)
    last = results[0][0][-30:].detach()
    del results
    for xs in inputs[1:]:
        loss_of(ts.scan(elman(U), xs, state, compile=compile)).backward()
    assert_close(last, expected[0][0][0][-30:])


def test_inputs_overwritten_before_backward(compile):
    w, xs, state, scale = leaf(2), np.ones((3, 2)), np.ones(2), np.ones(2)
    ys, _ = ts.scan(lambda x, h: (w * (x * h * scale), h), xs, state, compile=compile)
    xs[:] = state[:] = scale[:] = 7
    w.assign(np.zeros(2))
    ys.sum().backward()
    assert w.grad.tolist() == [3, 3]


def test_backward_releases_unless_the_graph_is_retained(compile):
    U = leaf(30, 30)
    loss = ts.scan(elman(U), normal(3, 20, 30), np.ones((20, 30)), compile=compile)[0].sum()
    loss.backward(retain_graph=True)
    once = U.grad
    loss.backward()
    assert_close(U.grad, 2 * once)
    with pytest.raises(RuntimeError, match="retain_graph"):
        loss.backward()


def test_the_graph_dies_with_its_output(compile):
    gc.disable()
    try:
        xs = leaf(3, 2, 3, seed=11) * 2
        ys = ts.scan(elman(leaf(3, 3)), xs, np.ones((2, 3)), compile=compile)[0]
        array = weakref.ref(xs.array)
        del xs, ys
        assert array() is None
    finally:
        gc.enable()


def test_no_grad_around_and_inside_the_step(compile):
    U, xs = leaf(3, 3), leaf(4, 2, 3)

    def step(x, h):
        with ts.no_grad():
            gate = ts.sigmoid(h @ U)
        return (gate * ts.tanh(x + h.detach() @ U + h),) * 2

    runs = lambda: ts.scan(step, xs, xs[0], compile=compile), lambda: python_loop(step, xs, xs[0])
    assert_close(*[with_gradients(run, [U, xs]) for run in runs])
    with ts.no_grad():
        assert not any(each.requires_grad for each in runs[0]())


def test_subnormals_survive_a_call(compile):
    U = leaf(3, 3, dtype=np.float32)
    ts.scan(elman(U), ts.ones((3, 2, 3)), ts.ones((2, 3)), compile=compile)[0].sum().backward()
    assert (np.full(16, 2e-38, np.float32) / np.float32(8)).view(np.int32).all()


@pytest.mark.parametrize("index", [5, -6, 2**40])
def test_an_index_out_of_range(index, compile):
    table = leaf(5, 3)
    with pytest.raises(IndexError):
        ts.scan(lambda x, h: (table[x], h), np.array([[0, 1], [index, 1]]), None, compile=compile)


@pytest.mark.parametrize("length", [1, 2, 3, 10, 17, 100])
@pytest.mark.parametrize("ragged", [False, True])
def test_checkpoints_change_no_gradient(length, ragged, compile):
    U, xs, state = leaf(3, 3), leaf(length, 3, 3), leaf(3, 3, seed=1)
    options = {"lengths": [length // 2, length, 0], "reverse": True} if ragged else {}

    def step(x, h):
        return elman(U)(x * ts.random.uniform(x.shape), h)

    def run(checkpoint):
        return ts.scan(step, xs, state, checkpoint=checkpoint, compile=compile, **options)

    assert_close(*[with_gradients(lambda c=c: run(c), [U, xs, state]) for c in (True, False)])


def noise(x, h):
    y = ts.random.normal(h.shape) * ts.random.uniform(()) + ts.random.uniform(h.shape[1:])
    return y * h, ts.tanh(h + y * ts.random.bernoulli(0.5, (len(h), 1)))


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("options", [{}, {"lengths": np.arange(70) % 19, "reverse": True}])
def test_random_numbers_are_the_same_compiled_on_any_number_of_threads(count, options):
    state, after = leaf(70, 33), []

    def run(compile):
        results = ts.scan(noise, None, state, steps=20, compile=compile, **options)
        after.append(ts.random.get_state())
        return results

    with threads(count):
        assert_close(*[with_gradients(lambda c=c: run(c), state) for c in (True, False)], 1e-5)
    assert after[0] == after[1]


def test_dropout_is_fresh_at_each_step_and_call_and_the_same_in_backward(compile):
    dropout, masks = nn.Dropout(0.5), set()
    for _ in range(5):
        xs = ts.ones((4, 2, 50)).requires_grad_()
        ys, _ = ts.scan(lambda x, _: (dropout(x), None), xs, None, compile=compile)
        ts.random.uniform(3)
        for create_graph in False, True:
            assert_close(ts.grad(ys.sum(), xs, create_graph=create_graph), ys)
        masks |= {row.tobytes() for row in ys.numpy().reshape(8, 50)}
    assert len(masks) == 40


def test_third_derivatives(compile):
    a = ts.tensor(1.5, requires_grad=True)
    derivative = ts.scan(lambda _, h: (None, h * a), None, ts.tensor(1.0), 5, compile=compile)[1]
    for expected in 5 * 1.5**4, 20 * 1.5**3, 60 * 1.5**2:
        derivative = ts.grad(derivative, a, create_graph=True)
        assert derivative.item() == pytest.approx(expected)


def test_second_order_gradcheck(compile):
    layer = nn.Recurrent(nn.GRUCell(2, 3))
    assert ts.gradcheck(layer, normal(3, 2, 2), order=2, lengths=[3, 1], compile=compile).passed


def test_jacobian(compile):
    A = normal(3, 3)

    def final(h):
        return ts.scan(lambda _, h: (None, h @ A), None, h, steps=4, compile=compile)[1]

    power = np.linalg.matrix_power(A, 4).T
    np.testing.assert_allclose(ts.jacobian(final, leaf(3)).numpy(), power)
    np.testing.assert_allclose(ts.jacobian(final, leaf(2, 3), batched=True).numpy(), [power] * 2)


@pytest.mark.parametrize("checkpoint", [False, True])
def test_derivatives_are_those_of_the_cell_as_it_was(checkpoint, compile):
    def curvature(change):
        ts.seed(0)
        cell, xs = nn.RNNCell(3, 4), leaf(9, 2, 3, dtype=np.float32)
        wrt = [xs, *cell.parameters()]
        loss = loss_of(nn.Recurrent(cell)(xs, checkpoint=checkpoint, compile=compile))
        if change:
            cell.activation, cell.forward = ts.relu, None
            cell.U.assign(np.ones((4, 4)))
        first = ts.grad(loss, wrt, create_graph=True)
        return ts.grad(loss, wrt), first, ts.grad(loss_of(first), wrt)

    assert_close(curvature(True), curvature(False), 0)


def test_scans_within_a_scan_with_their_own_options():
    U, xs = leaf(3, 3), leaf(4, 5, 2, 3)

    def sentence(words, h):
        inner = ts.scan(
            lambda x, h: elman(U)(x + ts.random.normal(x.shape), h), words, h, lengths=[5, 2]
        )
        return inner[0].sum(0), inner[1]

    assert_compiles_alike(sentence, xs, np.zeros((2, 3)), [U, xs], 1e-6)


def test_an_inner_scan_of_no_steps_draws_nothing():
    def step(x, h):
        h = ts.scan(noise, None, h, steps=0)[1]
        return noise(x, h)

    state = leaf(2, 3)
    assert_compiles_alike(step, None, state, state, 1e-5, steps=3)


def test_an_inner_scan_whose_lengths_are_an_input():
    xs, lengths = leaf(4, 5, 2), np.array([[5, 1], [0, 2], [0, 0], [3, 3]])

    def run(compile):
        def sentence(x, h):
            return ts.scan(sum_cell, x[0], h, lengths=x[1], compile=False)

        return ts.scan(sentence, (xs, lengths), np.zeros(2), compile=compile)

    with pytest.warns(ts.NotCompiledWarning):
        assert_close(run(None), run(False))


XS, H = ts.zeros((3, 2, 4)), ts.zeros((2, 4))


@pytest.mark.parametrize("compile", [None, False, True])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((XS, sum_cell, H), TypeError, "a function step"),
        ((lambda x, h: h, XS, H), TypeError, "return h, h"),
        ((lambda x, h: (h, h, h), XS, H), TypeError, "two values"),
        ((lambda x, h: (h, (h, h)), XS, H), ValueError, "structure and shape"),
        ((lambda x, h: (h, None), XS, H), ValueError, "structure and shape"),
        ((lambda x, h: (h, ts.concatenate([h, x])), XS, H), ValueError, r"got tensor\(4, 4\)"),
        ((sum_cell, XS, 0.0), ValueError, "full shape"),
        ((sum_cell, XS, ts.zeros((2, 5))), ValueError, r"\(2, 5\) and \(2, 4\)"),
        ((lambda x, h: (x @ H, h), XS, H), ValueError, "matmul expected 2 features"),
        ((lambda x, h: (x.reshape(3), h), XS, H), ValueError, "reshape"),
        ((lambda x, h: (x[:, 4], h), XS, H), IndexError, "4"),
        ((lambda x, h: ("text", h), XS, H), TypeError, "str"),
        ((lambda x, h: 1 / 0, XS, H), ZeroDivisionError, "division"),
        ((sum_cell, (XS, XS[1:]), H), ValueError, "all of one length"),
        ((sum_cell, 1.0, H), ValueError, "time as its first axis"),
        ((sum_cell, None, H), ValueError, "neither"),
        ((sum_cell, XS, H, 4), ValueError, "steps=4"),
        ((sum_cell, None, H, -1), ValueError, "0 or more"),
        ((sum_cell, None, H, 2.5), TypeError, "steps"),
    ],
)
def test_a_mistake_gives_the_same_error_either_way_and_no_warning(
    arguments, error, message, compile
):
    with pytest.raises(error, match=message):
        ts.scan(*arguments, compile=compile)


@pytest.mark.parametrize("lengths", [None, [4, 2]])
@pytest.mark.parametrize("output", ["state", "product"])
def test_a_numpy_input_that_becomes_the_state_stays_an_array(output, lengths):
    U, xs = leaf(3, 3, dtype=np.float32), normal(4, 2, 3)

    def step(x, h):
        return (h if output == "state" else ts.tanh(h @ U)), x

    found, expected = (
        ts.scan(step, xs, ts.ones((2, 3)), lengths=lengths, compile=each) for each in (True, False)
    )
    assert found[0].dtype == np.float32
    assert_close(found, expected, 1e-6)


@pytest.mark.parametrize("at", [-88, 88])
@pytest.mark.parametrize("inner", [ts.sigmoid, ts.exp])
@pytest.mark.parametrize("where", ["in the step", "in the next step", "after the scan"])
def test_the_logarithm_of_a_number_at_the_edge_of_float32(where, inner, at):
    xs = ts.tensor(np.full((2, 1), at), np.float32, requires_grad=True)
    step = {
        "in the step": lambda x, h: (ts.log(inner(x)), h),
        "in the next step": lambda x, h: (ts.log(h), inner(x)),
        "after the scan": lambda x, h: (inner(x), h),
    }[where]

    def gradient(compile):
        ys, _ = ts.scan(step, xs, ts.ones(1), compile=compile)
        return ts.grad((ts.log(ys) if where == "after the scan" else ys).sum(), xs)

    assert gradient(False)[0].item() == pytest.approx(int(inner is ts.exp or at < 0), abs=1e-5)
    assert_close(gradient(True), gradient(False), 1e-5)


def test_a_gradient_that_has_vanished_does_not_stay_subnormal():
    h = ts.ones(1, requires_grad=True)
    _, final = ts.scan(lambda _, h: (None, 0.9 * h), None, h, 2000, compile=True)
    assert ts.grad(final.sum(), h).item() == 0


@pytest.mark.parametrize("step", [lambda x, h: (h, h * x), lambda x, h: (ts.tanh(x * x), h)])
def test_numpys_errstate_raises_for_an_overflow(step, compile):
    xs = np.full(4, 1e30, np.float32)
    with np.errstate(all="ignore"):
        ts.scan(step, xs, ts.ones(()), compile=compile)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match="overflow"):
        ts.scan(step, xs, ts.ones(()), compile=compile)


def test_numpys_errstate_raises_in_the_backward_pass(compile):
    xs = ts.tensor([1.0, 0.0], requires_grad=True)
    ys, _ = ts.scan(lambda x, h: (ts.sqrt(x), h), xs, None, compile=compile)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match="divide"):
        ys.sum().backward()
