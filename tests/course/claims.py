"""What the notebooks say in prose, checked against their variables.

Each claim runs in the notebook's kernel, after the cell that holds its text. Its arguments are the
notebook's variables of those names.
"""

import inspect
from collections import defaultdict

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import viz

CLAIMS = defaultdict(list)


def claim(notebook, after):
    def register(check):
        CLAIMS[notebook].append((after, check))
        return check

    return register


def call(check, variables):
    """Run `check` on the variables that it names."""
    return check(*(variables[name] for name in inspect.signature(check).parameters))


@claim(1, "def cubic")
def the_slope_is_9(x):
    assert x.grad.item() == 9


@claim(1, "loss.backward()")
def the_chain_rule_gives_12(w, b):
    assert (w.grad.item(), b.grad.item()) == (12, 4)


@claim(1, "(a + 1) * a")
def two_paths_add(y, a):
    assert ts.grad(y, a).item() == 4 + 3


@claim(1, "def descend")
def the_descent_arrives(path):
    assert abs(path[-1] - 3) < 0.01


@claim(1, "rates =")
def each_step_scales_the_distance(descend, rates):
    for rate in rates:
        distances = -3 * (1 - 8 * rate) ** np.arange(9)
        np.testing.assert_allclose(descend(rate, steps=8) - 3, distances, atol=1e-9)


@claim(2, "def train")
def only_a_nonlinear_network_solves_the_clusters(accuracy):
    assert accuracy["linear"] < 0.8 and accuracy["nonlinear"] > 0.98


@claim(2, "derivatives =")
def the_table_of_derivatives_is_right(a, derivatives):
    a = a.numpy()
    sigmoid = 1 / (1 + np.exp(-a))
    table = [sigmoid * (1 - sigmoid), 1 - np.tanh(a) ** 2, a > 0, sigmoid]
    np.testing.assert_allclose(list(derivatives.values()), table, atol=1e-12)


@claim(2, "slopes =")
def the_logarithm_cancels_the_sigmoids_slope(slopes, p):
    np.testing.assert_allclose(slopes["cross-entropy"], p.numpy() - 1)
    assert abs(slopes["squared error"][0]) < 0.001


@claim(2, "def squared_error")
def squared_error_stays_confidently_wrong(final):
    assert final["squared error"] < 0.6 and final["cross-entropy"] > 0.98


@claim(2, "def milliseconds")
def both_methods_give_the_same_gradient(one_at_a_time, backpropagation, model, difference):
    np.testing.assert_allclose(one_at_a_time(model), backpropagation(model), atol=1e-8)
    assert difference < 1e-8


@claim(3, "def changes")
def the_state_carries_the_last_bit(answers, changes, unseen):
    assert abs(answers - changes(unseen)).max() < 0.2


@claim(3, "general =")
def the_step_reads_its_last_output_and_state(general, bits):
    assert "h = tanh(x W + y₋₁ V + h₋₁ U + b)" in str(viz.equations(general, bits))


@claim(3, "growth =")
def the_gradient_vanishes_or_explodes(growth):
    assert growth[0.7] < 0.7**59 and 0.1 < growth[1.05] < 10 and growth[3.0] > 1e4


@claim(3, "def loss_at")
def only_the_clipped_descent_finds_the_valley(final):
    assert final[np.inf] > 0.08 and final[0.03] < 0.01


@claim(4, "backward=True")
def the_forget_gate_alone_scales_the_gradient_of_c(small, two_steps):
    assert "δc₋₁ = δc ∘ f" in str(viz.equations(small, two_steps, backward=True)).splitlines()


@claim(4, "class Classifier")
def an_open_forget_gate_carries_the_gradient(surviving):
    assert surviving["RNN"] < 1e-10 < surviving["LSTM, forget bias 1"] < 1e-2
    assert surviving["LSTM, forget bias 5"] > 0.1


def median_accuracy(runs):
    return np.median([accuracies[-1] for _, accuracies in runs])


@claim(4, "def train")
def only_that_lstm_learns(runs):
    rnn, closed, opened = map(median_accuracy, runs.values())
    assert rnn < 0.5 and closed < 0.5 and opened > 0.95


@claim(4, "plot_gates")
def the_forget_gates_stay_near_1(recording):
    assert np.median(recording.values["f"]) > 0.95


@claim(4, "def variant")
def the_variant_learns_and_leaves_the_range(variant_runs, largest):
    assert median_accuracy(variant_runs) > 0.95
    assert largest["h = o∘tanh(c)"].max() <= 1 and largest["h = o∘c"].max() > 5


@claim(5, "plot_gates")
def the_update_gate_drops_at_a_flag(accuracy, z, flagged):
    assert accuracy > 0.95 and z[flagged].mean() < z[~flagged].mean() - 0.1


@claim(5, "counts =")
def the_cells_have_one_three_and_four_sets(counts, m, n):
    assert counts == [sets * n * (m + n + 1) for sets in (1, 3, 4)]


@claim(5, "results =")
def only_gated_cells_add_over_a_distance(results):
    # One run can go either way, so each claim is about several, and leaves a wide margin.
    median = {key: np.median(accuracies) for key, accuracies in results.items()}
    assert all(median[name, 4] > 0.8 for name in ("RNN", "GRU", "LSTM"))
    assert all(median["RNN", length] < 0.6 and median["GRU", length] > 0.9 for length in (20, 40))
    lstm_runs = results["LSTM", 20] + results["LSTM", 40]
    assert min(lstm_runs) < 0.6 and max(lstm_runs) > 0.8


@claim(6, "positive =")
def the_negation_flips_the_verdict(accuracy, positive):
    assert accuracy > 0.95 and positive.round().tolist() == [1, 0, 1]


@claim(6, "deep =")
def the_directions_lie_side_by_side(ys):
    assert ys.shape == (2, 1, 2 * 4)


@claim(6, "teller =")
def it_tells_every_time(teller, times):
    assert teller.accuracy(times) == 1


@claim(6, "spellings =")
def attention_moves_down_the_digits(accuracy, recording):
    looked_at = recording.values["attention"].argmax(-1)  # (time, batch)
    assert accuracy > 0.95 and (looked_at[0] == 0).all() and (looked_at[5] >= 2).all()


@claim(7, "class FixedSoftsign")
def gradcheck_blames_the_wrong_rule_alone(check, layer, broken, fixed):
    (cause,) = check(broken).causes
    assert (cause.kind, cause.operation) == ("rule", "Softsign") and "# wrong" in cause.rule.text
    assert check(layer).passed and check(fixed).passed


@claim(7, "def resetting")
def the_cell_compiles_and_a_branch_does_not(larger, resetting, sequences):
    assert ts.explain(larger, sequences).compiled
    assert not ts.explain(resetting, sequences, ts.zeros((8, 16))).compiled


@claim(7, "def milliseconds")
def the_loop_and_the_compiled_cell_agree(sizes, OneGateCell, nn, sequences):
    for size in sizes:
        layer = nn.Recurrent(OneGateCell(16, size))
        both = [layer(sequences, compile=compile)[0].numpy() for compile in (False, True)]
        np.testing.assert_allclose(*both, atol=1e-5)


@claim(8, "WINDOW, HORIZON =")
def the_test_follows_the_training(series, known, future, test_future):
    assert (future[-1, -1], test_future[0, 0]) == (series[known - 1], series[known])


@claim(8, "def train")
def training_to_the_horizon_wins_far_ahead(forecasts, errors):
    last, linear, one_step, horizon = map(errors, forecasts.values())
    assert (np.maximum(one_step, horizon) < linear).all() and (linear < last).all()
    assert 0.75 < horizon[0] / one_step[0] < 1.33 and horizon[-1] < 0.9 * one_step[-1]


@claim(8, "long_forecast =")
def a_long_forecast_keeps_its_look_and_drifts(long_forecast, long_future):
    misses = np.sqrt(((long_forecast - long_future) ** 2).mean(axis=1))
    assert misses[-1] > 3 * misses[19] and 0.7 < long_forecast[-50:].std() < 1.3
