"""The base class of layers and models."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tinygrad_seq import guesses, ops
from tinygrad_seq.autograd.mode import thread
from tinygrad_seq.autograd.place import Scope
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.native.lock import updating
from tinygrad_seq.nn import array_attributes, printing
from tinygrad_seq.nn.arguments import require_flags
from tinygrad_seq.nn.assignments import SUSPECT, check_assignment
from tinygrad_seq.nn.parameter import Parameter, is_parameter
from tinygrad_seq.saved_state import Parameters, checked_arrays, require_dict


class Unmatched(NamedTuple):
    """The paths that a loaded state lacked, and those that the module had no place for."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """A function with parameters. Set them as attributes, and write `forward`.

    Parameters and inner modules are found in attributes, and in the lists, tuples and dicts among
    those. One that is reached twice counts once, under its first path. A leaf made with
    `requires_grad=True` counts as a parameter. Any other Tensor found there is a buffer: it is
    saved and cast, and never trained. NumPy arrays are saved too. `super().__init__()` is not
    needed.
    """

    @property
    def training(self) -> bool:
        """Whether layers such as `Dropout` are active. `train` and `eval` set it.

        On a thread that is inside `generate` or `beam_search`, it reads False.
        """
        return self.__dict__.get("training", True) and not thread.mode.evaluating

    @training.setter
    def training(self, mode: bool) -> None:
        self.__dict__["training"] = mode

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the module itself, so that pictures know whose operations ran."""
        raise NotImplementedError(f"{type(self).__name__} has no forward method; define one")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        mode = thread.mode
        around = mode.scope
        try:
            mode.scope = Scope(around, self)
            return self.forward(*args, **kwargs)
        finally:
            mode.scope = around

    def __setattr__(self, name: str, value: Any) -> None:
        if SUSPECT.fullmatch(name):
            check_assignment(self, name, value)
        if type(value) not in _PLAIN and not isinstance(value, Module):
            for path, member in _members({name: value}, "", {id(self): ("", self)}).values():
                if isinstance(member, Parameter) and member.name is None:
                    member.name = path
        object.__setattr__(self, name, value)

    # What it holds

    def _named(self, kind: type) -> list[tuple[str, Any]]:
        found = _members(self.__dict__, "", {id(self): ("", self)})
        return [pair for pair in found.values() if isinstance(pair[1], kind)]

    def _tensors_by_path(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for path, tensor in self._named(Tensor):
            if tensors.setdefault(path, tensor) is not tensor:
                raise ValueError(
                    f"{type(self).__name__} has two tensors at the path {path!r}, so one would be "
                    "lost. Give its dicts keys that differ as text, and have no dots."
                )
        return tensors

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Each parameter, frozen ones included, with its path, such as `layers.0.cell.W`."""
        return [pair for pair in self._named(Tensor) if is_parameter(pair[1])]

    def parameters(self) -> list[Parameter]:
        """Each parameter, frozen ones included."""
        paths = {parameter: path for path, parameter in self.named_parameters()}
        parameters = Parameters(paths)
        parameters.paths = paths
        return parameters

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Each Tensor that is not a parameter, with its path."""
        return [pair for pair in self._named(Tensor) if not is_parameter(pair[1])]

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, whose path is "", and each module inside it."""
        return self._named(Module)

    def modules(self) -> list[Module]:
        """This module and each module inside it."""
        return [module for _, module in self._named(Module)]

    def num_parameters(self) -> int:
        """How many numbers the parameters hold."""
        return sum(parameter.size for parameter in self.parameters())

    # Changing it

    def train(self, mode: bool = True) -> Self:
        """Set `training` here and in every module inside. Return this module."""
        require_flags("train", mode=mode)
        for module in self.modules():
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Switch off dropout and its like. Gradients are still recorded: see `ts.no_grad`."""
        return self.train(False)

    @guesses.explained
    def zero_grad(self) -> None:
        """Set every parameter's `.grad` to None."""
        for _, parameter in self.named_parameters():
            parameter._grad = None

    def requires_grad_(self, wanted: bool = True) -> Self:
        """Freeze or unfreeze every parameter. Return this module."""
        for parameter in self.parameters():
            if type(parameter) is Tensor:  # or once frozen, it would pass for a buffer
                parameter.__class__ = Parameter
            parameter.requires_grad = wanted
        return self

    def astype(self, dtype: Any) -> Self:
        """Cast the floating parameters, gradients and buffers in place. Return this module."""
        dtype = np.dtype(dtype)
        if dtype.kind != "f":
            raise TypeError(f"a module's astype expected a floating dtype, but got {dtype}")
        with updating:
            for _, tensor in self._named(Tensor):
                if tensor.dtype.kind == "f" and tensor.dtype != dtype:
                    _refill(tensor, ops.to_array(tensor.array, dtype))
                    if tensor._grad is not None:
                        tensor._grad = wrap(ops.to_array(tensor._grad.array, dtype))
        return self

    def state_dict(self) -> dict[str, np.ndarray]:
        """The parameters and buffers by path, as read-only arrays that training leaves alone.

        NumPy attributes follow, under keys such as `cell.reservoir:numpy`.
        """
        with updating:
            state = {path: tensor.numpy() for path, tensor in self._tensors_by_path().items()}
            return state | array_attributes.saved(self.named_modules())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Unmatched:
        """Copy in what `state_dict` gave, keeping this module's dtypes. An error changes nothing.

        `strict=False` loads the paths that both have, of which there must be one. It returns the
        others, as `(missing_keys, unexpected_keys)`.
        """
        owner, tensors = type(self).__name__, self._tensors_by_path()
        require_dict(owner, state)
        if strict and tensors and not state:
            raise ValueError(
                f"{owner} cannot load an empty state, which lacks {next(iter(tensors))!r}. To fill "
                "it from a checkpoint, write ts.load(path, model=model)."
            )
        given = {key: value for key, value in state.items() if not array_attributes.is_key(key)}
        checked = checked_arrays(owner, tensors, given, strict)
        arrays = array_attributes.Loading(self.named_modules(), state)
        missing = [path for path in tensors if path not in given] + arrays.missing
        unexpected = [key for key in given if key not in tensors] + arrays.unexpected
        if strict and (missing or unexpected):
            warnings.warn(
                f"{owner} loaded its tensors, but not the NumPy attributes {missing + unexpected}, "
                "which only it or only the saved state has. If its results depend on them, set "
                "them as they were.",
                stacklevel=2,
            )
        elif (missing or unexpected) and not (checked or arrays.matched):
            raise ValueError(
                f"{owner} found none of its paths, such as {missing[:3]}, among the keys "
                f"{unexpected[:3]}. Rename the keys, or load them into the part that they are of. "
                "For PyTorch's keys, use interop.load_torch_state."
            )
        with updating:
            for path, array in checked.items():
                _refill(tensors[path], array)
            arrays.apply()
        return Unmatched(missing, unexpected)

    # Printing

    def extra_repr(self) -> str:
        """What printing shows in the parentheses.

        By default, a layer's sizes, or else the shapes of its own parameters; and each argument of
        `__init__` that is kept under its own name, and is not at its default.
        """
        sizes, options = printing.arguments(self)
        own = [pair for pair in _own(self, Tensor) if is_parameter(pair[1])]
        return ", ".join((sizes or [f"{path}: {each.shape}" for path, each in own]) + options)

    def __repr__(self) -> str:
        return "\n".join(_outline(self, "", {}))

    __dir__ = guesses.present_names


guesses.explain_attributes(("model",), Module)

_PLAIN = frozenset({int, float, bool, str, type(None), type(lambda: None), np.ndarray})

# Things by identity, each with its path.
_Found = dict[int, tuple[str, Any]]


def _members(items: Any, prefix: str, found: _Found, deep: bool = True) -> _Found:
    """Add the tensors, modules and containers in a dict, list or tuple to `found`.

    Nothing is cached, so a parameter appended to a list is never missed.
    """
    for key, value in items.items() if isinstance(items, dict) else enumerate(items):
        if type(value) in _PLAIN or id(value) in found:
            continue
        path = f"{prefix}{key}"
        found[id(value)] = path, value
        if isinstance(value, Module):
            if deep:
                _members(value.__dict__, path + ".", found)
        elif isinstance(value, (list, tuple, dict)):
            _members(value, path + ".", found, deep)
    return found


def _own(module: Module, kind: type) -> list[tuple[str, Any]]:
    found = _members(module.__dict__, "", {}, deep=False)
    return [pair for pair in found.values() if isinstance(pair[1], kind)]


def _refill(tensor: Tensor, array: Any) -> None:
    """Like `assign`, but it may change the dtype, and takes a buffer that has a history."""
    tensor._renew(array, tensor.requires_grad and tensor.is_leaf)


def _outline(module: Module, path: str, shown: dict[int, str]) -> list[str]:
    name = type(module).__name__
    if id(module) in shown:
        return [f"{name}, the same as {shown[id(module)] or 'the outermost'}"]
    shown[id(module)] = path
    lines = [f"{name}({module.extra_repr()})"]
    if count := module.num_parameters():
        frozen = sum(each.size for each in module.parameters() if not each.requires_grad)
        lines[0] += f"  {count:,} parameters" + (f", {frozen:,} frozen" if frozen else "")
    for key, child in _own(module, Module):
        first, *rest = _outline(child, f"{path}.{key}" if path else key, shown)
        lines += [f"  {key}: {first}", *[f"  {line}" for line in rest]]
    return lines


def parameter_dtype(module: Module) -> np.dtype | None:
    """The dtype of a module's parameters, or None if it has none."""
    # Every call of a layer asks, and one is nearly always within two attributes of the top.
    for value in module.__dict__.values():
        if type(value) in _PLAIN:
            continue
        if isinstance(value, Parameter):
            return value.array.dtype
        for inner in value.__dict__.values() if isinstance(value, Module) else ():
            if isinstance(inner, Parameter):
                return inner.array.dtype
    return next((parameter.dtype for _, parameter in module.named_parameters()), None)
