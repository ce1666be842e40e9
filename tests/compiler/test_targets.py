"""Code for other processors than this one."""

import os

import llvmlite.binding as llvm
import numpy as np
import pytest

import tinygrad_seq as ts
from tests.compiler.agreement import traced
from tinygrad_seq.compiler.codegen import fused
from tinygrad_seq.compiler.passes.form import Form
from tinygrad_seq.compiler.runtime import plan, program
from tinygrad_seq.native import blocking, jit, threads, tiles
from tinygrad_seq.native.target import Target

ELF_AARCH64, MACH_O_ARM64 = (18, b"\xb7\x00"), (4, b"\x0c\x00\x00\x01")
TARGETS = {
    Target("aarch64-unknown-linux-gnu", "generic", "+neon", 16, 32): ELF_AARCH64,
    # On Windows, llvmlite's JIT makes ELF whatever the target.
    Target("arm64-apple-darwin", "apple-m1", "", 16, 32): ELF_AARCH64
    if os.name == "nt"
    else MACH_O_ARM64,
    Target("aarch64-pc-windows-msvc-elf", "generic", "+neon", 16, 32): ELF_AARCH64,
}


@pytest.fixture(params=TARGETS, ids=lambda target: target.triple)
def target(request):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return request.param


def assembly(text, target):
    """Generate an object file, check whose it is, and return the same code as text."""
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        machine = jit.prepare(module, target)
        offset, signature = TARGETS[target]
        assert machine.emit_object(module)[offset:].startswith(signature)
        code = machine.emit_assembly(module)
    assert "fpcr" not in code.lower()  # its mode that flushes subnormal results zeroes inputs too
    return code


@pytest.mark.parametrize("form", [Form(), Form(lanes=4), Form(in_registers=True)], ids=str)
def test_the_loops_of_an_lstm(target, form, monkeypatch, own_caches):
    texts = []

    class NeverRun:
        def __init__(self, text):
            texts.append(text)

        def function(self, name, arguments):
            return lambda *arguments: None

    monkeypatch.setattr(plan, "choose_form", lambda *arguments: form)
    monkeypatch.setattr(program, "host", lambda: target)
    monkeypatch.setattr(program, "MachineCode", NeverRun)
    layer = ts.nn.Recurrent(ts.nn.LSTMCell(5, 19))
    with np.errstate(all="ignore"):
        layer(np.ones((3, 2, 5)), compile=True)[0].sum().backward()
    forward, backward = (assembly(text, target).lower() for text in texts)
    assert "fmla" in forward
    assert "fmla" in backward


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_matmul(target, dtype):
    assert "fmla" in assembly(str(blocking.emit_matmul(target, np.dtype(dtype))), target)
    assert "fmla" in assembly(str(tiles.emit_edge(target, np.dtype(dtype), 3)), target)


@pytest.mark.parametrize("summed", [False, True])
def test_a_fused_kernel(target, summed):
    graph = traced(
        lambda x, _: ([ts.tanh(x[0] + x[1])], []), [ts.ones(()), ts.ones(())], []
    ).graph()
    module = fused.emit_fused(graph, [fused.Reach.ELEMENT, fused.Reach.COLUMN], [summed], target)
    assert "fmla" in assembly(str(module), target)


def test_the_thread_team(target):
    assert "yield" in assembly(str(threads.emit_team(target)), target)
