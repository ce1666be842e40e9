"""Writing a random step as Python source, so that a failure can be read and pasted into a test.

Shapes hold "B" for the batch size. Each line is tried at two batch sizes to learn its shape.
"""

import math
import random
from dataclasses import dataclass

import numpy as np

import tinygrad_seq as ts

B = "B"
SIZES = (1, 2, 3, 7, 8, 15, 16, 17, 31, 33, 65)
INTEGERS = ("int64", "int64", "int32", "int16", "int8", "uint8", "uint32")
MAX_ELEMENTS = 1200  # in one row of a value
MAX_RANK = 5


class Spike(ts.Function):
    def forward(self, v):
        return (v > 0).astype(v.dtype)

    def backward(self, grad, out, v):
        return grad / (1 + abs(v)) ** 2


class ScaledSine(ts.Function):
    def forward(self, a, b):
        return a * np.sin(b)

    def backward(self, grad, out, a, b):
        return grad * np.sin(b), grad * a * np.cos(b)


class OneSided(ts.Function):
    """Its rule reads the output, and gives one input no gradient."""

    def forward(self, a, b):
        return ts.tanh(a + b)

    def backward(self, grad, out, a, b):
        return None, grad * (1 - out * out)


class Energy(ts.Function):
    """Its result has another shape than its input."""

    def forward(self, a):
        return (a * a).sum(-1) / max(a.shape[-1], 1)

    def backward(self, grad, out, a):
        return grad[..., None] * a * (2 / max(a.shape[-1], 1))


class Squashed(ts.Function):
    """Its rule is not linear in the gradient, so it matters where gradients are added up."""

    def forward(self, a):
        return a

    def backward(self, grad, out, a):
        return np.tanh(grad)


FUNCTIONS = (Spike, ScaledSine, OneSided, Energy, Squashed)
NAMES = {"ts": ts, "np": np} | {each.__name__: each for each in FUNCTIONS}


class Unsuitable(Exception):
    """This instruction has nothing to work on, or its result would be too large."""


def spell(shape):
    return f"({''.join(f'{size}, ' for size in shape).rstrip()})"


def sized(shape, batch):
    return tuple(batch if size == B else size for size in shape)


def elements(shape):
    return math.prod(sized(shape, 1))


@dataclass(eq=False)
class Value:
    name: str
    shape: tuple
    dtype: np.dtype
    exact: bool  # the same to the last bit, eager and compiled: safe to compare or round

    def __str__(self):
        return self.name

    @property
    def rank(self):
        return len(self.shape)


@dataclass(eq=False)
class Input:
    value: Value
    role: str  # "x", "state" or "const"
    domain: str  # an expression in the generator `r` and the shape `s`
    limit: int | str | None = None  # of an index

    def draw(self, rng, batch, leading=()):
        shape = (*leading, *sized(self.value.shape, batch))
        drawn = eval(self.domain, {"r": rng, "s": shape, "np": np, "B": batch})
        return np.asarray(drawn).astype(self.value.dtype)


class Writer(random.Random):
    """The step so far, and the choices that instructions make."""

    def __init__(self, seed, precision, crosses_rows, all_batched, has_empty_axes):
        super().__init__(seed)
        self.precision, self.crosses_rows, self.all_batched = precision, crosses_rows, all_batched
        # Few sizes, so that they often meet each other and the batch size.
        self.sizes = [*self.sample(SIZES, 3), self.choice(SIZES[:4]), *[0] * has_empty_axes]
        self.inputs, self.lines, self.values, self.unused = [], [], [], []
        self.matrices = []  # weights that may be used again
        self.trials = [NAMES | {B: 2}, NAMES | {B: 3}]
        self.numbers = np.random.default_rng(seed)

    def chance(self, probability):
        return self.random() < probability

    def float_dtype(self):
        return self.choice(["float32", "float64"]) if self.precision == "mixed" else self.precision

    def size(self, beside=()):
        """A size for one more axis of a shape."""
        room = MAX_ELEMENTS // max(elements(beside), 1)
        return self.choice([size for size in self.sizes if size <= room] or [1])

    def shape(self, batched=True):
        shape = (B,) * batched
        for _ in range(self.choice([0, 1, 1, 1, 1, 2, 2, 3])):
            shape += (self.size(shape),)
        return shape

    def broadcastable(self, shape):
        if self.chance(0.6):
            return shape
        return tuple(1 if self.chance(0.3) else n for n in shape)[self.randint(0, len(shape)) :]

    def axes(self, value, filled=False):
        """The axes that an operation may work along."""
        return [
            axis
            for axis, size in enumerate(value.shape)
            if (size != B or self.crosses_rows) and (size or not filled)
        ]

    def one_of(self, options):
        if not options:
            raise Unsuitable
        return self.choice(options)

    def fresh(self, shape, domain="r.uniform(-1, 1, s)", dtype=None, role=None):
        """A new input of the step."""
        if role is None:
            varies = shape[:1] == (B,) or (not self.all_batched and self.chance(0.15))
            role = "x" if varies and self.chance(0.65) else "const"
        if elements(shape) > 4 * MAX_ELEMENTS:
            raise Unsuitable
        dtype = np.dtype(dtype or self.float_dtype())
        exact = role != "state" or dtype.kind != "f"
        value = Value(f"{role[0]}{len(self.inputs)}", shape, dtype, exact)
        self.inputs.append(Input(value, role, domain))
        for names in self.trials:
            names[value.name] = ts.tensor(self.inputs[-1].draw(self.numbers, names[B]))
        return value

    def let(self, expression, exact=False):
        """Add a line."""
        small, large = results = [eval(expression, names) for names in self.trials]
        pairs = list(zip(small.shape, large.shape))
        shape = tuple(n if n == m else B for n, m in pairs)
        too_large = elements(shape) > MAX_ELEMENTS or len(shape) > MAX_RANK
        if too_large or shape.count(B) > 1 + self.crosses_rows:
            raise Unsuitable
        if any(n != m and (n, m) != (2, 3) for n, m in pairs):
            raise Unsuitable
        value = Value(f"v{len(self.lines)}", shape, large.dtype, exact or large.dtype.kind != "f")
        self.lines.append(f"{value} = {expression}")
        for names, result in zip(self.trials, results):
            names[value.name] = result
        return value

    def offer(self, value):
        """Let later instructions use `value`, scaled down if it has grown."""
        peak = np.abs(self.trials[1][value.name].numpy()).max(initial=0)
        if value.dtype.kind == "f" and peak > 3:
            value = self.let(f"{value} * {2.0 ** -math.ceil(math.log2(peak))}", value.exact)
        self.values.append(value)
        self.unused.append(value)

    def pick(self, kinds="fiub", suits=lambda value: True):
        """A value made earlier, more likely one that nothing reads yet."""
        fitting = [each for each in self.values if each.dtype.kind in kinds and suits(each)]
        waiting = [each for each in fitting if each in self.unused]
        value = self.one_of(waiting if waiting and self.chance(0.7) else fitting)
        if value in self.unused:
            self.unused.remove(value)
        return value

    def real(self, suits=lambda value: True):
        return self.as_real(self.pick("f" if self.chance(0.8) else "fiub", suits))

    def as_real(self, value):
        if value.dtype.kind == "f":
            return value
        small = value if value.dtype.kind == "b" else f"({value} % 3)"
        return self.let(f"{small}.astype('{self.float_dtype()}')", True)

    def partner(self, value):
        """A float that broadcasts with `value`."""

        def suits(other):
            pairs = zip(value.shape[::-1], other.shape[::-1])
            return other is not value and all(n == m or 1 in (n, m) for n, m in pairs)

        if self.chance(0.7) and any(suits(each) for each in self.values):
            return self.as_real(self.pick(suits=suits))
        return self.fresh(self.broadcastable(value.shape))

    def integer(self, shape=None, dtype=None):
        known = [v for v in self.values if v.dtype.kind in "iu" and shape in (None, v.shape)]
        if known and dtype is None and self.chance(0.7):
            return self.pick(suits=known.__contains__)
        shape = self.shape() if shape is None else shape
        return self.fresh(shape, "r.integers(-9, 10, s)", dtype or self.choice(INTEGERS))

    def boolean(self, shape):
        known = [v for v in self.values if v.dtype.kind == "b" and v.shape == shape]
        if known and self.chance(0.7):
            return self.pick(suits=known.__contains__)
        return self.fresh(shape, "r.random(s) < 0.6", "bool")

    def index(self, shape, size, negative=False):
        if self.chance(0.3):
            return self.let(f"{self.integer(shape)}.astype('int64') % {size}")
        domain = f"r.integers({f'-{size}' if negative else 0}, {size}, s)"
        index = self.fresh(shape, domain, self.choice(["int64", "int32"]))
        self.inputs[-1].limit = size
        return index

    def off_kinks(self, value):
        """Something that depends on `value`, and that rounding cannot take across an integer."""
        if value.exact:
            return value
        halves = self.fresh(self.broadcastable(value.shape), "r.integers(-2, 2, s) + 0.5")
        return self.let(f"0.4 * ts.sin({value}) + {halves}")

    def without_near_ties(self, value):
        """Likewise, where rounding cannot change which element of any set is the largest."""
        if value.exact:
            return value
        if B in value.shape and self.crosses_rows:
            return self.let(f"ts.floor({self.off_kinks(value)})", True)
        shape = tuple(1 if size == B else size for size in value.shape)
        ranks = f"r.permutation({elements(shape)}).reshape(s) / {max(elements(shape), 1)}"
        ladder = self.fresh(shape, ranks, role="const")
        return self.let(f"{0.4 / max(elements(shape), 1)} * ts.sin({value}) + {ladder}")

    def fitted(self, value, shape):
        """A float of `shape` that depends on `value`. Rows stay apart if both have them."""
        value = self.as_real(value)
        if value.shape == shape:
            return value
        while value.shape.count(B) > (B in shape):
            value = self.let(f"{value}.sum({value.shape.index(B)}) / max(B, 1)")
        rows = (B,) * (B in value.shape)
        if rows:
            value = self.let(f"ts.moveaxis({value}, {value.shape.index(B)}, 0)")
        depth, width = elements(value.shape), elements(shape)
        value = self.let(f"{value}.reshape({spell((*rows, depth))})")
        if depth * width > 4 * MAX_ELEMENTS:
            value, depth = self.let(f"{value}[..., :3]"), 3
        value = self.let(f"{value} @ {self.weights((depth, width), depth)}")
        inner = spell((*rows, *[size for size in shape if size != B]))
        return self.let(f"ts.broadcast_to({value}.reshape({inner}), {spell(shape)})")

    def weights(self, shape, depth, role=None):
        return self.fresh(shape, f"r.uniform(-1, 1, s) / max({depth}, 1) ** 0.5", role=role)
