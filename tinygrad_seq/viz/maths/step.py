"""One step of a cell, as expressions: what it is given, what it names, and what it returns."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_seq.autograd.mode import override
from tinygrad_seq.autograd.tensor import Tensor
from tinygrad_seq.nn import Cell
from tinygrad_seq.nn.arguments import cast
from tinygrad_seq.nn.cell import begun, rows_of
from tinygrad_seq.nn.module import parameter_dtype
from tinygrad_seq.tree import describe, flatten, leaves_like, tree_map
from tinygrad_seq.viz.maths.derivation import leaf
from tinygrad_seq.viz.maths.expression import Expression, alias, behind, readers_in
from tinygrad_seq.viz.maths.symbols import Symbol, Vocabulary
from tinygrad_seq.viz.maths.transcriber import LONG_FUNCTIONS, SHORT_FUNCTIONS, Transcriber


class Step:
    """Runs `cell` once.

    Attributes:
        inputs, old_state: given values, one for each part.
        named, state, outputs: computed values. Each has a symbol.
        shared: the parameters and the context, which serve every step.
        unexplained: arrays that the step read, and that came from nowhere that we know.
    """

    def __init__(self, cell: Cell, x: Any, state: Any, context: Any) -> None:
        self.vocabulary = Vocabulary()
        self._transcriber = Transcriber(SHORT_FUNCTIONS + LONG_FUNCTIONS)
        dtype = parameter_dtype(cell)
        x = _own(cast(x, dtype))
        batch = rows_of((x, state), cell)
        state = _own(cast(cell.initial_state(batch) if state is None else state, dtype))
        keywords = begun(cell, batch, _own(cast(context, dtype)), dtype)
        keywords = _own(keywords, all_need_gradients=False)
        cell.check_step(x, state)

        self.inputs = [self._given(each, name, 0) for name, each in _parts(x, "x")]
        self.old_state = [self._given(each, None, -1) for _, each in _parts(state, "h")]
        held = [*cell.named_parameters(), *cell.named_buffers()]
        self.shared = [self._given(each, name) for name, each in held]
        for each in self.shared:
            each.is_parameter = True
        self.shared += [self._given(each, name) for name, each in _parts(keywords, "")]
        with override(observers=(self._transcriber,)):
            result = cell._step(x, state, **keywords)

        for each, hint in self._transcriber.hints.items():
            each.hint = hint
        y, new_state = _checked(cell, result, state)
        self._name_results(y, new_state, state)
        self.unexplained = self._name_constants(cell, keywords)

    @property
    def results(self) -> list[Expression]:
        return list(dict.fromkeys(self.named + self.state + self.outputs))

    def _given(self, tensor: Tensor, name: str | None, step: int | None = None) -> Expression:
        symbol = self.vocabulary.claim(name, step=step) if name else None
        given = Expression("given", tensor.array, symbol=symbol)
        given.needs_gradient = tensor.requires_grad
        self._transcriber.known[tensor.variable()] = given
        return given

    def _name_results(self, y: Any, new_state: list[Tensor], old_state: Any) -> None:
        names, claim = self._transcriber.names, self.vocabulary.claim
        # The state has the first choice of names.
        self.state: list[Expression] = []
        keys = [key for key, _ in _parts(old_state, "")]
        for tensor, key, old in zip(new_state, keys, self.old_state):
            part = self._transcriber.of(tensor)
            is_new = bool(part.operands) and part.symbol is None
            wishes = [names.get(part), key if key[:1].isalpha() else None, part.hint]
            spare = "h" if len(keys) == 1 else self.vocabulary.numbered("s")
            symbol = claim(*(wishes if is_new else wishes[1:2]), spare)
            part = part if is_new else alias(part, symbol)
            part.symbol, old.symbol = symbol, Symbol(symbol.name, -1)
            self.state.append(part)
        self.named = list(names)
        for each in self.named:
            each.symbol = each.symbol or claim(names[each])

        outputs = [(name, self._transcriber.of(each)) for name, each in _parts(y, "y")]
        everything = behind(self.named + self.state + [each for _, each in outputs])
        readers = readers_in(everything)
        self.outputs: list[Expression] = []
        for name, part in outputs:
            if readers[part] or not part.operands or part in self.state + self.outputs:
                part = alias(part, claim(name, "output"))
            part.symbol = part.symbol or claim(name, "output")
            self.outputs.append(part)

    def _name_constants(self, cell: Cell, keywords: dict[str, Any]) -> list[Expression]:
        """A step copies the NumPy arrays that it reads, so only their values tell them apart."""
        arrays = dict(keywords)
        for path, module in cell.named_modules():
            arrays |= {f"{path}.{key}".lstrip("."): each for key, each in vars(module).items()}
        unexplained = []
        seen: list[Expression] = []
        for each in behind(self.results):
            if not each.is_a("given"):
                continue
            twin = next((other for other in seen if _is_copy(each.value, other.value)), None)
            if twin is not None and not (each.needs_gradient or twin.needs_gradient):
                each.become("identity", twin)
                continue
            name = each.hint or next(
                (k for k, a in arrays.items() if _is_copy(each.value, a)), None
            )
            each.symbol = self.vocabulary.claim(name or self.vocabulary.numbered("k"))
            seen.append(each)
            self.shared.append(each)
            unexplained += [] if name else [each]
        return unexplained


def _is_copy(value: Any, array: Any) -> bool:
    is_numeric = isinstance(array, np.ndarray) and array.dtype.kind in "biuf"
    return is_numeric and np.array_equal(value, array.astype(value.dtype))


def _own(values: Any, all_need_gradients: bool = True) -> Any:
    """Nested values with a new leaf for each tensor, even where two were the same."""

    def own(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        return leaf(each.array, all_need_gradients or each.requires_grad)

    return tree_map(own, values)


def _parts(values: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor among nested values, named by its key or else by its position."""
    if isinstance(values, Tensor):
        yield name, values
    elif isinstance(values, dict) or hasattr(values, "_fields"):
        for key, each in (values if isinstance(values, dict) else values._asdict()).items():
            yield from _parts(each, str(key))
    elif isinstance(values, (tuple, list)):
        for position, each in enumerate(values, 1):
            yield from _parts(each, f"{name}_{position}")


def _checked(cell: Cell, result: Any, state: Any) -> tuple[Any, list[Tensor]]:
    """The output, and the tensors of the new state in the order of the old."""
    old, structure = flatten(state)
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    new = leaves_like(structure, result[1]) if is_pair else None
    if new is None or not all(isinstance(each, Tensor) for each in (*old, *new)):
        raise TypeError(
            f"equations expected {type(cell).__name__}.forward to return (output, new state), "
            f"with a state of tensors like {describe(state)}, but got {describe(result)}"
        )
    return result[0], new
