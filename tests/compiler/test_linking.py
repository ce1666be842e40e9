"""Generated code depends on nothing in the process that made it, and LLVM loads only for it."""

import os
import subprocess
import sys
from pathlib import Path

import tinygrad_seq as ts

LARGE_WORK = """
import sys, numpy as np, tinygrad_seq as ts
table = ts.ones((50, 256), requires_grad=True)
rows = ts.embedding(table, np.arange(1024) % 50)
ts.cross_entropy(ts.tanh(rows @ ts.ones((256, 256))), np.zeros(1024, int)).backward()
ts.nn.Recurrent(ts.nn.RNNCell(256, 256))(rows.numpy()[:6].reshape(3, 2, 256))[0].sum().backward()
"""
PRINT_MODULES = """
import hashlib
from tinygrad_seq.native import jit
compile = jit.MachineCode.__init__
def announce(self, text):
    print("fork_join" in text, hashlib.sha256(text.encode()).hexdigest())
    compile(self, text)
jit.MachineCode.__init__ = announce
"""


def printed(script, compile):
    settings = {"TINYGRAD_SEQ_COMPILE": compile, "PYTHONPATH": str(Path(ts.__file__).parents[1])}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=os.environ | settings, text=True).split()


def test_two_processes_write_the_same_llvm_ir():
    first, second = (printed(PRINT_MODULES + LARGE_WORK, "1") for _ in range(2))
    assert first.count("True") >= 5
    assert first == second


def test_the_import_loads_only_the_engine_and_scan_stays_a_function():
    script = """
import sys, tinygrad_seq as ts
print([f"tinygrad_seq.{each}" in sys.modules for each in ("ir", "capture", "compiler")].count(True))
from tinygrad_seq.scan.api import scan
print(ts.scan is scan)
"""
    assert printed(script, "1") == ["0", "True"]


def test_with_compiling_off_large_arrays_load_no_llvm():
    assert printed(LARGE_WORK + "print('llvmlite' in sys.modules)", "0") == ["False"]
