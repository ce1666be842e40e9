"""One step at a time, for serving."""

from typing import Any

from tinygrad_seq.autograd.mode import no_grad
from tinygrad_seq.ops import as_tensor
from tinygrad_seq.scan.arguments import as_leaf
from tinygrad_seq.tree import tree_map


class Stepper:
    """Runs `y, state = step(x, state)` on arrays, keeping the state. `state` can be read and set."""

    def __init__(self, step: Any, state: Any) -> None:
        self.step = step
        self.state = tree_map(lambda leaf: as_tensor(leaf).numpy().copy(), state)

    def __call__(self, x: Any) -> Any:
        with no_grad():
            result = self.step(tree_map(as_leaf, x), tree_map(as_leaf, self.state))
        y, self.state = tree_map(lambda leaf: leaf.numpy().copy(), result)
        return y
