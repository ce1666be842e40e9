"""One framework in a process of its own, so that no thread pool or heap is shared.

`Worker` is the parent's handle. The child is this module, which calls the methods of `Session`.
"""

import gc
import importlib
import os
import pickle
import re
import statistics
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
# These pin OpenBLAS to an older CPU's kernels, which would slow whoever uses it.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class Failure(Exception):
    """A case has no figure: a framework raised an error, or the results disagree."""


def python(*arguments):
    """Start Python in the benchmark's environment, with pipes to it."""
    environment = {name: value for name, value in os.environ.items() if name not in UNSET}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, **pipes)


class Worker:
    """A process that has imported `module`. `worker("time", budget)` calls `Session.time` there."""

    def __init__(self, module):
        self.module = module
        self.process = python("-m", "benchmarks.worker", module)

    def __call__(self, method, *arguments):
        try:
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            succeeded, answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise Failure(f"{self.module} ended with status {self.process.wait()}") from None
        if not succeeded:
            raise Failure(f"{self.module}: {answer}")
        return answer

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


def timings(job, seconds, at_least):
    """Seconds for each of as many calls as fit in `seconds`."""
    job.setup()
    times, end = [], time.perf_counter() + seconds
    while len(times) < at_least or time.perf_counter() < end:
        start = time.perf_counter()
        job.run()
        times.append(time.perf_counter() - start)
    return times


def resident_megabytes(field):
    status = Path("/proc/self/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024


class Session:
    """The child's side: the jobs of the present case."""

    def __init__(self, module):
        self.module = importlib.import_module(module)
        self.jobs = {}

    def call(self, function, *arguments):
        return getattr(self.module, function)(*arguments)

    def version(self):
        return self.module.VERSION

    def prepare(self, case, arrays=None):
        """Build the case's jobs. Returns their names, and the arrays if this side made them."""
        self.jobs, made = {}, {}
        self.jobs = self.call(case.work, case, arrays or made)
        return list(self.jobs), made

    def results(self, names=None):
        """What each job computes. This is also its first call, the one that compiles."""
        found = {}
        for name in names or self.jobs:
            self.jobs[name].setup()
            results = self.jobs[name].results()
            found[name] = {key: np.asarray(each).copy() for key, each in results.items()}
        return found

    def time(self, budget):
        """The median seconds of the fastest job, and its name."""
        gc.collect()
        # The trial is the warm-up too. Only jobs that come close to the best are timed in full.
        trials = {name: min(timings(job, budget / 5, 2)) for name, job in self.jobs.items()}
        close = [name for name in trials if trials[name] <= 1.25 * min(trials.values())]
        return min((statistics.median(timings(self.jobs[n], budget, 3)), n) for n in close)

    def peak(self, case, arrays, name):
        """Megabytes that one call of a job adds to the process at its peak. Needs Linux.

        A short call goes first, so that loading libraries and compiling do not count.
        """
        short = replace(case, shape=case.shape._replace(time=2))
        self.prepare(short, arrays and arrays | {"xs": arrays["xs"][:2]})
        timings(self.jobs[name], 0, 1)
        self.prepare(case, arrays)
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # sets the high-water mark to the present
        before = resident_megabytes("VmRSS")
        timings(self.jobs[name], 0, 1)
        return resident_megabytes("VmHWM") - before


def serve(module):
    # Answers keep the real standard output to themselves; whatever a library prints goes aside.
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    session = None
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            session = session or Session(module)
            answer = True, getattr(session, method)(*arguments)
        except Exception as error:
            traceback.print_exc()
            answer = False, f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1])
