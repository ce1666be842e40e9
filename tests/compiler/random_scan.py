"""One random scan: its step, its arguments and a loss, all following from a `Recipe`."""

import contextlib
import os
import random
import re
import textwrap
import warnings
from dataclasses import dataclass
from unittest import mock

import numpy as np
from hypothesis import strategies as st

import tinygrad_seq as ts
from tests.compiler.agreement import assert_agree
from tests.compiler.guard_pages import guarded
from tests.compiler.instructions import INSTRUCTIONS, WEIGHTED, updated
from tests.compiler.random_transforms import Transforms
from tests.compiler.writer import NAMES, SIZES, B, Unsuitable, Writer, sized
from tinygrad_seq.compiler.codegen import matmul
from tinygrad_seq.compiler.loops import in_place, kernels, layout, lowering
from tinygrad_seq.compiler.passes import epilogues, form, unstacking
from tinygrad_seq.compiler.runtime import fused, partitioning, recorder
from tinygrad_seq.transforms import batching
from tinygrad_seq.tree import flatten

# Of the largest magnitude in an array, or of 1.
TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "mixed": 1e-4}
NONLINEAR = re.compile("clip_gradient|Squashed")


@dataclass(frozen=True)
class Recipe:
    seed: int
    instructions: tuple[int, ...]  # a seed for each
    precision: str = "float64"
    options: tuple[str, ...] = ()
    threads: int = 1


OPTIONS = {  # and how likely each is
    "crosses_rows": 0.2,
    "empty_axes": 0.06,
    "empty_batch": 0.01,
    "lengths": 0.2,
    "mask": 0.15,
    "resets": 0.15,
    "reverse": 0.3,
    "checkpoint": 0.25,
    "long": 0.1,
    "odd_strides": 0.4,
    "partial_loss": 0.4,
    "some_frozen": 0.4,
    "low_limits": 0.3,
    "bad_indices": 0.1,
    "transformed": 0.15,
    "lanes": 0.4,
    "registers": 0.25,
    "whole_function": 0.25,
    "no_loop": 0.5,  # in a whole function, the step's operations lie outside any scan
    "epilogue": 0.5,  # or else, most of the outputs are reduced row by row
    "memories": 0.2,  # parts of the state change only by updates at an index
}

# With these, a small scan is cut into segments, blocks and windows, as a large one is.
LOW_LIMITS = [
    (partitioning, "MAX_SLOTS", 3),
    (partitioning, "SEGMENT_RECORDS", 7),
    (partitioning, "SPLIT_WEIGHTS_FROM", 512),
    (partitioning, "LEAST_ROWS", 1),
    (partitioning, "SMALLEST_JOB", 1),
    (layout, "WINDOW_RECORDS", 5),
    (matmul, "SPLIT_MATRIX_FROM", 16),
    (kernels, "LONG_SUM", 16),
    (lowering, "MAX_MATRICES", 2),
    (epilogues, "EPILOGUE_FROM", 1),
    (fused, "THREADED_FUSED_FROM", 1),
    (recorder, "SEGMENT_CYCLES", 50),
    (recorder, "OWN_ARRAY_FROM", 0),
]


@st.composite
def recipes(draw):
    # Hypothesis favours small and repeated numbers, so each is hashed with the first.
    seeds = st.integers(0, 2**32)
    seed = draw(seeds)
    drawn = draw(st.lists(seeds, min_size=3, max_size=14))
    instructions = [
        random.Random(f"{seed} {n} {each}").getrandbits(24) for n, each in enumerate(drawn)
    ]
    chooser = random.Random(sum(instructions))
    return Recipe(
        chooser.getrandbits(24),
        tuple(instructions),
        chooser.choice(["float64", "float64", "float32", "float32", "mixed"]),
        tuple(name for name, chance in OPTIONS.items() if chooser.random() < chance),
        chooser.randint(1, 3),
    )


class RandomScan:
    def __init__(self, recipe):
        self.recipe, options = recipe, recipe.options
        batched = not {"lengths", "mask", "resets"}.isdisjoint(options)
        crosses = "crosses_rows" in options and "empty_batch" not in options
        # Higher derivatives magnify rounding, so those cases are in float64.
        self.precision = "float64" if "transformed" in options else recipe.precision
        self.transforms = []
        w = Writer(recipe.seed, self.precision, crosses, batched, "empty_axes" in options)
        self.batch = w.choice([*filter(None, w.sizes), w.choice(SIZES), 2, 5])
        if "lanes" in options and not crosses and w.chance(0.5):  # several blocks
            self.batch = w.choice([16, 17, 21, 35, 50])
        self.batch *= "empty_batch" not in options
        self.length = w.choice([1, 2, 3, 4, 5, 7])
        if "long" in options:  # more than one window of records
            self.length = min(250 // max(self.batch, 1) + 3, 40)
        self.has_bad_indices = "bad_indices" in options
        with np.errstate(all="ignore"):
            self._write(w)

    def _write(self, w):
        def shape():
            return w.shape(w.all_batched or w.chance(0.8))

        state = [w.fresh(shape(), role="state") for _ in range(w.choice([0, 0, 1, 1, 1, 2, 2, 3]))]
        if w.chance(0.2):
            dtype = w.choice(["int64", "int32", "bool"])
            state.append(w.fresh(shape(), "r.integers(0, 2, s)", dtype, "state"))
        xs = [w.fresh(shape(), role="x") for _ in range(w.randint(not state, 2))]
        for value in xs + state:
            w.offer(value)
        has_memories = "memories" in self.recipe.options and "long" not in self.recipe.options
        memories = {old: self._written(w, old) for old in state if has_memories and w.chance(0.8)}
        # Some steps use only a few kinds of instruction, so that those meet each other often.
        menu = WEIGHTED if w.chance(0.5) else w.sample(WEIGHTED, 5)
        for seed in self.recipe.instructions:
            w.seed(seed)
            for _ in range(5):
                with contextlib.suppress(Unsuitable):
                    w.offer(INSTRUCTIONS[w.choice(menu)](w))
                    break
        w.seed(self.recipe.seed)
        new_state = [
            self._written(w, memories[old]) if old in memories else self._next(w, old)
            for old in state
        ]
        ys = w.unused + w.sample(w.values, min(len(w.values), w.randrange(2)))
        ys += w.sample(new_state, min(len(state), w.randrange(2)))
        ys = [self._rows_first(w, y) if w.all_batched or w.chance(0.5) else y for y in ys]

        def listed(values):
            return f"[{', '.join(map(str, values))}]"

        lines, returned = [], f"return {listed(ys)}, {listed(new_state)}"
        read = set(re.findall(r"\w+", returned))
        for line in reversed(w.lines):
            if line.split()[0] in read:
                lines.insert(0, line)
                read.update(re.findall(r"\w+", line))
        kept = {each.name for each in xs + state} | read
        self.inputs = [each for each in w.inputs if each.value.name in kept]
        body = [f"{listed(each.value for each in self._with_role('x'))} = x"]
        body += [f"{listed(state)} = state['parts']", *lines]
        body += [f"return {listed(ys)}, {{'parts': {listed(new_state)}}}"]
        self.source = "\n    ".join(["def step(x, state):", *body])

    def _with_role(self, role):
        return [each for each in self.inputs if each.role == role]

    def _written(self, w, memory):
        """`memory` after some updates. Other instructions may read it between them."""
        for _ in range(w.randrange(3) if memory.dtype.kind == "f" else 0):
            with contextlib.suppress(Unsuitable):
                memory = updated(w, memory, is_memory=True)
                if w.chance(0.3):
                    w.offer(memory)
        return memory

    def _next(self, w, old):
        """A new value for a part of the state. It forgets enough that rounding cannot build up."""

        def alike(value):
            return (value.shape, value.dtype) == (old.shape, old.dtype)

        if old.dtype.kind != "f":
            return w.let(f"({w.pick(suits=alike)} + {w.integer(old.shape)}).astype('{old.dtype}')")
        if w.chance(0.15) and "long" not in self.recipe.options:
            return w.pick(suits=alike)
        keeps_rows_apart = B in old.shape or w.crosses_rows
        source = w.pick(suits=lambda value: keeps_rows_apart or B not in value.shape)
        mixed = f"ts.tanh({w.fitted(source, old.shape)})"
        scale = 0.1 if "long" in self.recipe.options else 0.5
        return w.let(f"({scale} * {mixed} + 0.5 * {old}).astype('{old.dtype}')")

    def _rows_first(self, w, y):
        if B in y.shape:
            return f"ts.moveaxis({y}, {y.shape.index(B)}, 0)" if y.shape[0] != B else y
        return f"ts.broadcast_to({y}, (B, *{y}.shape))"

    def __str__(self):
        inputs = [
            f"# {each.value}: {each.value.dtype}{sized(each.value.shape, self.batch)}"
            for each in self.inputs
        ]
        sizes = f"# B = {self.batch}, {self.length} steps, inside {self.transforms}"
        return "\n".join([repr(self.recipe), sizes, *inputs, self.source])

    def _scan_options(self, rng):
        options, shape = self.recipe.options, (self.length, self.batch)
        chosen = {name: True for name in ("reverse", "checkpoint") if name in options}
        real = np.ones(shape, bool)
        if "lengths" in options:
            chosen["lengths"] = rng.integers(0, self.length + 1, self.batch)
            real = np.arange(self.length)[:, None] < chosen["lengths"]
        elif "mask" in options:
            chosen["mask"] = real = rng.random(shape) < 0.7
        if "resets" in options:
            chosen["resets"] = rng.random(shape) < 0.3
        return chosen, real

    def _view(self, rng, array, needs_gradient):
        """A leaf, and a view of it that holds `array`."""
        layout = rng.integers(4) if "odd_strides" in self.recipe.options and array.ndim else 0
        axis = int(rng.integers(array.ndim or 1))
        stored, view = [
            (array, lambda leaf: leaf),
            (array.T, ts.transpose),
            (array.ndim and np.flip(array, axis), lambda leaf: ts.flip(leaf, axis)),
            (array.repeat(2, axis), lambda leaf: leaf[(*[slice(None)] * axis, slice(1, None, 2))]),
        ][layout]
        leaf = ts.tensor(stored, requires_grad=needs_gradient)
        return leaf, view(leaf)

    def run(self, compile):
        """The outputs, the final state and the gradients, by name."""
        try:
            is_transformed = "transformed" in self.recipe.options
            return (self._transformed if is_transformed else self._results)(compile)
        except IndexError as error:
            if not (self.has_bad_indices and "out of range" in str(error)):
                raise
            return {"an index was rejected": np.array(True)}

    def _draw(self, each, rng, real):
        array = each.draw(rng, self.batch, (self.length,) * (each.role == "x"))
        if self.has_bad_indices and each.limit and array.size:
            info, (limit,) = np.iinfo(array.dtype), sized([each.limit], self.batch)
            bad = rng.choice([limit, -limit - 1, 1 << 20, info.min, info.max])
            array.flat[rng.integers(array.size)] = bad
        if each.role == "x" and real.any() and not real.all():
            array[~real] = np.nan if array.dtype.kind == "f" else 127
        return array

    def _transformed(self, compile):
        rng = np.random.default_rng(self.recipe.seed)
        options, real = self._scan_options(rng)
        arrays = {each.value.name: self._draw(each, rng, real) for each in self.inputs}
        floats = [each for each in self.inputs if arrays[each.value.name].dtype.kind == "f"]
        if not (floats and real.any()):
            return self._results(compile)
        names, length = NAMES | {B: self.batch}, self.length
        source = textwrap.indent(f"{self.source}\nreturn step", "    ")
        exec(f"def closed_over({', '.join(arrays)}):\n{source}", names)
        xs, state = ([each.value.name for each in self._with_role(r)] for r in ("x", "state"))
        closed_over, fixed = names["closed_over"], {n: ts.tensor(v) for n, v in arrays.items()}

        def function(inputs):
            given = fixed | inputs
            start = {"parts": [given[name] for name in state]}
            results = ts.scan(
                closed_over(**given), [given[n] for n in xs], start, length, **options
            )
            return [each for each in flatten(results)[0] if each.dtype.kind == "f"]

        transforms = Transforms(
            rng, lambda: {i.value.name: self._draw(i, rng, real) for i in floats}
        )
        function, self.transforms = transforms.composed(function, NONLINEAR.search(self.source))
        trained = {
            i.value.name: ts.tensor(arrays[i.value.name], requires_grad=True) for i in floats
        }
        function = ts.compile(function) if "whole_function" in self.recipe.options else function
        ts.seed(self.recipe.seed)
        with _compiling(compile):
            results = {f"result {n}": each for n, each in enumerate(function(trained))}
            return self._with_gradients(rng, results, trained)

    def _results(self, compile):
        recipe, rng = self.recipe, np.random.default_rng(self.recipe.seed)
        options, real = self._scan_options(rng)
        names, trained = NAMES | {B: self.batch}, {}
        for each in self.inputs:
            array = self._draw(each, rng, real)
            kind = array.dtype.kind
            trains = kind == "f" and ("some_frozen" not in recipe.options or rng.random() < 0.5)
            leaf, names[each.value.name] = self._view(rng, array, trains)
            if trains:
                trained[each.value.name] = leaf
        exec(self.source, names)
        xs, state = ([names[i.value.name] for i in self._with_role(r)] for r in ("x", "state"))
        step, length = names["step"], self.length

        def scanned(xs, state):
            return ts.scan(step, xs, state, length, compile=compile, **options)

        def with_epilogue(xs, state):
            ys, final = scanned(xs, state)
            reduces = [
                y.ndim > 2 and y.size and y.dtype.char in "fd" and n != 1 for n, y in enumerate(ys)
            ]
            return [(y * y).mean(-1) if flag else y for y, flag in zip(ys, reduces)], final

        def all_at_once(xs, state):
            return ts.vmap(step, (0, None))(xs, state)

        def first_step(xs, state):
            return step([x[0] for x in xs], state)

        ts.seed(recipe.seed)
        if "whole_function" in recipe.options and real.any():
            has_loop = "no_loop" not in recipe.options or not real.all()
            looped = with_epilogue if "epilogue" in recipe.options else scanned
            function = looped if has_loop else all_at_once if xs and length % 2 else first_step
            with _compiling(compile):
                ys, final = ts.compile(function)(xs, {"parts": state})
        else:
            ys, final = scanned(xs, {"parts": state})
        results = {f"output {n}": y for n, y in enumerate(ys)}
        results |= {f"state {n}": each for n, each in enumerate(final["parts"])}
        return self._with_gradients(rng, results, trained)

    def _with_gradients(self, rng, results, trained):
        terms = [self._term(rng, each) for each in results.values() if each.dtype.kind == "f"]
        loss = sum(filter(lambda term: term is not None, terms), ts.tensor(0.0))
        gradients = {name: ts.zeros_like(leaf) for name, leaf in trained.items()}
        if loss.requires_grad:
            gradients = ts.grad(loss, trained)
        results |= {f"gradient of {name}": each for name, each in gradients.items()}
        results["the next draw"] = ts.random.uniform(())
        return {name: each.numpy() for name, each in results.items()}

    def _term(self, rng, result):
        """One result's part of the loss. Its gradient arrives with various strides."""
        if "partial_loss" in self.recipe.options and rng.random() < 0.5:
            return None
        layout = rng.integers(4) if "odd_strides" in self.recipe.options else 0
        if layout == 3:
            return result.sum() / max(result.size, 1) ** 0.5
        result = [result, result.T, ts.flip(result)][layout]
        return (result * rng.uniform(-1, 1, result.shape)).sum()


@contextlib.contextmanager
def _compiling(is_on):
    with (
        mock.patch.dict(os.environ, TINYGRAD_SEQ_COMPILE=str(int(is_on))),
        warnings.catch_warnings(action="error", category=ts.NotCompiledWarning),
    ):
        yield


def _in_lanes(estimate, rows, is_ragged):
    """Rows go into lanes wherever they can, however few they are and however slow that is."""
    fits = rows > 1 and estimate.cycles.block < np.inf
    return form.Form(estimate.lanes) if fits else form.ALONG_A_ROW


def _in_registers(estimate, rows, is_ragged):
    """Likewise. A step that is too large for them has nests that are not flat."""
    return form.IN_REGISTERS


@contextlib.contextmanager
def _settings(recipe):
    forms = {"lanes": _in_lanes, "registers": _in_registers}
    choice = next((forms[name] for name in recipe.options[::-1] if name in forms), None)
    # These scans are too small to be given threads or a form of their own otherwise.
    limits = [
        (partitioning, "THREADED_SCAN_FROM", 1),
        (lowering, "OWN_MATRIX_FROM", 16),
        (unstacking, "LEAST_PIECE", 1),
        (in_place, "IN_PLACE_FROM", 1),
        *LOW_LIMITS * ("low_limits" in recipe.options),
        (form, "OWN_FORM_FROM", 0 if choice else form.OWN_FORM_FROM),
        (batching, "LANES_FROM", 0 if choice is _in_lanes else batching.LANES_FROM),
        (form, "fastest", choice or form.fastest),
    ]
    with contextlib.ExitStack() as stack:
        for module, name, value in limits:
            stack.enter_context(mock.patch.object(module, name, value))
        stack.enter_context(np.errstate(all="ignore"))  # integers wrap, and are divided by zero
        stack.callback(ts.set_num_threads, ts.get_num_threads())
        ts.set_num_threads(recipe.threads)
        yield


def check(recipe, guard=None):
    """Raise unless the compiled scan gives what the plain loop gives, and all of it is finite."""
    scan = RandomScan(recipe)
    try:
        with _settings(recipe):
            expected = scan.run(compile=False)
            with guarded(guard) if guard else contextlib.nullcontext():
                found = scan.run(compile=True)
        assert_agree(found, expected, TOLERANCES[scan.precision])
    except Exception as error:
        error.add_note(str(scan))
        raise
