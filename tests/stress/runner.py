"""Running a scenario in a process of its own, where it may crash, hang, or measure its memory."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]

# For each scenario, its size in the long run and in the default tests.
SIZES = {
    "training_keeps_memory_flat": (100_000, 1_000),
    "compiling_keeps_memory_flat": (1_000, 24),
    "long_sequence_with_checkpoints": (1_000_000, 100_000),
    "threads_train_at_once": (2_000, 40),
    "workers_after_threads": (8, 1),
    "interrupts": (30, 2),
    "exit_while_busy": (1, 1),
    "without_llvmlite": (1, 1),
    "large_step": (4_900, 200),
}
if sys.platform == "linux":  # elsewhere, a cap on memory may not be enforced
    SIZES["too_large_for_memory"] = (1, 1)
LONG = {name: sizes[0] for name, sizes in SIZES.items()}
QUICK = {name: sizes[1] for name, sizes in SIZES.items()}


def in_own_process(name, size, timeout):
    """Return what the scenario printed. It must exit with 0, and write nothing to stderr."""
    command = [sys.executable, "-m", "tests.stress.scenarios", name, str(size)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=timeout)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return done.stdout.strip()
