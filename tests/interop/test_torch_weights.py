import numpy as np
import pytest

import tinygrad_seq as ts
from tinygrad_seq import interop, nn
from tinygrad_seq.tree import flatten

LAYERS = [
    *[
        (kind, (3, 5), options)
        for kind in ("RNN", "LSTM", "GRU")
        for options in (
            {},
            {"bias": False},
            {"num_layers": 2, "bidirectional": True, "batch_first": True, "dropout": 0.5},
        )
    ],
    ("RNN", (3, 5), {"nonlinearity": "relu"}),
    ("LSTM", (3, 5), {"proj_size": 2, "num_layers": 2, "bidirectional": True}),
    *[
        (kind, (3, 5), {"bias": bias})
        for kind in ("RNNCell", "LSTMCell", "GRUCell", "Linear")
        for bias in (True, False)
    ],
    ("RNNCell", (3, 5), {"nonlinearity": "relu"}),
    ("Linear", (3, 3), {}),
    ("Embedding", (4, 4), {"padding_idx": 1}),
    ("LayerNorm", (3,), {"eps": 0.1}),
    ("LayerNorm", (3,), {"elementwise_affine": False}),
]


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-12)])
@pytest.mark.parametrize(("kind", "sizes", "options"), LAYERS, ids=str)
def test_from_torch_computes_the_same(kind, sizes, options, dtype, tolerance, monkeypatch):
    import torch

    monkeypatch.setenv("TINYGRAD_SEQ_COMPILE", "0")
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*sizes, **options).to(getattr(torch, dtype)).eval()
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    before = ts.random.get_state()
    ours = interop.from_torch(theirs)
    assert ts.random.get_state() == before
    assert type(ours) is getattr(nn, kind)

    x = torch.randn((4, 3) if kind.endswith("Cell") else (6, 4, 3), dtype=getattr(torch, dtype))
    x = torch.arange(4) if kind == "Embedding" else x
    found, expected = ours(x.numpy()), theirs(x)
    if kind.endswith("Cell"):  # a second step, so that the recurrent weights count
        found, expected = ours(x.numpy(), found[1])[1], theirs(x, expected)
    for mine, other in zip(flatten(found)[0], flatten(expected)[0], strict=True):
        assert mine.dtype == dtype
        np.testing.assert_allclose(mine.numpy(), other.detach(), rtol=0, atol=tolerance)


@pytest.mark.peer
def test_from_torch_copies_and_keeps_what_is_frozen():
    import torch

    theirs = torch.nn.Linear(2, 2)
    theirs.bias.requires_grad_(False)
    with torch.no_grad():
        ours = interop.from_torch(theirs)
        theirs.weight.zero_()
    assert ours.W.numpy().all()
    assert (ours.W.requires_grad, ours.b.requires_grad, ours.training) == (True, False, True)
    assert interop.from_torch(theirs.bfloat16()).W.dtype == np.float32


@pytest.mark.peer
def test_from_torch_takes_the_value_of_a_parametrized_weight():
    import torch

    theirs = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 3))
    with torch.no_grad():
        ours = interop.from_torch(theirs)
        np.testing.assert_array_equal(ours.W.numpy(), theirs.weight.T)
    assert ours.W.requires_grad


@pytest.mark.peer
def test_from_torch_refuses_what_would_compute_something_else():
    import torch

    class Doubled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    for module in (Doubled(2, 2), torch.nn.Conv1d(1, 1, 1), nn.Linear(2, 2)):
        with pytest.raises(TypeError, match=f"got {type(module).__name__}"):
            interop.from_torch(module)
    with pytest.raises(ValueError, match="max_norm"):
        interop.from_torch(torch.nn.Embedding(3, 3, max_norm=1))


def gru_arrays(suffix=""):
    return {
        f"weight_ih{suffix}": np.arange(6.0).reshape(3, 2),
        f"weight_hh{suffix}": np.array([[6.0], [7], [8]]),
        f"bias_ih{suffix}": np.array([1.0, 2, 3]),
        f"bias_hh{suffix}": np.array([10.0, 20, 30]),
    }


def test_weights_load_from_a_file_of_a_whole_model(tmp_path):
    arrays = {f"encoder.{key}": each for key, each in gru_arrays("_l0").items()}
    np.savez(tmp_path / "model.npz", **arrays, **{"encoder_head.bias": np.ones(2)})
    layer = nn.GRU(2, 1)
    interop.load_torch_state(layer, np.load(tmp_path / "model.npz"), prefix="encoder")
    found = {name: each.tolist() for name, each in layer.cells[0].named_parameters()}
    assert found == {"W": [[0, 2, 4], [1, 3, 5]], "U": [[6, 7, 8]], "b": [11, 22, 3], "b_h": [30]}
    assert {each.dtype for each in layer.parameters()} == {np.dtype(np.float32)}


def test_the_arrays_are_left_alone():
    arrays = gru_arrays()
    interop.load_torch_state(nn.GRUCell(2, 1, recurrent_bias=True).astype(float), arrays)
    np.testing.assert_equal(arrays, gru_arrays())


@pytest.mark.parametrize(
    ("build", "arrays", "error", "message"),
    [
        (lambda: nn.GRU(2, 1, 2), gru_arrays("_l0"), ValueError, "lacks 'weight_ih_l1'"),
        (lambda: nn.GRU(2, 1, bias=False), gru_arrays("_l0"), ValueError, "unexpected 'bias_ih"),
        (lambda: nn.LSTM(2, 1), gru_arrays("_l0"), ValueError, r"weight_ih_l0.*\(4, 2\).*\(3, 2\)"),
        (lambda: nn.GRUCell(2, 1), gru_arrays(), ValueError, "recurrent_bias=True"),
        (lambda: nn.GRUCell(2, 1, reset_after=False), gru_arrays(), ValueError, "reset_after"),
        (lambda: nn.Sequential(nn.Linear(2, 1)), {}, TypeError, "prefix="),
        (lambda: nn.Linear(2, 1), [np.ones(2)], TypeError, "state_dict"),
    ],
)
def test_a_mismatch_is_explained_and_changes_nothing(build, arrays, error, message):
    layer = build()
    before = layer.state_dict()
    with pytest.raises(error, match=message):
        interop.load_torch_state(layer, arrays)
    np.testing.assert_equal(layer.state_dict(), before)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("how", ["weight_norm", "spectral_norm", "prune"])
@pytest.mark.parametrize(("kind", "name"), [("Linear", "weight"), ("GRUCell", "weight_ih")])
def test_a_weight_that_a_hook_computes_gives_its_present_value(kind, name, how):
    import torch
    from torch.nn.utils import prune

    torch.manual_seed(0)
    layer, x = getattr(torch.nn, kind)(3, 2).eval(), torch.ones(1, 3)
    if how == "prune":
        prune.l1_unstructured(layer, name, 2)
    else:
        getattr(torch.nn.utils, how)(layer, name)
    for each in layer.parameters():
        each.data += 0.5  # like an optimiser's step, this leaves the hook's weight as it was
    ours = interop.from_torch(layer)
    found = ours(x.numpy()) if kind == "Linear" else ours(x.numpy(), np.zeros((1, 2), "f"))[0]
    np.testing.assert_allclose(found.numpy(), layer(x).detach().numpy(), atol=1e-5)
    assert all(each.requires_grad for each in ours.parameters())


@pytest.mark.peer
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_other_hooks_are_left_out_with_a_warning(register):
    import torch

    layer = torch.nn.Linear(3, 2)
    getattr(layer, register)(lambda *arguments: None)
    with pytest.warns(UserWarning, match="forward hooks") as caught:
        assert interop.from_torch(layer).W.T.tolist() == layer.weight.tolist()
    assert caught[0].filename == __file__


@pytest.mark.peer
def test_a_lazy_layer_must_be_called_first():
    import torch

    layer = torch.nn.LazyLinear(2)
    with pytest.raises(ValueError, match="Call it once"):
        interop.from_torch(layer)
    layer(torch.ones(1, 3))
    assert interop.from_torch(layer).W.shape == (3, 2)


@pytest.mark.peer
def test_tensors_that_numpy_cannot_read():
    import torch

    theirs, ours = torch.nn.Linear(3, 2).bfloat16(), nn.Linear(3, 2)
    interop.load_torch_state(ours, dict(theirs.named_parameters()))
    assert ours.W.T.tolist() == theirs.weight.tolist()
    with pytest.raises(ValueError, match="complex64"):
        interop.from_torch(torch.nn.Linear(3, 2, dtype=torch.complex64))


@pytest.mark.parametrize("prefix", ["", "decoder"])
def test_a_wrong_prefix_shows_the_keys(prefix):
    with pytest.raises(ValueError, match=r"'head\.weight'.*prefix="):
        interop.load_torch_state(nn.Linear(3, 2), {"head.weight": np.ones((2, 3))}, prefix)
