"""One walk over all that a function can reach.

Python does the same again if it starts from the same objects, and calls nothing that has a state of
its own. So we follow the function's closure, its defaults and the globals that it names; and from
there the items of containers, and the attributes that any code found so far names. A data set that
hangs on a cell is thus never looked at, unless the step mentions it. The walk only reads.
"""

from __future__ import annotations

import builtins
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from operator import attrgetter, itemgetter
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from tinygrad_seq.autograd.place import is_ours
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture.allowlist import CONSTANTS, Trust, is_routine, open_bases, trust_in
from tinygrad_seq.capture.bytecode import Names, Site, names_in
from tinygrad_seq.capture.doubts import Doubt, Suspect, an_object_of, hidden_state, located
from tinygrad_seq.capture.layouts import CONTENTS, MUTABLE, attributes_of, layout_of
from tinygrad_seq.capture.names import (
    CONSTRUCTORS,
    IMPLIED,
    LISTING,
    REFLECTING,
    also_named,
    effect_of,
    layer_names,
)
from tinygrad_seq.capture.snapshot import Read, Snapshot
from tinygrad_seq.capture.versions import skipped_while_unchanged

MAX_OBJECTS = 1_000_000
_MISSING = object()
_PACKAGE = sys.modules[__name__.partition(".")[0]]
_GIVING_ALL = REFLECTING | LISTING
_CODE = Read("{each}.__code__, {each}.__name__, {each}.__defaults__, {each}.__kwdefaults__")

Members = Callable[[Any], Mapping[str, Any]]  # an object's attributes, or a function's globals


class _Namespace(NamedTuple):
    """An object whose attributes are read as code is found that names them."""

    owner: int
    members: Members
    read: set[str]  # so far
    is_users: bool = True
    unread_methods: frozenset[str] = frozenset()  # as in `Layout`


class Walk(Snapshot):
    """What `root` leads to, as it is now. The code may also get instances of `classes`."""

    def __init__(self, root: Any, classes: Iterable[type] = ()) -> None:
        super().__init__(root)
        self.alike: set[int] = set()  # positions where another object of the class may do
        self.attributes: set[int] = set()  # the positions of those
        self.tensors: list[Tensor] = []
        self.codes: dict[CodeType, Names] = {}  # the user's, outermost first
        self.doubts: list[Doubt] = []
        # The attributes that any code names; and those that the user's does, and that of `nn`.
        self.names, self.users_names, self.layers_names = set(IMPLIED), set[str](), set[str]()
        self._strings: set[str] = set()  # which are names too, if code reflects
        self._reflects = False
        self._suspects: list[Suspect] = []
        self._namespaces: list[_Namespace] = []
        self._seen: dict[int, int] = {}  # positions by id
        self._given: dict[int, int] = {}  # the same, for what no read leads to
        self._skipped: set[int] = set()  # such as a module that only leads on to a member
        try:
            for kind in (Tensor, *classes):
                self._class(kind)
            self._visit_all()
        except (RuntimeError, KeyError):
            self.doubts.append(Doubt("an object that another thread is changing", []))
        if self._suspects:
            self.doubts += located(self._suspects, self)
        for name in (self.users_names & {"array", "node"}).difference(self.labels):
            self.doubts.append(Doubt(f"`.{name}`", self.sites(name)))  # a tensor's own

    def sites(self, *names: str) -> list[Site]:
        """Where the user's code mentions any of some names."""
        return [
            site for each in self.codes.values() for n in names for site in each.sites.get(n, ())
        ]

    def possible_effect(self) -> str | None:
        """What somebody might notice if a `Function` ran again. Its attributes are a copy's."""
        if self.doubts:
            return f"uses {self.doubts[0].what}"
        reaches_containers = any(issubclass(type(each), MUTABLE) for each in self.objects)
        return next(
            filter(None, (effect_of(code, reaches_containers) for code in self.codes)), None
        )

    def _visit_all(self) -> None:
        done = 0
        while done < len(self.objects) or self._follow_names():
            if len(self.objects) > MAX_OBJECTS:
                self.doubts.append(Doubt(f"more than {MAX_OBJECTS:,} objects", []))
                return
            self._visit(done)
            done += 1
        for namespace in self._namespaces:
            read = self._additions(namespace)
            if issubclass(type(owner := self.objects[namespace.owner]), type):
                read = skipped_while_unchanged(owner, read)
            self.read(namespace.owner, read)

    def _visit(self, position: int) -> None:
        each = self.objects[position]
        kind = type(each)
        if kind in CONSTANTS or position in self._skipped:
            if kind is str:
                self._strings.add(each)
        elif issubclass(kind, getattr(sys.modules.get("logging"), "Logger", ())):
            self._logger(position)
        elif what := hidden_state(each):
            self._suspects.append(Suspect(what, position))
        elif (first := self._seen.setdefault(id(each), position)) != position:
            if first in self.alike:
                self.alike.add(position)
        elif kind is FunctionType:
            self._function(position, each)
        elif issubclass(kind, ModuleType):
            self._namespaces.append(_Namespace(position, vars, set(), trust_in(each) is Trust.USER))
        elif issubclass(kind, type):  # the code may make an instance
            self._reflects |= each.__name__ in REFLECTING
            self._class(kind)
            for base in self._class(each):
                if trust_in(base) is Trust.USER:
                    self._look_up(self._position_of(base), vars, CONSTRUCTORS)
        elif is_routine(each):
            self._reflects |= each.__name__ in REFLECTING
        elif not layout_of(kind).is_fixed:
            self._instance(position, each)

    # Objects

    def _instance(self, position: int, instance: Any) -> None:
        kind: type = type(instance)
        self._class(kind)
        if issubclass(kind, Tensor):
            self.alike.add(position)
            self.tensors.append(instance)
            if kind.__dictoffset__:
                self._namespaces.append(_Namespace(position, vars, set()))
            return
        layout = layout_of(kind)
        if layout.members or layout.is_hidden:
            own = getattr(instance, "__dict__", ()) if layout.is_hidden else ()
            self._suspects.append(Suspect(an_object_of(kind), position, layout.members.union(own)))
        if layout.is_hidden:
            self.alike.add(position)
            if kind.__hash__ not in (None, object.__hash__):  # a value, such as a path or a date
                self.read(position, Read("hash({each}),"))
            return
        if layout.contents or not kind.__weakrefoffset__ or trust_in(kind) is Trust.PURE:
            self.alike.add(position)
        else:  # pictures name a module by its instance, so another like it will not do
            self._skipped.add(self.read(position, Read("type({each}),")))
        if layout.contents:
            self.read(position, Read.by(layout.contents))
        if kind is classmethod:
            self.names.update(CONSTRUCTORS)
        if layout.slots or (kind.__dictoffset__ and kind not in CONTENTS):
            members = attributes_of if layout.slots else vars
            self._namespaces.append(
                _Namespace(position, members, set(), True, layout.unread_methods)
            )

    def _class(self, kind: type) -> list[type]:
        bases = open_bases(kind)
        for base in bases:
            if id(base) not in self._given:
                is_users = trust_in(base) is Trust.USER
                self._namespaces.append(_Namespace(self._position_of(base), vars, set(), is_users))
        return bases

    def _position_of(self, each: Any) -> int:
        """Add a class or a module that no read leads to."""
        if id(each) not in self._given:
            self._given[id(each)] = self.read(0, Read("{0}(),", weakref.ref(each)))
            self._skipped.add(self._given[id(each)])
        return self._given[id(each)]

    def _logger(self, position: int) -> None:
        """A message at a level that is switched off does no harm."""
        self.read(position, Read("map({each}.isEnabledFor, range(10, 60, 10))"))
        sites = names_in(sys.modules["logging"].Logger._log.__code__).sites["handle"]
        self.doubts.append(Doubt("logging", sites))

    # Code

    def _function(self, position: int, function: FunctionType) -> None:
        code, trust = function.__code__, trust_in(function)
        if trust is Trust.LAYER:
            self._layer(function)
        if trust is not Trust.USER and not code.co_freevars:
            return
        self.alike.add(position)
        self.read(position, _CODE)
        first = self.read(position, _closure(function), code.co_freevars) if code.co_freevars else 0
        starts = {("variable", name): n for n, name in enumerate(code.co_freevars, first)}
        self._skipped.add(starts.get(("variable", "__class__"), -1))  # it only serves `super()`
        if trust is Trust.USER:
            self._namespaces.append(_Namespace(position, vars, set()))
            self._code(position, function, starts)

    def _code(self, position: int, function: FunctionType, starts: dict[Any, int]) -> None:
        """Follow what the user's function names. `starts` has the positions of its variables."""
        code = function.__code__
        names = self.codes[code] = names_in(code)
        used = list(dict.fromkeys(name for place, name, *_ in names.paths if place == "global"))
        builtin = [name for name in used if name not in function.__globals__]
        if used:
            first = self._look_up(position, attrgetter("__globals__"), used)
            starts |= {("global", name): n for n, name in enumerate(used, first)}
        if builtin:
            first = self._look_up(self._position_of(builtins), vars, builtin)
            starts |= {("global", name): n for n, name in enumerate(builtin, first)}
        named, paths = set(names.attributes), dict[int, list[list[str]]]()
        for place, name, *rest in names.paths:
            if place == "import":
                self.read(0, Read("{0}({1}),", _imported, name), [name])
            elif (place, name) in starts:
                paths.setdefault(starts[place, name], []).append(rest)
            else:
                named.update(rest)
        for start, rests in paths.items():
            self._follow(start, rests, named)
        self.names |= named - {"__init__"} | {f"__{name}__" for name in builtin}  # as `repr` has
        if not is_ours(code.co_filename):
            self.users_names |= named
            self.names.update(also_named(code, named))
        self._strings |= names.strings
        self._reflects |= not _GIVING_ALL.isdisjoint(named)

    def _follow(self, position: int, paths: list[list[str]], named: set[str]) -> None:
        """Go through the modules that `paths` start with. The rest of their names are `named`."""
        each = self.objects[position]
        if issubclass(type(each), ModuleType) and all(paths):
            self._skipped.add(position)
            heads = list(dict.fromkeys(path[0] for path in paths))
            for head in heads:
                if head not in vars(each) and not _is_loaded_lazily(each, head):
                    self.doubts.append(Doubt(f"`{head}`", self.sites(head)))
            named |= _GIVING_ALL.intersection(heads)
            for n, head in enumerate(heads, self._look_up(position, vars, heads)):
                self._follow(n, [path[1:] for path in paths if path[0] == head], named)
            return
        named.update(*paths)
        is_class = issubclass(type(each), type) and trust_in(each) is Trust.USER
        if is_class and all(path and not path[0].startswith("__") for path in paths):
            self._skipped.add(position)  # as in `Base.forward(self, x, h)`, which makes no instance
            self._class(each)
            self._class(type(each))

    def _layer(self, function: FunctionType) -> None:
        self.layers_names |= (names := layer_names(function))
        self.names |= names

    # Attributes

    def _look_up(self, owner: int, members: Members, names: list[str]) -> int:
        if not members(self.objects[owner]).keys() >= set(names):
            read = Read("map({0}({each}).get, {1}, {2})", members, names, repeat(_MISSING))
        elif len(names) == 1:  # this way and the next are quicker
            read = Read("{0}({each}).get({1}, {2}),", members, names[0], _MISSING)
        else:
            read = Read("{1}({0}({each}))", members, itemgetter(*names))
        return self.read(owner, read, names)

    def _follow_names(self) -> bool:
        """Read the attributes that have been named since. Return whether there were any."""
        before = len(self.objects), len(self.names)
        if self._reflects:
            self.names |= self._strings
        for owner, members, read, is_users, unread_methods in self._namespaces:
            if self.objects[owner] is _PACKAGE:  # or loading a member would count as a change
                for name in self.names.intersection(dir(_PACKAGE)):
                    getattr(_PACKAGE, name)
            present = list(members(self.objects[owner]))
            names = self.names
            if unread_methods & names or (self._reflects and is_users):
                public = {name for name in present if not str(name).startswith("__")}
                self.names |= public if self._reflects else set()
                names = names | public
            if named := [name for name in present if name in names and name not in read]:
                read.update(named)
                if not is_users:
                    named = [n for n in named if not self._is_ours(self.objects[owner], n)]
                first = self._look_up(owner, members, named) if named else 0
                self.attributes.update(range(first, first + len(named)))
        if len(self.objects) == before[0] and len(self.names) > before[1]:
            return self._follow_names()
        return len(self.objects) > before[0]

    def _is_ours(self, owner: Any, name: str) -> bool:
        """Whether a member of a library's module, or of our class, needs no guard of its own."""
        if not isinstance(owner, type):
            return name.startswith("__")
        member = vars(owner)[name]
        function = member.fget if type(member) is property else member
        if type(function) is not FunctionType or (trust := trust_in(function)) is Trust.USER:
            return type(member) is MemberDescriptorType
        if trust is Trust.LAYER:
            self._layer(function)
        return function.__globals__["__name__"].startswith("tinygrad_seq.")

    def _additions(self, namespace: _Namespace) -> Read:
        """A read that gives nothing, until an attribute appears that the code might find."""
        owner, members, read, is_users, unread_methods = namespace
        if not is_users and isinstance(self.objects[owner], type):
            now = vars(self.objects[owner]).values()
            before = list(now)
            return Read.by(lambda kind: () if list(now) == before else (kind.__name__,))
        if unread_methods & self.names or (self._reflects and is_users):
            return Read.by(lambda each: [n for n in members(each).keys() - read if n[:2] != "__"])
        return Read("{0}.intersection({1}({each}))", self.names - read, members)


def _is_loaded_lazily(module: ModuleType, name: str) -> bool:
    """Load a library's member that is not there yet. Return whether it is harmless."""
    if trust_in(module) is not Trust.PURE:
        return False
    return hasattr(module, name) and not hidden_state(getattr(module, name))


def _imported(name: str) -> ModuleType:
    return sys.modules.get(name, sys)  # one that is not loaded yet is in doubt, as `sys` is


def _closure(function: FunctionType) -> Read:
    variables = list(_variables(function))
    if any(each is _MISSING for each in variables):
        return Read.by(_variables)
    cells = [f"{{each}}.__closure__[{n}].cell_contents," for n in range(len(variables))]
    return Read(" ".join(cells))


def _variables(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            yield _MISSING
