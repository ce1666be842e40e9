import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_seq as ts
from tests.check.helpers import normal
from tinygrad_seq import nn

XS = normal(4, 2, 3)


class SumCell(nn.Cell):
    hidden_size = 1

    def __init__(self):
        self.gain = nn.Parameter(np.ones(1))

    def forward(self, x, h):
        h = (h.named("before") + self.gain * x).named("h")
        return h, h


RAGGED = np.array([[1, 4], [2, 5], [3, np.nan]])[..., None]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("reverse", "values", "grads"),
    [
        (False, [[1, 3, 6], [4, 9, 0]], [[3, 2, 1], [2, 1, 0]]),
        (True, [[6, 5, 3], [9, 5, 0]], [[1, 2, 3], [1, 2, 0]]),
    ],
)
def test_values_and_total_gradients_in_input_order(reverse, values, grads, frozen, compile):
    layer = nn.Recurrent(SumCell()).requires_grad_(not frozen)
    with ts.record("h", "before") as rec:
        ys, _ = layer(RAGGED, lengths=[3, 2], reverse=reverse, compile=compile)
    ys.sum().backward()
    assert_array_equal(rec.values["h"][..., 0].T, values)
    assert_array_equal(rec.grads["h"][..., 0].T, grads)
    assert_array_equal(rec.masks["h"].T, [[1, 1, 1], [1, 1, 0]])
    assert rec.grads["before"][2 if reverse else 0, 0, 0] == 3
    assert (layer.cell.gain.grad is None) == frozen


def test_recording_changes_no_result_and_backward_may_be_inside():
    layer = nn.LSTM(3, 4)
    plain, _ = layer(XS, compile=False)
    expected = ts.grad((plain**2).sum(), layer.parameters())
    with ts.record() as rec:
        ys, _ = layer(XS)
        (ys**2).sum().backward()
    assert set(rec.values) == {"i", "f", "o", "c_tilde", "c", "h"}
    assert_array_equal(rec.values["h"], plain.numpy())
    assert_allclose(rec.grads["h"][-1], 2 * plain.numpy()[-1])
    for parameter, grad in zip(layer.parameters(), expected):
        assert_array_equal(parameter.grad.numpy(), grad.numpy())


def test_steps_that_are_all_padding_are_zero():
    with ts.record("h") as rec:
        nn.Recurrent(SumCell())(RAGGED, lengths=[1, 0])
    assert_array_equal(rec.values["h"][..., 0].T, [[1, 0, 0], [0, 0, 0]])


def test_stacked_and_bidirectional_layers_have_paths():
    model = nn.GRU(3, 2, num_layers=2, bidirectional=True)
    with ts.record("h") as rec:
        ys, _ = model(XS, lengths=[4, 2])
    cells = [path for path, module in model.named_modules() if isinstance(module, nn.Cell)]
    assert list(rec.values) == [f"{path}.h" for path in cells] and len(cells) == 4
    top = [rec.values[f"{path}.h"] for path in cells[2:]]
    assert_array_equal(np.concatenate(top, -1), ys.numpy())
    assert_array_equal(rec.values[cells[3].replace(".cell", ".h")], top[1])
    with pytest.raises(KeyError, match=f"several layers.*{cells[0]}.h"):
        rec.values["h"]


def test_one_cell_in_two_directions_and_layers_without_a_parent():
    cell = SumCell()
    with ts.record("h") as rec:
        nn.Bidirectional(nn.Recurrent(cell), nn.Recurrent(cell))(RAGGED[:2])
    assert [values[0, 0, 0] for values in rec.values.values()] == [1, 3]
    with ts.record("h") as rec:
        nn.Recurrent(SumCell())(RAGGED[:2])
        nn.Recurrent(SumCell())(RAGGED[:1])
    assert {key: len(v) for key, v in rec.values.items()} == {
        "Recurrent#0.cell.h": 2,
        "Recurrent#1.cell.h": 1,
    }


def test_several_calls_are_joined_along_time():
    layer = nn.Recurrent(nn.GRUCell(3, 2))
    with ts.record("h") as rec:
        _, state = layer(XS[:3])
        layer(XS[3:], state)
    assert_array_equal(rec.values["h"], layer(XS, compile=False)[0].numpy())
    with ts.record("h") as rec:
        layer(XS)
        layer(XS[:, :1])
    with pytest.raises(ValueError, match=r"\.calls\('h'\)"):
        rec.values["h"]
    assert [each.shape for each in rec.values.calls("h")] == [(4, 2, 2), (4, 1, 2)]


def test_a_bare_scan_a_python_loop_and_a_value_outside_both():
    x, cell, h = ts.tensor(XS, requires_grad=True), SumCell(), None
    with ts.record() as rec:
        ys, _ = ts.scan(lambda x, _: ((2 * x).named("double"), None), x, None)
        for step in RAGGED[:2]:
            _, h = cell(step, h)
        kept = (ys * 3).named("out").retain_grad()
    kept.sum().backward()
    assert_array_equal(rec.grads["double"], np.full(XS.shape, 3))
    assert_array_equal(rec.values["h"][..., 0], [[1, 4], [3, 9]])
    assert_array_equal(rec.grads["out"], kept.grad.numpy())


def test_constants_from_outside_stay_constants():
    constant = ts.ones(2)
    with ts.record("c") as rec:
        loss = (constant.named("c") * 3).sum()
    loss.backward()
    assert_array_equal(rec.grads["c"], [3, 3])
    assert not constant.requires_grad and constant.grad is None


def test_errors_say_what_to_do():
    layer = nn.Recurrent(nn.GRUCell(3, 2))
    with ts.record("h", "gate") as rec:
        layer(XS)
    with pytest.raises(KeyError, match=r"seen were \['h', 'h_tilde', 'r', 'z'\]"):
        rec.values["gate"]
    with pytest.raises(KeyError, match="seen but not recorded"):
        rec.values["r"]
    with pytest.raises(KeyError, match="call backward"):
        rec.grads["h"]
    with ts.no_grad(), ts.record("h") as rec:
        ys, _ = layer(XS)
    assert_array_equal(rec.values["h"], ys.numpy())
    with pytest.raises(KeyError, match="no_grad"):
        rec.grads["h"]
    with pytest.raises(TypeError, match="expected names"), ts.record(["h"]):
        pass
