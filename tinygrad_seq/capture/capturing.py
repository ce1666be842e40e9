"""Deciding whether a trace can stand for a function, now and at later calls.

It can now if the function changed nothing that the walk found, and used nothing in doubt. It can
later for as long as the guards hold. Nothing is ever undone: the function has only run, as it would
have anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from tinygrad_seq.autograd.mode import is_exported, thread
from tinygrad_seq.autograd.operation import apply
from tinygrad_seq.autograd.place import Line, caller, line_of
from tinygrad_seq.autograd.tensor import Tensor, WeakTensor, wrap
from tinygrad_seq.capture.bytecode import Site, passed
from tinygrad_seq.capture.guards import Guards
from tinygrad_seq.capture.trace import Function, Trace, Traced, reason, traces
from tinygrad_seq.capture.walk import Walk
from tinygrad_seq.ir.graph import evaluate
from tinygrad_seq.native.cache import Recent
from tinygrad_seq.ops.gradient_flow import IDENTITY
from tinygrad_seq.ops.random import position_in_stream

MAX_KINDS_OF_CALL = 512
MAX_ALIKE = 8  # traces for one kind of call, such as one with dropout and one without
MAX_CONSTANT_BYTES = 1 << 20  # in a trace that is kept

_BE_PURE = (
    "carry what changes in the state, pass what varies in xs, draw noise with ts.random, and "
    "return or ts.record what you want to see"
)


class Capture:
    """Runs the user's function `root` and records it. It may also get instances of `classes`.

    Attributes:
        bail_out: after `run`, why the trace cannot stand for the function; or None if it can.
    """

    def __init__(self, root: Any, classes: Iterable[type] = ()) -> None:
        self.walk = Walk(root, classes)
        self.positions = {each.variable(): n for n, each in enumerate(self.walk.tensors)}
        self.stream, self.first_draw = position_in_stream()
        self.draws = 0
        self.around = [(each, len(each.keys), len(each.checks)) for each in traces()]

    def run(self, function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Call `function`, which is `root` on flat lists."""
        # Each input gets a node of its own, in case the function also closes over it.
        given = [_another(each) for each in inputs]
        self.trace = trace = Trace()
        with passed([site for doubt in self.walk.doubts for site in doubt.sites]) as ran:
            results = trace.run(function, given)
        self.draws += sum(key.size for key in trace.keys)
        self.bail_out = trace.bail_out or self._impurity(ran)
        return results

    def _impurity(self, ran: set[Site]) -> str | None:
        for what, sites in self.walk.doubts:
            if not sites or (sites := [site for site in sites if site in ran]):
                return reason(
                    f"uses {what}, which may differ at each step", self.line(sites), _BE_PURE
                )
        if change := self.walk.change():
            return reason(f"changes {change[0]}", self.line(self.walk.sites(change[1])), _BE_PURE)
        if self._may_catch() and any(map(self.trace.varies, self.trace.indices)):
            remedy = "keep the index in range with ts.where or ts.clip"
            return reason("may catch the error of a bad index", self.line(), remedy)
        return None

    def _may_catch(self) -> bool:
        return any("catches" in each.notes for each in self.walk.codes.values())

    def line(self, sites: Sequence[Site] = ()) -> Line:
        """The likeliest of `sites` in the user's code, or else where the function starts."""
        codes = list(self.walk.codes)
        if sites := [
            site for site in sites if site.code.co_filename in {c.co_filename for c in codes}
        ]:
            site = min(sites, key=lambda site: site.is_load)
            return line_of((site.code, site.offsets[-1]))
        codes = [code for code in codes if code.co_name == "forward"] or codes
        return line_of((codes[0], -1) if codes else caller())

    def consts(self, traced: Traced) -> list[Tensor]:
        """The trace's consts, computed outside the function."""
        return _consts(traced, [self.trace.leaves[each] for each in traced.prologue.inputs])

    def accept(self, kind_of_call: Hashable, traced: Traced, details: Any) -> None:
        """Give back the random draws, which the graph will make again.

        Unless the trace holds only for now, `reused` will then give `details` and new consts.
        """
        self.stream.rewind(self.first_draw, self.draws)
        for trace, keys, checks in self.around:  # for which the run was no more than dead code
            del trace.keys[keys:], trace.checks[checks:]
        if is_exported():
            return
        if [each.node for each in self.walk.tensors] != list(self.positions):
            return  # two share a node, or another thread has updated one
        leaves = [self.trace.leaves[each] for each in traced.prologue.inputs]
        constants = [each for each in leaves if each.node not in self.positions]
        if (
            any(each.node in self.positions for each in self.trace.seen)
            or (self.trace.indices and self._may_catch())
            or any(each.is_tracked() for each in constants)
            or sum(each.array.nbytes for each in constants) > MAX_CONSTANT_BYTES
            or not self.walk.users_names.isdisjoint(("grad", "_grad"))
        ):
            return
        known = self.positions | {c.node: n for n, c in enumerate(constants, len(self.positions))}
        guards = Guards(self.walk.reads, self.walk.objects, self.walk.alike)
        arrays = [(each.array, each.name) for each in constants]
        kept = _Kept(guards, arrays, [known[each.variable()] for each in leaves], traced, details)
        key = _key(self.walk.objects[0], kind_of_call)
        (_kept.get(key) or _kept.put(key, _Alike())).add(kept)


def _another(tensor: Tensor) -> Tensor:
    other = apply(IDENTITY, (tensor,))
    other.name, other.__class__ = tensor.name, WeakTensor if type(tensor) is WeakTensor else Tensor
    return other


class _Kept(NamedTuple):
    guards: Guards
    constants: list[tuple[Any, str | None]]
    leaves: list[int]  # their positions among the tensors that the guards reach, and the constants
    traced: Traced
    details: Any


class _Alike:
    """The traces for one kind of call, newest first."""

    def __init__(self) -> None:
        self.traces: list[_Kept] = []
        self.misses = 0  # in a row

    def add(self, kept: _Kept) -> None:
        self.misses += 1
        # A function that changes at every call should not pay for checking old traces.
        older = self.traces[: MAX_ALIKE - 1] if self.misses <= MAX_ALIKE else []
        self.traces = [kept, *[each for each in older if not each.guards.dead]]


_kept = Recent(MAX_KINDS_OF_CALL)


def reused(root: Any, kind_of_call: Hashable) -> tuple[Any, list[Tensor]] | None:
    """The details and the consts of a kept trace whose guards hold, if there is one."""
    alike: Any = None if is_exported() else _kept.get(_key(root, kind_of_call))
    for guards, constants, leaves, traced, details in alike.traces if alike else ():
        if (reached := guards.reached(root)) is not None:
            alike.misses, known = 0, list(reached)
            for array, name in constants:  # new tensors, or graphs would share their nodes
                known.append(wrap(array) if name is None else wrap(array).named(name))
            return details, _consts(traced, list(map(known.__getitem__, leaves)))
    return None


def _key(root: Any, kind_of_call: Hashable) -> Hashable:
    """It holds ids, which only narrow the search: the guards decide."""
    while type(root) in (tuple, functools.partial):
        root = root[0] if type(root) is tuple else root.func
    owner = root.__self__ if type(root) is MethodType else root
    mode = thread.mode
    code = id(owner.__code__ if type(owner) is FunctionType else owner)
    return code, mode.recording, mode.evaluating, mode.default_float, mode.source, kind_of_call


def _consts(traced: Traced, leaves: list[Tensor]) -> list[Tensor]:
    return evaluate(traced.prologue, leaves)[: len(traced.consts)]
