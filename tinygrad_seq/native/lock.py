"""The process-wide locks."""

from __future__ import annotations

import os
import threading


def _lock_that_forks_wait_for() -> threading.RLock:
    """No child then finds the work that the lock guards half-way."""
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


# Held while llvmlite is imported, and while code is made or freed.
compiling = _lock_that_forks_wait_for()
# Held to change or to copy weights, gradients, running averages and rates, so that no thread loses
# another's update or sees half of one. That may compile, so this lock is always taken first: a fork
# takes the two in reverse order of their making.
updating = _lock_that_forks_wait_for()
