import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import cells, nn

RANDOM = np.random.default_rng(0)


@np.errstate(over="ignore", invalid="ignore")
def test_rounding_is_numpy_s_at_and_between_all_float16_values():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.roll(halves, 1)) / 2
    beyond = np.resize(np.float32([65519.99, 65520, 1e5, -3e38, 1e-40]), halves.shape)
    xs = np.stack([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), beyond])
    ys, _ = ts.scan(lambda x, _: (x.astype(np.float16) * 1, None), xs, None, compile=True)
    np.testing.assert_array_equal(ys.numpy(), xs.astype(np.float16), strict=True)


def test_arithmetic_and_draws_give_the_loop_s_bits():
    xs = ts.tensor(RANDOM.normal(size=(20, 7, 17)), np.float16)

    def step(x, h):
        h = h * 0.9 + x / (1 + ts.random.uniform(x.shape, dtype=np.float16))
        return (h, h.astype(np.float32) * 3, h > 0), h

    results = []
    for compile in (False, True):
        ts.seed(0)
        state = ts.zeros((7, 17), np.float16)
        ys, h = ts.scan(step, xs, state, lengths=range(0, 21, 3), compile=compile)
        results.append([each.numpy() for each in (*ys, h)])
    for plain, compiled in zip(*results):
        np.testing.assert_array_equal(compiled, plain, strict=True)


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("cell", [nn.LSTMCell, cells.LayerNormLSTMCell, cells.LIFCell])
def test_a_float16_layer_has_the_loop_s_gradients(cell, checkpoint):
    layer = nn.Recurrent(cell(5, 9)).astype(np.float16)
    xs = ts.tensor(np.random.default_rng(1).normal(size=(6, 3, 5)), np.float16, requires_grad=True)
    results = []
    for compile in (False, True):
        ys, _ = layer(xs, compile=compile, checkpoint=checkpoint)
        results.append([ys, *ts.grad((ys**2).sum(), [xs, *layer.parameters()])])
    for plain, compiled in zip(*results):
        assert compiled.dtype == np.float16
        rounding = 10 * np.finfo(np.float16).eps * abs(plain.numpy()).max()
        np.testing.assert_allclose(compiled.numpy(), plain.numpy(), rtol=0, atol=rounding)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("cell", [nn.GRUCell, nn.LSTMCell])
@pytest.mark.filterwarnings("error")
def test_a_float16_stream_compiles_and_gives_the_scan_s_bits(cell, batch):
    layer = nn.Recurrent(cell(2, 3)).astype(np.float16)
    xs = np.random.default_rng(2).normal(size=(5, batch, 2)).astype(np.float16)
    ys, final = layer(xs, compile=True)
    stream = layer.stream(batch_size=batch)
    outputs = [stream(x) for x in xs[:2]]
    middle = stream.state
    stream(xs[0])
    stream.state = middle
    outputs += [stream(x) for x in xs[2:]]
    np.testing.assert_array_equal(np.stack(outputs), ys.numpy(), strict=True)
    ts.tree_map(
        lambda a, b: np.testing.assert_array_equal(np.asarray(a), b.numpy(), strict=True),
        stream.state,
        final,
    )
