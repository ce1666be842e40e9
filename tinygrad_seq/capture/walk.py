"""One walk over all that a function can reach.

Python does the same again if it starts from the same objects, and calls nothing that has a state of
its own. So we follow the function's closure, its defaults and the globals that it names; and from
there the items of containers, and the attributes that any code found so far names. A data set that
hangs on a cell is thus never looked at, unless the step mentions it. The walk only reads.
"""

from __future__ import annotations

import bisect
import builtins
import functools
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import repeat
from operator import attrgetter, itemgetter
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from tinygrad_seq.autograd.place import is_ours
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.capture import allowlist
from tinygrad_seq.capture.allowlist import CONSTANTS, REFLECTING, Trust, trust_in
from tinygrad_seq.capture.bytecode import Names, Site, names_in
from tinygrad_seq.capture.guards import Read

MAX_OBJECTS = 1_000_000
_MISSING = object()
_CONSTRUCTORS = ["__new__", "__init__", "__post_init__"]

Space = Callable[[Any], Mapping[str, Any]]  # gives an object's attributes, or a function's globals


class Doubt(NamedTuple):
    """Something with a state that we cannot see. It does no harm unless one of `sites` runs."""

    what: str
    sites: list[Site]  # none if we cannot tell where it is used


class Walk:
    """What `root` leads to, as it is now. The code may also get instances of `classes`."""

    def __init__(self, root: Any, classes: Iterable[type] = ()) -> None:
        self.objects, self.reads = [root], list[Read]()
        self.alike: set[int] = set()  # positions where another object of the class may do
        self.tensors: list[Tensor] = []
        self.codes: dict[CodeType, Names] = {}  # the user's, outermost first
        self.names, self.doubts = set(allowlist.IMPLIED), list[Doubt]()
        self._labels = [""]  # for each object, the name by which code gets it, if there is one
        self._starts: list[int] = []  # for each read, the position of its first object
        self.users_names, self._layers_use = set[str](), set[str]()
        self._strings: set[str] = set()
        self._reflects = False
        self._suspects: list[tuple[str, int]] = []
        # Objects that do nothing until code names one of their members.
        self._passive: list[tuple[str, set[str], int]] = []
        self._whole: set[int] = set()  # the positions of objects whose attributes all count
        self._attributes: set[int] = set()  # positions
        # Objects with attributes: each with the names read so far, and whether it is the user's.
        self._spaces: list[tuple[int, Space, set[str], bool]] = []
        self._seen: dict[int, int] = {}
        self._given: dict[int, int] = {}
        self._skipped: set[int] = set()  # such as a module that only leads on to a member
        for kind in (Tensor, *classes):
            self._class(kind)
        try:
            self._visit_all()
        except (RuntimeError, KeyError):
            self.doubts.append(Doubt("an object that another thread is changing", []))
        self._places = defaultdict(list)
        for position, each in enumerate(self.objects if self._suspects or self._passive else ()):
            self._places[id(each)].append(position)
        for what, position in self._suspects:
            self.doubts.append(Doubt(what, self._sites_of(position, set()) or []))
        for what, members, position in self._passive:
            uses = [site for name in members | REFLECTING for site in self.sites(name)]
            if uses:
                self.doubts.append(Doubt(what, self._sites_of(position, set()) or uses))
        for name in (self.users_names & {"array", "node"}).difference(
            self._labels
        ):  # a tensor's own
            self.doubts.append(Doubt(f"`.{name}`", self.sites(name)))

    def _sites_of(self, position: int, done: set[int]) -> list[Site] | None:
        """Where code can get the object at a position. None if we cannot tell."""
        label = self._labels[position]
        sites = self.sites(label)
        if position in self._attributes:
            sites += [site for name in REFLECTING for site in self.sites(name)]
            sites *= label not in self._layers_use | allowlist.IMPLIED
        if sites or position == 0:
            return sites or None
        # It has no name, or is used without one. But code must first get what holds it.
        holder = self.objects[self._owner(position)]
        if type(holder) is FunctionType and holder.__code__ in self.codes:
            return [
                site for each in names_in(holder.__code__).sites.values() for site in each
            ] or None
        if id(holder) not in done:
            done.add(id(holder))
            for place in self._places[id(holder)]:
                if (more := self._sites_of(place, done)) is None:
                    return None
                sites += more
        return sites

    def _owner(self, position: int) -> int:
        return self.reads[bisect.bisect(self._starts, position) - 1].owner

    def sites(self, name: str) -> list[Site]:
        """Where the user's code mentions a name."""
        return [site for names in self.codes.values() for site in names.sites.get(name, ())]

    def possible_effect(self) -> str | None:
        """What somebody might notice if a `Function` ran again. Its attributes are a copy's."""
        if self.doubts:
            return f"uses {self.doubts[0].what}"
        for code, names in self.codes.items():
            is_own = code.co_name in ("forward", "backward")
            if "stores" in names.notes or ("stores on self" in names.notes and not is_own):
                return "assigns to an attribute, an item or a global"
        is_exposed = any(issubclass(type(each), allowlist.MUTABLE) for each in self.objects)
        if is_exposed and (methods := allowlist.MUTATING & (self.users_names | self._strings)):
            return f"uses `{min(methods)}`"
        return None

    def change(self) -> tuple[str, str] | None:
        """What has changed since the walk, in words and by name; or None."""
        ends = [*self._starts[1:], len(self.objects)]
        for (owner, read), start, end in zip(self.reads, self._starts, ends):
            try:
                now = list(read(self.objects[owner]))
            except (KeyError, RuntimeError):  # it was deleted, or is being changed
                return self._described(owner, "")
            for position, each in zip(range(start, end), now):
                before = self.objects[position]
                is_constant = type(each) is type(before) and type(each) in CONSTANTS
                if each is not before and not (is_constant and repr(each) == repr(before)):
                    return self._described(owner, self._labels[position])
            if len(now) > end - start:
                return self._described(owner, now[-1])
        return None

    def _described(self, owner: int, name: str) -> tuple[str, str]:
        if name:
            return f"`{name}`", name
        kind = type(self.objects[owner]).__name__.replace("ndarray", "NumPy array")
        while owner and not self._labels[owner]:
            owner = self._owner(owner)
        return f"a {kind}", self._labels[owner]

    def _visit_all(self) -> None:
        done = 0
        while done < len(self.objects) or self._follow_names():
            if len(self.objects) > MAX_OBJECTS:
                self.doubts.append(Doubt(f"more than {MAX_OBJECTS:,} objects", []))
                return
            self._visit(done)
            done += 1
        for owner, space, found, is_users in self._spaces:
            self._read(owner, self._added(self.objects[owner], space, found, is_users))

    def _added(self, owner: Any, space: Space, found: set[str], is_users: bool) -> Any:
        """A read that gives nothing, until an attribute appears that the code might find."""
        if not is_users and isinstance(owner, type):
            members = vars(owner).values()
            before = list(members)
            return lambda kind: () if list(members) == before else (kind.__name__,)
        if self._reflects and is_users:
            return lambda each: [n for n in space(each).keys() - found if n[:2] != "__"]
        absent = self.names - found
        return lambda each: absent.intersection(space(each))

    def _follow_names(self) -> bool:
        """Read the attributes that have been named since. Return whether there were any."""
        before = len(self.objects)
        if self._reflects:
            self.names |= self._strings
        for owner, space, found, is_users in self._spaces:
            present = list(space(self.objects[owner]))
            if self._reflects and is_users:
                self.names.update(name for name in present if not str(name).startswith("__"))
            names = {n for n in present if n[:2] != "__"} if owner in self._whole else self.names
            if named := [name for name in present if name in names and name not in found]:
                found.update(named)
                if not is_users:
                    named = [n for n in named if not self._is_ours(self.objects[owner], n)]
                first = self._look_up(owner, space, named) if named else 0
                self._attributes.update(range(first, first + len(named)))
        return len(self.objects) > before

    def _is_ours(self, owner: Any, name: str) -> bool:
        """Whether a member of a library's module, or of our class, needs no guard of its own."""
        if not isinstance(owner, type):
            return name.startswith("__")
        member = vars(owner)[name]
        function = member.fget if type(member) is property else member
        if type(function) is not FunctionType or trust_in(function) is Trust.USER:
            return type(member) is MemberDescriptorType
        self._layer(function)
        return function.__globals__["__name__"].startswith("tinygrad_seq.")

    def _layer(self, function: FunctionType) -> None:
        if trust_in(function) is Trust.LAYER:
            self._layers_use |= _layer_names(function)
            self.names |= self._layers_use

    def _read(self, owner: int, read: Callable[[Any], Any], labels: Iterable[str] = ()) -> int:
        """Add the objects that `read` gives, and return the position of the first."""
        self._starts.append(first := len(self.objects))
        self.reads.append(Read(owner, read))
        self.objects += read(self.objects[owner])
        self._labels += labels or repeat("", len(self.objects) - first)
        return first

    def _look_up(self, owner: int, space: Space, names: list[str]) -> int:
        if len(names) > 1 and space(self.objects[owner]).keys() >= set(names):
            get = itemgetter(*names)  # which is quicker
            return self._read(owner, lambda each: get(space(each)), names)
        return self._read(owner, lambda each: map(space(each).get, names, repeat(_MISSING)), names)

    def _position_of(self, each: Any) -> int:
        """Add a class or a module that no read leads to."""
        if id(each) not in self._given:
            reference = weakref.ref(each)
            self._given[id(each)] = self._read(0, lambda root: (reference(),))
            self._skipped.add(self._given[id(each)])
        return self._given[id(each)]

    def _visit(self, position: int) -> None:
        each = self.objects[position]
        kind = type(each)
        if kind in CONSTANTS or position in self._skipped:
            if kind is str:
                self._strings.add(each)
        elif issubclass(kind, getattr(sys.modules.get("logging"), "Logger", ())):
            self._logger(position)
        elif what := _hidden_state(each):
            self._suspects.append((what, position))
        elif (first := self._seen.setdefault(id(each), position)) != position:
            if first in self.alike:
                self.alike.add(position)
        elif kind is FunctionType:
            self._function(position, each)
        elif issubclass(kind, ModuleType):
            self._spaces.append((position, vars, set(), trust_in(each) is Trust.USER))
        elif issubclass(kind, type):  # the code may make an instance
            for base in self._class(each):
                if trust_in(base) is Trust.USER:
                    self._look_up(self._position_of(base), vars, _CONSTRUCTORS)
        elif not (allowlist.is_routine(each) or allowlist.layout_of(kind).is_fixed):
            self._instance(position, each)

    def _logger(self, position: int) -> None:
        """A message at a level that is switched off does no harm."""
        logging = sys.modules["logging"]
        self._read(position, lambda logger: map(logger.isEnabledFor, range(10, 60, 10)))
        sites = names_in(logging.Logger._log.__code__).sites["handle"]
        self.doubts.append(Doubt("logging", sites))

    def _function(self, position: int, function: FunctionType) -> None:
        code, trust = function.__code__, trust_in(function)
        self._layer(function)
        if trust is not Trust.USER and not code.co_freevars:
            return
        self.alike.add(position)
        self._read(position, attrgetter("__code__", "__defaults__", "__kwdefaults__"))
        first = self._read(position, _closure, code.co_freevars) if code.co_freevars else 0
        starts = {("variable", name): first + n for n, name in enumerate(code.co_freevars)}
        self._skipped.add(starts.get(("variable", "__class__"), -1))  # it only serves `super()`
        if trust is not Trust.USER:
            return
        self._spaces.append((position, vars, set(), True))
        names = self.codes[code] = names_in(code)
        used = list(dict.fromkeys(name for place, name, *_ in names.paths if place == "global"))
        builtin = [name for name in used if name not in function.__globals__]
        for owner, space, part in (
            (position, attrgetter("__globals__"), used),
            (self._position_of(builtins) if builtin else 0, vars, builtin),
        ):
            first = self._look_up(owner, space, part) if part else 0
            starts |= {("global", name): first + n for n, name in enumerate(part)}
        named, paths = set(names.attributes), dict[int, list[list[str]]]()
        for place, name, *rest in names.paths:
            if place == "import":
                self._read(0, functools.partial(_imported, name), [name])
            elif (place, name) in starts:
                paths.setdefault(starts[place, name], []).append(rest)
            else:
                named.update(rest)
        for start, rests in paths.items():
            self._follow(start, rests, named)
        self.names |= named - {"__init__"} | {f"__{name}__" for name in builtin}  # as `repr` has
        self.users_names |= set() if is_ours(code.co_filename) else named
        self._strings |= names.strings
        self._reflects |= not REFLECTING.isdisjoint([*named, *builtin])

    def _follow(self, position: int, paths: list[list[str]], named: set[str]) -> None:
        """Go through the modules that `paths` start with. The rest of their names are `named`."""
        each = self.objects[position]
        if issubclass(type(each), ModuleType) and all(paths):
            self._skipped.add(position)
            heads = list(dict.fromkeys(path[0] for path in paths))
            for head in heads:
                if head not in vars(each) and not _is_loaded_lazily(each, head):
                    self.doubts.append(Doubt(f"`{head}`", self.sites(head)))
            named |= REFLECTING.intersection(heads)
            for n, head in enumerate(heads, self._look_up(position, vars, heads)):
                self._follow(n, [path[1:] for path in paths if path[0] == head], named)
            return
        named.update(*paths)
        is_class = issubclass(type(each), type) and trust_in(each) is Trust.USER
        if is_class and all(path and not path[0].startswith("__") for path in paths):
            self._skipped.add(position)  # as in `Base.forward(self, x, h)`, which makes no instance
            self._class(each)

    def _instance(self, position: int, instance: Any) -> None:
        kind: type = type(instance)
        self._class(kind)
        if issubclass(kind, Tensor):
            self.alike.add(position)
            self.tensors.append(instance)
            return
        layout = allowlist.layout_of(kind)
        if layout.members or layout.is_hidden:
            own = getattr(instance, "__dict__", ()) if layout.is_hidden else ()
            self._passive.append((_an_object_of(kind), layout.members.union(own), position))
        if layout.is_hidden:
            self.alike.add(position)
            return
        if layout.contents or not kind.__weakrefoffset__ or trust_in(kind) is Trust.PURE:
            self.alike.add(position)
        else:  # pictures name a module by its instance, so another like it will not do
            self._skipped.add(self._read(position, lambda each: (type(each),)))
        if layout.contents:
            self._read(position, layout.contents)
        if layout.slots or (kind.__dictoffset__ and kind not in allowlist.CONTENTS):
            space = allowlist.attributes_of if layout.slots else vars
            self._spaces.append((position, space, set(), True))
            if layout.has_unread_methods:
                self._whole.add(position)

    def _class(self, kind: type) -> list[type]:
        bases = allowlist.open_bases(kind)
        for base in bases:
            if id(base) not in self._given:
                is_users = trust_in(base) is Trust.USER
                self._spaces.append((self._position_of(base), vars, set(), is_users))
        return bases


def _hidden_state(each: Any) -> str | None:
    """What to call an object, if any use of it may meet a state that we cannot see."""
    kind = type(each)
    if allowlist.is_routine(each):
        return f"`{each.__name__}`" if trust_in(each) in (Trust.NONE, Trust.FOREIGN) else None
    if kind in (MethodType, BuiltinMethodType):
        owner = each.__self__ if isinstance(each.__self__, type) else type(each.__self__)
        return f"`{each.__name__}`" if allowlist.layout_of(owner).is_hidden else None
    if issubclass(kind, np.ndarray) and each.nbytes > allowlist.MAX_ARRAY_BYTES:
        return "a NumPy array that is too large to watch"
    return _an_object_of(kind) if allowlist.layout_of(kind).is_active else None


def _an_object_of(kind: type) -> str:
    name = f"{str(kind.__module__).partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
    return f"an object of the class `{name}`"


def _is_loaded_lazily(module: ModuleType, name: str) -> bool:
    """Load a library's member that is not there yet. Return whether it is harmless."""
    if trust_in(module) is not Trust.PURE:
        return False
    return hasattr(module, name) and not _hidden_state(getattr(module, name))


def _imported(name: str, root: Any) -> tuple[ModuleType]:
    return (sys.modules.get(name, sys),)  # one that is not loaded yet is in doubt, as `sys` is


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not yet assigned
            yield _MISSING


_names_of_layers: dict[CodeType, set[str]] = {}


def _layer_names(function: FunctionType) -> set[str]:
    """The attributes that a function of `nn` may lead to."""
    if function.__code__ not in _names_of_layers:
        functions, found = [function], set[str]()
        for each in functions:  # which grows meanwhile, by the helpers that they call
            names = names_in(each.__code__)
            found.update(names.attributes, *[path[2:] for path in names.paths])
            for helper in [each.__globals__.get(path[1]) for path in names.paths]:
                if type(helper) is FunctionType and trust_in(helper) is Trust.LAYER:
                    functions += [helper] * (helper not in functions)
        _names_of_layers[function.__code__] = {n for n in found if not n.startswith("__")}
    return _names_of_layers[function.__code__]
