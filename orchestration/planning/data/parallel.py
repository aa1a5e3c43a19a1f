"""Parallel data reads during planning, before any job exists."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import torch
from rich.console import Console
from rich.progress import track

logger = logging.getLogger(__name__)


class ParallelMap(Protocol):
    def __call__(self, calls: Sequence[Callable[[], Any]], /) -> Iterator[Any]:
        """Runs `calls` on workers, and yields their results in order."""


def map_in_threads[T](calls: Sequence[Callable[[], T]]) -> Iterator[T]:
    """Runs `calls` on a thread pool in this process, and yields their results in order."""
    pool = ThreadPoolExecutor(torch.get_num_threads())
    try:
        yield from pool.map(lambda call: call(), calls)
    finally:
        pool.shutdown(cancel_futures=True)


def map_with_progress[T](
    parallel_map: ParallelMap, calls: Sequence[Callable[[], T]], description: str
) -> Iterator[T]:
    """Yields the results of `calls`, with a progress bar labelled `description` on a terminal."""
    if not calls:
        return
    logger.info("%s, in %d parts.", description, len(calls))
    console = Console(stderr=True)
    yield from track(
        parallel_map(calls),
        description,
        len(calls),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
