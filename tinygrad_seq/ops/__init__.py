"""The operations: primitives, each with one derivative rule, and functions composed of them."""

from tinygrad_seq.ops import formulas, fused, linalg, operators, summation
from tinygrad_seq.ops.activations import (
    elu,
    gelu,
    layer_norm,
    leaky_relu,
    logaddexp,
    logsigmoid,
    relu,
    sigmoid,
    silu,
    softplus,
    tanh,
)
from tinygrad_seq.ops.arithmetic import (
    abs,
    add,
    ceil,
    divide,
    floor,
    floor_divide,
    multiply,
    negative,
    power,
    remainder,
    round,
    sign,
    square,
    subtract,
)
from tinygrad_seq.ops.convert import (
    as_arguments,
    as_floating,
    as_tensor,
    astype,
    is_numeric,
    to_array,
    unmasked,
)
from tinygrad_seq.ops.convolution import conv1d, conv2d
from tinygrad_seq.ops.creation import (
    arange,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from tinygrad_seq.ops.diagonals import diag, diagonal, trace, tril, triu
from tinygrad_seq.ops.einsum import einsum
from tinygrad_seq.ops.elementary import cos, exp, expm1, log, log1p, log2, log10, rsqrt, sin, sqrt
from tinygrad_seq.ops.gathering import embedding, one_hot, sequence_mask, take_along_axis
from tinygrad_seq.ops.gradient_flow import IDENTITY, clip_gradient, copy, detach, stop_gradient
from tinygrad_seq.ops.indexing import index
from tinygrad_seq.ops.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    huber_loss,
    l1_loss,
    mse_loss,
    nll_loss,
)
from tinygrad_seq.ops.neighbours import cumprod, diff, prod
from tinygrad_seq.ops.normalising import log_softmax, logsumexp, softmax
from tinygrad_seq.ops.numpy_protocol import call_function, call_ufunc
from tinygrad_seq.ops.ordering import argsort, searchsorted, sort, topk
from tinygrad_seq.ops.products import dot, matmul, outer
from tinygrad_seq.ops.reductions import (
    all,
    any,
    argmax,
    argmin,
    cumsum,
    max,
    mean,
    min,
    std,
    sum,
    var,
)
from tinygrad_seq.ops.repeating import repeat, tile
from tinygrad_seq.ops.selection import (
    as_condition,
    bitwise_and,
    bitwise_or,
    bitwise_xor,
    clip,
    equal,
    greater,
    greater_equal,
    invert,
    isfinite,
    isnan,
    less,
    less_equal,
    maximum,
    minimum,
    not_equal,
    where,
)
from tinygrad_seq.ops.shape import (
    broadcast_to,
    expand_dims,
    moveaxis,
    reshape,
    squeeze,
    swapaxes,
    transpose,
)
from tinygrad_seq.ops.slicing import concatenate, flip, pad, refuse_sizes, roll, split, stack
from tinygrad_seq.ops.special import digamma, erf, erfc, lgamma
from tinygrad_seq.ops.trigonometry import arctan, arctan2, arctanh, cosh, sinh, tan
from tinygrad_seq.ops.updates import Updater
