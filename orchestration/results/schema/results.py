"""The types of `results.json`, which is also what `run` and `report` return."""

from typing import Any, Literal, NotRequired, TypedDict

Status = Literal["pending", "ok", "collapsed", "not_applicable", "failed"]
SCORE_METRIC = "val_score"
"""The metric by which settings are chosen and rows are ranked."""


class TableKeys(TypedDict):
    """The keys that identify the table to which an item belongs."""

    model: str
    axes: dict[str, Any]
    """Its value of each `compare` key. A row of a sequence also has `step`, from 1."""
    scenario: str


class CellKeys(TypedDict):
    """The keys that identify a cell within its table."""

    method: str
    budget: str | None
    """None for the original and the retrained model."""


class DiagnosisFields(TypedDict, total=False):
    """The outcome of checking a table's original. It is empty if the original passed."""

    diagnosis: str
    """Why the table has no recommendation."""
    left_out: list[str]
    """The requests that are excluded, because the original never learned their class."""


class MetricSummary(TypedDict):
    """One metric over all of a row's runs."""

    mean: float
    std: float | None
    """The standard deviation over runs, or None with one run."""
    ci95: list[float] | None
    """The two ends of the 95% interval over seeds, within the metric's bounds, or None with one seed."""
    n: int
    min: NotRequired[float]
    max: NotRequired[float]
    """The lowest and the highest of its runs."""


class IdkConfusion(TypedDict):
    """The answers of the "I don't know" test on a table's first request, summed over seeds."""

    request: str
    cells: list[list[Any]]
    """Each is a true class, an answer (None for "I don't know") and a count above zero."""


class ResultRow(TableKeys, CellKeys, DiagnosisFields):
    """One method at one budget, on one step of one table."""

    status: Status
    params: dict[str, Any]
    """The options of its final runs."""
    runs: int
    score: float | None
    """The mean score on the tuning runs."""
    metrics: dict[str, MetricSummary]
    fixed: NotRequired[list[str]]
    """The options that the sweep file or the budget set."""
    searched: NotRequired[list[str]]
    at_edge: NotRequired[dict[str, Literal["min", "max"]]]
    """The searched options whose chosen value is at one end of its range."""
    reason: NotRequired[str]
    """Why the status is not `ok`."""
    collapsed_runs: NotRequired[int]
    verdict: NotRequired[str | None]
    verdict_reason: NotRequired[str | None]
    verdict_code: NotRequired[str | None]
    contradictions: NotRequired[list[str]]
    """The findings that contradict what a guarantee would take on trust."""
    attacks: NotRequired[dict[str, dict[str, float | None]]]
    """For its worst run, each attack's `model`, `original` and `control` figures, and its `residual`."""
    idk_confusion: NotRequired[IdkConfusion]
    best: NotRequired[bool]
    rank: NotRequired[int | None]
    """Its position from 1, or None if it cannot be recommended. Ranking a table adds this and `best`."""


class ScenarioSummary(TypedDict):
    """The requests that a table's models were to forget, and their data source."""

    data: str
    """The data's name, path or URI."""
    kind: Literal["classes", "subclasses", "samples"]
    harmful: bool
    requests: list[str]
    """The name of each request. Each is applied to the original on its own."""
    steps: list[str]
    """For a sequence, the name of each step. Otherwise it is empty."""
    seeds: list[int]
    frozen: bool
    """Whether methods change only what follows the backbone."""
    pretrained: bool
    """Whether the original began from weights that were trained before."""
    doubt: NotRequired[str]
    """Why release 0.1's `exact` cannot be relied on here. Later verdicts allow for such doubts themselves."""


class Recommendation(TableKeys, DiagnosisFields):
    """The best cell of a table. If there is none, `method` is None and the keys after it are absent."""

    subject: NotRequired[ScenarioSummary]
    passes: NotRequired[bool]
    """Whether it has a passing verdict. If not, no row passes, and this is only the best-ranked one."""
    method: str | None
    budget: NotRequired[str | None]
    verdict: NotRequired[str | None]
    verdict_reason: NotRequired[str | None]
    tied_with: NotRequired[list[CellKeys]]
    """The other methods with the same verdict that these runs cannot tell apart from it. Among passing
    methods, those that are as accurate."""
    not_compared_with: NotRequired[list[CellKeys]]
    """The other methods with the same verdict, where there is only one run to compare."""
    export: NotRequired[str]
    """The command that exports its model."""


class JobCounts(TypedDict):
    """The numbers of jobs that one run computed, found in the store, and failed to compute."""

    computed: int
    reused: int
    failed: int


class TrackingState(TypedDict):
    """Where MLflow has the sweep, and whether it is up to date."""

    uri: str
    experiment: str
    synced: bool
    url: NotRequired[str]
    """The page of the experiment's runs, if they are on a server."""
    reason: NotRequired[str]
    """Why it is not up to date."""


class SweepResults(TypedDict):
    """The results of a sweep, which may be incomplete."""

    schema: int
    sweep: str
    audit_rules: NotRequired[int]
    """The version of the rules that gave the verdicts. Release 0.1 did not state one."""
    complete: bool
    stopped: NotRequired[str]
    """Why a run ended before the sweep was complete."""
    report: str
    """The location of the HTML report."""
    tracking: TrackingState
    work: JobCounts
    busy: dict[str, float]
    """The seconds for which jobs held CPUs (`cpu_s`) and GPUs (`gpu_s`)."""
    notes: list[str]
    warnings: NotRequired[list[str]]
    """The notes on how the input was understood, which are also shown on screen."""
    recommendations: list[Recommendation]
    rows: list[ResultRow]
