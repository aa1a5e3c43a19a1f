"""Reports all of a data set's unreadable images at once, or drops them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.io.encoded_images import (
    EncodedImages,
    build_unreadable_error,
    is_unreadable_error,
)
from unlearn_core.errors import InputError, format_names

UnreadableFinder = Callable[[SampleTable], dict[int, str]]
"""Returns an error message for each index of a sample table whose image cannot be read."""


def find_unreadable_in_process(samples: SampleTable) -> dict[int, str]:
    """An `UnreadableFinder` that decodes every image of `samples` in this process."""
    reader = samples.reader
    return reader.select_rows(samples.rows).find_unreadable() if isinstance(reader, EncodedImages) else {}


def _find_some_unreadable(samples: SampleTable, find: UnreadableFinder) -> dict[int, str]:
    """Returns `find(samples)`, or raises `InputError` if every image of `samples` is unreadable."""
    messages = find(samples)
    if messages and len(messages) == len(samples):
        example = next(iter(messages.values()))
        raise InputError(
            f"all {len(samples):,} images of one split are unreadable; for example, {example}",
            code="all_images_unreadable",
        )
    return messages


@contextmanager
def report_all_unreadable(
    get_tables: Callable[[], Iterable[SampleTable]], find: UnreadableFinder, option: str
) -> Iterator[None]:
    """Replaces an error about some unreadable images with one that lists all of them.

    Args:
        get_tables: Returns all the data, which is searched only after such an error.
        find: Finds the unreadable images of one table.
        option: The option that skips such images, for the message.
    """
    try:
        yield
    except InputError as error:
        if not is_unreadable_error(error):
            raise
        messages: dict[str, None] = {}
        for samples in get_tables():
            messages |= dict.fromkeys(_find_some_unreadable(samples, find).values())
        if not messages:
            raise
        raise build_unreadable_error(
            list(messages), f"Repair the data, or add {option} to leave these out."
        ) from error


def drop_unreadable_images(
    source: str, tables: Sequence[SampleTable], id_prefixes: Sequence[str], find: UnreadableFinder
) -> tuple[list[SampleTable], list[str]]:
    """Returns `tables` without their unreadable images, and a warning if there were any.

    Args:
        source: The data's name.
        tables: Its sample tables.
        id_prefixes: For each table, the prefix of its ids in a sample list.
        find: Finds the unreadable images of one table.
    """
    readable_tables, dropped_ids = [], []
    for samples, prefix in zip(tables, id_prefixes, strict=True):
        is_unreadable = np.isin(np.arange(len(samples)), list(_find_some_unreadable(samples, find)))
        readable_tables.append(samples.select(~is_unreadable) if is_unreadable.any() else samples)
        dropped_ids += [prefix + name for name in samples.ids[is_unreadable].tolist()]
    warning = (
        f"{len(dropped_ids):,} images of {source} cannot be read, and were left out: "
        f"{format_names(dropped_ids, 20)}."
    )
    return readable_tables, [warning] if dropped_ids else []
