"""What the names in some code say about the attributes that it may reach or change."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, MappingProxyType

from tinygrad_seq.capture.allowlist import Trust, trust_in
from tinygrad_seq.capture.bytecode import Names, names_in

# Code that uses one of these may get any attribute.
REFLECTING = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "__dict__", "attrgetter"}
REFLECTING |= {"__getattribute__", "methodcaller", "asdict", "astuple"}
# These look at every attribute, but give only tensors and modules.
LISTING = {"parameters", "named_parameters", "num_parameters", "named_buffers", "state_dict"}
LISTING |= {"modules", "named_modules"}

CONSTRUCTORS = ["__new__", "__init__", "__post_init__"]

_OPERATORS = "add sub mul truediv floordiv mod divmod matmul pow and or xor lshift rshift"
_PROTOCOLS = """
    call get set delete getattr getattribute setattr delattr getitem setitem delitem missing
    contains iter reversed next len bool int float complex index round floor ceil trunc neg pos abs
    invert lt le gt ge hash str format enter exit copy deepcopy array array_ufunc array_function
"""
# The methods that run without being named. A dataclass's `__eq__` and `__repr__` name all of its
# fields, so those two count only where code seems to need them.
IMPLIED = {"forward", "backward", "shape", "dtype"} | {f"__{n}__" for n in _PROTOCOLS.split()}
IMPLIED |= {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}
_COMPARING = {"index", "count", "remove"}
_PRINTING = (["global", "str"], ["global", "format"])

_CHANGING = {"setattr", "delattr", "assign", "requires_grad_", "train", "eval", "load_state_dict"}
_FILLING = {"out", "fill", "put", "resize", "copyto", "setitem", "iadd", "heappush", "heappop"}
_FILLING |= {name for kind in (list, set, dict, deque) for name in dir(kind)}
_FILLING -= {name for kind in (tuple, frozenset, MappingProxyType) for name in dir(kind)}


def also_named(code: CodeType, named: set[str]) -> Iterator[str]:
    """The attributes that code may reach through those that it has `named`."""
    names = names_in(code)
    if named & _COMPARING:
        yield "__eq__"
    if "format" in named or any(path in _PRINTING for path in names.paths):
        yield "__repr__"
    if "format" in named:  # as in `"{0.rate}".format(settings)`
        yield from re.findall(r"\.(\w+)", " ".join(names.strings))
    if not code.co_name.startswith("__") and _may_construct(names):
        yield from CONSTRUCTORS


def _may_construct(names: Names) -> bool:
    """Whether code may make an instance of a class without naming it, as in `type(self)()`."""
    classes, labels = (
        sum(len(names.sites.get(name, ())) for name in group)
        for group in (("type", "__class__", "replace"), ("__name__", "__qualname__"))
    )
    return classes > labels


def effect_of(code: CodeType, reaches_containers: bool) -> str | None:
    """What running some code might change. Attributes of a `Function` do not count."""
    names = names_in(code)
    stores = {"stores", "stores items"} if reaches_containers else {"stores"}
    if code.co_name not in ("forward", "backward"):
        stores.add("stores on self")
    if names.notes & stores:
        return "assigns to an attribute, an item or a global"
    used = {note[1:] for note in names.notes if note[0] == "."} | names.strings
    used.update(name for place, name, *_ in names.paths if place == "global")
    found = used & (_CHANGING | _FILLING if reaches_containers else _CHANGING)
    return f"uses `{min(found)}`" if found else None


_of_layers: dict[CodeType, set[str]] = {}


def layer_names(function: FunctionType) -> set[str]:
    """The attributes that a function of `nn` may lead to."""
    if function.__code__ not in _of_layers:
        functions, found = [function], set[str]()
        for each in functions:  # which grows meanwhile, by the helpers that they call
            names = names_in(each.__code__)
            found.update(names.attributes, *[path[2:] for path in names.paths])
            for helper in [each.__globals__.get(path[1]) for path in names.paths]:
                if type(helper) is FunctionType and trust_in(helper) is Trust.LAYER:
                    functions += [helper] * (helper not in functions)
        _of_layers[function.__code__] = {n for n in found if not n.startswith("__")}
    return _of_layers[function.__code__]
