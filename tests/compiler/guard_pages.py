"""Putting every buffer against a protected page, so that a stray access ends the process.

NumPy is given an allocator that maps each array by itself: a page for its size, a protected page,
the data, and another protected page. Fresh memory is filled with NaN, and freed memory is unmapped.
The pool and the tables of arguments are made to take exact arrays from that allocator.
"""

import array
import contextlib
import ctypes
import functools
import mmap
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np

from tinygrad_seq.compiler.runtime import fused, launch_list, program
from tinygrad_seq.native import large_matmul, memory
from tinygrad_seq.native.jit import MachineCode, keep_forever

SIDES = ("end", "start")
_SET_HANDLER = 304  # PyDataMem_SetHandler's place in NumPy's C API

# How each system reserves protected pages, opens some of them, and frees them all.
_UNIX = """
declare ptr @mmap(ptr, i64, i32, i32, i32, i64)
declare i32 @mprotect(ptr, i64, i32)
declare i32 @munmap(ptr, i64)

define ptr @reserve(i64 %size) {{
  %start = call ptr @mmap(ptr null, i64 %size, i32 0, i32 {flags}, i32 -1, i64 0)
  ret ptr %start
}}
define void @allow(ptr %start, i64 %size) {{
  call i32 @mprotect(ptr %start, i64 %size, i32 {access})
  ret void
}}
define void @release(ptr %start, i64 %size) {{
  call i32 @munmap(ptr %start, i64 %size)
  ret void
}}
"""
_WINDOWS = """
declare ptr @VirtualAlloc(ptr, i64, i32, i32)
declare i32 @VirtualFree(ptr, i64, i32)

define ptr @reserve(i64 %size) {
  %start = call ptr @VirtualAlloc(ptr null, i64 %size, i32 8192, i32 1) ; MEM_RESERVE, NOACCESS
  ret ptr %start
}
define void @allow(ptr %start, i64 %size) {
  call ptr @VirtualAlloc(ptr %start, i64 %size, i32 4096, i32 4) ; MEM_COMMIT, READWRITE
  ret void
}
define void @release(ptr %start, i64 %size) {
  call i32 @VirtualFree(ptr %start, i64 0, i32 32768) ; MEM_RELEASE
  ret void
}
"""
# Native, because NumPy frees arrays while exceptions are pending and as the interpreter exits.
_ALLOCATOR = """
declare ptr @memset(ptr, i32, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare i64 @llvm.umin.i64(i64, i64)

define i64 @in_pages(i64 %size) {{
  %more = add i64 %size, {page_less_one}
  %whole = and i64 %more, -{page}
  ret i64 %whole
}}
define ptr @header(ptr %data) {{
  %address = ptrtoint ptr %data to i64
  %page = and i64 %address, -{page}
  %start = sub i64 %page, {two_pages}
  %header = inttoptr i64 %start to ptr
  ret ptr %header
}}
define ptr @guarded_malloc(ptr %context, i64 %size) {{
  %room = call i64 @in_pages(i64 %size)
  %total = add i64 %room, {three_pages}
  %header = call ptr @reserve(i64 %total)
  %first = getelementptr i8, ptr %header, i64 {two_pages}
  call void @allow(ptr %header, i64 {page})
  call void @allow(ptr %first, i64 %room)
  call ptr @memset(ptr %first, i32 255, i64 %room)
  store i64 %size, ptr %header
  %spare = sub i64 %room, %size
  %skip = mul i64 %spare, {at_end}
  %data = getelementptr i8, ptr %first, i64 %skip
  ret ptr %data
}}
define ptr @guarded_calloc(ptr %context, i64 %count, i64 %each) {{
  %size = mul i64 %count, %each
  %data = call ptr @guarded_malloc(ptr null, i64 %size)
  call ptr @memset(ptr %data, i32 0, i64 %size)
  ret ptr %data
}}
define void @guarded_free(ptr %context, ptr %data, i64 %hint) {{
  %is_null = icmp eq ptr %data, null
  br i1 %is_null, label %done, label %unmap
unmap:
  %header = call ptr @header(ptr %data)
  %size = load i64, ptr %header
  %room = call i64 @in_pages(i64 %size)
  %total = add i64 %room, {three_pages}
  call void @release(ptr %header, i64 %total)
  br label %done
done:
  ret void
}}
define ptr @guarded_realloc(ptr %context, ptr %old, i64 %size) {{
  %new = call ptr @guarded_malloc(ptr null, i64 %size)
  %header = call ptr @header(ptr %old)
  %before = load i64, ptr %header
  %common = call i64 @llvm.umin.i64(i64 %before, i64 %size)
  call ptr @memcpy(ptr %new, ptr %old, i64 %common)
  call void @guarded_free(ptr null, ptr %old, i64 0)
  ret ptr %new
}}
"""


class _Handler(ctypes.Structure):
    """NumPy's `PyDataMem_Handler`."""

    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", ctypes.c_void_p),
        ("functions", ctypes.c_void_p * 4),
    )


def _python_api(name, returns, *takes):
    return ctypes.PYFUNCTYPE(returns, *takes)((name, ctypes.pythonapi))


def _system_calls():
    if sys.platform == "win32":
        return _WINDOWS
    flags, access = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ | mmap.PROT_WRITE
    return _UNIX.format(flags=flags, access=access)


@functools.cache
def _handler(side):
    page = mmap.PAGESIZE
    text = _ALLOCATOR.format(
        page=page,
        page_less_one=page - 1,
        two_pages=2 * page,
        three_pages=3 * page,
        at_end=int(side == "end"),
    )
    code = keep_forever(MachineCode(_system_calls() + text))
    functions = [code.address(f"guarded_{n}") for n in ("malloc", "calloc", "realloc", "free")]
    handler = keep_forever(_Handler(b"guarded", 1, None, tuple(functions)))
    pointer = ctypes.c_void_p
    new_capsule = _python_api("PyCapsule_New", ctypes.py_object, pointer, ctypes.c_char_p, pointer)
    return new_capsule(ctypes.addressof(handler), keep_forever(b"mem_handler"), None)


def _set_handler(capsule):
    open_capsule = _python_api(
        "PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p
    )
    table = ctypes.cast(
        open_capsule(np._core.multiarray._ARRAY_API, None), ctypes.POINTER(ctypes.c_void_p)
    )
    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(table[_SET_HANDLER])(capsule)


class _ExactLease:
    def __init__(self, size):
        self.block = np.empty(size, np.uint8)
        self.address = memory.address(self.block)


class _Table(np.ndarray):
    """Stands in for `array.array`."""

    def __new__(cls, code, words):
        return np.array(array.array(code, words)).view(cls)

    def buffer_info(self):
        return memory.address(self), len(self)


@contextlib.contextmanager
def guarded(side):
    """Within the block, each new buffer has a protected page right at its "end" or its "start"."""
    before = _set_handler(_handler(side))
    try:
        with (
            mock.patch.object(memory, "Lease", _ExactLease),
            mock.patch.object(memory, "aligned", np.empty),
            mock.patch.object(launch_list, "SMALL_SCRATCH", -1),
            mock.patch.object(program, "array", SimpleNamespace(array=_Table)),
            mock.patch.object(fused, "array", SimpleNamespace(array=_Table)),
            mock.patch.object(large_matmul, "array", SimpleNamespace(array=_Table)),
        ):
            yield
    finally:
        _set_handler(before)
