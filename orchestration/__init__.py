"""Sweeps: sweep file → plan → store → search → Ray → tracking → report.

`run`, `plan` and `features` are loaded on first use, so that the command line starts fast.
"""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from unlearn_core.errors import InputError

if TYPE_CHECKING:
    from orchestration.commands.run.dry_run import plan
    from orchestration.commands.run.sweep_run import features, run

__all__ = ["InputError", "features", "plan", "run"]

__version__ = "0.1.0"
JSON_SCHEMA_VERSION = 1
"""The version of the JSON that commands print."""
DEFAULT_STORE = "unlearn-store"

_LAZY_FUNCTION_MODULES = {"run": "sweep_run", "features": "sweep_run", "plan": "dry_run"}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def __getattr__(name: str) -> Any:
    if module_name := _LAZY_FUNCTION_MODULES.get(name):
        return getattr(import_module(f"orchestration.commands.run.{module_name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
