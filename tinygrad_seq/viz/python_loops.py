"""Finding the time steps of a loop that was written in Python, without `scan`.

Such a loop leaves no mark on the graph but repetition: the same lines run again, in the same
modules. A wrong guess here changes how the picture is arranged, and none of its nodes or numbers.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.place import Loop, Scope
from tinygrad_seq.ir.scan import Scan
from tinygrad_seq.viz.python_names import settled
from tinygrad_seq.viz.timeline import moment_of, scopes_around

LONGEST_CALL = 32  # more operations in a row from one spot are a loop, not a softmax or a loss
WORTH_FOLDING = 16  # this many rounds get steps even if they don't look like a recurrence


class Call(NamedTuple):
    """The operations that one call in the user's code recorded."""

    site: Hashable
    nodes: list[FunctionNode]


def scopes_in_python_loops(nodes: list[FunctionNode]) -> dict[FunctionNode, Scope]:
    """For each node that ran in a Python loop, its scope as if that loop had been a scan."""
    scopes: dict[FunctionNode, Scope] = {}
    lengths = set()
    for scanned, stretch in itertools.groupby(nodes, _is_scanned):
        for calls in () if scanned else _repeating(list(_calls(list(stretch)))):
            rounds = _rounds(calls)
            # A loop as long as an earlier one, such as an output layer's, goes over the same steps.
            if len(rounds) in lengths or len(rounds) >= WORTH_FOLDING or _is_recurrence(rounds):
                lengths.add(len(rounds))
                scopes |= _as_scan(rounds)
    return scopes


def _as_scan(rounds: list[list[FunctionNode]]) -> dict[FunctionNode, Scope]:
    """Put a step between the module calls that hold the loop and those that its body makes."""
    first, last = scopes_around(rounds[0][0]), scopes_around(rounds[-1][0])
    around = [scope for scope in first if scope in last]
    loop = Loop(len(rounds), False, None)
    scopes = {}
    for step, nodes in enumerate(rounds):
        for node in nodes:
            scope = Scope(around[-1] if around else None, loop=loop, step=step)
            for call in scopes_around(node):
                scope = scope if call in around else call.inside(scope)
            scopes[node] = scope
    return scopes


def _is_scanned(node: FunctionNode) -> bool:
    return isinstance(node.operation, Scan) or moment_of(node.scope) is not None


def _calls(nodes: list[FunctionNode]) -> Iterator[Call]:
    for (source, scope), group in itertools.groupby(nodes, lambda n: (settled(n.source), n.scope)):
        modules = tuple(id(each.module) for each in scope.outward()) if scope else ()
        run = list(group)
        if len(run) <= LONGEST_CALL:
            yield Call((source, modules), run)
        else:
            yield from (Call((source, modules, node.name), [node]) for node in run)


def _repeating(calls: list[Call]) -> Iterator[list[Call]]:
    """The stretches of `calls` in which sites come round again."""
    last = {call.site: index for index, call in enumerate(calls)}
    start = end = 0
    for index, call in enumerate(calls):
        end = max(end, last[call.site])
        if index == end:
            if end > start:
                yield calls[start : end + 1]
            start = end = index + 1


def _rounds(calls: list[Call]) -> list[list[FunctionNode]]:
    """Cut one loop's calls into its rounds, by a site that runs once in each."""
    counts = Counter(call.site for call in calls)
    # A helper's sites run several times a round, and those under an `if` less than once.
    repeats = sorted(count for count in counts.values() if count > 1)
    length = repeats[len(repeats) // 4]
    # Work on a constant initial state is not recorded, so its sites miss the first round.
    length += length + 1 in repeats
    anchor = next(call for call in calls if counts[call.site] == length)
    marks = [index for index, call in enumerate(calls) if call.site == anchor.site]
    code, offset = anchor.nodes[0].source

    def leads_the_anchor(call: Call) -> bool:
        its_code, its_offset = call.nodes[0].source
        return counts[call.site] < length and its_code is code and its_offset < offset

    starts = [0]
    for previous, mark in itertools.pairwise(marks):
        start = max(mark - marks[0], previous + 1)
        while start > previous + 1 and leads_the_anchor(calls[start - 1]):
            start -= 1
        starts.append(start)
    bounds = itertools.pairwise([*starts, len(calls)])
    return [[node for call in calls[start:end] for node in call.nodes] for start, end in bounds]


def _is_recurrence(rounds: list[list[FunctionNode]]) -> bool:
    """Whether the last round continues the one before it, with no weights of its own.

    A loop over the layers of a network repeats its lines too, but with new weights each time.
    """
    before, last = rounds[-2:]
    earlier = set(before)
    continues = any(variable.creator in earlier for node in last for variable in node.inputs)
    weights = _weights(last)
    return continues and (not weights or not weights.isdisjoint(_weights(before)))


def _weights(nodes: list[FunctionNode]) -> set[Variable]:
    inputs = (variable for node in nodes for variable in node.inputs)
    return {variable for variable in inputs if variable.requires_grad and variable.creator is None}
