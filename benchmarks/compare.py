"""Measuring one case in each framework, one at a time, once their results agree."""

import contextlib
import json
import time

import numpy as np

from benchmarks.worker import Failure, Worker

OURS = "tinygrad_seq"
# The largest distance between two results, as a share of the peer's norm. Rounding in float32
# gives far less, but a value that lands on the other side of a relu's kink can come near it.
TOLERANCE = 1e-3
PER_SECOND = {"ms": 1e3, "µs": 1e6}
# Idle threads spin for a while before they sleep, and would slow the next framework.
SETTLING_SECONDS = 0.06


def start(framework):
    return Worker(f"benchmarks.frameworks.{framework}")


def require_agreement(ours, theirs, peer):
    """Raise `Failure` unless two sets of named arrays agree. Returns the largest difference."""
    if set(ours) != set(theirs):
        raise Failure(f"{peer} computed {sorted(theirs)}, but we computed {sorted(ours)}")
    worst = 0.0
    for name in ours:
        got, expected = (np.asarray(side[name], np.float64) for side in (ours, theirs))
        if got.shape != expected.shape:
            raise Failure(f"{name} has shape {got.shape}, but {expected.shape} in {peer}")
        # Not np.linalg.norm, which would set BLAS's threads spinning just before the timing.
        distance, size = (np.sqrt(np.sum(each**2)) for each in (got - expected, expected))
        difference = distance / max(size, 1e-30)
        if not difference <= TOLERANCE:
            raise Failure(f"{name} differs from {peer} by {difference:.2g} of its norm")
        worst = max(worst, float(difference))
    return worst


def sample(results):
    """A thousand evenly spread entries of each array: enough to notice a wrong result later."""
    return {
        name: each.flat[np.linspace(0, each.size - 1, min(each.size, 1000), dtype=int)].tolist()
        for name, each in results.items()
    }


class Comparison(contextlib.ExitStack):
    """Measures cases, and keeps one process for each framework until it is closed.

    The peers' figures are kept under `saved`. With `ours_only`, they come from there.
    """

    def __init__(self, budget, saved, ours_only=False):
        super().__init__()
        self.budget, self.saved, self.ours_only = budget, saved, ours_only
        self.workers = {}
        self.versions = {}

    def worker(self, framework):
        if framework not in self.workers or self.workers[framework].process.poll() is not None:
            self.workers[framework] = self.enter_context(start(framework))
            self.versions[framework] = self.workers[framework]("version")
        return self.workers[framework]

    def measure(self, case):
        """Each framework's best figure in `case.unit` with its variant, and the difference."""
        path = self.saved / f"{case.suite} {case.name}.json".replace(" ", "-")
        if self.ours_only and not path.exists():
            raise Failure("no saved figures for the peers; run this case once without --ours-only")
        _, arrays = self.worker(OURS)("prepare", case)
        ours = self.worker(OURS)("results")["default"]
        if self.ours_only:
            peers = json.loads(path.read_text())
            difference = require_agreement(sample(ours), peers["sample"], "the saved peer")
        else:
            difference, variants = 0.0, {}
            for peer in case.peers:
                variants[peer], _ = self.worker(peer)("prepare", case, arrays)
                for name in variants[peer]:
                    theirs = self.worker(peer)("results", [name])[name]
                    difference = max(difference, require_agreement(ours, theirs, f"{peer} {name}"))
            figures = {peer: self.figure(peer, case, arrays, variants[peer]) for peer in case.peers}
            peers = {"figures": figures, "sample": sample(theirs)}
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(peers))
        figures = {OURS: self.figure(OURS, case, None, ["default"]), **peers["figures"]}
        return figures, difference

    def figure(self, framework, case, arrays, variants):
        if case.unit == "MB":
            value, variant = min((peak(start(framework), case, arrays, n), n) for n in variants)
        else:
            time.sleep(SETTLING_SECONDS)
            seconds, variant = self.worker(framework)("time", self.budget)
            value = seconds * PER_SECOND[case.unit] / case.count
        return {"value": value, "variant": variant}


def peak(fresh_worker, case, arrays=None, variant="default"):
    """Peak megabytes. The process must be fresh, because allocators keep what they once had."""
    with fresh_worker:
        return fresh_worker("peak", case, arrays, variant)
