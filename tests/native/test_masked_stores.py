"""A masked store writes its own lanes and nothing else, whatever conversion LLVM folds into it."""

import itertools

import llvmlite.binding as llvm
import numpy as np
import pytest

from tinygrad_seq.native import memory
from tinygrad_seq.native.jit import MachineCode, prepare
from tinygrad_seq.native.llvm_ir import Module
from tinygrad_seq.native.target import host
from tinygrad_seq.native.values import POINTER, Type

NARROWING = [
    *itertools.combinations(["int64", "int32", "int16", "int8"], 2),
    ("int32", "bool"),
    ("float64", "float32"),
    ("float32", "int8"),
]


@pytest.mark.parametrize("wide, narrow", NARROWING)
def test_only_the_active_lanes_are_written(wide, narrow):
    wide, narrow = np.dtype(wide), np.dtype(narrow)
    masks = [
        (np.arange(lanes) < active)[::direction]
        for lanes in (2, 4, 8, 16)
        for active in {1, 2, lanes // 2 + 1, lanes - 1}
        for direction in (1, -1)
    ]
    module = Module(host())
    code = module.function("run", POINTER, POINTER)
    source, out = code.parameters
    for n, mask in enumerate(masks):
        value = code.load(Type.of(wide, len(mask)), source).to(Type.of(narrow))
        flags = code.constant(Type.of(mask.dtype, len(mask)), mask.tolist())
        code.store(value, out + n * 32 * narrow.itemsize, flags)

    values = np.arange(1, 17).astype(wide)
    found = np.full((len(masks), 32 * narrow.itemsize), 0x55, np.uint8)
    expected = found.copy()
    for row, mask in zip(expected.view(narrow), masks):
        row[: len(mask)][mask] = values[: len(mask)][mask]
    built = MachineCode(str(module))
    built.function("run", 2)(memory.address(values), memory.address(found))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.skipif(not host().is_x86, reason="it reads x86 assembly")
def test_a_blend_does_not_become_a_masked_store():
    target = host()._replace(cpu="x86-64-v3", features="", vector_bytes=32)
    code = (module := Module(target)).function("update", POINTER)
    (address,) = code.parameters
    before = code.load(Type("f", 32, 8), address)
    code.store((before > 0).blend(before * before, before), address)
    parsed = llvm.parse_assembly(str(module))
    assembly = prepare(parsed, target).emit_assembly(parsed)
    assert "blend" in assembly and "maskmov" not in assembly
