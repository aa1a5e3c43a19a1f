"""Counts forward passes of single rows. Unlike a duration, the count is the same on any hardware."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

FORWARD_PASSES_PER_TRAINING_ROW = 3
"""A row whose gradient is taken costs about this many forward passes."""


@dataclass
class ForwardPassCounter:
    rows: int = 0
    """The number of single-row forward passes so far."""


_active_counter: ContextVar[ForwardPassCounter | None] = ContextVar("active_counter", default=None)


@contextmanager
def count_forward_passes(counter: ForwardPassCounter) -> Iterator[ForwardPassCounter]:
    """Makes `counter` the only active counter inside the block."""
    token = _active_counter.set(counter)
    try:
        yield counter
    finally:
        _active_counter.reset(token)


def add_forward_passes(row_count: int) -> None:
    """Adds `row_count` to the active counter, if there is one."""
    if counter := _active_counter.get():
        counter.rows += row_count
