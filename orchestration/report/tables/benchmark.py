"""The table that papers on unlearning print: UA, RA, TA and MIA, each with its gap to retraining."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from orchestration.report.row_text import format_label, format_setting
from orchestration.report.tables.markup import (
    TextTable,
    format_latex_tabular,
    format_markdown_tables,
    is_recommended,
)
from orchestration.report.tables.spreadsheets import format_csv, get_key_columns
from orchestration.results.formatting import format_table_title, list_diagnosis_notes
from orchestration.results.schema.results import ResultRow
from orchestration.results.table_id import group_by_table_and_step
from unlearn_core.errors import InputError
from unlearn_core.metrics.info import BENCHMARK_METRICS

_HEADER = ["Method", "Verdict", *BENCHMARK_METRICS, "Avg. gap", "Time (s)"]
_LEGEND = (
    "Percent, as mean ± standard deviation over runs (the gap to the retrained mean). UA is 100 less the "
    "forget accuracy, RA the retain accuracy, TA the test accuracy on retained classes, and MIA the share of "
    "the forget set that a confidence attack calls unseen."
)


@dataclass(frozen=True)
class _Figure:
    """One column of one row, in percent."""

    mean: float
    deviation: float | None
    gap: float | None
    """The absolute difference from the retrained model's mean."""

    def to_text(self) -> str:
        deviation = "" if self.deviation is None else f" ± {self.deviation:.2f}"
        return f"{self.mean:.2f}{deviation}" + ("" if self.gap is None else f" ({self.gap:.2f})")


@dataclass(frozen=True)
class _BenchmarkRow:
    row: ResultRow
    figures: dict[str, _Figure]
    """By the labels of `BENCHMARK_METRICS`, except those that `row` lacks."""

    @classmethod
    def from_row(cls, row: ResultRow, retrained: ResultRow) -> "_BenchmarkRow":
        figures = {}
        for label, name in BENCHMARK_METRICS.items():
            if summary := row["metrics"].get(name):
                mean, deviation, reference = summary["mean"], summary["std"], retrained["metrics"].get(name)
                figures[label] = _Figure(
                    100 * (1 - mean if label == "UA" else mean),
                    None if deviation is None else 100 * deviation,
                    100 * abs(mean - reference["mean"]) if reference else None,
                )
        return cls(row, figures)

    @property
    def average_gap(self) -> float | None:
        """The mean of all four gaps. A mean of fewer would not be comparable, so it is None."""
        gaps = [figure.gap for figure in self.figures.values() if figure.gap is not None]
        return fmean(gaps) if len(gaps) == len(BENCHMARK_METRICS) else None

    @property
    def seconds(self) -> float | None:
        summary = self.row["metrics"].get("request_s")
        return summary["mean"] if summary else None

    @property
    def verdict(self) -> str:
        return self.row.get("verdict") or self.row["status"].replace("_", " ")

    def to_cells(self) -> list[str]:
        return [
            format_label(self.row),
            self.verdict,
            *(self.figures[label].to_text() if label in self.figures else "" for label in BENCHMARK_METRICS),
            *("" if value is None else f"{value:.2f}" for value in (self.average_gap, self.seconds)),
        ]


def format_benchmark_markdown(rows: Sequence[ResultRow]) -> str:
    """Returns the table of each group of `rows` in Markdown, followed by the chosen settings."""
    results, settings = _build_text_tables(rows)
    return "\n".join([format_markdown_tables(results), f"{_LEGEND}\n", format_markdown_tables(settings)])


def format_benchmark_latex(rows: Sequence[ResultRow]) -> str:
    """Returns two booktabs tables: the figures of `rows`, and the chosen settings for an appendix."""
    results, settings = _build_text_tables(rows)
    return "\n".join(
        [format_latex_tabular(results, _LEGEND), format_latex_tabular(settings, "The chosen settings.")]
    )


def format_benchmark_csv(rows: Sequence[ResultRow]) -> str:
    """Returns CSV with the unrounded figures of each of `rows`, in percent, and its setting."""
    records = []
    for entry in (entry for group in _build_groups(rows) for entry in group):
        record = {**get_key_columns(entry.row), "verdict": entry.verdict}
        for label in BENCHMARK_METRICS:
            figure = entry.figures.get(label)
            values = (figure.mean, figure.deviation, figure.gap) if figure else (None,) * 3
            record.update(zip((label, f"{label}_std", f"{label}_gap"), values, strict=True))
        record.update(average_gap=entry.average_gap, seconds=entry.seconds, setting=format_setting(entry.row))
        records.append(record)
    return format_csv(records)


def _build_groups(rows: Sequence[ResultRow]) -> list[list[_BenchmarkRow]]:
    groups = []
    for table_rows in group_by_table_and_step(rows):
        retrained = next((row for row in table_rows if row["method"] == "retrain" and row["metrics"]), None)
        if retrained is None:
            raise InputError(
                f"--preset benchmark needs a retrained model, and {format_table_title(table_rows[0])} has "
                "none; run the sweep to its end, with a training recipe and `retrain` on",
                code="needs_retrained_model",
            )
        groups.append([_BenchmarkRow.from_row(row, retrained) for row in table_rows])
    return groups


def _build_text_tables(rows: Sequence[ResultRow]) -> tuple[list[TextTable], list[TextTable]]:
    """Returns the tables of figures and the tables of settings."""
    results, settings = [], []
    for group in _build_groups(rows):
        first_row = group[0].row
        title, notes = format_table_title(first_row), list_diagnosis_notes(first_row, first_row)
        body = [(entry.to_cells(), is_recommended(entry.row)) for entry in group]
        results.append(TextTable(title, _HEADER, 2, body, notes))
        method_rows = [entry.row for entry in group if entry.row["budget"]]
        body = [([format_label(row), format_setting(row)], False) for row in method_rows]
        settings.append(TextTable(f"{title}: settings", ["Method", "Setting"], 2, body, []))
    return results, settings
