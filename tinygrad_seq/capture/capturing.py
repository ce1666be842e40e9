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
MAX_CONSTANT_BYTES = 1 << 26  # in a trace that is kept
_BYTES_OF_AN_ENTRY = 1 << 20  # of constants, which count as much as another kind of call

_BE_PURE = (
    "pass in what varies (for a step, in xs or in the state), draw noise with ts.random, return "
    "or ts.record what you want to see, and leave optimisers and other changes outside"
)


class Capture:
    """Runs the user's function `root` and records it. It may also get instances of `classes`.

    Attributes:
        bail_out: after `run`, why the trace cannot stand for the function; or None if it can.
    """

    def __init__(
        self, root: Any, classes: Iterable[type] = (), is_final: bool = False, is_step: bool = False
    ) -> None:
        self.walk, self.is_final, self.is_step = Walk(root, classes), is_final, is_step
        self.positions = {each.variable(): n for n, each in enumerate(self.walk.tensors)}
        self.stream, self.first_draw = position_in_stream()
        self.draws = 0
        self.around = [(each, len(each.keys), len(each.checks)) for each in traces()]

    def run(
        self, function: Function, inputs: Sequence[Tensor], as_given: bool = False
    ) -> list[Tensor]:
        """Call `function`, which is `root` on flat lists.

        Unless `as_given`, each input gets a node of its own, in case `root` also closes over it.
        """
        given = inputs if as_given else [_another(each) for each in inputs]
        self.trace = trace = Trace()
        trace.is_final, trace.is_step = self.is_final, self.is_step
        with passed([site for doubt in self.walk.doubts for site in doubt.sites]) as ran:
            results = trace.run(function, given)
        self.draws += sum(key.size for key in trace.keys)
        self.bail_out = trace.bail_out or self._impurity(ran)
        return results

    def _impurity(self, ran: set[Site]) -> str | None:
        for what, sites in self.walk.doubts:
            if not sites or (sites := [site for site in sites if site in ran]):
                return reason(
                    f"uses {what}, which may differ each time", self.line(sites), _BE_PURE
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

    def reaches(self, tensor: Tensor) -> bool:
        """Whether the walk found a tensor. Any other that the function used, it made itself."""
        return tensor.node in self.positions

    def accept(self, kind_of_call: Hashable, traced: Traced, details: Any) -> None:
        """Use the trace in place of this run and, unless it holds only for now, of later ones."""
        self.give_back_draws()
        if not (is_exported() or self.obstacle_to_reuse(traced)):
            self.keep(kind_of_call, traced, details)

    def give_back_draws(self) -> None:
        """The graph will make the run's random draws again."""
        self.stream.rewind(self.first_draw, self.draws)
        for trace, keys, checks in self.around:  # for which the run was no more than dead code
            del trace.keys[keys:], trace.checks[checks:]

    def _constants(self, traced: Traced) -> list[Tensor]:
        leaves = map(self.trace.leaves.__getitem__, traced.prologue.inputs)
        return [each for each in leaves if not self.reaches(each)]

    def obstacle_to_reuse(self, traced: Any) -> str | None:
        """Why guards could not tell whether the trace holds at a later call, if so."""
        constants, line = self._constants(traced), self.line
        if [each.node for each in self.walk.tensors] != list(self.positions):
            action = "uses two handles on one tensor, or one that another thread has updated"
            return reason(action, line(), "pass it as an argument")
        if any(map(self.reaches, self.trace.seen)):
            return reason("reads the values of a tensor in Python", line(), "use ts operations")
        if self.trace.indices and self._may_catch():
            return reason("may catch the error of a bad index", line(), "keep the index in range")
        if not self.walk.users_names.isdisjoint(("grad", "_grad")):
            return reason("reads .grad", line(self.walk.sites("grad")), "pass it as an argument")
        if any(each.is_tracked() for each in constants):
            return reason("makes a tensor that needs a gradient", line(), "make it outside")
        if _bytes(constants) > MAX_CONSTANT_BYTES:
            action = f"makes tensors from over {MAX_CONSTANT_BYTES >> 20} MB of other data"
            return reason(action, line(), "pass that data as an argument")
        return None

    def keep(self, kind_of_call: Hashable, traced: Traced, details: Any) -> bool:
        """Let later calls find the trace. Return False if the last several were of no such use."""
        constants = self._constants(traced)
        leaves = [self.trace.leaves[each] for each in traced.prologue.inputs]
        known = self.positions | {c.node: n for n, c in enumerate(constants, len(self.positions))}
        guards = Guards(self.walk, self.walk.alike)
        arrays = [(each.array, each.name) for each in constants]
        positions = [known[each.variable()] for each in leaves]
        key = _key(self.walk.objects[0], kind_of_call)
        alike = _kept.get(key) or _Alike()
        alike.add(Kept(guards, arrays, positions, traced, details, _bytes(constants)))
        _kept.put(key, alike, 1 + sum(each.nbytes for each in alike.traces) // _BYTES_OF_AN_ENTRY)
        return alike.misses <= MAX_ALIKE


def _bytes(tensors: list[Tensor]) -> int:
    return sum(each.array.nbytes for each in tensors)


def _another(tensor: Tensor) -> Tensor:
    other = apply(IDENTITY, (tensor,))
    other.name, other.__class__ = tensor.name, WeakTensor if type(tensor) is WeakTensor else Tensor
    return other


class Kept(NamedTuple):
    guards: Guards
    constants: list[tuple[Any, str | None]]
    leaves: list[int]  # their positions among the tensors that the guards reach, and the constants
    traced: Traced
    details: Any
    nbytes: int  # of the constants


class _Alike:
    """The traces for one kind of call, newest first."""

    def __init__(self) -> None:
        self.traces: list[Kept] = []
        self.misses = 0  # in a row

    def add(self, kept: Kept) -> None:
        self.misses += 1
        # A function that changes at every call should not pay for checking old traces.
        older = self.traces[: MAX_ALIKE - 1] if self.misses <= MAX_ALIKE else []
        self.traces = [kept, *[each for each in older if not each.guards.dead]]


_kept = Recent(MAX_KINDS_OF_CALL)


def kept_trace(root: Any, kind_of_call: Hashable) -> tuple[Kept, Sequence[Tensor]] | None:
    """A kept trace whose guards hold, if there is one, and the tensors that they reach."""
    alike: Any = _kept.get(_key(root, kind_of_call))
    for kept in alike.traces if alike else ():
        if (reached := kept.guards.reached(root)) is not None:
            alike.misses = 0
            return kept, reached
    return None


def reused(root: Any, kind_of_call: Hashable) -> tuple[Any, list[Tensor]] | None:
    """The details and the consts of such a trace."""
    if is_exported() or (found := kept_trace(root, kind_of_call)) is None:
        return None
    (_, constants, leaves, traced, details, _), known = found[0], list(found[1])
    for array, name in constants:  # new tensors, or graphs would share their nodes
        known.append(wrap(array) if name is None else wrap(array).named(name))
    return details, _consts(traced, list(map(known.__getitem__, leaves)))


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
