"""Typed LLVM values with Python's operators, so that generated code reads like its maths."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from tinygrad_seq.native.llvm_ir import Function


class Type(NamedTuple):
    kind: str  # as NumPy's: "f", "i", "u" or "b"; and "p" for a pointer
    bits: int
    lanes: int = 0  # 0 for a scalar

    @staticmethod
    def of(dtype: np.dtype, lanes: int = 0) -> Type:
        return Type(dtype.kind, 1 if dtype.kind == "b" else 8 * dtype.itemsize, lanes)

    def times(self, lanes: int) -> Type:
        return Type(self.kind, self.bits, lanes)

    @property
    def stored(self) -> Type:
        """The type in memory, where a boolean takes a byte."""
        return Type("u", 8, self.lanes) if self.kind == "b" else self

    @property
    def suffix(self) -> str:
        """The type as the names of intrinsics spell it."""
        element = "p0" if self.kind == "p" else f"{'f' if self.kind == 'f' else 'i'}{self.bits}"
        return f"v{self.lanes}{element}" if self.lanes else element

    @functools.cache  # noqa: B019 - there are few types, and every instruction spells some
    def __str__(self) -> str:
        if self.kind == "f":
            element = {16: "half", 32: "float", 64: "double"}[self.bits]
        else:
            element = "ptr" if self.kind == "p" else f"i{self.bits}"
        return f"<{self.lanes} x {element}>" if self.lanes else element

    def spell(self, number: Any) -> str:
        """A constant of this type: one number for all lanes, or a sequence of them."""
        if type(number) is int and self is INT and number.bit_length() < 64:  # as most are
            return str(number)
        element = self.times(0)
        if isinstance(number, Sequence):
            return f"<{', '.join(f'{element} {element.spell(each)}' for each in number)}>"
        if self.lanes:
            return f"splat ({element} {element.spell(number)})"
        if self.kind == "f":
            exact = float(np.dtype(f"f{self.bits // 8}").type(number))
            return "0x" + struct.pack(">d", exact).hex().upper()
        if self.kind == "p":
            assert number == 0, "code holds no address, so that it is good in any process"
            return "null"
        if self.kind == "b":
            return "true" if number else "false"
        half = 1 << (self.bits - 1)
        return str((int(number) + half) % (2 * half) - half)


INT, INT32, BOOL, POINTER = Type("i", 64), Type("i", 32), Type("b", 1), Type("p", 64)


def _operator(integer: str, floating: str = "", unsigned: str = "", reflected: bool = False) -> Any:
    def method(self: Register, other: Any) -> Register:
        if self.type.kind == "p":
            return self.offset(other)
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        name = {"f": floating, "i": integer}.get(self.type.kind, unsigned or integer)
        return self.function.emit(self.type, f"{name} {a}, {b.name}")

    return method


def _comparison(name: str) -> Any:
    def method(self: Register, other: Any) -> Register:
        if self.type.kind == "f":  # only != holds for NaN
            instruction = "fcmp une" if name == "ne" else f"fcmp o{name}"
        else:
            sign = "" if name in ("eq", "ne") else "s" if self.type.kind == "i" else "u"
            instruction = f"icmp {sign}{name}"
        result = BOOL.times(self.type.lanes)
        return self.function.emit(result, f"{instruction} {self}, {self.like(other).name}")

    return method


class Register:
    """The result of an instruction, or a constant. Using an operator emits an instruction.

    Adding to a pointer moves it by bytes. Integer `//` and `%` round toward zero, as LLVM's do.
    """

    __slots__ = ("function", "name", "type")

    def __init__(self, function: Function, type: Type, name: str) -> None:
        self.function, self.type, self.name = function, type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the code runs; use `when` or `select`")

    __add__ = __radd__ = _operator("add", "fadd")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__ = _operator("sdiv", unsigned="udiv")
    __mod__ = _operator("srem", "frem", "urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", unsigned="lshr")
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")

    def __neg__(self) -> Register:
        return self.function.emit(self.type, f"fneg {self}") if self.type.kind == "f" else 0 - self

    def __invert__(self) -> Register:
        return self ^ -1

    def like(self, value: Any) -> Register:
        """`value`, which if it is a Python number takes this register's type."""
        return value if isinstance(value, Register) else self.function.constant(self.type, value)

    def offset(self, distance: Any) -> Register:
        if isinstance(distance, int) and distance == 0:
            return self
        distance = self.function.integer(distance)
        result = POINTER.times(distance.type.lanes)
        return self.function.emit(result, f"getelementptr i8, {self}, {distance}")

    def select(self, if_true: Any, if_false: Any) -> Register:
        """One value or the other, by this condition."""
        model = if_true if isinstance(if_true, Register) else if_false
        model = self.function.integer(model)
        a, b = model.like(if_true), model.like(if_false)
        return self.function.emit(model.type, f"select {self}, {a}, {b}")

    def blend(self, if_true: Any, if_false: Any) -> Register:
        """`select`, for a result that is stored where one of the two was loaded.

        LLVM would make that a masked store, which without AVX-512 can be ten times slower.
        """
        chosen = self.select(if_true, if_false)
        return self.function.emit(chosen.type, f"freeze {chosen}")

    def at_most(self, limit: Any) -> Register:
        """The smaller of the two. NaN in this register stays NaN."""
        return (self > limit).select(self.like(limit), self)

    def at_least(self, limit: Any) -> Register:
        """The larger of the two. NaN in this register stays NaN."""
        return (self < limit).select(self.like(limit), self)

    def intrinsic(self, name: str, *others: Any) -> Register:
        """Call one of LLVM's functions whose arguments and result all have this type."""
        arguments = [self, *map(self.like, others)]
        return self.function.call(f"llvm.{name}.{self.type.suffix}", arguments, self.type)

    def fma(self, factor: Any, addend: Any) -> Register:
        """`self * factor + addend`, in one instruction where the processor has it."""
        return self.intrinsic("fmuladd", factor, addend)

    def bits_as(self, kind: str) -> Register:
        """The same bits as another kind of number."""
        result = self.type._replace(kind=kind)
        return self.function.emit(result, f"bitcast {self} to {result}")

    def to(self, element: Type) -> Register:
        """Convert each lane, as NumPy's `astype` does."""
        old, new = self.type, element.times(self.type.lanes)
        if old == new:
            return self
        if new.kind == "b":
            return self != 0
        if old.kind == "b" and new.kind == "f":
            return self.select(self.function.constant(new, 1), 0)
        if "p" in (old.kind, new.kind):
            instruction = "ptrtoint" if old.kind == "p" else "inttoptr"
        elif old.kind == new.kind == "f":
            instruction = "fpext" if new.bits > old.bits else "fptrunc"
        elif new.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        elif old.kind == "f":
            # Out of range the result is arbitrary. Freezing it makes it one fixed number, so that
            # a bounds check on it still holds.
            wide = new if new.bits == 64 else INT.times(new.lanes)
            instruction = "fptoui" if wide.kind == "u" else "fptosi"
            whole = self.function.emit(wide, f"{instruction} {self} to {wide}")
            return self.function.emit(wide, f"freeze {whole}").to(new)
        elif old.bits == new.bits:
            return Register(self.function, new, self.name)
        else:
            instruction = "trunc" if new.bits < old.bits else "sext" if old.kind == "i" else "zext"
        return self.function.emit(new, f"{instruction} {self} to {new}")

    def splat(self, lanes: int) -> Register:
        """A vector with this scalar in every lane."""
        zeros = self.function.constant(self.type.times(lanes), 0)
        return zeros.with_lane(0, self).shuffle([0] * lanes)

    def any(self) -> Register:
        """Whether any lane of a mask is true."""
        return self.function.call(f"llvm.vector.reduce.or.{self.type.suffix}", [self], BOOL)

    def lane(self, index: int) -> Register:
        return self.function.emit(self.type.times(0), f"extractelement {self}, i32 {index}")

    def with_lane(self, index: int, value: Register) -> Register:
        return self.function.emit(self.type, f"insertelement {self}, {value}, i32 {index}")

    def shuffle(self, picks: Sequence[int], other: Any = 0) -> Register:
        """The chosen lanes of this vector followed by `other`."""
        mask = self.function.constant(INT32.times(len(picks)), list(picks))
        result = self.type.times(len(picks))
        return self.function.emit(result, f"shufflevector {self}, {self.like(other)}, {mask}")
