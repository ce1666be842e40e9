"""Machine-level tools: memory, threads, LLVM, vector maths and the tiled matrix product."""
