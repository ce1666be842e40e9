"""Kinds of step that people write. Each function gives (step, initial state, parameters)."""

import numpy as np

import tinygrad_seq as ts
from tests.scan.helpers import leaf, normal

SIZE = 4  # of the input and of the state, and also the number of steps
KINDS = {}


def kind(make):
    KINDS[make.__name__] = make
    return make


def on_vectors(update, batch, *parameters):
    return lambda x, h: (update(x, h),) * 2, leaf(batch, SIZE, seed=7), parameters


@kind
def layer_norm_lstm(batch):
    W, U, gain = leaf(SIZE, 4 * SIZE), leaf(SIZE, 4 * SIZE, seed=1), leaf(4 * SIZE)

    def step(x, state):
        h, c = state
        i, f, g, o = ts.split(ts.layer_norm(x @ W) + gain * ts.layer_norm(h @ U), 4, axis=-1)
        c = ts.sigmoid(f) * c + ts.sigmoid(i) * ts.tanh(g)
        h = ts.sigmoid(o) * ts.tanh(ts.layer_norm(c))
        return h, (h, c)

    return step, (leaf(batch, SIZE, seed=2), leaf(batch, SIZE, seed=3)), (W, U, gain)


@kind
def attention(batch):
    memory, W = leaf(batch, SIZE, SIZE), leaf(2 * SIZE, SIZE)
    visible = np.arange(SIZE) < (np.arange(batch)[:, None] + 3) % (SIZE + 1)

    def update(x, h):
        weights = ts.softmax(ts.einsum("bsf,bf->bs", memory, h), mask=visible)
        read = (weights[:, :, None] * memory).sum(1)
        return ts.tanh(ts.concatenate([x, read], -1) @ W)

    return on_vectors(update, batch, memory, W)


def matrix_state(batch, read):
    W = leaf(SIZE, 3 * 2 * SIZE)

    def step(x, memory):
        q, k, v = ts.split((x @ W).reshape(-1, 2, 3 * SIZE), 3, axis=-1)
        memory = 0.9 * memory + k[..., :, None] * v[..., None, :]
        return read(q, memory), memory

    return step, leaf(batch, 2, SIZE, SIZE), (W,)


@kind
def matrix_state_read_by_matmul(batch):
    return matrix_state(batch, lambda q, memory: (q[:, :, None] @ memory)[:, :, 0])


@kind
def matrix_state_read_by_einsum(batch):
    return matrix_state(batch, lambda q, memory: ts.einsum("bhi,bhij->bhj", q, memory))


def decoder(batch, choose):
    table, U, out = leaf(6, SIZE), leaf(SIZE, SIZE), leaf(SIZE, 6, scale=2)

    def step(x, state):
        token, h = state
        h = ts.tanh(x + table[token] + h @ U)
        token = choose(h @ out)
        return {"logits": h @ out, "token": token}, (token, h)

    return step, (ts.arange(batch) % 6, leaf(batch, SIZE, seed=2)), (table, U, out)


@kind
def greedy_decoder(batch):
    return decoder(batch, lambda logits: logits.argmax(-1))


@kind
def sampling_decoder(batch):
    return decoder(batch, ts.random.categorical)


@kind
def batch_norm(batch):
    U = leaf(SIZE, SIZE)

    def update(x, h):
        a = x + h @ U
        return ts.tanh((a - a.mean(0)) / ts.sqrt(a.var(0) + 0.1) + x)

    return on_vectors(update, batch, U)


@kind
def weights_computed_inside(batch):
    U, stack, keep = leaf(SIZE, SIZE, seed=1), leaf(3, SIZE, SIZE), normal(SIZE, SIZE) > 0

    def update(x, h):
        normalised = U / ts.sqrt((U**2).sum(0))
        return ts.tanh(x @ stack[1] + h @ (normalised * keep))

    return on_vectors(update, batch, U, stack)


@kind
def weights_chosen_by_each_row(batch):
    stack = leaf(SIZE, SIZE, SIZE)
    return on_vectors(
        lambda x, h: ts.tanh(x + (h[:, None] @ stack[x.argmax(-1)])[:, 0]), batch, stack
    )


@kind
def per_row_and_per_unit_values(batch):
    rows, units, both = leaf(batch, 1), leaf(SIZE), leaf(batch, SIZE)
    return on_vectors(
        lambda x, h: ts.tanh(h * rows + x * units + both + (h.T * rows[:, 0]).T),
        *(batch, rows, units, both),
    )


@kind
def zoneout(batch):
    U = leaf(SIZE, SIZE)

    def update(x, h):
        kept = ts.random.bernoulli(0.3, h.shape)
        return kept * h + (1 - kept) * ts.tanh(x + h @ U)

    return on_vectors(update, batch, U)


@kind
def variational_dropout(batch):
    U, kept = leaf(SIZE, SIZE), ts.random.bernoulli(0.7, (batch, SIZE)) / 0.7
    return on_vectors(lambda x, h: ts.tanh(x + (h * kept) @ U), batch, U)


@kind
def inner_scan(batch):
    U = leaf(SIZE, SIZE)

    def update(x, h):
        def ponder(feature, inner):
            inner = ts.tanh(inner @ U + feature[:, None])
            return inner, inner

        return ts.scan(ponder, x.T, h, reverse=True)[0].mean(0)

    return on_vectors(update, batch, U)


class Spike(ts.Function):
    def forward(self, v):
        return (v > 0).astype(v.dtype)

    def backward(self, grad, out, v):
        return grad / (1 + 10 * abs(v)) ** 2


def spiking(W, spike):
    def step(x, v):
        v = 0.8 * v + x @ W
        fired = spike(v - 0.2)
        return fired, v * (1 - fired)

    return step
