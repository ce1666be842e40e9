"""From a scan's body to native forward and backward loops.

`passes` rewrite the graph, `loops` turn it into kernels and arrange those, and `codegen` writes
LLVM IR. `runtime` runs and caches all that, and calls the result.

The layers below know nothing of the compiler, so it plugs itself into them here.
"""

from tinygrad_seq import ops
from tinygrad_seq.compiler.runtime import fused, row_wise, run
from tinygrad_seq.ir.scan import Scan

Scan.runtime, ops.row_wise.accelerator, ops.fused.fuser = run, row_wise.accelerate, fused.run_fused
