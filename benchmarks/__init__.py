"""Speed and memory beside PyTorch, JAX and ONNX Runtime. Start with `python -m benchmarks -h`."""
