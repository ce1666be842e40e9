"""Taking our modules to other frameworks."""

from __future__ import annotations

import os
from typing import Any

from tinygrad_seq import nn
from tinygrad_seq.interop.peers import require


def to_torch(module: nn.Module) -> Any:
    """A `torch.nn.Module` that runs `module`'s compiled forward and backward, on the CPU.

    It takes the same arguments, with PyTorch's tensors in place of ours, and gradients reach its
    inputs, state and parameters. Its parameters are copies under the same names, read at each call,
    so PyTorch's optimisers train them. `module.load_state_dict(result.state_dict())` brings them
    back. Random draws follow `torch.manual_seed`. Gradients can be differentiated again.
    """
    _require_module("to_torch", module)
    require("torch", "to_torch")
    from tinygrad_seq.interop.torch_module import TorchModule

    return TorchModule(module)


def to_onnx(
    module: nn.Module, example_input: Any, path: str | os.PathLike[str], axes: Any = None
) -> None:
    """Write `module`, as it is after `eval()`, to an ONNX file with free time and batch axes.

    The graph of a recurrent layer or a cell takes `input`, then its state, and returns `output`,
    then its final state. The state is optional, and by default the initial one. The same goes for
    any module with `initial_state(batch_size)` and `forward(xs, state)`. The parts of a nested
    value are numbered: `state_0`, `state_1`. A scan's `lengths` or `mask` may be one of the inputs.

    The module is traced at several sizes. Unless one graph fits them all, this raises
    `ExportError` and writes nothing. So it does for a primitive that it does not cover.

    Args:
        example_input: an input, in the dtype that the graph is to take. For a `forward` with
            several arguments, a tuple of them.
        axes: names for the input's leading axes that are free, with None for a fixed one, such as
            `(None, "batch")`; or one such tuple for each input. By default a sequence has free
            time and batch axes, and anything else a free batch axis.
    """
    _require_module("to_onnx", module)
    onnx = require("onnx", "to_onnx")
    from tinygrad_seq.interop.onnx.export import export

    onnx.save(export(module, example_input, axes), path, format="protobuf")


def _require_module(function: str, module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"{function} expected a tinygrad_seq.nn.Module, but got {type(module).__name__}. For a "
            "plain function, write nn.Sequential(function)."
        )
