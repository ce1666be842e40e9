"""Jobs that need more than a first gradient, written once for us and for JAX.

Each takes a library `m` and the case's shape, and returns its arguments and a function of them.
That gives named results. `m.scan` has our order of arguments.
"""

import numpy as np


def _normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).normal(size=shape)).astype(np.float32)


def _rnn(m, U, W, xs):
    def step(x, h):
        h = m.tanh(x @ W + h @ U)
        return h, h

    return m.scan(step, xs, m.zeros((xs.shape[1], U.shape[0])))[0]


def _rnn_arguments(shape):
    time, batch, inputs, hidden = shape
    U, W = _normal(0, hidden, hidden, scale=hidden**-0.5), _normal(1, inputs, hidden, scale=0.2)
    return U, W, _normal(2, time, batch, inputs)


def scalar_hessian(m, shape):
    """Of the likelihood of a volatility model, with respect to its two parameters."""

    def job(theta, returns):
        def loss(theta):
            def step(r, variance):
                cost = m.log(variance) + r * r / variance
                return cost, 0.1 + theta[0] * r * r + theta[1] * variance

            return m.scan(step, returns, m.zeros(()) + 1)[0].mean()

        return {"hessian": m.hessian(loss, theta)}

    return (np.array([0.1, 0.8], np.float32), _normal(0, shape.time)), job


def hessian_vector_product(m, shape):
    """Of an RNN's loss, with respect to its recurrent weights."""

    def job(U, W, xs, v):
        def gradient(U):
            return m.value_and_grad(lambda U: (_rnn(m, U, W, xs) ** 2).mean())(U)[1]

        return {"product": m.jvp(gradient, (U,), (v,))[1]}

    return (*_rnn_arguments(shape), _normal(3, shape.hidden, shape.hidden)), job


def gradient_penalty(m, shape):
    """The gradient of the weights, for a loss on the gradient of an RNN's inputs."""

    def job(U, W, xs):
        def penalty(weights):
            slopes = m.value_and_grad(lambda xs: _rnn(m, *weights, xs).sum())(xs)[1]
            return (((slopes**2).sum(-1) - 1) ** 2).mean()

        return dict(zip("UW", m.value_and_grad(penalty)((U, W))[1]))

    return _rnn_arguments(shape), job


def sensitivities(m, shape):
    """Of a forced oscillator's whole trajectory, to its three parameters."""

    def job(theta, forces):
        def trajectory(theta):
            def step(force, state):
                x, v = state
                v = v + 0.01 * (force - theta[0] * v - theta[1] * x - theta[2] * x**3)
                x = x + 0.01 * v
                return x, (x, v)

            return m.scan(step, forces, (m.zeros(()) + 1, m.zeros(())))[0]

        return {"jacobian": m.jacobian(trajectory, theta)}

    return (np.array([0.5, 1.0, 0.2], np.float32), _normal(0, shape.time)), job


def test_time_training(m, shape):
    """The state is a matrix that takes a step of gradient descent at each input."""
    time, batch, inputs, hidden = shape

    def job(K, V, Q, xs):
        def loss(weights):
            def step(x, W):
                k, v, q = ((x @ each)[:, None] for each in weights)
                slope = m.value_and_grad(lambda W: ((m.tanh(k @ W) - v) ** 2).sum())(W)[1]
                W = W - 0.05 * slope
                return q @ W, W

            return (m.scan(step, xs, m.zeros((batch, hidden, hidden)))[0] ** 2).mean()

        return dict(zip("KVQ", m.value_and_grad(loss)((K, V, Q))[1]))

    weights = [_normal(n, inputs, hidden, scale=inputs**-0.5 / 2) for n in range(3)]
    return (*weights, _normal(3, time, batch, inputs)), job


def runge_kutta(m, shape, substeps=200):
    """The gradient of a neural differential equation, solved by RK4 between its inputs."""

    def job(U, W, xs):
        def loss(U):
            def step(x, h):
                drive, dt = x @ W, 1 / substeps

                def rate(h):
                    return m.tanh(drive + h @ U) - h

                def substep(_, h):
                    a = rate(h)
                    b = rate(h + dt / 2 * a)
                    c = rate(h + dt / 2 * b)
                    return None, h + dt / 6 * (a + 2 * b + 2 * c + rate(h + dt * c))

                h = m.scan(substep, None, h, substeps)[1]
                return h, h

            return (m.scan(step, xs, m.zeros((xs.shape[1], U.shape[0])))[0] ** 2).mean()

        return {"U": m.value_and_grad(loss)(U)[1]}

    return _rnn_arguments(shape), job


JOBS = {
    "Hessian of a scalar recurrence": scalar_hessian,
    "Hessian-vector product": hessian_vector_product,
    "gradient penalty": gradient_penalty,
    "sensitivities": sensitivities,
    "test-time training": test_time_training,
    "RK4 with 200 substeps": runge_kutta,
}
