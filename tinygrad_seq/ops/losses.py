"""Losses. A masked entry adds nothing to the result or to any gradient, whatever it holds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_seq.autograd.operation import Keeps, Shape, Shorthand, apply
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.ops.activations import softplus
from tinygrad_seq.ops.arithmetic import weigh
from tinygrad_seq.ops.convert import SINGLE, as_floating, as_tensor, is_half, promote
from tinygrad_seq.ops.formulas import at_once
from tinygrad_seq.ops.gathering import Gather, checked_index, gather
from tinygrad_seq.ops.normalising import below_peak, log_softmax
from tinygrad_seq.ops.reductions import Sum
from tinygrad_seq.ops.selection import as_mask, clip, maximum, where
from tinygrad_seq.ops.shape import broadcast_to


def mse_loss(prediction: Any, target: Any, mask: Any = None, reduction: str = "mean") -> Tensor:
    """The squared error between tensors of one shape.

    Args:
        mask: true for the entries that count. It may cover just the leading axes, such as
            (time, batch).
        reduction: "mean" over the entries that count (0 if there are none), "sum", or "none".
    """
    return _paired("mse_loss", _squared_errors, prediction, target, mask, reduction)


def _squared_errors(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target) ** 2


def l1_loss(prediction: Any, target: Any, mask: Any = None, reduction: str = "mean") -> Tensor:
    """The absolute error. The arguments are those of `mse_loss`."""
    return _paired("l1_loss", lambda a, b: abs(a - b), prediction, target, mask, reduction)


def huber_loss(
    prediction: Any, target: Any, mask: Any = None, reduction: str = "mean", *, delta: float = 1.0
) -> Tensor:
    """Half the squared error up to an error of `delta`, and from there on a straight line.

    The other arguments are those of `mse_loss`.
    """
    if not delta > 0:
        raise ValueError(f"huber_loss expected a positive delta, but got {delta}")

    def losses(a: Tensor, b: Tensor) -> Tensor:
        error = a - b
        slope = clip(error, -delta, delta)
        return slope * (error - 0.5 * slope)

    return _paired("huber_loss", losses, prediction, target, mask, reduction)


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, mask: Any = None, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy between `sigmoid(logits)` and targets from 0 to 1, of the same shape.

    `mask` and `reduction` are as for `mse_loss`.
    """

    def losses(*pair: Tensor) -> Tensor:
        return at_once(_binary_losses, *pair)

    return _paired("binary_cross_entropy_with_logits", losses, logits, target, mask, reduction)


def _binary_losses(logits: Tensor, target: Tensor) -> Tensor:
    return weigh(softplus(-logits), target) + weigh(softplus(logits), 1 - target)


def cross_entropy(
    logits: Any,
    target: Any,
    mask: Any = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    *,
    weight: Any = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-probability of each target class, under `softmax(logits)`.

    Args:
        logits: scores, with the classes on the last axis.
        target: integer classes, shaped like `logits` without its last axis. Or floats shaped like
            `logits`, which give the probability of each class.
        ignore_index: an integer target that marks padding.
        weight: a factor for each class. The mean over integer targets divides by their weights.
        label_smoothing: the share of each target that is spread evenly over all the classes.

    `mask` and `reduction` are as for `mse_loss`.
    """
    logits = as_floating(logits)
    if is_half(logits):
        options: dict[str, Any] = {"weight": weight, "label_smoothing": label_smoothing}
        wide = logits.astype(SINGLE)
        loss = cross_entropy(wide, target, mask, reduction, ignore_index, **options)
        return loss.astype(logits.dtype)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(
            f"cross_entropy expected label_smoothing from 0 to 1, but got {label_smoothing}"
        )
    target, weight = as_tensor(target), _class_weights("cross_entropy", weight, logits)
    if target.dtype.kind == "f" and logits.ndim and target.shape == logits.shape:
        if ignore_index is not None and ignore_index >= 0:
            raise ValueError("ignore_index is for integer targets; with probabilities, use mask=")
        mask, chances = (
            _spread("cross_entropy", mask, logits.shape[:-1]),
            target.astype(logits.dtype),
        )
        if label_smoothing:
            chances = (1 - label_smoothing) * chances + label_smoothing / logits.shape[-1]
        if weight is not None:  # a masked NaN must not reach its gradient
            chances = _where_counting(mask, chances) * weight
        return reduced(_by_rows(_soft_losses, logits, chances, mask), mask, reduction)

    mask = _counting_targets("cross_entropy", logits, target, mask, ignore_index)
    losses, shares = _weighted(_by_rows(_class_losses, logits, target, mask), weight, target, mask)
    if label_smoothing:
        even = as_tensor(1 if weight is None else weight, logits.dtype) / logits.shape[-1]
        smooth = _by_rows(_soft_losses, logits, broadcast_to(even, logits.shape), mask)
        losses = weigh(losses, 1 - label_smoothing) + label_smoothing * smooth
    return reduced(losses, mask, reduction, shares)


def nll_loss(
    log_probs: Any,
    target: Any,
    mask: Any = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    *,
    weight: Any = None,
) -> Tensor:
    """Minus the log-probability of each target class: `cross_entropy`, after a `log_softmax`."""
    log_probs, target = as_floating(log_probs), as_tensor(target)
    if is_half(log_probs):
        wide = log_probs.astype(SINGLE)
        loss = nll_loss(wide, target, mask, reduction, ignore_index, weight=weight)
        return loss.astype(log_probs.dtype)
    mask = _counting_targets("nll_loss", log_probs, target, mask, ignore_index)
    weight = _class_weights("nll_loss", weight, log_probs)
    losses = -gather(log_probs, _classes(target, log_probs.shape[-1], mask), target.ndim)
    losses, shares = _weighted(losses, weight, target, mask)
    return reduced(losses, mask, reduction, shares)


def _by_rows(formula: Any, logits: Tensor, target: Tensor, mask: Tensor | None) -> Tensor:
    return at_once(formula, logits, target, *([] if mask is None else [mask]), row_ndim=1)


class Surprise(Shorthand):
    """Minus the log-probability of each row's target class."""

    name = "surprise"
    keeps = Keeps.INPUTS

    def forward(self, logits: Any, target: Any) -> Any:
        classes = (target.ndim,)
        shifted, _ = below_peak(logits, classes)
        return np.log(Sum(classes, False)(np.exp(shifted))) - Gather(target.ndim)(shifted, target)

    def backward(self, grad: Any, out: Any, logits: Any, target: Any) -> Any:
        classes = Sum((target.ndim,), True)
        weights = np.exp(below_peak(logits, classes.axes)[0])
        is_target = target[..., None] == np.arange(logits.shape[-1])
        return grad[..., None] * (weights / classes.totals(weights) - is_target), None


SURPRISE = Surprise()


def _class_losses(logits: Tensor, target: Tensor, mask: Tensor | None = None) -> Tensor:
    rows = _where_counting(mask, logits)
    return apply(SURPRISE, (rows, _classes(target, logits.shape[-1], mask)))


def _soft_losses(logits: Tensor, chances: Tensor, mask: Tensor | None = None) -> Tensor:
    surprises = -log_softmax(_where_counting(mask, logits))
    return weigh(surprises, _where_counting(mask, chances)).sum(-1)


def _where_counting(mask: Tensor | None, rows: Tensor) -> Tensor:
    return rows if mask is None else where(mask.expand_dims(-1), rows, 0)


def _classes(target: Tensor, count: int, mask: Tensor | None) -> Tensor:
    return checked_index(target if mask is None else where(mask, target, 0), count, False, "class")


def _counting_targets(
    loss: str, scores: Tensor, target: Tensor, mask: Any, ignore_index: int | None
) -> Tensor | None:
    """Check the shape of integer targets, and return a mask of those that count."""
    if scores.ndim == 0 or target.shape != scores.shape[:-1]:
        kind = "logits" if loss == "cross_entropy" else "log-probabilities"
        raise ValueError(
            f"{loss} expected targets of shape {scores.shape[:-1]} for {kind} of shape "
            f"{scores.shape}, but got {target.shape}. Put the classes on the last axis of the "
            f"{kind}, and give a target, as an integer, for each position of the other axes."
            + " One-hot targets must be floats."
            * (loss == "cross_entropy")
        )
    mask = _spread(loss, mask, target.shape)
    if ignore_index is None:
        return mask
    return target != ignore_index if mask is None else mask & (target != ignore_index)


def _class_weights(loss: str, weight: Any, scores: Tensor) -> Tensor | None:
    weight = None if weight is None else as_tensor(weight, scores.dtype)
    if weight is not None and weight.shape != scores.shape[-1:]:
        raise ValueError(
            f"{loss} expected a weight for each class, of shape {scores.shape[-1:]}, but got "
            f'{weight.shape}. To weight entries, multiply the result of reduction="none".'
        )
    return weight


def _weighted(
    losses: Tensor, weight: Tensor | None, target: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The losses times the weights of their classes, and those weights."""
    if weight is None:
        return losses, None
    shares = gather(weight, _classes(target, len(weight), mask))
    if mask is not None:
        losses, shares = where(mask, losses, 0), where(mask, shares, 0)
    return weigh(losses, shares), shares


def _paired(
    loss: str, losses: Callable[..., Tensor], prediction: Any, target: Any, mask: Any, how: str
) -> Tensor:
    """A loss that compares each entry of the prediction with its own target."""
    a, b = promote(prediction, target, True)
    if is_half(a):
        wide = as_tensor(prediction, SINGLE), as_tensor(target, SINGLE)
        return _paired(loss, losses, *wide, mask, how).astype(a.dtype)
    if a.shape != b.shape:
        raise ValueError(
            f"{loss} expected a target of the prediction's shape {a.shape}, but got {b.shape}. "
            "Broadcasting would compare the wrong pairs: reshape or squeeze one of them."
        )
    mask = _spread(loss, mask, a.shape)
    if mask is not None:
        a, b = where(mask, a, 0), where(mask, b, 0)
    return reduced(losses(a, b), mask, how)


def _spread(loss: str, mask: Any, shape: Shape) -> Tensor | None:
    """`mask`, which lines up with the leading axes, repeated to `shape`."""
    if mask is None:
        return None
    mask = as_mask(mask, loss)
    if mask.ndim > len(shape) or any(m not in (1, n) for m, n in zip(mask.shape, shape)):
        raise ValueError(
            f"{loss} expected a mask that matches the leading axes of {shape}, but got "
            f"{mask.shape}; transpose or reshape it"
        )
    return broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)


def reduced(
    losses: Tensor, mask: Tensor | None, reduction: str, shares: Tensor | None = None
) -> Tensor:
    """The mean or the sum of the losses that count, or all of them with zeros for the rest.

    Given the `shares` that the losses were weighted with, the mean divides by their sum.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'expected reduction="mean", "sum" or "none", but got {reduction!r}')
    if mask is not None:
        losses = where(mask, losses, 0)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if shares is not None:
        total = shares.sum()
        return losses.sum() / where(total == 0, 1, total)
    if mask is None:
        return losses.mean() if losses.array.size else losses.sum()
    return losses.sum() / maximum(mask.sum(), 1)
