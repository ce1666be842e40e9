"""NumPy's `errstate`, which generated code knows nothing of."""

import numpy as np

_MILD = frozenset(("ignore", "warn"))


def are_trapped() -> bool:
    """Whether an overflow or a NaN is to raise or to call a handler, as only NumPy's loops can."""
    return not _MILD.issuperset(np.geterr().values())
