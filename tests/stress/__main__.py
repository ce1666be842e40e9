"""The long stress runs: `python -m tests.stress`, or with the names of some of them."""

import sys

from tests.stress.runner import LONG, in_own_process

for name in sys.argv[1:] or LONG:
    print(f"{name}: {in_own_process(name, LONG[name], timeout=3600)}", flush=True)
