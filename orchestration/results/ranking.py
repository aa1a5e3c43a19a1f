"""Ranks the cells of a table, from training and validation data alone.

Passing cells come first. Those that are as accurate as the best of them go by cost, and the rest by accuracy.
Cells that do not pass go by verdict, and then by score.
"""

import math
from statistics import fmean

from orchestration.planning.cells import CellRun
from orchestration.results.rows import build_rows
from orchestration.results.schema.results import SCORE_METRIC, ResultRow
from orchestration.results.table_summary import get_diagnosis_fields
from orchestration.results.verdict_order import get_verdict_severity, get_worst_step_row
from orchestration.search.cell_comparison import compute_validation_accuracy, is_as_accurate
from orchestration.search.state import CellState, TableState
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS

_INELIGIBLE_VERDICTS = (None, "did not forget", "collapsed")


class RankedTable:
    """The current rows of `table`, and the ranking of its cells that are eligible for recommendation."""

    def __init__(self, table: TableState) -> None:
        self.table = table
        self._rows_by_cell = {state: build_rows(state) for state in table.cells}
        self.candidates = [state for state in table.cells if self._can_be_recommended(state)]
        """The cells that have a rank, in the table's order."""
        self.passing = [
            state for state in self.candidates if self.get_worst_row(state)["verdict"] in PASSING_VERDICTS
        ]
        most_accurate_cell = max(self.passing, key=compute_validation_accuracy, default=None)
        self.most_accurate = [
            state
            for state in self.passing
            if most_accurate_cell and is_as_accurate(state, most_accurate_cell)
        ]
        """The passing cells that are as accurate as the best of them."""
        sorted_cells = sorted(self.candidates, key=self._get_sort_key)
        ranks = {state: rank for rank, state in enumerate(sorted_cells, 1)}
        self.best = sorted_cells[0] if sorted_cells else None
        self.rows: list[ResultRow] = [
            {
                **rows[step],
                "best": state is self.best,
                "rank": ranks.get(state),
                **get_diagnosis_fields(table),
            }
            for step in range(table.plan.scenario.step_count)
            for state, rows in self._rows_by_cell.items()
        ]

    def get_worst_row(self, state: CellState) -> ResultRow:
        """Returns the row of the worst step of `state`, whose verdict is the cell's verdict."""
        return get_worst_step_row(self._rows_by_cell[state])

    def _can_be_recommended(self, state: CellState) -> bool:
        space = state.cell.space
        if space is None or space.kind.control:  # baselines and controls are only there for comparison
            return False
        return all(row["verdict"] not in _INELIGIBLE_VERDICTS for row in self._rows_by_cell[state])

    def _get_sort_key(self, state: CellState) -> tuple[float, ...]:
        verdict_severity = get_verdict_severity(self.get_worst_row(state))
        if state not in self.passing:
            # Not the tuning score, which overestimates a setting that overfits the tuning requests.
            return 2, verdict_severity, -fmean(compute_run_scores(state).values()), state.cell.epochs
        if state in self.most_accurate:
            return (
                0,
                self._compute_mean_cost(state),
                verdict_severity,
                -compute_validation_accuracy(state),
                state.cell.epochs,
            )
        return 1, -compute_validation_accuracy(state), verdict_severity, state.cell.epochs

    def _compute_mean_cost(self, state: CellState) -> float:
        """Returns the mean cost of `state`, rounded so that a tiny saving cannot outrank a better verdict."""
        costs = [
            row["metrics"]["cost"]["mean"] for row in self._rows_by_cell[state] if "cost" in row["metrics"]
        ]
        return round(fmean(costs), 3) if costs else math.inf


def compute_run_scores(state: CellState) -> dict[CellRun, float]:
    """Returns the validation score of each run of `state`, averaged over its steps."""
    return {
        run: fmean(step["metrics"][SCORE_METRIC] for step in steps)
        for run, steps in state.measurements.items()
    }
