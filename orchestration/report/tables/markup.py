"""Results as Markdown and LaTeX tables, in which a user's text never becomes markup."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from orchestration.report.metric_text import (
    format_mean_and_deviation,
    format_mean_and_range,
    select_main_columns,
)
from orchestration.results.formatting import format_table_title, list_diagnosis_notes
from orchestration.results.metric_descriptions import MetricDescriptions
from orchestration.results.schema.results import ResultRow
from orchestration.results.table_id import group_by_table_and_step
from unlearn_core.errors import escape_control_characters
from unlearn_core.metrics.info import MetricInfo
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS

_TEXT_COLUMNS = ("method", "budget", "verdict")
# An underscore inside a word is not emphasis, so it can stay as it is.
_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*\[\]<>|~&$!#]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, LaTeX would read [ or * as that command's own
    "*": "{*}",
    "±": r"$\pm$",
    "·": r"$\cdot$",
}


class TextTable(NamedTuple):
    """A table whose text is not yet escaped."""

    title: str
    header: Sequence[str]
    text_column_count: int
    """The number of leading columns that are aligned to the left."""
    body: Sequence[tuple[Sequence[str], bool]]
    """Each row's cells, and whether its first cell is bold."""
    notes: Sequence[str]


def is_recommended(row: ResultRow) -> bool:
    """Whether `row` is its table's best and passes. The least bad failure is not set in bold."""
    return row["best"] and row["verdict"] in PASSING_VERDICTS


def format_markdown(
    rows: Sequence[ResultRow], metrics: Sequence[str], descriptions: MetricDescriptions
) -> str:
    """Returns a Markdown table for each table and step of `rows`.

    If `metrics` is empty, the main columns of `descriptions` are written.
    """
    tables = [
        _build_table(table_rows, _select_columns(table_rows, metrics, descriptions), format_mean_and_range)
        for table_rows in group_by_table_and_step(rows)
    ]
    return (
        f"{format_markdown_tables(tables)}\nRates in percent, as the mean over all runs (lowest–highest).\n"
    )


def format_latex(rows: Sequence[ResultRow], metrics: Sequence[str], descriptions: MetricDescriptions) -> str:
    """Returns one booktabs table, with a block for each table and step of `rows`.

    If `metrics` is empty, the main columns of `descriptions` are written.
    """
    columns = _select_columns(rows, metrics, descriptions)
    tables = [
        _build_table(table_rows, columns, format_mean_and_deviation)
        for table_rows in group_by_table_and_step(rows)
    ]
    return format_latex_tabular(tables, "Rates in percent, as mean and standard deviation over all runs.")


def format_markdown_tables(tables: Sequence[TextTable]) -> str:
    """Returns `tables` in Markdown, each under its title."""
    parts = []
    for table in tables:
        alignments = ["---"] * table.text_column_count + ["--:"] * (
            len(table.header) - table.text_column_count
        )
        lines = [list(map(_escape_markdown, table.header)), alignments]
        for cells, is_bold in table.body:
            first_cell, *other_cells = map(_escape_markdown, cells)
            lines.append([f"**{first_cell}**" if is_bold else first_cell, *other_cells])
        grid = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        parts.append(f"### {_escape_markdown(table.title)}\n\n{grid}")
        parts += [f"{_escape_markdown(note)}\n" for note in table.notes]
    return "\n".join(parts)


def format_latex_tabular(tables: Sequence[TextTable], legend: str) -> str:
    """Returns one booktabs table with a block for each of `tables`, which share a header, after `legend`."""
    header, text_column_count = (
        (tables[0].header, tables[0].text_column_count) if tables else (_TEXT_COLUMNS, 3)
    )
    alignment = "l" * text_column_count + "r" * (len(header) - text_column_count)
    lines = [rf"% Needs \usepackage{{booktabs}}. {legend}"]
    lines += dict.fromkeys(f"% {_to_single_line(note)}" for table in tables for note in table.notes)
    lines += [
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        " & ".join(map(_escape_latex, header)) + r" \\",
    ]
    for table in tables:
        lines += [
            r"\midrule",
            rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{_escape_latex(table.title)}}}}} \\",
        ]
        for cells, is_bold in table.body:
            first_cell, *other_cells = map(_escape_latex, cells)
            lines.append(
                " & ".join([rf"\textbf{{{first_cell}}}" if is_bold else first_cell, *other_cells]) + r" \\"
            )
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def _select_columns(
    rows: Sequence[ResultRow], names: Sequence[str], descriptions: MetricDescriptions
) -> list[MetricInfo]:
    """Returns the metrics in `names`, labelled by name, or the main metrics if `names` is empty."""
    requested_columns = [replace(descriptions.get_info(name), label=name) for name in dict.fromkeys(names)]
    return requested_columns or select_main_columns(rows, descriptions)


def _build_table(
    rows: Sequence[ResultRow],
    columns: Sequence[MetricInfo],
    format_metric: Callable[[ResultRow, MetricInfo], str],
) -> TextTable:
    body = []
    for row in rows:
        verdict = row["verdict"] or row["status"].replace("_", " ")
        metric_cells = [format_metric(row, metric) for metric in columns]
        body.append(([row["method"], row["budget"] or "", verdict, *metric_cells], is_recommended(row)))
    header = [*_TEXT_COLUMNS, *(metric.label for metric in columns)]
    notes = list_diagnosis_notes(rows[0], rows[0])
    return TextTable(format_table_title(rows[0]), header, len(_TEXT_COLUMNS), body, notes)


def _to_single_line(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", _to_single_line(text))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX_ESCAPES.get(character, character) for character in _to_single_line(text))
