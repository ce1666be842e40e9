"""Bringing in PyTorch's layers and their weights.

PyTorch's gates are in our order. Its matrices are ours transposed, and it has two biases where we
have their sum. Only a GRU's candidate keeps both, because its reset gate comes between them.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_seq import nn, ops
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.interop.peers import require
from tinygrad_seq.ops.random import private_stream
from tinygrad_seq.saved_state import checked_arrays

_CELL = ("input_size", "hidden_size", "bias")
_STACK = (*_CELL, "num_layers", "batch_first", "dropout", "bidirectional")
# The layers that have one name in both libraries, with the arguments that both take.
_ARGUMENTS = {
    "RNN": (*_STACK, "nonlinearity"),
    "LSTM": (*_STACK, "proj_size"),
    "GRU": _STACK,
    "RNNCell": _CELL,
    "LSTMCell": _CELL,
    "GRUCell": _CELL,
    "Linear": ("in_features", "out_features", "bias"),
    "Embedding": ("num_embeddings", "embedding_dim", "padding_idx"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine", "bias"),
}


def from_torch(module: Any) -> Any:
    """Our layer that computes what a PyTorch layer does, with a copy of its weights.

    It takes `torch.nn.RNN`, `LSTM`, `GRU`, their cells, `Linear`, `Embedding` and `LayerNorm`.
    Training mode and frozen parameters carry over. So does float64; other dtypes become float32.
    """
    torch = require("torch", "from_torch")
    name = next((n for n in _ARGUMENTS if isinstance(module, getattr(torch.nn, n))), None)
    if name is None or type(module).forward is not getattr(torch.nn, name).forward:
        raise TypeError(
            f"from_torch expected one of torch.nn's {', '.join(_ARGUMENTS)}, with PyTorch's own "
            f"forward, but got {type(module).__name__}. Convert a model one layer at a time."
        )
    if isinstance(module, torch.nn.modules.lazy.LazyModuleMixin):
        raise ValueError(
            f"from_torch expected a layer that knows its sizes, but got {type(module).__name__}. "
            "Call it once first."
        )
    if name == "Embedding" and (module.max_norm is not None or module.scale_grad_by_freq):
        raise ValueError(
            "from_torch expected an Embedding without max_norm or scale_grad_by_freq, which ours "
            "lacks. To take only its table, use load_torch_state."
        )
    with private_stream(0):  # the initial weights are thrown away, so they cost the user no draws
        layer = _built_like(name, module)
    # By attribute and not from state_dict(), so that a parametrized weight gives its value.
    slots = _slots(layer)
    with torch.enable_grad():
        theirs = {key: getattr(module, key) for key in slots} | _from_hooks(module)
    if any(each.dtype == torch.float64 for each in theirs.values()):
        layer.astype(np.float64)
    load_torch_state(layer, theirs)
    layer.requires_grad_(False)
    for key, parameters in slots.items():
        for parameter in parameters:
            parameter.requires_grad |= theirs[key].requires_grad
    return layer.train(module.training)


def _from_hooks(module: Any) -> dict[str, Any]:
    """The weights that hooks compute at each call. Between calls, the attributes are stale."""
    from torch.nn.utils.prune import BasePruningMethod
    from torch.nn.utils.spectral_norm import SpectralNorm
    from torch.nn.utils.weight_norm import WeightNorm

    weights, others = {}, len(module._forward_hooks)
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod):
            weights[hook._tensor_name] = hook.apply_mask(module)
        elif isinstance(hook, WeightNorm):
            weights[hook.name] = hook.compute_weight(module)
        elif isinstance(hook, SpectralNorm):
            weights[hook.name] = hook.compute_weight(module, do_power_iteration=False)
        else:
            others += 1
    if others:
        warnings.warn(
            f"from_torch leaves out the forward hooks of this {type(module).__name__}. If they "
            "change its inputs, weights or result, do the same to the new layer.",
            stacklevel=3,
        )
    return weights


def _built_like(name: str, module: Any) -> nn.Module:
    arguments = {key: getattr(module, key) for key in _ARGUMENTS[name]}
    if "bias" in arguments:  # a flag in some layers, and the parameter or None in others
        arguments["bias"] = hasattr(module.bias, "shape") or bool(module.bias)
    if name == "RNNCell":
        arguments["activation"] = {"tanh": ops.tanh, "relu": ops.relu}[module.nonlinearity]
    if name == "GRUCell":
        arguments["recurrent_bias"] = True
    first_two = [arguments.pop(key) for key in _ARGUMENTS[name][:2]]  # our cells name them anew
    return getattr(nn, name)(*first_two, **arguments)


def load_torch_state(layer: nn.Module, arrays: Mapping[str, Any], prefix: str = "") -> None:
    """Fill `layer` from the `state_dict()` of PyTorch's layer of the same name and sizes.

    PyTorch is not needed. The layer keeps its dtype, and an error leaves it as it was.

    Args:
        layer: one of the layers that `from_torch` returns.
        arrays: arrays under PyTorch's keys, as from `safetensors.numpy.load_file` or `np.load`.
        prefix: where the layer is in a whole model's keys, such as "encoder.lstm.".
    """
    slots = _slots(layer)
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"load_torch_state expected a dict of arrays, but got {type(arrays).__name__}. Pass "
            "module.state_dict(), or convert the module with from_torch."
        )
    if prefix and not prefix.endswith("."):
        prefix += "."
    transposed = not isinstance(layer, (nn.Embedding, nn.LayerNorm))
    expected = {
        prefix + key: first.array.T if transposed else first.array
        for key, (first, *_) in slots.items()
    }
    given = {key: _as_array(arrays[key]) for key in arrays if key.startswith(prefix)}
    owner = f"load_torch_state: {type(layer).__name__}"
    if expected and given.keys().isdisjoint(expected):
        raise ValueError(
            f"{owner} expected keys such as {min(expected)!r}, but the first ones are "
            f"{list(arrays)[:8]}. Give what comes before the layer's own keys as prefix=."
        )
    checked = checked_arrays(owner, expected, given)

    values: dict[int, Any] = {}
    for key, (parameter, *candidate_bias) in slots.items():
        array = checked[prefix + key].T.copy() if transposed else checked[prefix + key]
        if "bias_hh" in key and isinstance(layer, (nn.GRU, nn.GRUCell)):
            candidate = array[-layer.hidden_size :]
            if candidate_bias:
                values[id(candidate_bias[0])] = candidate.copy()
            elif candidate.any():
                raise ValueError(
                    f"load_torch_state expected a GRUCell with a place for the last third of "
                    f"{key!r}, but this one has none. Build it with recurrent_bias=True."
                )
            candidate[:] = 0
        values[id(parameter)] = values.get(id(parameter), 0) + array
    for parameter in layer.parameters():
        if id(parameter) in values:  # a subclass may have more
            parameter.assign(values[id(parameter)])


def _as_array(value: Any) -> Any:
    """NumPy cannot read a PyTorch tensor that needs a gradient, is on a GPU, or is bfloat16."""
    torch = sys.modules.get("torch")  # without it, there are no such tensors
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)


def _slots(layer: Any) -> dict[str, list[Tensor]]:
    """For each of PyTorch's keys, the parameters of ours that it goes into."""
    found: dict[str, list[Any]]
    if isinstance(layer, (nn.RNN, nn.LSTM, nn.GRU)):
        directions = ["", "_reverse"][: 1 + layer.bidirectional]
        suffixes = [f"_l{depth}{way}" for depth in range(layer.num_layers) for way in directions]
        return {
            key + suffix: parameters
            for cell, suffix in zip(layer.cells, suffixes)
            for key, parameters in _slots(cell).items()
        }
    if isinstance(layer, nn.GRUCell) and not layer.reset_after:
        raise ValueError(
            "load_torch_state expected a GRUCell with reset_after=True, which is PyTorch's "
            "equation, but got reset_after=False. Build it with the default."
        )
    if isinstance(layer, (nn.RNNCell, nn.LSTMCell, nn.GRUCell)):
        found = {
            "weight_ih": [layer.W],
            "weight_hh": [layer.U],
            "bias_ih": [layer.b],
            "bias_hh": [layer.b, getattr(layer, "b_h", None)],
            "weight_hr": [getattr(layer, "P", None)],
        }
    elif isinstance(layer, (nn.Linear, nn.Embedding)):
        found = {"weight": [layer.W], "bias": [getattr(layer, "b", None)]}
    elif isinstance(layer, nn.LayerNorm):
        found = {"weight": [layer.weight], "bias": [layer.bias]}
    else:
        raise TypeError(
            f"load_torch_state expected one of tinygrad_seq.nn's {', '.join(_ARGUMENTS)}, but got "
            f"{type(layer).__name__}. Load a model one layer at a time, with prefix=."
        )
    present = {key: [each for each in slot if each is not None] for key, slot in found.items()}
    return {key: slot for key, slot in present.items() if slot}
