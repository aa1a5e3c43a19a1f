"""Arranges the rows of a sweep with several heads in method × head grids."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestration.report.row_text import format_label, get_head_name
from orchestration.results.formatting import format_table_title
from orchestration.results.schema.results import ResultRow


@dataclass(frozen=True)
class HeadGrid:
    """The rows of one scenario and step, with a line for each method and a column for each head."""

    title: str
    heads: list[str]
    lines: dict[str, dict[str, ResultRow]]
    """The rows by their label, and then by their head."""


def build_head_grids(rows: Sequence[ResultRow]) -> list[HeadGrid]:
    """Returns a grid for each scenario and step of `rows` that has several heads."""
    lines_by_title: dict[str, dict[str, dict[str, ResultRow]]] = {}
    for row in rows:
        if row["budget"]:
            network = row["model"].rpartition("/")[0]
            title = format_table_title({"model": network, "axes": row["axes"], "scenario": row["scenario"]})
            lines_by_title.setdefault(title, {}).setdefault(format_label(row), {})[get_head_name(row)] = row
    grids = [
        HeadGrid(title, list(dict.fromkeys(head for line in lines.values() for head in line)), lines)
        for title, lines in lines_by_title.items()
    ]
    return [grid for grid in grids if len(grid.heads) > 1]
