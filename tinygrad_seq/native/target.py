"""The processor that code is generated for."""

from __future__ import annotations

import functools
import importlib
import os
import re
from typing import NamedTuple

import numpy as np

from tinygrad_seq.native.lock import compiling

OLDEST_LLVMLITE = (0, 45)  # as in pyproject.toml; another package may hold it back
_SWITCH = "TINYGRAD_SEQ_COMPILE"
_ENCODED_SWITCH = _SWITCH if os.name == "nt" else _SWITCH.encode()  # as `os.environ` keeps it


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int  # vector registers
    pointer_bits: int = 64

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def lanes(self, dtype: np.dtype) -> int:
        """How many values of `dtype` fill a vector. Without vectors, that is one."""
        return max(self.vector_bytes // dtype.itemsize, 1)


@functools.cache
def obstacle() -> str | None:
    """Why no machine code can be generated here, and the remedy. None if it can."""
    oldest = ".".join(map(str, OLDEST_LLVMLITE))
    try:
        with compiling:
            version = importlib.import_module("llvmlite").__version__
            if tuple(map(int, re.findall(r"\d+", version))) < OLDEST_LLVMLITE:
                return (
                    f"llvmlite {version} is older than {oldest}.\n"
                    "To compile, run `pip install --upgrade llvmlite`."
                )
            importlib.import_module("llvmlite.binding")
    except ModuleNotFoundError:
        return "llvmlite is not installed.\nTo compile, run `pip install llvmlite`."
    except (ImportError, OSError) as error:
        return (
            f"llvmlite does not load: {error}\n"
            "To compile, run `pip install --force-reinstall llvmlite`."
        )
    return None


def available() -> bool:
    """Whether machine code can be generated here."""
    return obstacle() is None


def compiles_by_default() -> bool:
    """Whether the user has left compiling on."""
    # For a missing name, `get` raises and catches two errors: a tenth of a small compiled call.
    if _ENCODED_SWITCH not in getattr(os.environ, "_data", (_ENCODED_SWITCH,)):
        return True
    return os.environ.get(_SWITCH) != "0"


def is_enabled() -> bool:
    """Whether to generate code that nobody asked for by name, as for a large array."""
    return compiles_by_default() and available()


def supports(dtype: np.dtype) -> bool:
    """Whether steps that use `dtype` can be compiled."""
    return dtype.kind != "f" or dtype.itemsize <= 8


@functools.cache
def host() -> Target:
    """This machine. On x86, `TINYGRAD_SEQ_VECTOR_BITS` (256 or 128) stands in for an older one."""
    with compiling:
        import llvmlite.binding as llvm

        try:
            features = llvm.get_host_cpu_features()
        except RuntimeError:  # LLVM cannot tell on some systems; the CPU's name then decides
            features = llvm.FeatureMap()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    target = Target(triple, cpu, features.flatten(), 16, 32)
    if not target.is_x86:
        return target

    bits = 512 if features.get("avx512vl") else 256 if features.get("avx2") else 128
    asked = os.environ.get("TINYGRAD_SEQ_VECTOR_BITS") or str(bits)
    if asked not in ("128", "256", "512"):
        raise ValueError(f"TINYGRAD_SEQ_VECTOR_BITS must be 128, 256 or 512, but is {asked!r}")
    if int(asked) < bits:
        bits = int(asked)
        target = target._replace(cpu="x86-64-v3" if bits == 256 else "x86-64", features="")
    return target._replace(vector_bytes=bits // 8, registers=32 if bits == 512 else 16)
