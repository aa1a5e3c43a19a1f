"""Orders rows by their verdicts."""

from collections.abc import Sequence

from orchestration.results.schema.results import ResultRow
from unlearn_core.pipeline.verdict_names import VERDICTS_BEST_FIRST


def get_verdict_severity(row: ResultRow) -> int:
    """Returns the index of the verdict of `row` in best-first order, or -1 if it has no verdict."""
    return next((index for index, name in enumerate(VERDICTS_BEST_FIRST) if name == row.get("verdict")), -1)


def get_worst_step_row(rows: Sequence[ResultRow]) -> ResultRow:
    """Returns the row with the worst verdict among `rows`, the steps of one cell."""
    return max(rows, key=get_verdict_severity)
