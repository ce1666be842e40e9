"""Simulations of nature, fitted by gradient."""

import numpy as np

from benchmarks.research import floats, integers, job, normal, projected_scan, weights


@job("SIR epidemic", days=365, regions=20, ages=8)
def epidemic(m, days, regions, ages):
    """Age groups mix by a contact matrix, and regions by travel. Daily cases are Poisson."""

    def loss(p, travel, cases):
        contacts, recovery = m.exp(p["log_contacts"]) / ages, m.sigmoid(p["recovery"])

        def step(log_rate, state):
            susceptible, infected = state
            force = m.exp(log_rate) * (travel @ infected @ contacts)
            new = -susceptible * m.expm1(-force)
            return new.sum(-1), (susceptible - new, (1 - recovery) * infected + new)

        infected = m.exp(p["log_seeds"])
        expected = 1e4 * m.scan(step, p["log_rates"], (1 - infected, infected))[0] + 0.1
        return (expected - cases * m.log(expected)).mean()

    p = {"log_contacts": normal(0, ages, ages, scale=0.3), "recovery": floats(-2)}
    p |= {"log_rates": normal(1, days, scale=0.1) - 1.9, "log_seeds": normal(2, regions, ages) - 8}
    travel = floats(0.9 * np.eye(regions) + 0.1 / regions)
    return m.value_and_grad(loss), p, travel, floats(integers(3, 100, days, regions))


@job("spiking network", time=500, batch=16, inputs=40, neurons=64)
def spiking_network(m, time, batch, inputs, neurons):
    """Adaptive thresholds, a refractory counter, and a straight-through gradient for the spike."""

    def loss(p, spikes):
        def step(drive, state):
            z, voltage, adaptation, resting = state
            voltage = m.where(resting > 0, 0.0, voltage / 2 + drive + z @ p["U"])
            excess = voltage - 1 - adaptation
            smooth = m.sigmoid(4 * excess)
            z = m.where(excess > 0, 1.0, 0.0) + (smooth - m.detach(smooth)) / 4
            resting = m.where(excess > 0, 2, m.maximum(resting - 1, 0))
            return z, (z, voltage, (adaptation + z) / 2, resting)

        zeros = m.zeros((batch, neurons))
        state = zeros, zeros, zeros, zeros.astype(np.int32)
        zs, _ = projected_scan(m, lambda x: x @ p["W"], step, spikes, state)
        return ((zs.mean(0) - 0.02) ** 2).mean()

    # One rounding difference at the threshold would change every later spike. On this grid, the
    # products are exact.
    p = {"W": normal(0, inputs, neurons, scale=0.3), "U": normal(1, neurons, neurons, scale=0.1)}
    p = {name: np.round(1024 * each) / 1024 for name, each in p.items()}
    return m.value_and_grad(loss), p, floats(integers(2, 10, time, batch, inputs) == 0)


@job("coupled oscillators", time=300, batch=4, oscillators=24)
def coupled_oscillators(m, time, batch, oscillators):
    """Kuramoto's model, whose couplings and frequencies are tuned for synchrony."""

    def loss(p, start):
        def step(_, phases):
            pull = (p["couplings"] * m.sin(phases[:, None, :] - phases[:, :, None])).sum(-1)
            phases = phases + 0.01 * (p["frequencies"] + pull)
            return m.cos(phases).mean(-1) ** 2 + m.sin(phases).mean(-1) ** 2, phases

        return -m.scan(step, m.zeros(time), start)[0].mean()

    p = {"frequencies": normal(0, oscillators), "couplings": weights(1, oscillators, oscillators)}
    return m.value_and_grad(loss), p, normal(2, batch, oscillators)


@job("rainfall and runoff", days=1000, basins=100)
def rainfall_and_runoff(m, days, basins):
    """Rain runs off by a power of the soil's wetness, and then drains from a tank."""

    def loss(p, rains, flows):
        capacity, exponent, rate = 5 + m.exp(p[0] / 4), 1 + m.sigmoid(p[1]), m.sigmoid(p[2]) / 2

        def step(rain, state):
            soil, tank = state
            runoff = rain * (soil / capacity) ** exponent
            flow = rate * (tank + runoff)
            return flow, (m.clip(0.9 * soil + rain - runoff, 0.01, 5.0), tank + runoff - flow)

        return ((m.scan(step, rains, (m.ones(basins), m.ones(basins)))[0] - flows) ** 2).mean()

    rains, flows = (abs(normal(seed, days, basins)) for seed in (1, 2))
    return m.value_and_grad(loss), normal(0, 3, basins), rains, flows
