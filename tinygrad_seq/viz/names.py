"""What to call each value.

A name given with `.named` comes first. Then come a parameter's place in its module, and the Python
variable that holds the value. The rest are numbered: v in a time step, u outside loops, p for
parameters and k for data. The numbers skip names that the user has.
"""

from __future__ import annotations

import copy
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

from tinygrad_seq.autograd.nodes import FunctionNode, Variable
from tinygrad_seq.autograd.place import Scope
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.nn import Parameter
from tinygrad_seq.ops.slicing import Slice
from tinygrad_seq.viz.digits import digits_of_scalars
from tinygrad_seq.viz.notation import number
from tinygrad_seq.viz.python_names import Namespace, assigned_to
from tinygrad_seq.viz.run import Run
from tinygrad_seq.viz.timeline import Block, moment_of, scopes_around, sites_of

MOST_PRIMES = 2  # h, h′ and h′′; later values of h are numbered


class Names:
    """Labels and kinds for the variables of `run`, and titles for its loops.

    Attributes:
        kinds: "parameter", "input", "constant", "named" or "plain".
        paths: for a module's parameter, its name in the whole model.
        digits: how many to give of each scalar.
    """

    def __init__(self, run: Run, namespace: Namespace) -> None:
        self.run, self._namespace = run, namespace
        self.paths: dict[Variable, str] = {}
        self.kinds: dict[Variable, str] = {}
        self._labels: dict[Variable, str] = {}
        self._final: dict[Variable, str] = {}
        self._made_up: dict[Hashable, dict[Hashable, str]] = {}
        self._holders: dict[Hashable, tuple[Variable, Block, Block | None]] = {}
        self._primes: Counter[Hashable] = Counter()
        self._has_parameters = any(isinstance(self._owner(v), Parameter) for v in run.variables)
        given = {v.name for node in run.block_of for v in (*node.inputs, run.output[node])}
        given |= {assigned_to(node) for node in run.block_of} | namespace.names()
        self._taken = {name.partition("[")[0] for name in given if name}
        self._name_all()

    def of_excerpt(self, excerpt: Run) -> Names:
        """Names for one time step, which agree with these."""
        names = copy.copy(self)
        names.run, names._holders = excerpt, dict(self._holders)
        names.paths, names.kinds, names._labels = map(dict, (self.paths, self.kinds, self._labels))
        names._name_all()
        return names

    def relabelled(self, labels: dict[Variable, str]) -> Names:
        """These names with other labels, which are the same from wherever they are seen."""
        names = copy.copy(self)
        names._final = labels
        return names

    def _name_all(self) -> None:
        run = self.run
        self.digits = digits_of_scalars(run)
        blocks = [block for block in run.blocks if not block.folded]
        # The first step may lack some operations. A whole one sets the numbers for its loop.
        for block in sorted(blocks, key=lambda block: -len(block.nodes) if block.loop else 0):
            self._name_results(block)
        for block in blocks:
            for _, variable, node in self._readings(block):
                if variable not in self.kinds:
                    self._name_source(variable, node)
        if not blocks and run.root.creator is None:
            self._name_source(run.root, None)
        self._name_by_role(blocks)
        for variable in run.variables:
            if variable not in self._labels:
                letter = "p" if self.kinds[variable] == "parameter" else "k"
                self._labels[variable] = self._numbered(letter, None, variable)
        self._tell_parameters_apart(blocks)

    def label(self, variable: Variable, seen_from: Block | None = None) -> str:
        """The name of `variable`. Seen from another block, it says which step made it."""
        if variable in self._final:
            return self._final[variable]
        label = self._labels[variable]
        moment = moment_of(variable.creator.scope) if variable.creator else None
        if moment is None or (seen_from and self.run.home(variable) is seen_from):
            return label
        return label.removesuffix(f"[{moment[1]}]") + f"[{moment[1]}]"

    def loop_title(self, block: Block) -> str:
        """The module that the loop of `block` runs, and where the model keeps it."""
        nodes = [n for n in self.run.shown if self.run.block_of[n].loop is block.loop]
        # The outermost module that the step calls, or else the one that holds the loop.
        cells = [(scope, node) for node in nodes for scope in _module_scopes(node)[1][:1]]
        cells += [(scope, node) for node in nodes for scope in _module_scopes(node)[0][-1:]]
        if not cells:
            return ""
        scope, node = cells[0]
        path = self._model_path(node, scope.module and scope.module()) or ""
        path = path.removesuffix("cell").rstrip(".")
        return f"{path} · {scope.label}" if path else str(scope.label)

    def _numbered(self, letter: str, among: Hashable, key: Hashable) -> str:
        names = self._made_up.setdefault((letter, among), {})
        if key not in names:
            last = int(next(reversed(names.values()))[1:]) if names else 0
            candidates = (f"{letter}{n}" for n in itertools.count(last + 1))
            names[key] = next(name for name in candidates if name not in self._taken)
        return names[key]

    def _readings(self, block: Block) -> Iterator[tuple[Hashable, Variable, FunctionNode]]:
        """What `block` reads, each with a role that is the same in every step."""
        for site, node in sites_of(block.nodes):
            for index, variable in enumerate(node.inputs):
                if variable in self.run.variables:
                    yield (block.loop, site, index, variable.shape), variable, node

    def _name_results(self, block: Block) -> None:
        given = {self.run.output[node].name for node in block.nodes}
        for (site, node), following in itertools.zip_longest(
            sites_of(block.nodes), block.nodes[1:]
        ):
            variable = self.run.output[node]
            name = variable.name
            ends_call = following is None or following.source != node.source
            guess = assigned_to(node) if ends_call else None
            if block.loop is None:
                guess = self._namespace.tensor(self.run.originals.get(variable)) or guess
            # `f = sigmoid(f).named("f")` has one f worth pointing at.
            if name is None and guess is not None and guess not in given:
                key = block.loop and block, guess
                name = guess + "′" * self._primes[key] if self._primes[key] <= MOST_PRIMES else None
                self._primes[key] += 1
            kind = "named" if name else "plain"
            self.kinds[variable] = "input" if _takes_step_input(node, block) else kind
            letter, place = ("v", site) if block.loop else ("u", node)
            self._labels[variable] = name or self._numbered(letter, block.loop, place)

    def _name_source(self, variable: Variable, reader: FunctionNode | None) -> None:
        """Name a leaf, or a value from a folded step, if anything says what it is."""
        name, owner, value = variable.name, self._owner(variable), self.run.values[variable]
        if variable.creator is not None:
            site = variable.creator.source, variable.creator.name
            twins = [self.run.output[n] for n in self.run.shown if (n.source, n.name) == site]
            name = name or (self._labels[twins[-1]] if twins else None)
            kind = self.kinds[twins[-1]] if twins else "named" if name else "plain"
        else:
            trained = isinstance(owner, Parameter) or not self._has_parameters
            kind = "parameter" if variable.requires_grad and trained else "input"
            original = self.run.originals.get(variable)
            name = name or self._namespace.tensor(original if owner is None else owner.node)
        if isinstance(owner, Parameter) and reader is not None:
            name = self._parameter_name(variable, owner, reader) or name
        if name is None and not variable.requires_grad:
            moment = reader and moment_of(reader.scope)
            name = self._namespace.array(value, moment[1] if moment else None)
            if name is None and value.size == 1:
                kind, name = "constant", number(value, self.digits[variable])
            elif name is None and value.dtype.kind == "b":
                name = "mask"
        self.kinds[variable] = kind
        if name is not None:
            self._labels[variable] = name

    def _parameter_name(
        self, variable: Variable, owner: Tensor, reader: FunctionNode
    ) -> str | None:
        """Its path from the step's cell, whose frame says the rest, or else from the model."""
        around, inside = _module_scopes(reader)
        paths = [self._namespace.path_in(module, owner) for module in _alive(inside or around)]
        local = next(filter(None, paths), None)
        if path := self._model_path(reader, owner):
            self.paths[variable] = path
        # A module names a nameless parameter after its attribute. Any other name is the user's.
        return local if local and f".{local}".endswith(f".{variable.name or local}") else None

    def _model_path(self, node: FunctionNode, member: Any) -> str | None:
        """The way to a parameter or module from the outermost module that `node` ran in."""
        around, inside = _module_scopes(node)
        for module in _alive(around + inside):
            if (path := self._namespace.path_in(module, member)) is not None:
                return ".".join(filter(None, [self._namespace.path(module), path]))
        return self._namespace.path(member)

    def _name_by_role(self, blocks: list[Block]) -> None:
        """Name a nameless leaf after what takes its place in the other steps."""
        holders = self._holders
        for block in blocks:
            for role, variable, _ in self._readings(block):
                if block.loop and variable in self._labels and self.kinds[variable] != "constant":
                    holders.setdefault(role, (variable, block, self.run.home(variable)))
        first = {block.loop: block for block in reversed(self.run.blocks)}
        for block in blocks:
            made = {self._labels[self.run.output[node]] for node in block.nodes}
            for role, variable, _ in self._readings(block):
                if variable in self._labels or role not in holders or variable.creator:
                    continue
                holder, where, home = holders[role]
                label = self._labels[holder]
                if label.endswith(index := f"[{where.steps[0]}]") and holder.creator is None:
                    # A padded step's input, which has lost its name.
                    self._labels[variable] = f"{label.removesuffix(index)}[{block.steps[0]}]"
                elif home is where and label not in made:
                    self._labels[variable] = label
                elif home is not None and home.loop is block.loop and block is first[block.loop]:
                    self._labels[variable] = f"{label} init"

    def _tell_parameters_apart(self, blocks: list[Block]) -> None:
        """Give their whole paths to parameters that would have one label side by side."""
        sharing: dict[Hashable, set[Variable]] = {}
        for block in blocks:
            for _, variable, _ in self._readings(block):
                if variable in self.paths:
                    sharing.setdefault((block.loop, self._labels[variable]), set()).add(variable)
        for variables in sharing.values():
            if len(variables) > 1:
                self._labels |= {variable: self.paths[variable] for variable in variables}

    def _owner(self, variable: Variable) -> Tensor | None:
        original = self.run.originals.get(variable)
        return original.owner() if original is not None and original.owner is not None else None


def _module_scopes(node: FunctionNode) -> tuple[list[Scope], list[Scope]]:
    """The module calls around the loop of `node`, and those within its step, from the outermost."""
    scopes = scopes_around(node)
    cut = next((index for index, scope in enumerate(scopes) if scope.loop), len(scopes))
    return [s for s in scopes[:cut] if s.module], [s for s in scopes[cut:] if s.module]


def _alive(scopes: list[Scope]) -> list[Any]:
    modules = (scope.module() for scope in scopes if scope.module)
    return [module for module in modules if module is not None]


def _takes_step_input(node: FunctionNode, block: Block) -> bool:
    window = node.operation.window if isinstance(node.operation, Slice) else ()
    from_outside = node.inputs[0].creator not in block.nodes
    return bool(block.steps) and window[:1] == (block.steps[0],) and from_outside
