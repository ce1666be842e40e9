"""Rough costs of operations, in cycles for each vector. They guide choices and change no result."""

from tinygrad_seq.autograd.operation import Operation
from tinygrad_seq.compiler.custom_gradient import CustomGradient
from tinygrad_seq.compiler.elementwise import calls_pow
from tinygrad_seq.ops.arithmetic import Power

LIBRARY_CALL = 300  # one for each lane
_COSTS = {
    name: cost
    for cost, names in {
        0: "literal slice reshape transpose broadcast_to identity detach hold clip_gradient",
        4: "divide sqrt sum max min gather",
        10: "exp expm1 sigmoid tanh cumsum argmax",
        16: "log log1p uniform",
        20: "softplus logaddexp",
        LIBRARY_CALL: "sin cos erfc tensor_power remainder floor_divide",
    }.items()
    for name in names.split()
}


def element_cost(operation: Operation | None) -> int:
    if isinstance(operation, CustomGradient):
        return 0
    if isinstance(operation, Power) and calls_pow(operation.exponent):
        return LIBRARY_CALL
    return 1 if operation is None else _COSTS.get(operation.name, 1)
