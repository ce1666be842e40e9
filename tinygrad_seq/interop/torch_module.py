"""The `torch.nn.Module` that `to_torch` returns."""

from __future__ import annotations

import threading
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch

from tinygrad_seq import nn
from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.nodes import Variable
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.interop.torch_function import Bridge, fill, handed_over
from tinygrad_seq.nn import array_attributes
from tinygrad_seq.nn.copying import independent_copy
from tinygrad_seq.ops.random import private_stream
from tinygrad_seq.tree import flatten, unflatten


class Part(torch.nn.Module):
    """Stands for an inner module or container, so that PyTorch's paths are the same as ours."""

    _label = "Container"

    def _get_name(self) -> str:
        return self._label


class TorchModule(torch.nn.Module):
    """Runs a module of ours on PyTorch's tensors. PyTorch owns the parameters and buffers.

    Attributes:
        wrapped: the copy of our module that runs. Each call fills it from PyTorch's parameters.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.wrapped = module = independent_copy(module)
        self.training = module.training
        self._turn = _Turn()
        self._inner = module.named_modules()[1:]
        self._weights = module.named_parameters()
        self._buffer_paths = [path for path, _ in module.named_buffers()]
        for path, inner in self._inner:
            part = self._part(path)
            part._label, part.training = type(inner).__name__, inner.training
        for path, weight in self._weights:
            if type(weight) is Tensor:  # calls without a gradient would make it a buffer
                weight.__class__ = nn.Parameter
            owner, name = self._vacancy(path)
            parameter = torch.nn.Parameter(torch.tensor(weight.array), weight.requires_grad)
            owner.register_parameter(name, parameter)
        for path, buffer in module.named_buffers():
            owner, name = self._vacancy(path)
            owner.register_buffer(name, torch.tensor(buffer.array))

    def _part(self, path: str) -> Any:
        """The part at `path`, which is made if it is new."""
        if path not in dict(self.named_modules()):
            owner, name = self._vacancy(path)
            owner.add_module(name, Part())
        return self.get_submodule(path)

    def _vacancy(self, path: str) -> tuple[Any, str]:
        """The part that is to hold `path`, and the name there."""
        above, _, name = path.rpartition(".")
        owner = self._part(above)
        if not name or hasattr(owner, name):
            raise ValueError(
                f"to_torch keeps the module's own names, but {name!r}, in {path!r}, is not free "
                "in a torch.nn.Module. Rename that attribute or key."
            )
        return owner, name

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call our module. Tensors may be nested, and come back nested as it returns them."""
        return self._call(self.wrapped, args, kwargs)

    def initial_state(self, batch_size: int) -> Any:
        """The initial state of a cell or recurrent layer, as PyTorch's tensors."""
        return self._call(attrgetter("initial_state")(self.wrapped), (batch_size,), {})

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, array in array_attributes.saved(self.wrapped.named_modules()).items():
            destination[prefix + key] = torch.tensor(array)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *others: Any) -> None:
        """PyTorch gives this a copy of the dict, so the NumPy attributes can be taken out."""
        keys = [k for k in state_dict if k.startswith(prefix) and array_attributes.is_key(k)]
        arrays = {key.removeprefix(prefix): state_dict.pop(key).numpy(force=True) for key in keys}
        array_attributes.Loading(self.wrapped.named_modules(), arrays).apply()
        super()._load_from_state_dict(state_dict, prefix, *others)

    def extra_repr(self) -> str:
        return f"{type(self.wrapped).__name__}({self.wrapped.extra_repr()})"

    @torch.compiler.disable  # it would take our engine's NumPy calls for the model's
    def _call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if any(isinstance(each, torch.nn.utils.rnn.PackedSequence) for each in args):
            raise TypeError(
                "to_torch expected a padded tensor, but got a PackedSequence. Pass the padded "
                "batch with lengths=, which skips the padding just the same."
            )
        if torch.jit.is_tracing():
            raise RuntimeError(
                "to_torch cannot be traced: torch.jit.trace would keep this call's results as "
                "constants. To export the tinygrad_seq module, use interop.to_onnx."
            )
        recording = torch.is_grad_enabled()
        ours: list[Variable] = []
        theirs: list[torch.Tensor] = []

        def link(tensor: Tensor, source: torch.Tensor) -> Tensor:
            if fill(tensor, source, recording).requires_grad:
                ours.append(tensor.variable())
                theirs.append(source)
            return tensor

        leaves, structure = flatten((args, kwargs))
        leaves = [link(wrap(None), x) if isinstance(x, torch.Tensor) else x for x in leaves]
        args, kwargs = unflatten(structure, leaves)
        # From a copy of PyTorch's generator, so that a module that draws nothing leaves it alone.
        seed = _draw(torch.default_generator.clone_state())
        with self._turn.lock, override(recording=recording), private_stream(seed) as stream:
            self.wrapped.training = self.training
            for path, inner in self._inner:
                inner.training = attrgetter(path)(self).training
            for path, weight in self._weights:
                link(weight, attrgetter(path)(self))
            before = {path: link(each, attrgetter(path)(self)).array for path, each in self._held()}
            result = function(*args, **kwargs)
            for path, buffer in self._held():
                if buffer.array is not before[path]:  # such as a running mean
                    owner, _, name = path.rpartition(".")
                    setattr(self._part(owner), name, handed_over(buffer.array))
            leaves, structure = flatten(result)
            outputs = [wrap(each.array, each.node) for each in leaves if isinstance(each, Tensor)]
        if stream.draws:
            _draw(torch.default_generator)

        if ours:
            made = iter(Bridge.apply(ours, outputs, *theirs))
        else:
            made = (handed_over(each.array) for each in outputs)
        return unflatten(structure, [next(made) if isinstance(x, Tensor) else x for x in leaves])

    def _held(self) -> list[tuple[str, Tensor]]:
        """Our buffers, found anew because a forward may replace them."""
        buffers = self.wrapped.named_buffers() if self._buffer_paths else []
        return [(path, buffer) for path, buffer in buffers if path in self._buffer_paths]


def _draw(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator, device="cpu"))


class _Turn:
    """Calls fill in the one wrapped module, so threads take turns. A copy has its own lock."""

    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Turn, ()
