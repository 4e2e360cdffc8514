"""Who draws and words a result. The package's `__init__` says so here, and this room imports none of those above it."""

import pkgutil
from typing import Any

_HOMES: dict[str, str] = {}


def register(**homes: str) -> None:
    """Each is `module:name`, and is imported on first use."""
    _HOMES.update(homes)


def get(name: str) -> Any:
    return pkgutil.resolve_name(_HOMES[name])
