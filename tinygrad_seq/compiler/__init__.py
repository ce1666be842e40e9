"""From one step's graph to native forward and backward loops.

In order: `trace` records the step, `rows` reduces it to one row of the batch, `differentiate`
derives the backward step, `saving` chooses what forward keeps for it, `lower` turns graphs into
kernels, `stages` and `fuse` arrange those, and `emit_loop` writes LLVM IR. `plan` runs and caches
these passes, and `run` calls the result.
"""
