"""Machine-level tools: memory, threads, LLVM, vector maths and the tiled matmul."""
