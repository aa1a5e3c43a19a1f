"""Describes reported metrics for tables, reports and MLflow, the residual included. This imports no torch."""

from dataclasses import dataclass
from typing import Literal

Unit = Literal["rate", "seconds", "count", "degrees", "number"]
"""A `rate` is a fraction, which is shown as a percentage."""
Direction = Literal["higher", "lower", "as retrained"]
Bounds = tuple[float | None, float | None]

_BOUNDS_BY_UNIT: dict[Unit, Bounds] = {"rate": (0, 1), "seconds": (0, None), "count": (0, None)}


@dataclass(frozen=True)
class MetricInfo:
    name: str
    """Its key in results, CSV files and MLflow."""
    label: str
    """Its column header."""
    unit: Unit
    better: Direction
    column: int | None = None
    """If set, it has a column in the main tables, and the columns are in the order of these numbers."""
    meaning: str = ""
    """A sentence that explains its column to a newcomer."""
    bounds: Bounds | None = None
    """Its minimum and maximum values, where they are not those of its unit."""

    def clamp_value(self, value: float) -> float:
        """Clamps `value`, such as a confidence limit, to the metric's bounds."""
        minimum, maximum = self.bounds or _BOUNDS_BY_UNIT.get(self.unit, (None, None))
        value = value if minimum is None else max(value, minimum)
        return float(value if maximum is None else min(value, maximum))


# This was chosen on CIFAR-10 and on synthetic data, and never on CIFAR-100.
MAX_RESIDUAL = 0.25
"""A model passes if no attack with power has a higher residual."""

BENCHMARK_METRICS = {
    "UA": "forget_acc",
    "RA": "retain_acc",
    "TA": "test_retain_acc",
    "MIA": "mia_svc_nonmember_rate",
}
"""The metric behind each column of the field's usual table. UA is one less its metric."""

FINDING_METRICS = (
    MetricInfo(
        "residual",
        "residual",
        "number",
        "lower",
        column=10,
        meaning="How much of the data the strongest attack still finds: 1 is as much as in the original, "
        "and 0 is no more than in a model that never saw it.",
        bounds=(0, 1),
    ),
    MetricInfo("residual_error", "standard error of the residual", "number", "lower"),
)
