"""Freeing machine code. A mistake here ends the process."""

import gc
import threading

import pytest

from tinygrad_seq.native.jit import MachineCode
from tinygrad_seq.native.lock import compiling


def test_code_in_a_reference_cycle_is_freed():
    cycle = [MachineCode("define void @nothing() {\n ret void\n}")]
    engine = cycle[0]._engine
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert engine.closed


def test_the_collector_frees_all_parts_of_the_code_in_a_safe_order():
    for _ in range(3):
        cycle = [MachineCode("define void @nothing(i64 %unused) {\n ret void\n}")]
        cycle.append(cycle)
        gc.collect()
        assert cycle[0].function("nothing")(0) is None


def test_a_failed_compilation_that_its_traceback_keeps_in_a_cycle():
    for _ in range(3):
        with pytest.raises(RuntimeError, match="reference their own value") as failure:
            MachineCode("define void @wrong() {\n %a = add i64 %a, 1\n ret void\n}")
        failure.value.cycle = failure
        gc.collect()


def test_freeing_does_not_wait_for_a_thread_that_compiles():
    codes = [MachineCode("define void @nothing() {\n ret void\n}") for _ in range(2)]
    engines = [code._engine for code in codes]
    with compiling:
        collector = threading.Thread(target=lambda: codes.pop() and None)
        collector.start()
        collector.join(20)
        assert not collector.is_alive()
        assert not engines[1].closed
    codes.clear()
    assert all(engine.closed for engine in engines)
