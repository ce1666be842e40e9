"""What the figures were measured on, and the most arithmetic that it can do."""

import ctypes
import os
import platform
import timeit

import numpy as np
from llvmlite import binding, ir

from benchmarks.cases import operations

# Enough independent sums to hide the latency of two FMA units, and few enough for 16 registers.
CHAINS = 12
ROUNDS = 1_000_000


def describe():
    """The processor, its measured peak, and the settings that bear on speed."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {
        "processor": f"{binding.get_host_cpu_name()} ({platform.machine()})",
        "cores": cores,
        "gflops_per_core": max(_multiply_add_rate(width) for width in (4, 8, 16)) / 1e9,
        "system": platform.system(),
        "versions": {"Python": platform.python_version(), "NumPy": np.__version__},
        "settings": {
            name: value
            for name, value in os.environ.items()
            if name.endswith("_NUM_THREADS") or name.startswith("TINYGRAD_SEQ_")
        },
    }


def floor_milliseconds(case, machine):
    """The time of a classic cell's matrix products at the peak rate, on a core per row at most."""
    rate = machine["gflops_per_core"] * min(machine["cores"], case.shape.batch)
    return operations(case.cell, case.shape) / rate / 1e6


def _multiply_add_rate(width):
    """Float32 operations a second on one core, in a loop of nothing but vector multiply-adds.

    A matrix product always reaches less than this, so taking one as the peak would flatter us.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2
    )
    module = binding.parse_assembly(str(_multiply_add_loop(width)))
    with binding.create_mcjit_compiler(module, target) as engine:
        engine.finalize_object()
        loop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("loop"))
        data = np.full((CHAINS + 1, width), 0.5, np.float32)
        seconds = min(timeit.repeat(lambda: loop(data.ctypes.data), number=1, repeat=30))
    return 2 * width * CHAINS * ROUNDS / seconds


def _multiply_add_loop(width):
    """`loop(data)`: repeat `data[k] = data[k] * data[-1] + data[-1]` in registers."""
    vector, integer = ir.VectorType(ir.FloatType(), width), ir.IntType(32)
    module = ir.Module()
    fma = ir.Function(module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{width}f32")
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "loop")
    entry, body, end = (function.append_basic_block() for _ in range(3))
    builder = ir.IRBuilder(entry)
    places = [builder.gep(function.args[0], [integer(k)]) for k in range(CHAINS + 1)]
    *initial, factor = (builder.load(place, align=4) for place in places)
    builder.branch(body)

    builder.position_at_end(body)
    count, *sums = (builder.phi(kind) for kind in [integer] + [vector] * CHAINS)
    following = [builder.call(fma, [each, factor, factor]) for each in sums]
    done = builder.add(count, integer(1))
    for phi, first, later in zip([count, *sums], [integer(0), *initial], [done, *following]):
        phi.add_incoming(first, entry)
        phi.add_incoming(later, body)
    builder.cbranch(builder.icmp_signed("<", done, integer(ROUNDS)), body, end)

    builder.position_at_end(end)
    for value, place in zip(following, places):
        builder.store(value, place, align=4)
    builder.ret_void()
    return module
