"""Steps that one trace cannot stand for. Each function makes a new one, from the same start."""

import array
import collections
import contextvars
import dataclasses
import functools
import itertools
import queue
import random
import sys
import threading
import types
import weakref

import numpy as np

import tinygrad_seq as ts
from tinygrad_seq import nn

LATE = 3  # a step changes its numbers only after this many calls, so that two traces agree
IMPURE = {}


def impure(make):
    IMPURE[make.__name__] = make
    return make


def switched(x, h, count):
    h = h + x * (2.0 if count > LATE else 1.0)
    return h, h


def counting(tick):
    return lambda x, h: switched(x, h, tick())


# Counters


@impure
def attribute_of_a_cell():
    class Counting(nn.Cell):
        def __init__(self):
            self.t = 0

        def forward(self, x, h):
            self.t += 1
            return switched(x, h, self.t)

    return Counting()


@impure
def attribute_made_by_the_step():
    class Counting(nn.Cell):
        def forward(self, x, h):
            self.t = getattr(self, "t", 0) + 1
            return switched(x, h, self.t)

    return Counting().forward


@impure
def previous_input_kept_on_the_cell():
    class Difference(nn.Cell):
        previous = 0.0

        def forward(self, x, h):
            change, self.previous = x - self.previous, x
            return change, h + change

    return Difference()


@impure
def layer_made_at_the_first_step():
    class Lazy(nn.Cell):
        def forward(self, x, h):
            if not hasattr(self, "linear"):
                self.linear = nn.Linear(3, 3)
            self.last = self.linear(x)
            return self.last, h

    return Lazy()


@impure
def layer_made_at_every_step():
    return lambda x, h: (nn.Linear(3, 3)(x), h)


@impure
def class_attribute():
    class Base(nn.Cell):
        calls = 0

        @classmethod
        def tick(cls):
            Base.calls += 1

    class Counting(Base):
        def forward(self, x, h):
            self.tick()
            return switched(x, h, self.calls)

    return Counting()


class Clock:
    def __init__(self):
        self._t = 0

    def __call__(self):
        self._t += 1
        return self._t

    @property
    def now(self):
        return self()


@impure
def property_of_an_inner_object():
    outer = types.SimpleNamespace(inner={"clocks": [(Clock(),)]})
    return counting(lambda: outer.inner["clocks"][0][0].now)


@impure
def attribute_found_by_a_computed_name():
    outer = types.SimpleNamespace(clock0=Clock())
    return counting(lambda: getattr(outer, f"clock{0}")())


class CountingActivation(nn.Module):
    t = 0

    def forward(self, x):
        self.t += 1
        return x * (2.0 if self.t > LATE else 1.0)


@impure
def layer_inside_sequential():
    layers = nn.Sequential(ts.tanh, CountingActivation())
    return lambda x, h: (layers(x + h),) * 2


@impure
def activation_of_a_built_in_cell():
    return nn.RNNCell(3, 3, activation=CountingActivation())


@impure
def activation_called_through_super():
    class Subclass(nn.RNNCell):
        def forward(self, x, h):
            return super().forward(2 * x, h)

    return Subclass(3, 3, activation=CountingActivation())


@impure
def closure_variable():
    t = 0

    def step(x, h):
        nonlocal t
        t += 1
        return switched(x, h, t)

    return step


@impure
def behind_decorators():
    clock = Clock()

    @functools.wraps(ts.tanh)
    def disguised():
        return clock()

    return counting(ts.no_grad(disguised))


@impure
def argument_of_a_partial():
    return functools.partial(lambda x, h, clock: switched(x, h, clock()), clock=Clock())


@impure
def default_argument():
    def step(x, h, seen=[]):  # noqa: B006
        seen.append(1)
        return switched(x, h, len(seen))

    return step


@impure
def attribute_of_the_function():
    def step(x, h):
        step.t = getattr(step, "t", 0) + 1
        return switched(x, h, step.t)

    return step


@impure
def instance_made_in_the_step():
    class Ticket:
        issued = 0

        def __init__(self):
            type(self).issued += 1

    return counting(lambda: Ticket().issued)


@impure
def users_function():
    clock = Clock()

    class Scale(ts.Function):
        def forward(self, x):
            return x * (2.0 if clock() > LATE else 1.0)

        def backward(self, grad, out, x):
            return grad

    return lambda x, h: (Scale()(x + h),) * 2


def executed(source, **space):
    space["switched"] = switched
    exec(source, space)
    return space["step"]


@impure
def global_variable():
    return executed("t = 0\ndef step(x, h):\n global t\n t += 1\n return switched(x, h, t)")


@impure
def global_by_its_spelling():
    return executed("t = 0\ndef step(x, h):\n globals()['t'] += 1\n return switched(x, h, t)")


@impure
def class_made_by_exec():
    return executed(
        "class Cell:\n t = 0\n def __call__(self, x, h):\n  type(self).t += 1\n"
        "  return switched(x, h, self.t)\nstep = Cell()"
    )


@impure
def global_of_a_notebook():
    source = "log = []\ndef step(x, h):\n [log.append(n) for n in (1,)]\n"
    return executed(source + " return switched(x, h, len(log))", __name__="__main__")


@impure
def attribute_of_another_module():
    settings = types.ModuleType("settings")
    settings.t = 0
    source = "def step(x, h):\n settings.t += 1\n return switched(x, h, settings.t)"
    return executed(source, settings=settings)


@impure
def module_imported_in_the_step():
    module = sys.modules["impure_steps_settings"] = types.ModuleType("impure_steps_settings")
    module.t = 0
    return executed(
        "def step(x, h):\n import impure_steps_settings as s\n s.t += 1\n"
        " return switched(x, h, s.t)"
    )


@dataclasses.dataclass(slots=True)
class Slotted:
    t: int = 0


class DotDict(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


class Local(threading.local):
    t = 0


def _incrementing(make):
    def step(x, h, holder=make()):  # noqa: B008
        holder.t += 1
        return switched(x, h, holder.t)

    return step


for name, make in {
    "dataclass_with_slots": Slotted,
    "dataclass_made_by_a_call": dataclasses.make_dataclass("Made", [("t", int, 0)]),
    "namespace": lambda: types.SimpleNamespace(t=0),
    "dict_with_attributes": lambda: DotDict(t=0),
    "thread_local": Local,
}.items():
    IMPURE[name] = functools.partial(_incrementing, make)


@impure
def private_slot():
    class Private:
        __slots__ = ("__t",)

        def __call__(self):
            try:
                self.__t += 1
            except AttributeError:
                self.__t = 1
            return self.__t

    return counting(Private())


# Containers, arrays and iterators


def _bump(box, key=0):
    box[key] += 1
    return box[key]


def _using(make, tick):
    thing = make()
    return counting(lambda: tick(thing))


def _context_variable():
    variable = contextvars.ContextVar("t")
    variable.set(0)
    return variable


_CLOCKS = []


def _kept_clock():
    _CLOCKS.append(Clock())
    return _CLOCKS[-1]


def _first(iterator):
    for item in iterator:
        return item


for name, pair in {
    "list_item": (lambda: [0], _bump),
    "list_append": (list, lambda box: box.append(0) or len(box)),
    "list_pop": (lambda: list(range(99, 0, -1)), list.pop),
    "long_list_append": (lambda: [0] * 20_000, lambda box: box.append(0) or len(box) - 20_000),
    "dict_item": (lambda: {0: 0}, _bump),
    "dict_key": (
        lambda: {0: None},
        lambda box: box.update({box.popitem()[0] + 1: None}) or max(box),
    ),
    "long_dict": (
        lambda: dict.fromkeys(range(-20_000, 0)),
        lambda box: box.setdefault(len(box), len(box) - 20_000),
    ),
    "default_dict": (lambda: collections.defaultdict(int), _bump),
    "counter": (collections.Counter, _bump),
    "ordered_dict": (lambda: collections.OrderedDict({0: 0, 1: 0}), _bump),
    "user_dict": (lambda: collections.UserDict({0: 0}), _bump),
    "set": (set, lambda box: box.add(len(box)) or len(box)),
    "full_deque": (lambda: collections.deque([0], 1), lambda box: box.append(box[0] + 1) or box[0]),
    "queue": (queue.Queue, lambda box: box.put(0) or box.qsize()),
    "bytearray": (lambda: bytearray(1), _bump),
    "python_array": (lambda: array.array("i", [0]), _bump),
    "numpy_array": (lambda: np.zeros(5000), lambda box: _bump(box, 1234)),
    "numpy_view": (lambda: np.zeros((4, 4)).T[1::2], lambda box: _bump(box, (1, 1))),
    "numpy_scalar_array": (lambda: np.zeros(()), lambda box: _bump(box, ())),
    "object_array": (lambda: np.array([0], object), _bump),
    "memory_view": (lambda: memoryview(bytearray(1)), _bump),
    "read_only_mapping": (lambda: types.MappingProxyType({0: Clock()}), lambda box: box[0]()),
    "context_variable": (_context_variable, lambda box: box.set(box.get() + 1).old_value),
    "weak_reference": (lambda: weakref.ref(_kept_clock()), lambda reference: reference()()),
    "weak_proxy": (lambda: weakref.proxy(_kept_clock()), lambda proxy: proxy()),
    "tensor_assign": (lambda: ts.zeros(()), lambda t: t.assign(t + 1).item()),
    "itertools_count": (itertools.count, next),
    "bound_next": (lambda: itertools.count().__next__, lambda tick: tick()),
    "generator": (lambda: (n for n in range(99)), lambda numbers: numbers.send(None)),
    "loop_over_an_iterator": (lambda: iter(range(99)), _first),
}.items():
    IMPURE[name] = functools.partial(_using, *pair)


# Random numbers


def _noisy(make, draw):
    source = make()
    return lambda x, h: (h + x + draw(source),) * 2


def _import_and_draw(_):
    from random import gauss

    return gauss(0, 1)


for name, pair in {
    "numpy_global": (lambda: np.random.seed(0), lambda _: np.random.randn(3)),
    "numpy_function": (lambda: np.random.seed(0) or np.random.rand, lambda rand: rand()),
    "numpy_module": (lambda: np.random.seed(0) or np.random, lambda module: module.rand()),
    "numpy_generator": (lambda: np.random.default_rng(0), lambda rng: rng.normal(size=3)),
    "numpy_random_state": (lambda: np.random.RandomState(0), lambda rng: rng.randn()),
    "numpy_bits": (lambda: np.random.Philox(0), lambda bits: np.random.Generator(bits).random()),
    "rare_noise": (lambda: np.random.default_rng(0), lambda rng: float(rng.random() < 0.02)),
    "python_global": (lambda: random.seed(0), lambda _: random.random()),
    "python_function": (lambda: random.seed(0) or random.random, lambda draw: draw()),
    "python_generator": (lambda: random.Random(0), lambda rng: rng.gauss(0, 1)),
    "python_imported_in_the_step": (lambda: random.seed(0), _import_and_draw),
    "seeding_ours": (lambda: None, lambda _: ts.seed(1) or ts.random.normal(3)),
}.items():
    IMPURE[name] = functools.partial(_noisy, *pair)


# Reading values


def _reading(read):
    return lambda x, h: (h + x * read(x),) * 2


def _swallowing(x):
    try:
        return x.sum().item()
    except Exception:
        return 1.0


for name, read in {
    "if_on_a_value": lambda x: 2.0 if x.sum() > 0 else 1.0,
    "item": lambda x: x.max().item(),
    "numpy": lambda x: np.sort(x.numpy()),
    "tolist": lambda x: x.tolist()[0][0],
    "builtin_max": lambda x: max(x[0, 0], x[0, 1]),
    "index_into_a_list": lambda x: [1.0, 2.0, 3.0][x[0].argmax()],
    "numpy_function_that_we_lack": lambda x: np.median(x.detach()),
    "formatted_value": lambda x: float(f"{x[0, 0]:.1f}"),
    "exception_caught_in_the_step": _swallowing,
}.items():
    IMPURE[name] = functools.partial(_reading, read)
