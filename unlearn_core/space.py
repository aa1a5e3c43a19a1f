"""Search domains: the values that a search may assign to an option."""

import math
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from unlearn_core.options import Options

OptionValue = bool | int | float | str | None


class Range(Options):
    """The interval from `min` to `max`. It holds only integers if both bounds are integers."""

    min: int | float
    max: int | float
    log: bool = False
    """Whether values are distributed log-uniformly."""
    points: int | None = Field(None, ge=2, le=10_000)
    """The number of evenly spaced values in the range's grid."""

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"the range is empty: min {self.min} is above max {self.max}")
        if self.log and self.min <= 0:
            raise ValueError(f"a log range needs min above 0, got {self.min}")
        return self

    @property
    def is_integer(self) -> bool:
        """Whether `min` and `max` are both integers."""
        return isinstance(self.min, int) and isinstance(self.max, int)

    def build_grid(self, default_points: int) -> list[OptionValue]:
        """Returns evenly spaced values from `min` to `max`, without duplicates.

        Args:
            default_points: The number of values if `points` is not set.
        """
        spacing_function = np.geomspace if self.log else np.linspace
        grid_values = spacing_function(self.min, self.max, self.points or default_points)
        values = [
            round(value) if self.is_integer else float(f"{value:.10g}") for value in grid_values.tolist()
        ]
        return list(dict.fromkeys(values))

    def interpolate_value(self, fraction: float) -> int | float:
        """Returns the value at `fraction` of the range, where 0 is `min` and 1 is `max`."""
        low, high = (self.min - 0.5, self.max + 0.5) if self.is_integer else (self.min, self.max)
        value = low * (high / low) ** fraction if self.log else low + (high - low) * fraction
        return min(max(round(value) if self.is_integer else value, self.min), self.max)

    def to_fraction(self, value: float) -> float:
        """Returns the relative position of `value` in the range, where 0 is `min` and 1 is `max`."""
        scale = math.log if self.log else float
        return (scale(value) - scale(self.min)) / (scale(self.max) - scale(self.min) or 1)

    def __str__(self) -> str:
        return f"{self.min:g} to {self.max:g}{' (log)' if self.log else ''}"


class Choice(Options):
    """A list of values, from which a search picks one."""

    values: list[OptionValue] = Field(min_length=1)

    def build_grid(self, default_points: int) -> list[OptionValue]:
        """Returns all of `values`, and ignores `default_points`."""
        return self.values

    def __str__(self) -> str:
        displayed_values = (
            self.values if len(self.values) <= 6 else [*self.values[:3], "...", self.values[-1]]
        )
        return "one of " + ", ".join(map(str, displayed_values))


Domain = Range | Choice


def log_range(low: float, high: float, points: int | None = None) -> Range:
    """Returns a range of real numbers that is searched on a logarithmic scale.

    Args:
        low: The lower bound, which must be above 0.
        high: The upper bound.
        points: The number of values in its grid.
    """
    return Range(min=float(low), max=float(high), log=True, points=points)
