"""Each exercise as a student would do it: edits to the notebook, and what should come of them.

They are in the order of the notebooks' lists. A solution's arguments are the notebook's variables,
once it has run from the first edited cell to the end.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np

import tinygrad_seq as ts
from tests.course.claims import median_accuracy
from tinygrad_seq import viz

FOLDER = Path(__file__).parents[2] / "notebooks"
EXERCISES = defaultdict(list)


def exercise(notebook, edits=(), new_cell=None):
    """`edits` maps a text that occurs once in the notebook's code to its replacement."""

    def register(check):
        EXERCISES[notebook].append((dict(edits), new_cell, check))
        return check

    return register


def cell_of(notebook, text):
    (path,) = FOLDER.glob(f"{notebook}_*.ipynb")
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return next(source for cell in cells if text in (source := "".join(cell["source"])))


@exercise(
    1, {"x = ts.tensor(2.0": "x = ts.tensor(-1.0", 'xlabel("x")': 'xlabel("x"); ax0 = plt.gca()'}
)
def the_tangent_is_level_and_on_its_curve(ax0):
    curve, tangent, point = (line.get_xydata() for line in ax0.lines)
    np.testing.assert_allclose(tangent, [[-1.7, 2], [-0.3, 2]])
    np.testing.assert_allclose([*point[0], np.interp(-1, *curve.T)], [-1, 2, 2], 1e-3)


@exercise(1, {"a = ts.tensor(3.0": "a = ts.tensor(0.5", "(a + 1) * a": "ts.tanh(a * a)"})
def the_derivative_of_a_tanh(y, a):
    np.testing.assert_allclose(ts.grad(y, a).item(), 1 - np.tanh(0.25) ** 2, 1e-6)


@exercise(1, {"0.22, 0.26]": "0.22, 0.26, 0.25]"})
def it_bounces_for_ever(path, figure):
    assert path.tolist() == [0, 6] * 4 + [0] and len(figure.axes) == 5


@exercise(1, {"w.grad = None": ""})
def old_gradients_keep_it_swinging(descend):
    assert abs(descend(0.05)[-6:] - 3).max() > 2


@exercise(2, {"activation, units = ts.tanh": "activation, units = ts.relu"})
def relu_solves_it_too(accuracy):
    assert accuracy["nonlinear"] > 0.95


@exercise(2, {"ts.tanh, 8\n": "ts.tanh, 1\n"})
def one_unit_is_too_few(accuracy):
    assert accuracy["nonlinear"] < 0.8


@exercise(2, {'"softplus": ts.softplus': '"softplus": ts.softplus, "gelu": ts.gelu'})
def gelu_is_not_monotonic(derivatives):
    assert derivatives["gelu"].min() < 0 and derivatives["gelu"].max() > 1


@exercise(2, {"epsilon=1e-6": "epsilon=1e-13"})
def rounding_spoils_a_small_step(difference):
    assert difference > 1e-5


@exercise(3, {" + h @ self.U": ""})
def without_a_state_it_can_only_guess(network, bits, answers, changes, unseen):
    assert "h = tanh(x W + b)" in str(viz.equations(network, bits))
    assert abs(answers - changes(unseen)).mean() > 0.4


@exercise(3, {"rng.normal(0, 0.1,": "rng.normal(0, 1,"})
def a_saturated_tanh_shrinks_the_gradient(growth):
    assert growth[0.7] < 1e-10 and growth[1.05] < 0.1


@exercise(3, {"Recurrent(nn.RNNCell(4, 64))": "Recurrent(nn.RNNCell(4, 64, activation=None))"})
def the_factors_are_powers_of_the_gains(growth):
    np.testing.assert_allclose(list(growth.values()), np.array(list(growth)) ** 59, 1e-4)


@exercise(3, {"1.35, learning_rate=0.3, steps=40": "0.9, learning_rate=0.02, steps=400"})
def a_small_rate_gets_there_slowly(final, paths, loss_at):
    assert final[np.inf] < 0.01 < loss_at(paths[np.inf][40]).item()


@exercise(4, new_cell="walk = viz.step_through(h)\nwalk")
def every_operation_is_drawn(walk):
    assert ">slice<" in walk.svg


@exercise(4, {"LAG = 60": "LAG = 5"})
def every_cell_learns_a_short_lag(runs):
    assert min(map(median_accuracy, runs.values())) > 0.95


@exercise(4, {'"o", "c"]': '"o", "c", "c_tilde"]'})
def the_candidate_is_recorded(recording):
    assert recording.values["c_tilde"].shape == (61, 200, 16)


@exercise(4, {"default_rng(1), 200)": "default_rng(1), 200, lag=600)"})
def only_the_tanh_bounds_a_long_run(largest):
    assert len(largest["h = o∘c"]) == 601
    assert largest["h = o∘tanh(c)"].max() <= 1 and largest["h = o∘c"].max() > 20


@exercise(5, new_cell="derived = viz.equations(small, two_steps, backward=True)\nderived")
def the_update_gate_passes_the_gradient_on(derived):
    assert "δh₋₁ = δh ∘ z + " in str(derived)


@exercise(5, new_cell="_, sums = examples(np.random.default_rng(0), 10_000, 40)")
def the_rnn_is_no_better_than_a_constant(sums, results):
    assert abs((abs(sums - 1) < 0.1).mean() - np.median(results["RNN", 40])) < 0.1


@exercise(5, {"[4, 20, 40]": "[40]", "cell, length, seed)[1]": "cell, length, seed, 1800)[1]"})
def more_training_rescues_the_lstm(results):
    assert np.median(results["RNN", 40]) < 0.6 and np.median(results["LSTM", 40]) > 0.9


@exercise(
    5,
    new_cell="""
def remembering(n_in, n_hidden):
    cell = nn.GRUCell(n_in, n_hidden)
    cell.b.assign(np.repeat([0, 4, 0], n_hidden))
    return cell

_, accuracy = train(remembering, length=200, seed=0)
""",
)
def a_gru_that_starts_out_remembering_adds_over_200_steps(accuracy):
    assert accuracy > 0.8


@exercise(6, {"fit(teller, times,": "fit(teller, split(times)[0],"})
def it_tells_most_times(teller, times):
    assert 0.75 < teller.accuracy(times) <= 1


@exercise(
    6,
    new_cell="""
class PlainSpeller(Writer):
    def __init__(self, vocabulary):
        super().__init__(vocabulary, nn.GRUCell(16, 32))
        self.embed_source = nn.Embedding(len(sources), 16)
        self.encoder = nn.Recurrent(nn.GRUCell(16, 32))

    def prepare(self, inputs):
        ids, lengths = sources.encode(inputs)
        return self.encoder(self.embed_source(ids), lengths=lengths)[1], None

plain = PlainSpeller(speller.vocabulary)
fit(plain, training, steps=700)
""",
)
def the_last_state_is_enough_for_so_short_an_input(plain, test):
    assert plain.accuracy(test) > 0.8


@exercise(6, {"(list(str(n)), kanji(n))": "(kanji(n), list(str(n)))"})
def it_learns_to_read_kanji(accuracy):
    assert accuracy > 0.8


@exercise(
    7, {"    if h.max() > 1:\n        h = 0 * h": "    h = ts.where(h.max(-1, True) > 1, 0, h)"}
)
def a_where_compiles(resetting, sequences):
    assert ts.explain(resetting, sequences, ts.zeros((8, 16))).compiled


@exercise(7, {"concatenate([x, h]": "concatenate([x, h.detach()]"})
def the_detach_is_shown_and_blamed(layer, xs, check):
    assert "[x, detach(h₋₁)]" in str(viz.equations(layer, xs))
    assert [cause.kind for cause in check(layer).causes] == ["detach"]


@exercise(7, new_cell="derived = viz.equations(broken, xs, backward=True)\nderived")
def the_square_is_missing(derived):
    assert "δa_h̃ = δh̃ / (1 + abs(a_h̃))\n" in str(derived)


@exercise(
    7,
    new_cell=f"""
from tinygrad_seq import optim
{cell_of(5, "def train")}
_, right = train(OneGateCell, length=30, seed=0)
_, wrong = train(lambda m, n: OneGateCell(m, n, squash=Softsign()), length=30, seed=0)
""",
)
def even_the_wrong_rule_learns(right, wrong):
    assert right > 0.8 and wrong > 0.5


@exercise(8, {"WINDOW, HORIZON = 40": "WINDOW, HORIZON = 5"})
def a_short_window_hurts_all_that_read_it(forecasts, errors):
    assert min(errors(each).mean() for each in forecasts.values()) > 0.35


@exercise(8, {"rng.normal(0, 0.02,": "rng.normal(0, 0.2,"})
def noise_leaves_little_to_gain(forecasts, errors):
    _, linear, _, horizon = map(errors, forecasts.values())
    assert horizon.mean() > 0.75 * linear.mean()


@exercise(8, {"population(3000) + rng.normal(0, 0.02, 3000)": "rng.normal(size=3000).cumsum()"})
def nothing_beats_the_last_value_of_a_random_walk(forecasts, errors):
    last, *others = (errors(each).mean() for each in forecasts.values())
    assert min(others) > 0.9 * last
