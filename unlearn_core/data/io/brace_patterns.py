"""Expands the brace patterns by which WebDataset names shards, such as `train-{000..146}.tar`."""

import itertools
import re
from collections.abc import Iterator

from unlearn_core.errors import InputError

_INNERMOST_GROUP = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_MAX_NAME_COUNT = 1_000_000


def is_brace_pattern(path: str) -> bool:
    """Whether `path` has a range such as `{0..9}` or alternatives such as `{train,val}`."""
    return _INNERMOST_GROUP.search(path) is not None


def split_brace_pattern(pattern: str) -> tuple[str, tuple[str, ...]]:
    """Returns the directory before the first brace of `pattern`, and the distinct names below it."""
    directory, slash, _ = pattern.partition("{")[0].rpartition("/")
    names = list(itertools.islice(_expand_braces(pattern[len(directory + slash) :]), _MAX_NAME_COUNT + 1))
    if len(names) > _MAX_NAME_COUNT:
        raise InputError(f"{pattern} names more than {_MAX_NAME_COUNT:,} files", code="unsupported_pattern")
    return directory or slash or ".", tuple(dict.fromkeys(names))


def _expand_braces(pattern: str) -> Iterator[str]:
    if (match := _INNERMOST_GROUP.search(pattern)) is None:
        yield pattern
        return
    first, last, alternatives = match.groups()
    if alternatives is None:
        is_padded = any(bound.startswith("0") and len(bound) > 1 for bound in (first, last))
        width = max(len(first), len(last)) if is_padded else 0
        start, end = sorted((int(first), int(last)))
        texts = (f"{number:0{width}}" for number in range(start, end + 1))
    else:
        texts = (text for text in alternatives.split(","))
    for text in texts:
        yield from _expand_braces(pattern[: match.start()] + text + pattern[match.end() :])
