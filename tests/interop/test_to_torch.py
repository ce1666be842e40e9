import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_seq as ts
from tests.interop.onnx_helpers import Model
from tinygrad_seq import cells, interop, nn
from tinygrad_seq.ir.scan import Scan
from tinygrad_seq.tree import flatten

pytestmark = pytest.mark.peer


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def layer():
    return interop.to_torch(nn.Recurrent(nn.GRUCell(3, 4)))


def gradients(torch, loss, module, *others, **options):
    return torch.autograd.grad(loss, [*others, *module.parameters()], **options)


def test_it_stands_in_for_pytorchs_own_lstm(torch, compile):
    theirs = torch.nn.LSTM(3, 5, 2, bidirectional=True).double()
    ours = interop.to_torch(interop.from_torch(theirs))
    xs, h, c = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(6, 3, 3), (4, 3, 5), (4, 3, 5)]
    )
    lengths, rnn = torch.tensor([4, 6, 1]), torch.nn.utils.rnn
    packed, final = theirs(rnn.pack_padded_sequence(xs, lengths, enforce_sorted=False), (h, c))
    expected = rnn.pad_packed_sequence(packed)[0], final
    found = ours(xs, (h, c), lengths=lengths, compile=compile)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)
    for result in (found, expected):
        sum(each.sin().sum() for each in flatten(result)[0]).backward()
        result[0].inputs = xs.grad, h.grad, c.grad
        xs.grad = h.grad = c.grad = None
    torch.testing.assert_close(found[0].inputs, expected[0].inputs, rtol=0, atol=1e-12)
    U = ours.get_parameter("layers.1.backward_layer.cell.U")
    torch.testing.assert_close(U.grad.T, theirs.weight_hh_l1_reverse.grad, rtol=0, atol=1e-12)


def test_pytorchs_gradcheck_passes(torch):
    layer = interop.to_torch(nn.Recurrent(cells.LayerNormLSTMCell(2, 3))).double()
    names = [name for name, _ in layer.named_parameters()]

    def function(xs, *parameters):
        ys, (_, c) = torch.func.functional_call(layer, dict(zip(names, parameters)), xs)
        return ys, c

    xs = torch.randn(3, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, (xs, *layer.parameters()))


def test_parameters_have_our_names_and_are_read_at_each_call(torch):
    module = nn.GRU(3, 4, 2)
    module.cells[0].U.requires_grad = False
    layer, xs = interop.to_torch(module), torch.randn(5, 2, 3)
    assert {n: p.requires_grad for n, p in layer.named_parameters()} == {
        n: p.requires_grad for n, p in module.named_parameters()
    }
    optimizer, before = torch.optim.SGD(layer.parameters(), 0.1), module.state_dict()
    first = layer(xs)[0].square().sum()
    first.backward()
    optimizer.step()
    assert layer(xs)[0].square().sum() < first
    np.testing.assert_equal(module.state_dict(), before)
    module.load_state_dict(layer.state_dict())
    np.testing.assert_allclose(module(xs.numpy())[0].numpy(), layer(xs)[0].detach(), atol=1e-6)


def test_writes_in_place_never_reach_a_pending_backward(torch, layer, compile):
    xs = torch.randn(40, 30, 3, requires_grad=True)
    expected = gradients(torch, layer(xs, compile=compile)[0].sum(), layer, xs)
    ys, h = layer(xs, compile=compile)
    loss = ys.sum()
    with torch.no_grad():
        for tensor in (xs, ys, h, *layer.parameters()):
            tensor.fill_(7)
    layer(xs, compile=compile)
    torch.testing.assert_close(gradients(torch, loss, layer, xs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("recording", [True, False])
def test_results_share_no_memory(torch, recording):
    module = interop.to_torch(Model(lambda m, x: (x, x, m.W), W=nn.Parameter(np.ones(2))))
    x = torch.ones(2, requires_grad=True)
    with torch.set_grad_enabled(recording):
        results = module(x)
    assert len({each.data_ptr() for each in (*results, x, module.W)}) == 5
    assert [each.requires_grad for each in results] == [recording] * 3


def test_two_gradients_share_no_memory(torch):
    module = interop.to_torch(Model(lambda m, x: x + m.W, W=nn.Parameter(np.ones(2))))
    x, seed = torch.ones(2, requires_grad=True), torch.ones(2)
    module(x).backward(seed)
    x.grad.zero_()
    assert module.W.grad.tolist() == seed.tolist() == [1, 1]


def test_our_graph_lives_as_long_as_pytorchs(torch):
    def function(model, x):
        y = ts.tanh(x)
        kept.append(weakref.ref(y.array))
        return y * 2

    kept, module = [], interop.to_torch(Model(function))
    x = torch.randn(1000, requires_grad=True)
    gc.disable()
    try:
        loss = module(x).sum()
        loss.backward(retain_graph=True)
        once = x.grad.clone()
        assert kept[0]() is not None
        loss.backward()
        assert kept[0]() is None
        torch.testing.assert_close(x.grad, 2 * once)
        with pytest.raises(RuntimeError, match="retain_graph"):
            loss.backward()
        y = module(x)
        assert kept[1]() is not None
        del y
        assert kept[1]() is None
    finally:
        gc.enable()


def test_a_compiled_scan_goes_backward_twice(torch, layer):
    ys, h = layer(torch.randn(5, 2, 3))
    first = gradients(torch, ys.sum(), layer, retain_graph=True)
    gradients(torch, h.sum(), layer, retain_graph=True)
    torch.testing.assert_close(gradients(torch, ys.sum(), layer), first, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(torch, reentrant):
    from torch.utils.checkpoint import checkpoint

    layer, xs = interop.to_torch(nn.GRU(3, 4, 2, dropout=0.5)), torch.randn(5, 2, 3)
    found = []
    for run in (lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        found.append(xs.clone().requires_grad_())
        run(lambda x: layer(x)[0], found[-1]).sum().backward()
    torch.testing.assert_close(found[0].grad, found[1].grad, rtol=0, atol=0)


def test_torch_compile_goes_around_it(torch, layer):
    def step(xs):
        return gradients(torch, layer(xs.sin())[0].square().sum(), layer)

    xs = torch.randn(5, 2, 3)
    torch.testing.assert_close(torch.compile(step, backend="eager")(xs), step(xs), rtol=0, atol=0)


def test_dropout_follows_pytorchs_seed_and_mode(torch):
    layer, xs = interop.to_torch(nn.Sequential(nn.Dropout(0.5))), torch.ones(100)
    ours = ts.random.get_state()
    torch.manual_seed(1)
    first, second = layer(xs), layer(xs)
    torch.manual_seed(1)
    assert torch.equal(layer(xs), first)
    assert not torch.equal(first, second)
    assert ts.random.get_state() == ours

    theirs = torch.get_rng_state()
    assert torch.equal(layer.eval()(xs), xs)
    assert torch.equal(torch.get_rng_state(), theirs)
    layer.get_submodule("layers.0").train()
    assert not torch.equal(layer(xs), xs)


def test_copies_are_independent(torch, layer):
    xs, file = torch.randn(5, 2, 3), io.BytesIO()
    expected = layer(xs)
    torch.save(layer, file)
    file.seek(0)
    loaded = interop.to_torch(nn.Recurrent(nn.GRUCell(3, 4)))
    loaded.load_state_dict(layer.state_dict())
    copies = [copy.deepcopy(layer), torch.load(file, weights_only=False), loaded]
    torch.nn.init.zeros_(layer.cell.W)
    for twin in copies:
        torch.testing.assert_close(twin(xs), expected, rtol=0, atol=0)
        twin(xs)[0].sum().backward()
        assert twin.cell.W.grad.any()
    assert layer.cell.W.grad is None


def test_double_and_initial_state(torch, layer):
    state = layer.double().initial_state(2)
    assert layer(torch.randn(5, 2, 3), state)[0].dtype == state.dtype == torch.float64
    with torch.inference_mode():
        assert layer.float()(torch.randn(5, 2, 3))[0].dtype == torch.float32


def test_buffers_and_results_that_are_not_floats(torch):
    def function(model, x):
        model.calls = model.calls + 1
        return {"best": (x * model.W).argmax(), "note": "text", "y": x * model.W}

    module = interop.to_torch(
        Model(function, calls=ts.zeros(()), W=nn.Parameter([1, 2]), unused=nn.Parameter([1]))
    )
    module(torch.ones(2))
    result = module(torch.ones(2))
    assert (result["best"].item(), result["note"], module.state_dict()["calls"]) == (1, "text", 2)
    result["y"].sum().backward()
    assert (module.W.grad.tolist(), module.unused.grad) == ([1, 1], None)


def test_threads_share_one_module(torch, layer):
    def work(xs):
        return gradients(torch, layer(xs)[0].sum(), layer)

    inputs = list(torch.randn(24, 20, 2, 3))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(work, inputs)), list(map(work, inputs)))


def penalties(torch, run, weight, xs, order):
    """Each round adds the squared slope of the loss so far."""
    loss = run(xs).sin().sum()
    for _ in range(order - 1):
        (slope,) = torch.autograd.grad(loss, xs, create_graph=True)
        loss = loss + slope.square().sum()
    return torch.autograd.grad(loss, [xs, weight])


@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_penalty_is_pytorchs_and_runs_natively(torch, order, dtype, monkeypatch):
    monkeypatch.delattr(Scan, "expand")  # the way to the plain loop
    theirs = torch.nn.GRU(3, 4).to(getattr(torch, dtype))
    ours = interop.to_torch(interop.from_torch(theirs))
    xs = torch.randn(5, 2, 3, dtype=getattr(torch, dtype), requires_grad=True)
    weight = ours.get_parameter("layers.0.cell.U")
    slope, U = penalties(torch, lambda x: ours(x, compile=True)[0], weight, xs, order)
    expected = penalties(torch, lambda x: theirs(x)[0], theirs.weight_hh_l0, xs, order)
    torch.testing.assert_close((slope, U.T), expected)


def test_pytorchs_gradgradcheck_passes(torch, compile):
    layer = interop.to_torch(nn.Recurrent(nn.LSTMCell(2, 2))).double()
    names = [name for name, _ in layer.named_parameters()]
    options = {"lengths": torch.tensor([3, 1, 0]), "compile": compile}

    def function(xs, *parameters):
        ys, (_, c) = torch.func.functional_call(layer, dict(zip(names, parameters)), xs, options)
        return ys, c

    xs = torch.randn(3, 3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(function, (xs, *layer.parameters()), fast_mode=True)


def test_double_backward_after_writes_in_place(torch):
    weights = {name: nn.Parameter(np.full(2, 2, np.float32)) for name in ("W", "unused")}
    module = interop.to_torch(Model(lambda m, x: m.W * x**3, **weights))
    leaf = torch.tensor([1.0, 2.0], requires_grad=True)
    x = leaf.clone()
    y = module(x).sum()
    x.mul_(5)
    (slope,) = torch.autograd.grad(y, leaf, create_graph=True)
    torch.nn.init.zeros_(module.W)
    slope.sum().backward()
    assert (leaf.grad.tolist(), module.W.grad.tolist()) == ([12, 24], [3, 12])
    assert module.unused.grad is None


def test_double_backward_under_activation_checkpointing(torch, layer):
    from torch.utils.checkpoint import checkpoint

    def run(xs):
        return layer(xs)[0]

    xs, W = torch.randn(5, 2, 3, requires_grad=True), layer.cell.W
    found = penalties(torch, lambda x: checkpoint(run, x, use_reentrant=False), W, xs, 2)
    torch.testing.assert_close(found, penalties(torch, run, W, xs, 2))


def test_what_cannot_run_is_explained(torch, layer):
    xs = torch.randn(5, 2, 3)
    with pytest.raises(RuntimeError, match=r"CPU.*meta"):
        layer(xs.to("meta"))
    with pytest.raises(TypeError, match=r"\.float\(\)"):
        layer(xs.bfloat16())
    with pytest.raises(TypeError, match="lengths="):
        layer(torch.nn.utils.rnn.pack_padded_sequence(xs, [5, 2]))
    with pytest.raises(TypeError, match=r"tinygrad_seq\.nn\.Module"):
        interop.to_torch(torch.nn.Linear(2, 2))
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        loss = layer(xs)[0].sum()
    with pytest.raises(RuntimeError, match="saved_tensors_hooks"):
        loss.backward()
    outside = nn.Linear(3, 1)
    with pytest.raises(RuntimeError, match="only its own parameters"):
        interop.to_torch(nn.Sequential(nn.Linear(3, 3), lambda x: outside(x)))(xs).sum().backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_transforms_that_cannot_see_inside_are_refused(torch, layer):
    xs, forward_mode = torch.randn(5, 2, 3), torch.autograd.forward_ad
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be traced"):
        torch.jit.trace(layer, xs)
    with torch.no_grad(), forward_mode.dual_level(), pytest.raises(RuntimeError, match="dual"):
        layer(forward_mode.make_dual(xs, xs))
    with pytest.raises(RuntimeError, match="stand-in"):
        torch.func.grad(lambda xs: layer(xs)[0].sum())(xs)
    with pytest.raises(RuntimeError, match="stand-in"):
        torch.export.export(layer, (xs,))


def test_names_that_pytorch_has_taken():
    for part in (nn.Linear(2, 2), nn.Parameter(np.ones(2)), ts.ones(2)):
        with pytest.raises(ValueError, match=r"'type', in 'inner\.type'.*Rename"):
            interop.to_torch(Model(None, inner=Model(None, type=part)))
    free = interop.to_torch(Model(None, inner=Model(None, label=nn.Linear(2, 2))))
    assert list(free.state_dict()) == ["inner.label.W", "inner.label.b"]
