"""What all optimisers share: parameter groups, their state, and the step."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.native.lock import updating
from tinygrad_seq.optim.order import are_the_same, in_order
from tinygrad_seq.optim.updating import Rule, is_finite, updated
from tinygrad_seq.saved_state import checked_arrays, require_names

Group = dict[str, Any]
_NO_STATE = {"step": 0}


def tensor_list(owner: str, parameters: Any) -> list[Tensor]:
    """`parameters` as a list, checked to hold tensors."""
    if isinstance(parameters, Tensor):
        return [parameters]
    tensors = list(parameters) if isinstance(parameters, Iterable) else [parameters]
    if not tensors and isinstance(parameters, Iterator):
        raise ValueError(
            f"{owner} expected parameters, but got a generator with none left. A generator can be "
            "read only once; keep list(...) of it, or pass model.parameters()."
        )
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{owner} expected tensors, but got {type(tensor).__name__}; "
                "pass model.parameters()"
            )
    return tensors


def widened(array: Any) -> Any:
    """`array` in float32 if it is float16, where a small gradient's square, and eps, would be 0."""
    return array.astype(np.float32) if array.itemsize < 4 else array


class Optimizer:
    """Updates parameters from their `.grad`. One that is frozen or has no gradient is left alone.

    `params` holds tensors, or groups such as `{"params": layer.parameters(), "lr": 0.1}`.

    Attributes:
        param_groups: a dict for each group, with its "params" and options, which may be changed.
        state: for each parameter that has been updated, its "step" count and its running averages.
            Those of a float16 parameter are float32.
    """

    state_names: ClassVar[tuple[str, ...]] = ()  # every array that a rule may keep
    kind_options: ClassVar[tuple[str, ...]] = ()  # those that make it another optimiser

    def __init__(self, params: Any, **defaults: Any) -> None:
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        self._paths: dict[Tensor, str] = {}  # in the model, where those are known
        self._streaks: dict[tuple[int, ...], int] = {}  # steps in a row with just these parameters
        many = isinstance(params, Iterable) and not isinstance(params, (Tensor, dict))
        items = list(params) if many else [params]
        if not items:
            raise ValueError(
                f"{type(self).__name__} expected parameters, but got none. Wrap the model's "
                "weights in nn.Parameter, and pass no generator that has been read before."
            )
        if not all(isinstance(item, dict) for item in items):
            items = [{"params": items if isinstance(params, Iterator) else params}]
        for group in items:
            self.add_param_group(group)

    @property
    def lr(self) -> float:
        """The first group's learning rate. Setting it sets that of every group."""
        return self.param_groups[0]["lr"]

    @lr.setter
    def lr(self, value: float) -> None:
        self._require(value >= 0, "lr", "of 0 or more", {"lr": value})
        with updating:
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
        if isinstance(group["params"], (set, frozenset)):
            raise TypeError(
                f"{name} expected a list of parameters, but got a set, whose order differs between "
                "runs and would mix up a saved state; pass a list"
            )
        tensors = list(dict.fromkeys(tensor_list(name, group["params"])))
        if not all(tensor.is_leaf for tensor in tensors):
            raise ValueError(
                f"{name} can update only leaves, but got the result of an operation; "
                "make it an nn.Parameter"
            )
        paths = getattr(group["params"], "paths", {})
        group = {**self.defaults, **group, "params": tensors}
        self.check_options(group)
        with updating:
            if not set(self._parameters()).isdisjoint(tensors):
                raise ValueError(f"{name} got one parameter in two groups; keep it in one of them")
            self.param_groups.append(group)
            self._paths.update({tensor: paths[tensor] for tensor in tensors if tensor in paths})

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
        """Update the parameters. If there is a `closure`, call it first, and return its result.

        If any gradient holds NaN or infinity, the step changes nothing, and warns.
        """
        loss = None
        if closure is not None:
            with override(recording=True):
                loss = closure()
        with updating:
            # Each gradient is read once, so the one that is checked is the one that is used.
            gradients = {
                parameter: grad.array
                for parameter in self._parameters()
                if (grad := parameter._grad) is not None and parameter.is_tracked()
            }
            is_done = self._update_all(gradients)
        if not is_done:
            faulty = [parameter for parameter, grad in gradients.items() if not is_finite(grad)]
            warnings.warn(self._skipped(faulty), RuntimeWarning, stacklevel=2)
        return loss

    def _skipped(self, faulty: list[Tensor]) -> str:
        first = faulty[0]
        name = self._paths.get(first) or first.name
        label = (
            repr(name)
            if name
            else f"parameter {list(map(id, self._parameters())).index(id(first))}"
        )
        others = f" and {len(faulty) - 1} more" if faulty[1:] else ""
        return (
            f"{type(self).__name__} skipped a step, because of NaN or infinity in the gradient of "
            f"{label} {first.shape}{others}. Run the forward and backward passes inside "
            "`with ts.detect_anomaly():` to find where that starts."
        )

    def _update_all(self, gradients: dict[Tensor, Any]) -> bool:
        """Return whether the gradients are finite. If not, nothing changes."""
        changes, streaks = [], {}
        for group in self.param_groups:
            rule, names = self.rule(group)
            for (step, fresh, _), (parameters, arrays) in self._alike(group, names, gradients):
                key, scalars = tuple(map(id, parameters)), self.scalars(group, step, fresh)
                streaks[key] = self._streaks.get(key, 0) + 1
                results = updated(rule, scalars, arrays, 2 + len(names), streaks[key])
                if results is None:
                    return False
                changes.append((parameters, iter(results), step, names))
        self._streaks = streaks
        for parameters, new, step, names in changes:
            for parameter in parameters:
                array, dtype = next(new), parameter.array.dtype  # new and ours, so it needs no copy
                parameter._renew(array if array.dtype is dtype else array.astype(dtype), True)
                self.state[parameter] = state = {**self.state.get(parameter, {}), "step": step}
                for name in names:
                    state[name] = next(new)
        return True

    def _alike(self, group: Group, names: tuple[str, ...], gradients: dict[Tensor, Any]) -> Any:
        """The parameters that share their scalars and dtype, and the arrays that the rule takes."""
        found: dict[tuple[int, bool, np.dtype], tuple[list[Tensor], list[Any]]] = {}
        for parameter in group["params"]:
            if parameter not in gradients:
                continue
            kept, fresh = self.state.get(parameter, _NO_STATE), False
            own = [parameter.array, gradients[parameter]]
            if own[0].itemsize < 4 or own[1].itemsize < 4:
                own = list(map(widened, own))
            dtype = own[0].dtype
            for name in names:
                if (array := kept.get(name)) is None:
                    array, fresh = np.zeros_like(own[0]), True
                # The model may have been cast since the last step.
                own.append(array if array.dtype is dtype else array.astype(dtype))
            if (alike := found.get(key := (kept["step"] + 1, fresh, dtype))) is None:
                found[key] = [parameter], own
            else:
                alike[0].append(parameter)
                alike[1].extend(own)
        return found.items()

    def state_dict(self) -> dict[str, Any]:
        """The options and a copy of the state, with each parameter given by its position."""
        with updating:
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
                    {
                        **group,
                        "params": [positions[parameter] for parameter in group["params"]],
                        "param_names": list(map(self._paths.get, group["params"])),
                    }
                    for group in self.param_groups
                ],
            }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` gave, options included. An error changes nothing.

        Parameters from `model.parameters()` are matched by their paths, and others by position.
        """
        owner = type(self).__name__
        require_names(owner, ("state", "param_groups"), saved)
        groups = saved["param_groups"]
        ours, theirs = ([len(g["params"]) for g in each] for each in (self.param_groups, groups))
        if ours != theirs or not set(saved["state"]) <= {k for g in groups for k in g["params"]}:
            raise ValueError(
                f"{owner} has groups of {ours} parameters, but the saved state is for {theirs}. "
                "Build it as it was built when the state was saved."
            )
        options = list(map(self._checked_options, self.param_groups, groups))
        state = {}
        for own, group in zip(self.param_groups, groups):
            keys, paths = group["params"], list(map(self._paths.get, own["params"]))
            if are_the_same(group.get("param_names", ()), paths):
                keys = in_order(keys, group.get("param_names", ()), paths)
            for key, parameter in zip(keys, own["params"]):
                if key in saved["state"]:
                    state[parameter] = self._checked_state(key, parameter, saved["state"][key])
        with updating:
            self.state = state
            for own, loaded in zip(self.param_groups, options):
                own.update(loaded)

    def _checked_options(self, own: Group, saved: Group) -> Group:
        owner = type(self).__name__
        options = {name: saved[name] for name in saved if name not in ("params", "param_names")}
        require_names(owner, self.defaults, {k: v for k, v in options.items() if k != "name"})
        self.check_options(saved)
        for name in self.kind_options:
            if saved[name] != own[name]:
                raise ValueError(
                    f"{owner} has {name}={own[name]}, but the state was saved by another kind of "
                    f"optimiser, with {name}={saved[name]}. Build the kind that saved it, or load "
                    "the model alone."
                )
        return options

    def _checked_state(self, key: int, parameter: Tensor, kept: Group) -> dict[str, Any]:
        arrays = {name: value for name, value in kept.items() if name != "step"}
        like = dict.fromkeys(arrays.keys() & self.state_names, widened(parameter.array))
        arrays = checked_arrays(f"{type(self).__name__}, for parameter {key},", like, arrays)
        return {"step": int(kept["step"]), **arrays}

    def __repr__(self) -> str:
        groups = [
            ", ".join(
                [f"{len(group['params'])} tensors"] + [f"{k}={group[k]}" for k in self.defaults]
            )
            for group in self.param_groups
        ]
        return f"{type(self).__name__}({'; '.join(groups)})"
