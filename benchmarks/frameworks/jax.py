"""JAX: `jit` of `lax.scan`, with the work on the inputs hoisted."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp

from benchmarks.derivatives import JOBS
from benchmarks.equations import CELLS, surrogate
from benchmarks.frameworks import Job

VERSION = jax.__version__


@jax.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, grad: (surrogate(grad, v),))

SAME_NAMES = ("zeros", "tanh", "exp", "maximum", "clip", "cumsum", "einsum", "where", "concatenate")
LIBRARY = SimpleNamespace(
    **{name: getattr(jnp, name) for name in SAME_NAMES},
    sigmoid=jax.nn.sigmoid,
    logsigmoid=jax.nn.log_sigmoid,
    relu=jax.nn.relu,
    softmax=jax.nn.softmax,
    spike=spike,
    split=lambda x, parts: jnp.split(x, parts, -1),
    affine=lambda x, W, b: x @ W + b,
    lerp=lambda start, end, weight: start + weight * (end - start),
    layer_norm=lambda x, gain, bias=0.0: (
        jax.nn.standardize(x, epsilon=1e-5, algorithm="stable") * gain + bias
    ),
)


def gradients(case, arrays):
    def loss(parameters, xs, context):
        cell = CELLS[case.cell]
        step, inputs, state = cell(LIBRARY, parameters, xs, case.shape.hidden, **context)
        _, ys = jax.lax.scan(lambda state, x: step(x, state)[::-1], state, inputs)
        return (ys**2).sum(), ys

    compiled = jax.jit(jax.grad(loss, has_aux=True))
    arguments = jax.device_put((arrays["parameters"], arrays["xs"], arrays["context"]))

    def run():
        return jax.block_until_ready(compiled(*arguments))

    def results():
        grads, ys = run()
        return {"ys": ys, **grads}

    return {"jit scan": Job(run, results)}


def _scan(step, xs, state, steps=None):
    return jax.lax.scan(lambda state, x: step(x, state)[::-1], state, xs, steps)[::-1]


def derivative(case, arrays):
    """Jacobians go forward, which suits these jobs. A Hessian gets the better of two ways."""
    hessians = {"jit": jax.hessian}
    if "Hessian of" in case.cell:
        hessians["jit, forward twice"] = lambda function: jax.jacfwd(jax.jacfwd(function))
    jobs = {}
    for name, hessian in hessians.items():
        library = SimpleNamespace(
            **{name: getattr(jnp, name) for name in ("zeros", "tanh", "log")},
            scan=_scan,
            jvp=jax.jvp,
            value_and_grad=jax.value_and_grad,
            jacobian=lambda function, x: jax.jacfwd(function)(x),
            hessian=lambda function, x, hessian=hessian: hessian(function)(x),
        )
        arguments, job = JOBS[case.cell](library, case.shape)

        def run(compiled=jax.jit(job), arguments=jax.device_put(arguments)):  # noqa: B008
            return jax.block_until_ready(compiled(*arguments))

        jobs[name] = Job(run, run)
    return jobs
