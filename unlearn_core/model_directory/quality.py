"""How well each version of a model classifies the classes that stay, as a receipt records it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class VersionQuality:
    """One version's figures on unseen rows."""

    accuracy: float
    balanced_accuracy: float
    calibration_error: float | None
    classes: dict[str, float]
    """The accuracy on each class, by name."""

    def restrict_to(self, row_counts: Mapping[str, int]) -> "VersionQuality | None":
        """Returns the figures for the classes and proportions of `row_counts`, or None if one is missing."""
        if not row_counts.keys() <= self.classes.keys():
            return None
        classes = {name: self.classes[name] for name in row_counts}
        accuracy = fmean(classes.values(), list(row_counts.values()))
        return VersionQuality(accuracy, fmean(classes.values()), self.calibration_error, classes)


@dataclass(frozen=True)
class QualityRecord:
    """The new model beside the input model, and beside the first version that a receipt has measured."""

    rows: dict[str, int]
    """The number of unseen rows of each class."""
    now: VersionQuality
    previous: VersionQuality
    first: VersionQuality | None
    """From that earlier receipt, and so on its rows. It is None if `previous` is that version."""

    def format_table(self) -> list[str]:
        """Returns the lines of a table, whose classes are sorted from the largest loss."""
        versions = {"first": self.first, "previous": self.previous, "now": self.now}
        columns = {title: version for title, version in versions.items() if version}
        baseline, width = self.first or self.previous, max(len("balanced accuracy"), *map(len, self.rows))

        def format_line(label: str, values: Sequence[float | None], row_count: int) -> str:
            cells = "".join(f"{'' if value is None else f'{value:.1%}':>10}" for value in values)
            return f"{label:{width}}{cells}{row_count:>10,}"

        lines = [" " * width + "".join(f"{title:>10}" for title in (*columns, "rows"))]
        for field in ("accuracy", "balanced_accuracy", "calibration_error"):
            values = [getattr(version, field) for version in columns.values()]
            if any(value is not None for value in values):
                lines.append(format_line(field.replace("_", " "), values, sum(self.rows.values())))
        for name in sorted(self.rows, key=lambda name: self.now.classes[name] - baseline.classes[name]):
            values = [version.classes[name] for version in columns.values()]
            lines.append(format_line(name, values, self.rows[name]))
        return lines
