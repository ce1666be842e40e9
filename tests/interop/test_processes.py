"""Training in other processes: joblib, DistributedDataParallel and MPI, all on this machine."""

import os
import pickle
import socket
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import tinygrad_seq as ts
from tests.cells.examples import each_cell, inputs
from tinygrad_seq import nn, optim

ROOT = Path(__file__).parents[2]


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


@each_cell()
def test_a_model_pickles_with_its_optimizer(kind):
    layer = nn.Recurrent(kind(3, 4))
    xs, context = inputs(layer.cell, 4, 2)

    def train(layer, optimizer):
        optimizer.zero_grad()
        (layer(xs, context=context, compile=False)[0] ** 2).sum().backward()
        optimizer.step()
        return layer.state_dict()

    pair = layer, optim.Adam(layer.parameters())
    train(*pair)
    twin = pickle.loads(pickle.dumps(pair))
    np.testing.assert_equal(train(*twin), train(*pair))


@pytest.mark.peer
def test_joblib_workers_train_and_share_the_cores(monkeypatch):
    import joblib

    def train(model, xs):
        optimizer = optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (model(xs, compile=True)[0] ** 2).mean().backward()
            optimizer.step()
        return model, ts.get_num_threads(), os.getpid()

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # joblib would pass it on
    # Over a megabyte, so that joblib hands it over as a read-only memory map.
    xs = np.random.default_rng(0).normal(size=(200, 32, 24))
    models = [nn.GRU(24, 16), nn.LSTM(24, 16)]
    results = joblib.Parallel(2)(joblib.delayed(train)(model, xs) for model in models)
    for model, (returned, threads, process) in zip(models, results):
        assert process != os.getpid()
        assert threads == max(1, joblib.cpu_count() // 2)
        for ours, theirs in zip(train(model, xs)[0].parameters(), returned.parameters()):
            np.testing.assert_allclose(theirs.numpy(), ours.numpy(), atol=1e-6)


@pytest.mark.peer
def test_distributed_data_parallel_gives_what_one_process_does(tmp_path):
    import torch

    from tests.interop import distributed

    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, "-m", "tests.interop.distributed", rank, tmp_path]
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment)))
            stack.callback(ranks[-1].kill)
        assert [each.wait(120) for each in ranks] == [0, 0]
    expected = distributed.trained(distributed.Hybrid(seed=0), slice(None))
    for rank in "01":
        found = torch.load(tmp_path / f"{rank}.pt")
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-12)


def data_parallel(ranks, *options):
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    here = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
    transports = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": loopback()}
    script = [sys.executable, "-m", "mpi4py", ROOT / "examples" / "data_parallel.py"]
    return subprocess.run(
        [mpiexec, *here, "-n", str(ranks), *script, *options],
        env=os.environ | transports | {"MPIEXEC_TIMEOUT": "120"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


@pytest.mark.mpi
def test_two_ranks_give_what_one_process_does(tmp_path):
    losses, files = [], []
    for ranks in (1, 2):
        path = tmp_path / "new" / f"{ranks}.safetensors"
        # An odd batch, so that the shares differ.
        done = data_parallel(ranks, "--steps=20", "--batch=7", "--hidden=16", f"--save={path}")
        assert done.returncode == 0, done.stderr
        (line,) = done.stdout.splitlines()  # a rank that ran alone would print its own
        losses.append(float(line.split()[2]))
        files.append(load_file(path))
    assert losses[0] < 4  # from about 4.6, for a hundred symbols
    assert losses[1] == pytest.approx(losses[0], abs=2e-4)
    assert files[0].keys() == files[1].keys()
    for name, alone in files[0].items():
        np.testing.assert_allclose(files[1][name], alone, rtol=0, atol=1e-5)


@pytest.mark.mpi
def test_a_batch_too_small_to_share_is_explained():
    done = data_parallel(2, "--batch=1")
    assert done.returncode != 0
    assert "batch of at least 2" in done.stderr
