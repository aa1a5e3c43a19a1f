"""The types of `details.json`, which holds each run's figures and what the report's charts draw."""

from typing import NotRequired, TypedDict

from orchestration.results.schema.results import CellKeys, TableKeys


class Spectrum(TypedDict):
    """The magnitudes of a projection's eigenvalues, largest first."""

    eigenvalues: list[float]
    effective_rank: float


class FeatureSample(TypedDict):
    """The head's input features for some retained rows, followed by some forgotten ones."""

    points: list[list[float]]
    labels: list[int]
    forgotten: int
    """How many points at the end are of forgotten rows."""


class ModelViews(TypedDict, total=False):
    """Summaries of the model of a cell's first run."""

    spectrum: Spectrum | None
    features: FeatureSample | None
    alpha_curve: dict[str, list[float]]
    """The values of `alpha`, and each metric at those values."""


class RunDetails(TypedDict):
    """The figures of one request and seed after one step."""

    request: str
    seed: int
    step: int
    """It counts from 1."""
    metrics: dict[str, float]


class CellDetails(CellKeys):
    """The per-run metrics, trial scores and chart data of one cell."""

    runs: list[RunDetails]
    scores: list[float | None]
    """Each trial's score in order, with None for one that collapsed or was pruned."""
    class_acc: dict[str, float]
    """The test accuracy of each retained class after the last step, by the class's number."""
    idk_roc: list[list[float]]
    views: ModelViews


class TableDetails(TableKeys):
    """The details of every cell of one table."""

    steps: int
    requests: list[str]
    classes: list[str]
    over_all_runs: NotRequired[bool]
    """Whether `class_acc` and `idk_roc` are means over all runs. Release 0.1's are of the first request."""
    cells: list[CellDetails]


class SweepDetails(TypedDict):
    """The details of all of a sweep's tables."""

    tables: list[TableDetails]
