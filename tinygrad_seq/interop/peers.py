"""Importing the other frameworks, none of which the package itself needs."""

from __future__ import annotations

import importlib
from typing import Any


def require(package: str, function: str) -> Any:
    """Import `package` for `function`, or raise with the command that installs it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{function} needs {package}. Install it with `pip install {package}`.",
            name=error.name,
        ) from error
