"""Compare compiled scans with the plain loop, on random steps.

    python -m tests.compiler.differential --steps 5000 --seed 1
    python -m tests.compiler.differential --steps 500 --guard end    # or start
    TINYGRAD_SEQ_VECTOR_BITS=128 python -m tests.compiler.differential --steps 500

A failure prints the smallest failing step found, and a `Recipe` that `check` takes. If the process
dies, run it again with --verbose to see the recipe that it died on.
"""

import argparse
import contextlib
import faulthandler
import itertools
import sys
import traceback
from collections import Counter
from dataclasses import replace
from unittest import mock

import hypothesis

from tests.compiler.guard_pages import SIDES
from tests.compiler.random_scan import OPTIONS, check, recipes
from tinygrad_seq.compiler.loops import lowering
from tinygrad_seq.ir import primitives

# The first three are never lowered. Rounding to float16 is a pass's own: test_half.py covers it.
UNDRAWN = {"UserOperation", "Constant", "Routine", "RoundToHalf"}
PRIMITIVES = sorted(
    {kind.__name__ for kind in primitives.PRIMITIVES if not kind.is_shorthand} - UNDRAWN
)


def distinct_recipes(seed):
    """An endless series that Hypothesis draws."""
    seen = set()
    for batch in itertools.count():
        drawn = []

        @hypothesis.seed(f"{seed} {batch}")
        @hypothesis.settings(
            max_examples=100,
            database=None,
            deadline=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(recipes())
        def collect(recipe):
            drawn.append(recipe)  # noqa: B023

        collect()
        for recipe in drawn:
            if recipe not in seen:
                seen.add(recipe)
                yield recipe


@contextlib.contextmanager
def noting_primitives(names):
    """Add to `names` each primitive that is lowered, forward or backward."""
    original = lowering.lowering_of

    def lowering_of(operation):
        names.update(kind.__name__ for kind in type(operation).__mro__)
        return original(operation)

    with mock.patch.object(lowering, "lowering_of", lowering_of):
        yield


def failure_of(recipe, guard=None):
    try:
        check(recipe, guard)
    except Exception as error:
        return error
    return None


def simpler(recipe):
    def without_one(items):
        return [items[:n] + items[n + 1 :] for n in reversed(range(len(items)))]

    yield from (replace(recipe, instructions=each) for each in without_one(recipe.instructions))
    yield from (replace(recipe, options=each) for each in without_one(recipe.options))
    if recipe.threads > 1:
        yield replace(recipe, threads=1)


def shrunk(recipe, error, guard):
    """The error of the simplest recipe that fails in the same way."""
    for candidate in simpler(recipe):
        if type(found := failure_of(candidate, guard)) is type(error):
            return shrunk(candidate, found, guard)
    return error


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=5000, help="how many random steps")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--guard", choices=SIDES, help="where each buffer meets a protected page")
    parser.add_argument("--failures", type=int, default=1, help="stop after this many")
    parser.add_argument("--always", choices=OPTIONS, help="an option for every case to have")
    parser.add_argument("--verbose", action="store_true", help="print each recipe first")
    options = parser.parse_args()
    faulthandler.enable()

    counts, passed, failed = Counter(), 0, 0
    for recipe in itertools.islice(distinct_recipes(options.seed), options.steps):
        if options.always and options.always not in recipe.options:
            recipe = replace(recipe, options=(*recipe.options, options.always))
        if options.verbose:
            print(recipe, flush=True)
        with noting_primitives(names := set()):
            error = failure_of(recipe, options.guard)
        counts.update(names)
        if error is None:
            passed += 1
            if passed % 250 == 0:
                print(f"{passed} steps agree", flush=True)
            continue
        traceback.print_exception(shrunk(recipe, error, options.guard), limit=-4)
        failed += 1
        if failed == options.failures:
            break
    print("Steps in which each primitive was compiled:")
    for name in sorted(PRIMITIVES, key=counts.__getitem__):
        print(f"{counts[name]:8} {name}")
    print(f"{passed} steps agree, {failed} do not")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
