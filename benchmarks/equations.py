"""Each cell as the peers run it, written once for PyTorch and JAX.

A cell is a function of an array library `m`, the parameters `p` under our names, the inputs `xs`
and the hidden size. It returns `(step, inputs, state)` for a scan. Whatever depends on the inputs
alone is computed before the loop, for all steps at once, which is the peers' fastest form.
"""

import math


def _zeros(m, xs, *shape):
    return m.zeros((xs.shape[1], *shape))


def _lstm_update(m, gates, c):
    i, f, c_tilde, o = m.split(gates, 4)
    return m.sigmoid(o), m.sigmoid(f) * c + m.sigmoid(i) * m.tanh(c_tilde)


def rnn(m, p, xs, n):
    def step(x, h):
        h = m.tanh(m.affine(h, p["U"], x[0]))
        return h, h

    return step, [m.affine(xs, p["W"], p["b"])], _zeros(m, xs, n)


def lstm(m, p, xs, n):
    def step(x, state):
        o, c = _lstm_update(m, m.affine(state[0], p["U"], x[0]), state[1])
        h = o * m.tanh(c)
        return h, (h, c)

    return step, [m.affine(xs, p["W"], p["b"])], (_zeros(m, xs, n),) * 2


def gru(m, p, xs, n):
    def step(x, h):
        (x_r, x_z, x_h), (h_r, h_z, h_h) = m.split(x[0], 3), m.split(h @ p["U"], 3)
        h = m.lerp(m.tanh(x_h + m.sigmoid(x_r + h_r) * h_h), h, m.sigmoid(x_z + h_z))
        return h, h

    return step, [m.affine(xs, p["W"], p["b"])], _zeros(m, xs, n)


def peephole_lstm(m, p, xs, n):
    def step(x, state):
        h, c = state
        i, f, c_tilde, o = m.split(m.affine(h, p["U"], x[0]), 4)
        c = m.sigmoid(f + p["p_f"] * c) * c + m.sigmoid(i + p["p_i"] * c) * m.tanh(c_tilde)
        h = m.sigmoid(o + p["p_o"] * c) * m.tanh(c)
        return h, (h, c)

    return step, [m.affine(xs, p["W"], p["b"])], (_zeros(m, xs, n),) * 2


def layer_norm_lstm(m, p, xs, n):
    def step(x, state):
        o, c = _lstm_update(m, x[0] + m.layer_norm(state[0] @ p["U"], p["gain_h"]), state[1])
        h = o * m.tanh(m.layer_norm(c, p["gain_c"], p["b_c"]))
        return h, (h, c)

    return step, [m.layer_norm(xs @ p["W"], p["gain_x"], p["b"])], (_zeros(m, xs, n),) * 2


def mgu(m, p, xs, n):
    def step(x, h):
        f = m.sigmoid(m.affine(h, p["U_f"], x[0]))
        h = m.lerp(h, m.tanh(m.affine(f * h, p["U_h"], x[1])), f)
        return h, h

    return step, m.split(m.affine(xs, p["W"], p["b"]), 2), _zeros(m, xs, n)


def ind_rnn(m, p, xs, n):
    u = m.clip(p["u"], -1, 1)

    def step(x, h):
        h = m.relu(x[0] + u * h)
        return h, h

    return step, [m.affine(xs, p["W"], p["b"])], _zeros(m, xs, n)


def min_gru(m, p, xs, n):
    def step(x, h):
        h = m.lerp(h, x[1], x[0])
        return h, h

    z, h_tilde = m.split(m.affine(xs, p["W"], p["b"]), 2)
    return step, [m.sigmoid(z), h_tilde], _zeros(m, xs, n)


def on_lstm(m, p, xs, n):
    def step(x, state):
        h, c = state
        i, f, c_tilde, o, master_i, master_f = m.split(m.affine(h, p["U"], x[0]), 6)
        master_i = 1 - m.cumsum(m.softmax(master_i), -1)
        master_f = m.cumsum(m.softmax(master_f), -1)
        both = master_i * master_f
        c = (m.sigmoid(f) * both + master_f - both) * c
        c = c + (m.sigmoid(i) * both + master_i - both) * m.tanh(c_tilde)
        h = m.sigmoid(o) * m.tanh(c)
        return h, (h, c)

    return step, [m.affine(xs, p["W"], p["b"])], (_zeros(m, xs, n),) * 2


def s_lstm(m, p, xs, n):
    heads, d, _ = p["U"].shape

    def step(x, state):
        h, c, total, peak = state
        i, f, z, o = m.split(x[0] + m.einsum("bhd,hde->bhe", h, p["U"]), 4)
        f = m.logsigmoid(f) + peak
        peak = m.maximum(f, i)
        i, f = m.exp(i - peak), m.exp(f - peak)
        c, total = f * c + i * m.tanh(z), f * total + i
        h = m.sigmoid(o) * c / total
        return h.reshape(-1, n), (h, c, total, peak)

    zeros = _zeros(m, xs, heads, d)
    inputs = m.affine(xs, p["W"], p["b"]).reshape(*xs.shape[:2], heads, 4 * d)
    return step, [inputs], (zeros, zeros, zeros, zeros - 1e4)


def m_lstm(m, p, xs, n):
    heads = len(p["b_gates"]) // 2
    d = n // heads

    def step(x, state):
        (q, k, v, o, i, f), (memory, total, peak) = x, state
        f = f + peak
        peak = m.maximum(f, i)
        i, f = m.exp(i - peak), m.exp(f - peak)
        k = i * k
        memory = f[..., None] * memory + k[..., None] * v[..., None, :]
        total = f * total + k
        scale = m.maximum(abs((total * q).sum(-1))[..., None], m.exp(-peak))
        h = o * (q[..., None, :] @ memory)[..., 0, :] / scale
        return h.reshape(-1, n), (memory, total, peak)

    parts = [*m.split(m.affine(xs, p["W"], p["b"]), 4)]
    parts += m.split(m.affine(xs, p["W_gates"], p["b_gates"]), 2)
    q, k, v, o, i, f = (part.reshape(*xs.shape[:2], heads, -1) for part in parts)
    state = tuple(_zeros(m, xs, heads, *shape) for shape in ((d, d), (d,), (1,)))
    return step, [q, k / math.sqrt(d), v, m.sigmoid(o), i, m.logsigmoid(f)], state


def cfc(m, p, xs, n):
    def step(x, h):
        features = 1.7159 * m.tanh(2 / 3 * m.affine(h, p["U"], x[0]))
        start, end, rate, offset = m.split(m.affine(features, p["W_heads"], p["b_heads"]), 4)
        h = m.lerp(m.tanh(start), m.tanh(end), m.sigmoid(rate + offset))
        return h, h

    return step, [m.affine(xs, p["W"], p["b"])], _zeros(m, xs, n)


def lif(m, p, xs, n):
    def step(x, state):
        s, v = state
        v = 0.5 * v + m.affine(s, p["U"], x[0]) - s
        s = m.spike(v - 1)
        return s, (s, v)

    return step, [m.affine(xs, p["W"], p["b"])], (_zeros(m, xs, n),) * 2


def jordan(m, p, xs, n):
    def step(x, state):
        y, h = state
        h = m.tanh(m.affine(h, p["U"], m.affine(y, p["V"], x[0])))
        y = m.affine(h, p["W_y"], p["b_y"])
        return y, (y, h)

    return step, [m.affine(xs, p["W"], p["b"])], (_zeros(m, xs, n),) * 2


def attention_decoder(m, p, xs, n, memory, memory_mask):
    from_input, from_output = p["lstm.W"][:-n], p["lstm.W"][-n:]
    penalty = m.where(memory_mask, 0.0, -math.inf)

    def step(x, state):
        h, c, y = state
        o, c = _lstm_update(m, m.affine(h, p["lstm.U"], m.affine(y, from_output, x[0])), c)
        h = o * m.tanh(c)
        weights = m.softmax((memory @ (h @ p["W_a"])[..., None])[..., 0] + penalty)
        context = (weights[:, None] @ memory)[:, 0]
        y = m.tanh(m.concatenate([context, h], -1) @ p["W_c"])
        return y, (h, c, y)

    return step, [m.affine(xs, from_input, p["lstm.b"])], (_zeros(m, xs, n),) * 3


def surrogate(grad, v):
    """The backward rule of `m.spike`."""
    return grad / (1 + 10 * abs(v)) ** 2


CELLS = {
    "RNN": rnn,
    "LSTM": lstm,
    "GRU": gru,
    "PeepholeLSTM": peephole_lstm,
    "LayerNormLSTM": layer_norm_lstm,
    "MGU": mgu,
    "IndRNN": ind_rnn,
    "MinGRU": min_gru,
    "ONLSTM": on_lstm,
    "SLSTM": s_lstm,
    "MLSTM": m_lstm,
    "CfC": cfc,
    "LIF": lif,
    "Jordan": jordan,
    "AttentionDecoder": attention_decoder,
}
