"""The inputs of the MLflow writer. This imports no MLflow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from orchestration.results.schema.results import Recommendation, ResultRow, ScenarioSummary

if TYPE_CHECKING:
    from unlearn_core.model_directory.metadata import ModelMetadata

AddFilesCallback = Callable[[Path, "ModelMetadata"], None]
"""Writes additional files into a model directory, before its checksums are computed."""


class SplitInput(NamedTuple):
    """One split that a row read. A removal finds the row's run through its URI."""

    use: str
    """`training` or `testing`."""
    name: str
    uri: str
    digest: str


class MetricCurve(NamedTuple):
    """The metrics at each value of one option of the chosen setting."""

    name: str
    points: dict[int, dict[str, float]]
    """The metrics by step, which is a number of epochs, or α in thousandths."""
    chosen: int
    """The step of the row's own value."""


@dataclass(frozen=True)
class FinishedRow:
    """A row that can no longer change, with all else that its MLflow run shows."""

    row: ResultRow
    subject: ScenarioSummary
    data_version: str
    """The id of its version of the data, as `store ls` shows it."""
    trials: list[dict[str, Any]]
    """Each says under `chosen` whether the row's setting came from it."""
    settings: dict[str, Any]
    """The sweep's own options for this row, by dotted key."""
    inputs: list[SplitInput]
    curves: list[MetricCurve]
    worst_step: ResultRow
    """The row with the worst verdict up to this step, since a sequence is only as good as its worst step."""


@dataclass(frozen=True)
class FinishedTable:
    """A table in which no cell is pending, so that its ranks are final."""

    recommendation: Recommendation
    rows: Sequence[ResultRow]
    write_model: Callable[[ResultRow, Path, AddFilesCallback], list[str]]
    """Writes a row's model directory, which must not exist yet. Returns any problems that prevented that."""

    @property
    def recommended(self) -> ResultRow | None:
        """The row of the recommended cell's last step."""
        return next((row for row in reversed(self.rows) if row["best"]), None)


@dataclass(frozen=True)
class SweepSummary:
    """The results that are available only when a run of the sweep ends."""

    tables: Sequence[FinishedTable] = ()
    report: str = ""
    """The report's HTML."""
