"""What all optimisers share: parameter groups, state, and the one place that applies a rule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tinygrad_seq.autograd.mode import override, thread
from tinygrad_seq.autograd.nodes import LARGE
from tinygrad_seq.autograd.tensor import Tensor, wrap
from tinygrad_seq.ops.bulk import by_elements
from tinygrad_seq.ops.sweeps import swept
from tinygrad_seq.saved_state import checked_arrays, require_names

# `rule(parameter, gradient, *state, **scalars)` returns `(parameter, *state)`. It is pure and
# elementwise, works on arrays and on Tensors alike, and never branches on a scalar.
Rule = Callable[..., tuple[Any, ...]]
Group = dict[str, Any]

_SWEPT_FROM = 1 << 12  # elements; a rule has many operations, so one pass pays early


class FixedRule:
    """A rule that is hashable, and equal to those that compute the same. It is traced only once."""

    __slots__ = ()


def tensor_list(owner: str, parameters: Any) -> list[Tensor]:
    """`parameters` as a list, checked to hold tensors."""
    if isinstance(parameters, Tensor):
        return [parameters]
    tensors = list(parameters) if isinstance(parameters, Iterable) else [parameters]
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{owner} expected tensors, but got {type(tensor).__name__}; "
                "pass model.parameters()"
            )
    return tensors


class Optimizer:
    """Updates parameters from their `.grad`. One that is frozen or has no gradient is left alone.

    `params` holds tensors, or groups such as `{"params": layer.parameters(), "lr": 0.1}`.

    Attributes:
        param_groups: a dict for each group, with its "params" and options, which may be changed.
        state: for each parameter that has been updated, its "step" count and its running averages.
    """

    state_names: ClassVar[tuple[str, ...]] = ()  # every array that a rule may keep

    def __init__(self, params: Any, **defaults: Any) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        many = isinstance(params, Iterable) and not isinstance(params, (Tensor, dict))
        items = list(params) if many else [params]
        if not items:
            raise ValueError(
                f"{type(self).__name__} expected parameters, but got none; wrap the model's "
                "weights in nn.Parameter"
            )
        for group in items if all(isinstance(i, dict) for i in items) else [{"params": items}]:
            self.add_param_group(group)

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self._require(value >= 0, "lr", "of 0 or more", {"lr": value})
        for group in self.param_groups:
            group["lr"] = value

    def rule(self, group: Group) -> tuple[Rule, tuple[str, ...]]:
        """The update rule under a group's options, and the names of its state, in order."""
        raise NotImplementedError

    def scalars(self, group: Group, step: int, fresh: bool) -> dict[str, float]:
        """The rule's keywords at a parameter's `step`, from 1. `fresh` state is still zero."""
        raise NotImplementedError

    def check_options(self, group: Group) -> None:
        """Raise if an option is out of range."""
        for name in ("lr", "eps", "momentum", "weight_decay"):
            self._require(group.get(name, 0) >= 0, name, "of 0 or more", group)

    def _require(self, holds: bool, name: str, wanted: str, group: Group) -> None:
        if not holds:
            raise ValueError(
                f"{type(self).__name__} expected {name} {wanted}, but got {group[name]}"
            )

    def add_param_group(self, group: Group) -> None:
        """Add parameters, with options of their own in place of the defaults."""
        name = type(self).__name__
        if "params" not in group or group.keys() - {"params", "name", *self.defaults}:
            raise ValueError(
                f'{name} expected a group with "params", and any of {["name", *self.defaults]}, '
                f"but got the keys {list(group)}"
            )
        tensors = list(dict.fromkeys(tensor_list(name, group["params"])))
        if not all(tensor.is_leaf for tensor in tensors):
            raise ValueError(
                f"{name} can update only leaves, but got the result of an operation; "
                "make it an nn.Parameter"
            )
        if not set(self._parameters()).isdisjoint(tensors):
            raise ValueError(f"{name} got one parameter in two groups; keep it in one of them")
        group = {**self.defaults, **group, "params": tensors}
        self.check_options(group)
        self.param_groups.append(group)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear every parameter's `.grad`, or else fill those that exist with zeros."""
        for parameter in self._parameters():
            if set_to_none:
                parameter._grad = None
            elif parameter._grad is not None:
                parameter.grad = np.zeros(parameter.shape, parameter.dtype)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters. If there is a `closure`, call it first, and return its result."""
        if thread.mode.trace is not None:
            thread.mode.trace.refuse("steps an optimiser", "do that after the scan")
        loss = None
        if closure is not None:
            with override(recording=True):
                loss = closure()
        for group in self.param_groups:
            rule, names = self.rule(group)
            for parameter in group["params"]:
                if parameter._grad is not None and parameter.requires_grad:
                    self._update(parameter, group, rule, names)
        return loss

    def _update(self, parameter: Any, group: Group, rule: Rule, names: tuple[str, ...]) -> None:
        value = parameter.array
        kept = self.state.get(parameter, {"step": 0})
        step = kept["step"] + 1
        scalars = self.scalars(group, step, any(name not in kept for name in names))
        state = [
            # The model may have been cast since the last step.
            kept[name].astype(value.dtype, copy=False) if name in kept else np.zeros_like(value)
            for name in names
        ]
        value, *state = run_rule(rule, [value, parameter._grad.array, *state], scalars)
        parameter._renew(value, True)  # the array is new and ours, so it needs no copy
        self.state[parameter] = {**kept, "step": step, **dict(zip(names, state))}

    def state_dict(self) -> dict[str, Any]:
        """The options and a copy of the state, with each parameter given by its position."""
        positions = {parameter: index for index, parameter in enumerate(self._parameters())}
        return {
            "state": {
                index: {
                    name: value if name == "step" else np.array(value)
                    for name, value in self.state[parameter].items()
                }
                for parameter, index in positions.items()
                if parameter in self.state
            },
            "param_groups": [
                {**group, "params": [positions[parameter] for parameter in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` gave, options included. An error changes nothing."""
        owner, parameters = type(self).__name__, self._parameters()
        require_names(owner, ("state", "param_groups"), saved)
        groups = saved["param_groups"]
        ours, theirs = ([len(g["params"]) for g in each] for each in (self.param_groups, groups))
        if ours != theirs or not set(saved["state"]) <= set(range(len(parameters))):
            raise ValueError(
                f"{owner} has groups of {ours} parameters, but the saved state is for {theirs}. "
                "Build it as it was built when the state was saved."
            )
        for group in groups:
            options = {name: group[name] for name in group if name not in ("params", "name")}
            require_names(owner, self.defaults, options)
            self.check_options(group)
        state = {}
        for index, kept in saved["state"].items():
            parameter = parameters[index]
            arrays = {name: value for name, value in kept.items() if name != "step"}
            like = {name: parameter for name in self.state_names if name in arrays}
            arrays = checked_arrays(f"{owner}, for parameter {index},", like, arrays)
            state[parameter] = {"step": int(kept["step"]), **arrays}
        self.state = state
        for own, group in zip(self.param_groups, groups):
            own.update(group, params=own["params"])

    def __repr__(self) -> str:
        groups = [
            ", ".join(
                [f"{len(group['params'])} tensors"] + [f"{k}={group[k]}" for k in self.defaults]
            )
            for group in self.param_groups
        ]
        return f"{type(self).__name__}({'; '.join(groups)})"


class _WithScalars(NamedTuple):
    """A rule that takes its scalars by position, after the arrays."""

    rule: Rule
    names: tuple[str, ...]

    def __call__(self, *operands: Any) -> tuple[Any, ...]:
        count = len(operands) - len(self.names)
        return self.rule(*operands[:count], **dict(zip(self.names, operands[count:])))


def run_rule(rule: Rule, arrays: list[Any], scalars: dict[str, float]) -> Sequence[Any]:
    """Apply `rule` to a parameter, its gradient and its state: arrays of one shape and dtype."""
    if isinstance(rule, FixedRule) and arrays[0].size >= _SWEPT_FROM:
        operands = [*arrays, *map(arrays[0].dtype.type, scalars.values())]
        if found := swept(_WithScalars(rule, tuple(scalars)), operands, _SWEPT_FROM):
            return found
    # NumPy's float64 scalars, unlike Python's floats, would widen a float32 parameter.
    formula = functools.partial(rule, **{name: float(value) for name, value in scalars.items()})
    if arrays[0].size < LARGE:
        return formula(*arrays)
    return [each.array for each in by_elements(formula, list(map(wrap, arrays)))]
