"""Recommends the best cell of a ranked table, and lists the cells that are statistically tied with it."""

from statistics import fmean

from orchestration.results.formatting import format_export_command
from orchestration.results.ranking import RankedTable, compute_run_scores
from orchestration.results.rows import compute_interval_half_width, compute_seed_means
from orchestration.results.schema.results import CellKeys, Recommendation
from orchestration.results.table_summary import build_scenario_summary, get_diagnosis_fields, get_table_keys
from orchestration.search.state import CellState


def build_recommendation(ranked_table: RankedTable, sweep_name: str, store_location: str) -> Recommendation:
    """Returns the recommendation for `ranked_table`. Its `method` is None if no cell is eligible.

    `sweep_name` and `store_location` are used only in the export command.
    """
    table, best_cell = ranked_table.table, ranked_table.best
    scenario_summary = build_scenario_summary(table.plan)
    if best_cell is None:
        return {
            **get_table_keys(table),
            "subject": scenario_summary,
            "passes": False,
            "method": None,
            **get_diagnosis_fields(table),
        }
    worst_row = ranked_table.get_worst_row(best_cell)
    tied_cells: list[CellKeys] = []
    uncompared_cells: list[CellKeys] = []
    for other_cell in () if ranked_table.passing else ranked_table.candidates:
        if (
            other_cell.cell.method == best_cell.cell.method
            or ranked_table.get_worst_row(other_cell)["verdict"] != worst_row["verdict"]
        ):
            continue
        # This is a paired t-test at 95%.
        score_differences = _compute_score_differences(best_cell, other_cell)
        cell_keys = CellKeys(method=other_cell.cell.method, budget=other_cell.cell.budget)
        if len(score_differences) < 2:
            uncompared_cells.append(cell_keys)
        elif fmean(score_differences) <= compute_interval_half_width(score_differences):
            tied_cells.append(cell_keys)
    for other_cell in ranked_table.most_accurate:
        if other_cell.cell.method != best_cell.cell.method:
            tied_cells.append(CellKeys(method=other_cell.cell.method, budget=other_cell.cell.budget))
    return {
        **get_table_keys(table),
        "subject": scenario_summary,
        "passes": best_cell in ranked_table.passing,
        "method": best_cell.cell.method,
        "budget": best_cell.cell.budget,
        "verdict": worst_row["verdict"],
        "verdict_reason": worst_row["verdict_reason"],
        "tied_with": tied_cells,
        "not_compared_with": uncompared_cells,
        **get_diagnosis_fields(table),
        "export": format_export_command(worst_row, sweep_name, store_location),
    }


def _compute_score_differences(best_cell: CellState, other_cell: CellState) -> list[float]:
    """Returns the score of `best_cell` minus that of `other_cell`: per seed, or per request with one seed."""
    other_scores = compute_run_scores(other_cell)
    by_run = {run: score - other_scores[run] for run, score in compute_run_scores(best_cell).items()}
    by_seed = compute_seed_means(by_run)
    return by_seed if len(by_seed) > 1 else list(by_run.values())
