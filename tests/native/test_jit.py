"""Freeing machine code. A mistake here ends the process."""

import gc

import pytest

from tinygrad_seq.native.jit import MachineCode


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
