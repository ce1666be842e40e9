"""From LLVM IR to functions that Python can call. llvmlite is imported on first use."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from tinygrad_seq.native.lock import compiling
from tinygrad_seq.native.target import Target, host

_symbols: dict[str, Callable[[], int]] = {}


def symbol(name: str, find: Callable[[], int]) -> str:
    """Let any module use the function `name`. `find` gives its address when one is linked."""
    _symbols[name] = find
    return name


def prepare(module: Any, target: Target) -> Any:
    """Verify and tidy a parsed module. Return a machine to generate its code."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, jit=True
    )
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The IR is vectorised and unrolled already. It only needs its variables put in registers.
    with (
        llvm.create_pipeline_tuning_options(speed_level=1) as options,
        llvm.create_pass_builder(machine, options) as builder,
        llvm.create_new_module_pass_manager() as passes,
    ):
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, builder)
    return machine


_dead: list[ExitStack] = []


def _free(parts: ExitStack) -> None:
    """Free code now, or else with the next that dies.

    It must not wait. The collector can call this inside llvmlite's own lock, which other libraries
    take too, while the thread that holds ours waits for that one.
    """
    _dead.append(parts)
    if compiling.acquire(blocking=False):
        try:
            while _dead:
                _dead.pop().close()
        finally:
            compiling.release()


class MachineCode:
    """A compiled module. Its functions are valid for as long as this object lives."""

    count = 0  # how many this process has compiled

    def __init__(self, text: str) -> None:
        # A context must outlive what was made in it. Left to itself, the collector of reference
        # cycles would close the context first, and the engine would then free its module twice.
        parts = ExitStack()
        weakref.finalize(self, _free, parts).atexit = False
        with compiling:
            import llvmlite.binding as llvm

            # A context of its own, since a context keeps every constant that it has seen.
            context = parts.enter_context(llvm.create_context())
            module = parts.enter_context(llvm.parse_assembly(text, context))
            machine = prepare(module, host())
            self._engine = parts.enter_context(llvm.create_mcjit_compiler(module, machine))
            for function in module.functions:
                if function.is_declaration and function.name in _symbols:
                    self._engine.add_global_mapping(function, _symbols[function.name]())
            self._engine.finalize_object()
            MachineCode.count += 1

    def address(self, name: str) -> int:
        with compiling:  # llvmlite takes a lock of its own here, which must come second
            return self._engine.get_global_value_address(name)

    def function(self, name: str, arguments: int = 1) -> Callable[..., None]:
        """A function of integers and addresses. Calling it releases the GIL."""
        return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * arguments)(self.address(name))


def keep_forever(value: Any) -> Any:
    """Never free `value`: a worker thread may still be using it while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value
