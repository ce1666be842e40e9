"""Learning-rate schedules, with PyTorch's arguments. Call `step` after each epoch."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.optim.optimizer import Optimizer
from tinygrad_seq.saved_state import require_names


class LRScheduler:
    """Changes the "lr" of an optimiser's groups.

    Attributes:
        last_epoch: how many times `step` has been called.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._require(isinstance(optimizer, Optimizer), "an optimiser first", type(optimizer))
        self.optimizer = optimizer
        self.last_epoch = 0

    def _require(self, holds: bool, wanted: str, given: Any) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__} expected {wanted}, but got {given!r}")

    def get_last_lr(self) -> list[float]:
        """The present rate of each group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        """The settings and the progress. The rates themselves are in the optimiser's state."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k != "optimizer"})

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to what `state_dict` gave. An error changes nothing."""
        require_names(type(self).__name__, self.state_dict(), saved)
        vars(self).update(copy.deepcopy(dict(saved)))


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer)
        self._require(step_size >= 1, "a step_size of 1 or more", step_size)
        self._require(gamma >= 0, "a gamma of 0 or more", gamma)
        self.step_size, self.gamma = step_size, gamma

    def step(self) -> None:
        """End an epoch."""
        self.last_epoch += 1
        if self.last_epoch % self.step_size == 0:
            for group in self.optimizer.param_groups:
                group["lr"] *= self.gamma


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine, over `T_max` epochs. Then it rises again.

    Each step scales the present rate, so a change made by another schedule carries on.
    """

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        super().__init__(optimizer)
        self._require(T_max >= 1, "a T_max of 1 or more", T_max)
        self._require(eta_min >= 0, "an eta_min of 0 or more", eta_min)
        self.T_max, self.eta_min = T_max, eta_min
        self.base_lrs = self.get_last_lr()

    def _height(self, epoch: int) -> float:
        return math.cos(math.pi * epoch / (2 * self.T_max)) ** 2

    def step(self) -> None:
        """End an epoch."""
        self.base_lrs += self.get_last_lr()[len(self.base_lrs) :]  # of groups added since
        before, after = self._height(self.last_epoch), self._height(self.last_epoch + 1)
        at_bottom = self.last_epoch % (2 * self.T_max) == self.T_max  # nothing is left to scale
        for group, base in zip(self.optimizer.param_groups, self.base_lrs):
            if at_bottom:
                group["lr"] += (base - self.eta_min) * after
            else:
                group["lr"] = self.eta_min + (group["lr"] - self.eta_min) * after / before
        self.last_epoch += 1


class ReduceLROnPlateau(LRScheduler):
    """Multiplies the rate by `factor` after more than `patience` epochs without improvement.

    Args:
        mode: whether the metric should reach a "min" or a "max".
        threshold: the least change that counts: a share of the best so far if `threshold_mode` is
            "rel", and an amount if it is "abs".
        cooldown: epochs to wait after a reduction before counting again.
        min_lr: a floor for the rate, or one for each group.
        eps: a smaller reduction than this is not made.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: float | Sequence[float] = 0.0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(optimizer)
        self._require(mode in ("min", "max"), 'mode "min" or "max"', mode)
        self._require(threshold_mode in ("rel", "abs"), '"rel" or "abs"', threshold_mode)
        self._require(0 <= factor < 1, "a factor of at least 0 and below 1", factor)
        self.mode, self.factor, self.patience = mode, factor, patience
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.min_lr, self.eps = cooldown, min_lr, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = 0
        self._floors()

    def _floors(self) -> Sequence[float]:
        count = len(self.optimizer.param_groups)
        floors = self.min_lr if isinstance(self.min_lr, Sequence) else [self.min_lr] * count
        self._require(len(floors) == count, f"one min_lr, or a list of {count}", self.min_lr)
        return floors

    def _improves(self, metric: float) -> bool:
        margin = -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        return metric < bar if self.mode == "min" else metric > bar

    def step(self, metrics: Any) -> None:
        """End an epoch, given its validation loss or score."""
        metric = float(metrics.item() if isinstance(metrics, Tensor) else metrics)
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if self._improves(metric):
            self.best, self.num_bad_epochs = metric, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter -= 1
            self.num_bad_epochs = 0
        if self.num_bad_epochs > self.patience:
            for group, floor in zip(self.optimizer.param_groups, self._floors()):
                lowered = max(group["lr"] * self.factor, floor)
                if group["lr"] - lowered > self.eps:
                    group["lr"] = lowered
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
