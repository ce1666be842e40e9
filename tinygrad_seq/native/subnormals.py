"""Flushing subnormal results to zero. Vanishing gradients make many, and they can be very slow."""

from collections.abc import Iterator
from contextlib import contextmanager

from tinygrad_seq.native.ir import Function
from tinygrad_seq.native.values import INT, INT32

_X86_FLUSH_TO_ZERO = 1 << 15  # in MXCSR
_ARM_FLUSH_TO_ZERO = 1 << 24  # in FPCR


@contextmanager
def flushed(code: Function) -> Iterator[None]:
    """Flush within the block, and put the thread's floating-point mode back after it."""
    if code.module.target.is_x86:
        before, during = code.allocate("i32"), code.allocate("i32")
        code.call("llvm.x86.sse.stmxcsr", [before])
        code.store(code.load(INT32, before) | _X86_FLUSH_TO_ZERO, during)
        code.call("llvm.x86.sse.ldmxcsr", [during])
        yield
        code.call("llvm.x86.sse.ldmxcsr", [before])
    elif code.module.target.is_arm:
        before = code.call("llvm.aarch64.get.fpcr", [], INT)
        code.call("llvm.aarch64.set.fpcr", [before | _ARM_FLUSH_TO_ZERO])
        yield
        code.call("llvm.aarch64.set.fpcr", [before])
    else:
        yield
