"""The lock around all use of LLVM."""

import os
import threading

# Held while llvmlite is imported, and while code is made or freed. A fork waits for it, so that no
# child finds any of that half-way.
compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )
