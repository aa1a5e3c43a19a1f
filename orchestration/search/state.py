"""The mutable state of each table and cell, which the workflows update and the results are built from."""

from dataclasses import dataclass, field
from typing import Any, Literal

from orchestration.planning.cells import Cell, CellRun, TablePlan
from orchestration.planning.search_spaces import SearchSpace
from orchestration.planning.table_jobs import TableJobFactory
from orchestration.search.diagnosis import OriginalCheckResult
from orchestration.search.selection import TrialSummary
from orchestration.stages.references import MethodSetting
from unlearn_core.audits.base import Observation
from unlearn_core.audits.findings import Finding
from unlearn_core.metrics.base import Measurement

Status = Literal["pending", "ok", "collapsed", "not_applicable", "failed"]
AuditObservations = dict[str, Observation]
"""Each audit's observation of one model, by audit name. It is empty if none attacked the model."""


@dataclass(frozen=True)
class TrialCandidate:
    """A trial that a cell's search could select."""

    space: SearchSpace
    """The search space that its setting came from, which may be a smaller budget's."""
    trial: TrialSummary


@dataclass(eq=False)
class CellState:
    table: "TableState" = field(repr=False)
    cell: Cell
    status: Status = "pending"
    reason: str | None = None
    """Why the status is not `ok`."""
    trials: list[TrialSummary] = field(default_factory=list)
    selection: TrialCandidate | None = None
    setting: MethodSetting | None = None
    """The setting of its final runs."""
    params: dict[str, Any] = field(default_factory=dict)
    """The options of `setting` that are not None."""
    score: float | None = None
    """The mean score on the tuning runs."""
    measurements: dict[CellRun, list[Measurement]] = field(default_factory=dict)
    """Each run's measurement after each step, with the figures of the audits that attack each model."""
    observations: dict[CellRun, list[AuditObservations]] = field(default_factory=dict)
    findings: dict[tuple[CellRun, int, int], Finding | None] = field(default_factory=dict)
    """A cache of audit findings, by run, step and number of controls."""
    shadow_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """The figures of the audits that use shadow models, for each request that they attack."""
    views: dict[str, Any] = field(default_factory=dict)
    """What the report draws of the first run's model."""
    unrequested_trial_count: int = 0
    unrequested_final_count: int = 0
    """The estimated numbers of jobs that this cell will request as its search proceeds."""

    @property
    def runs(self) -> list[CellRun]:
        """The runs that this cell is measured on."""
        table = self.table
        runs = [run for run in table.plan.runs if run.request not in table.excluded_requests]
        if self.cell.method == "retrain":
            return [run for run in runs if run.seed in table.plan.retrain_seeds]
        return runs


class TableState:
    def __init__(self, plan: TablePlan) -> None:
        self.plan, self.jobs = plan, TableJobFactory(plan)
        self.cells = [self._create_cell_state(cell) for cell in plan.cells]
        self.original_check = OriginalCheckResult()
        self.excluded_requests: list[int] = []
        """The requests that are excluded, because the original never learned their class."""
        self.tuning_runs = plan.select_tuning_runs()
        self.controls: dict[tuple[CellRun, int], list[AuditObservations]] = {}
        """The brief negative controls of each run and step."""
        self.has_requested_controls = False
        self.needs_new_plan = False
        """Whether the rows of its request have been chosen since it was planned."""

    @property
    def diagnosis(self) -> str | None:
        """What is wrong with the original and why, if the table has ended because of it."""
        check = self.original_check
        return check.problem and f"{check.problem}. Likely causes: {'; '.join(check.causes)}"

    @property
    def baselines(self) -> list[CellState]:
        return [state for state in self.cells if state.cell.is_baseline]

    def get_baseline(self, name: Literal["original", "retrain"]) -> CellState | None:
        return next((state for state in self.baselines if state.cell.method == name), None)

    def exclude_requests(self, requests: list[int]) -> None:
        """Excludes `requests` from the tuning runs and from every cell's runs."""
        self.excluded_requests = requests
        self.tuning_runs = self.plan.select_tuning_runs(requests)

    def reset_cell(self, state: CellState) -> CellState:
        """Replaces `state` with the initial state of its cell, and returns the new state."""
        index = self.cells.index(state)
        self.cells[index] = self._create_cell_state(state.cell)
        return self.cells[index]

    def _create_cell_state(self, cell: Cell) -> CellState:
        return CellState(
            self, cell, "not_applicable" if cell.not_applicable else "pending", cell.not_applicable
        )
