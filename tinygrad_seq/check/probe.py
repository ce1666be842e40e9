"""Watching a function run, to see what it uses that a walk of its objects did not show."""

from __future__ import annotations

import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from tinygrad_seq.autograd.mode import Observer, override, thread
from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.autograd.place import is_ours
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.parts import named_globals

WAYS_OUT = {Tensor.numpy.__code__, Tensor.item.__code__}


@contextmanager
def watching_calls(on_call: Callable[[FrameType], None]) -> Iterator[None]:
    """Show `on_call` each call of a Python function on this thread, unless a profiler is at work.

    Leaving the graph is not an operation, so it takes Python's profiling hook to see it.
    """
    if sys.getprofile() is not None:
        yield
        return
    try:
        sys.setprofile(lambda frame, event, _: on_call(frame) if event == "call" else None)
        yield
    finally:
        sys.setprofile(None)


class Probe(Observer):
    """Notes the tensors, modules and code that take part in a run.

    Attributes:
        tensors: those that were read but not computed, by id, as long as they live.
        modules: likewise, the outer before the inner.
    """

    def __init__(self) -> None:
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._computed: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._globals: dict[CodeType, dict[str, Any]] = {}
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        self._handlers = {getattr(getattr(h, "func", h), "__code__", None) for h in handlers}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block."""
        with override(observers=(self,)), watching_calls(self._on_call):
            yield

    def names(self, generator: Any) -> bool:
        """Whether any code that ran names a method of `generator`, such as `np.random.rand`."""
        return any(
            callable(value) and getattr(value, "__self__", None) is generator
            for code, space in self._globals.items()
            if not is_ours(code.co_filename)
            for _, _, value in named_globals(code, space)
        )

    def on_forward(self, operation: Operation, inputs: Sequence[Tensor], out: Tensor) -> None:
        self._computed[id(out)] = out
        for tensor in inputs:
            self._on_read(tensor)
        scopes = list(thread.mode.scope.outward()) if thread.mode.scope else []
        for scope in reversed(scopes):
            module = scope.module and scope.module()
            if module is not None and id(module) not in self.modules and not self._interrupted():
                self.modules[id(module)] = module

    def _on_read(self, tensor: Tensor) -> None:
        known = id(tensor) in self._computed or id(tensor) in self.tensors
        if not known and not self._interrupted():
            self.tensors[id(tensor)] = tensor

    def _on_call(self, frame: FrameType) -> None:
        if frame.f_code not in self._globals and not self._interrupted():
            self._globals[frame.f_code] = frame.f_globals
        if frame.f_code in WAYS_OUT:
            self._on_read(frame.f_locals["self"])

    def _interrupted(self) -> bool:
        """Whether a signal handler is running, which is no part of the function."""
        here = sys._getframe()
        return any(frame.f_code in self._handlers for frame, _ in traceback.walk_stack(here))
