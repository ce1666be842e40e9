"""Writing LLVM IR as text: modules, functions, loops, branches, loads and stores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tinygrad_seq.native.target import Target
from tinygrad_seq.native.values import BOOL, INT, INT32, POINTER, Register, Type


class Module:
    def __init__(self, target: Target, attributes: str = "nounwind") -> None:
        """Every function gets the `attributes`."""
        self.target, self.attributes = target, attributes
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def function(self, name: str, *parameters: Type) -> Function:
        """Start a function that returns nothing."""
        self.functions[name] = Function(self, name, parameters)
        return self.functions[name]

    def declare(self, name: str, parameters: Sequence[Type], returns: Type | None = None) -> None:
        """Say that a function is defined elsewhere."""
        types = ", ".join(map(str, parameters))
        self.declarations[name] = f"declare {returns or 'void'} @{name}({types})"

    def __str__(self) -> str:
        return "\n".join([*self.declarations.values(), *map(str, self.functions.values())])


class Variable:
    """A value that can change. LLVM keeps it in a register."""

    def __init__(self, initial: Register) -> None:
        self.function, self.type = initial.function, initial.type
        self.slot = self.function.allocate(str(self.type))
        self.value = initial

    @property
    def value(self) -> Register:
        return self.function.emit(self.type, f"load {self.type}, {self.slot}")

    @value.setter
    def value(self, new: Register) -> None:
        self.function.do(f"store {new}, {self.slot}")


class Function:
    def __init__(self, module: Module, name: str, parameters: Sequence[Type]) -> None:
        self.module, self.name = module, name
        self.linkage = "external"  # or "internal", to hide its name from the linker
        self.numbers = itertools.count()
        self.parameters = [Register(self, each, f"%v{next(self.numbers)}") for each in parameters]
        self.allocations: list[str] = []
        self.lines: list[str] = []

    def __str__(self) -> str:
        parameters = ", ".join(map(str, self.parameters))
        header = (
            f"define {self.linkage} void @{self.name}({parameters}) {self.module.attributes} {{"
        )
        return "\n  ".join([header, *self.allocations, *self.lines, "ret void"]) + "\n}"

    def do(self, instruction: str) -> None:
        self.lines.append(instruction)

    def emit(self, type: Type, instruction: str) -> Register:
        result = Register(self, type, f"%v{next(self.numbers)}")
        self.lines.append(f"{result.name} = {instruction}")
        return result

    def constant(self, type: Type, number: Any) -> Register:
        return Register(self, type, type.spell(number))

    def integer(self, value: Any) -> Register:
        """`value`, which if it is a Python number becomes a 64-bit integer."""
        return value if isinstance(value, Register) else self.constant(INT, value)

    def pointer_to(self, task: Function | str) -> Register:
        """The address of a function of this module, or of a named `task(arguments, part)`."""
        if isinstance(task, str):
            self.module.declare(task, [POINTER, INT])
        return Register(self, POINTER, f"@{task if isinstance(task, str) else task.name}")

    def call(
        self, callee: Register | str, arguments: Sequence[Any], returns: Type | None = None
    ) -> Any:
        """Call a function through a pointer, or by a name that the linker will find."""
        arguments = [self.integer(each) for each in arguments]
        if isinstance(callee, str):
            self.module.declare(callee, [each.type for each in arguments], returns)
        name = f"@{callee}" if isinstance(callee, str) else callee.name
        instruction = f"call {returns or 'void'} {name}({', '.join(map(str, arguments))})"
        return self.emit(returns, instruction) if returns else self.do(instruction)

    # Control flow

    @contextmanager
    def when(self, condition: Register, rarely: bool = False) -> Iterator[None]:
        """What happens `rarely` stays a branch out of the way, which nothing waits for."""
        label = f"if{next(self.numbers)}"
        odds = ', !prof !{!"branch_weights", i32 1, i32 10000}' * rarely
        self.do(f"br {condition}, label %{label}, label %{label}.end{odds}\n{label}:")
        yield
        self.do(f"br label %{label}.end\n{label}.end:")

    @contextmanager
    def while_(self, condition: Callable[[], Register]) -> Iterator[None]:
        label = f"while{next(self.numbers)}"
        self.do(f"br label %{label}\n{label}:")
        self.do(f"br {condition()}, label %{label}.body, label %{label}.end\n{label}.body:")
        yield
        self.do(f"br label %{label}\n{label}.end:")

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any = 1) -> Iterator[Register]:
        """`for index in range(start, stop, step)`, for a positive step."""
        if type(start) is type(stop) is type(step) is int and start < stop <= start + step:
            yield self.integer(start)
            return
        label = f"for{next(self.numbers)}"
        # A 32-bit processor would need two registers for a wide counter.
        is_narrow = self.module.target.pointer_bits == 32 and {*map(type, (start, stop, step))} == {
            int
        }
        counter = Variable(self.constant(INT32, start) if is_narrow else self.integer(start))
        self.do(f"br {counter.value < stop}, label %{label}, label %{label}.end\n{label}:")
        index = counter.value
        yield index.to(INT) if is_narrow else index
        counter.value = following = index + step
        self.do(f"br {following < stop}, label %{label}, label %{label}.end\n{label}.end:")

    def vectors(self, start: Any, stop: Any, lanes: int) -> Iterator[tuple[Register, Any]]:
        """A loop over whole vectors, each with no mask, and then any rest with its mask."""
        whole = stop - (stop - start) % lanes
        with self.loop(start, whole, lanes) as index:
            yield index, None
        with self.when(whole < stop):
            yield whole, self.first_lanes(stop - whole, lanes)

    # Memory

    def allocate(self, what: str) -> Register:
        """Room on the stack."""
        result = Register(self, POINTER, f"%v{next(self.numbers)}")
        self.allocations.append(f"{result.name} = alloca {what}")
        return result

    def load(self, type: Type, address: Register, mask: Register | None = None) -> Register:
        """Read from an address, or from a vector of them. Lanes that `mask` leaves out are 0."""
        stored = type.stored
        if mask is None and not address.type.lanes:
            raw = self.emit(stored, f"load {stored}, {address}, align {stored.bits // 8}")
        else:
            verb = "gather" if address.type.lanes else "load"
            arguments = [*self._access(stored, address, mask), self.constant(stored, 0)]
            name = f"llvm.masked.{verb}.{stored.suffix}.{address.type.suffix}"
            raw = self.call(name, arguments, stored)
        return raw.to(type)

    def store(self, value: Register, address: Register, mask: Register | None = None) -> None:
        raw = value.to(value.type.stored)
        if mask is None and not address.type.lanes:
            self.do(f"store {raw}, {address}, align {raw.type.bits // 8}")
        else:
            if mask is not None and raw.type.kind != "f":
                # LLVM 22 folds a narrowing conversion into the store, and if it then sees that
                # only one lane is active, it writes that lane at its old, wider size.
                mask = self._hidden(mask)
            verb = "scatter" if address.type.lanes else "store"
            name = f"llvm.masked.{verb}.{raw.type.suffix}.{address.type.suffix}"
            self.call(name, [raw, *self._access(raw.type, address, mask)])

    def store_first(self, count: int, value: Register, address: Register) -> None:
        """Write the first `count` lanes. Only with AVX-512 is a mask as quick as a few pieces."""
        if self.module.target.vector_bytes == 64:
            return self.store(value, address, self.first_lanes(count, value.type.lanes))
        done = 0
        while done < count:
            piece = range(done, done + (1 << (count - done).bit_length() - 1))
            self.store(value.shuffle(piece), address + done * value.type.stored.bits // 8)
            done = piece.stop

    def _hidden(self, value: Register) -> Register:
        """`value`, in a form that the optimiser cannot see through."""
        stored = value.type.stored
        slot = self.allocate(str(stored))
        self.store(value, slot)
        return self.emit(stored, f"load volatile {stored}, {slot}").to(value.type)

    def _access(self, type: Type, address: Register, mask: Register | None) -> list[Register]:
        mask = self.constant(BOOL.times(type.lanes), True) if mask is None else mask
        return [address, self.constant(INT32, type.bits // 8), mask]

    def first_lanes(self, count: Any, lanes: int) -> Register:
        """A mask that is true for the first `count` lanes."""
        if isinstance(count, int):
            return self.constant(BOOL.times(lanes), [lane < count for lane in range(lanes)])
        numbers = self.constant(INT32.times(lanes), list(range(lanes)))
        return numbers < count.at_most(lanes).to(INT32).splat(lanes)

    def word(self, table: Register, index: Any, type: Type = INT) -> Register:
        """Entry `index` of a table of 64-bit integers or addresses."""
        return self.load(type, table + index * 8)

    def table(self, words: Sequence[Any]) -> Register:
        """A table of 64-bit integers and addresses, on the stack."""
        table = self.allocate(f"[{len(words)} x i64]")
        for index, word in enumerate(words):
            self.store(self.integer(word), table + index * 8)
        return table

    def copy_bytes(self, destination: Register, source: Register, count: Any) -> None:
        self.call("llvm.memcpy.p0.p0.i64", [destination, source, count, self.constant(BOOL, False)])

    def clear_bytes(self, destination: Register, count: Any) -> None:
        zero, volatile = self.constant(Type("u", 8), 0), self.constant(BOOL, False)
        self.call("llvm.memset.p0.i64", [destination, zero, count, volatile])

    def prefetch(self, address: Register, level: int = 1, to_write: bool = False) -> None:
        """Start bringing a line into the given level of cache. Any address is allowed."""
        hints = [self.constant(INT32, hint) for hint in (int(to_write), 4 - level, 1)]
        self.call("llvm.prefetch.p0", [address, *hints])
