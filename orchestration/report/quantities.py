"""Formats durations and progress counts."""

from collections.abc import Mapping


def format_duration(seconds: float) -> str:
    """Formats `seconds` to about two significant digits, in a suitable unit."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 99.5:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


def format_phase_counts(progress: Mapping[str, Mapping[str, int]]) -> str:
    """Returns a line such as `search 3/8, finals 0/2`, given each phase's `done` and `total`."""
    return ", ".join(f"{phase} {count['done']}/{count['total']}" for phase, count in progress.items())
