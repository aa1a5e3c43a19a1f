"""Machine unlearning in plain PyTorch: data, models, methods and metrics.

`unlearn`, `evaluate` and `audit` work on any module. They load on first use, so that commands start fast.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unlearn_core.errors import InputError

if TYPE_CHECKING:
    from unlearn_core.api import audit, evaluate, unlearn

__all__ = ["InputError", "audit", "evaluate", "unlearn"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("unlearn_core.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
