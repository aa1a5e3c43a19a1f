"""Formats a row's label, setting and warnings, for the terminal and every report."""

from collections.abc import Sequence
from typing import Literal

from orchestration.results.formatting import format_option_value
from orchestration.results.schema.results import CellKeys, Recommendation, ResultRow
from unlearn_core.pipeline.verdict_names import PASSING_VERDICTS, UNDECIDED_VERDICTS

Tone = Literal["good", "fair", "bad"]


def get_tone(verdict: str | None) -> Tone:
    """Returns the colour category of `verdict`."""
    if verdict in PASSING_VERDICTS:
        return "good"
    if verdict in UNDECIDED_VERDICTS:
        return "fair"
    return "bad"


def to_sentence(clause: str) -> str:
    """Returns `clause` capitalised and with a full stop."""
    return f"{clause[:1].upper()}{clause[1:].removesuffix('.')}."


def format_label(cell: CellKeys | Recommendation) -> str:
    """Returns the method of `cell`, followed by its budget if it has one."""
    return f"{cell['method']} ({cell['budget']})" if cell["budget"] else str(cell["method"])


def get_head_name(row: ResultRow) -> str:
    """Returns the head name of `row`, which is the last component of its model label."""
    return row["model"].rpartition("/")[2]


def format_ties(recommendation: Recommendation) -> str:
    """Describes the methods that are tied with `recommendation` or could not be compared with it."""
    sentences = []
    if tied := ", ".join(map(format_label, recommendation["tied_with"])):
        sentences.append(
            f"Also passing, as accurate and no cheaper: {tied}."
            if recommendation["passes"]
            else f"These runs cannot tell it apart from {tied}."
        )
    if not_compared := ", ".join(map(format_label, recommendation["not_compared_with"])):
        sentences.append(f"One run cannot show that it is better than {not_compared}.")
    return " ".join(sentences)


def format_setting(row: ResultRow, names: Sequence[str] | None = None) -> str:
    """Formats the options of `row`: all of them, or only those in `names`."""
    options = {name: value for name, value in row["params"].items() if names is None or name in names}
    return ", ".join(f"{name} {format_option_value(value)}" for name, value in options.items())


def format_brief_setting(row: ResultRow) -> str:
    """Formats the searched options of `row`, or its fixed options if there was no search."""
    return format_setting(row, row.get("searched") or row.get("fixed"))


def list_warnings(row: ResultRow) -> list[str]:
    """Returns the warnings to show with `row`."""
    if row["status"] != "ok":
        return [f"{row['status'].replace('_', ' ')}: {row['reason']}"]
    messages = [
        f"{name} is at the {'top' if bound == 'max' else 'bottom'} of its range"
        for name, bound in row.get("at_edge", {}).items()
    ]
    if row["budget"] and (residual := row["metrics"].get("residual")) and residual["n"] < row["runs"]:
        messages.append(f"only {residual['n']} of {row['runs']} runs have a residual")
    if row.get("collapsed_runs"):
        messages.append(f"{row['collapsed_runs']} of {row['runs']} runs collapsed, and stay in the mean")
    return messages
