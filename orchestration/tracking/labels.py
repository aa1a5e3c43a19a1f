"""The name, description and tags of a row's run. This imports no MLflow."""

import html
import re
from dataclasses import dataclass
from pathlib import PurePosixPath

from orchestration.report.answer import build_answer, format_forget_set
from orchestration.report.row_text import format_label, to_sentence
from orchestration.results.formatting import format_option_value
from orchestration.results.schema.results import CellKeys, ResultRow
from orchestration.results.table_id import get_step
from orchestration.tracking.entries import FinishedRow, FinishedTable

_PASSING_MARKER, _NEAREST_MARKER = "★ ", "☆ "
RANKING_TAGS = ("best", "passes", "rank", "order", "answer", "tied_with", "not_compared_with", "report")
"""The tags that depend on the other rows of the table."""
OPTIONAL_TAGS = (*RANKING_TAGS, "reason", "verdict_reason", "at_edge", "chosen_trial")
"""The tags that must be deleted when they no longer apply."""
EXPERIMENT_DESCRIPTION = (
    f"Open the {_PASSING_MARKER}run to read whether the data is gone. It is recommended, and holds the "
    f"model. Where no method passes, {_NEAREST_MARKER}marks the nearest. Each run is one method under one "
    "budget. `residual` goes from 0 (nothing of the data was found) to 1 (it is all still there). `cost` is "
    "a share of retraining's work, and Duration is the time that one model took. Rates are fractions."
)
"""An experiment's description. It names no data, because an experiment outlasts a removal."""
STALE_RUN_DESCRIPTION = "The sweep's latest run has no finished row like this one, so it is not ranked."
"""The description of a run that was recommended before its row left the sweep."""
_MAX_NAME_LENGTH, _MAX_TAG_LENGTH = 250, 5000


@dataclass(frozen=True)
class RowRanking:
    """A row's rank in its finished table."""

    table: FinishedTable
    table_number: int
    row: ResultRow
    """The row with its rank."""
    report_run: str
    """The id of the run that holds the report."""
    report_link: str

    @property
    def is_recommended(self) -> bool:
        return self.row is self.table.recommended

    @property
    def is_summary_row(self) -> bool:
        """Whether it is the recommended row, or the original of a table that has none."""
        return self.row is (self.table.recommended or self.table.rows[0])


def get_data_name(source: str) -> str:
    """Returns the last part of the data's path or URI."""
    return PurePosixPath(source).name


def build_run_name(finished_row: FinishedRow, ranking: RowRanking | None) -> str:
    """Returns a run's name, with the most important parts first, since MLflow truncates long names."""
    row, marker = finished_row.row, ""
    if ranking and ranking.is_recommended:
        marker = _PASSING_MARKER if ranking.table.recommendation["passes"] else _NEAREST_MARKER
    is_step = "step" in row["axes"]
    parts = (
        f"{marker}{row['method']}",
        f"step {get_step(row)}" if is_step else None,
        finished_row.worst_step["verdict"] or (row["status"] != "ok" and row["status"].replace("_", " ")),
        row["budget"],
        f"forget {_describe_request(finished_row)}",
        row["model"],
        *(
            f"{key} {format_option_value(value)}"
            for key, value in row["axes"].items()
            if key not in ("step", "model.head", "model.backbone")
        ),
        row["scenario"],
    )
    return " · ".join(part for part in parts if part)[:_MAX_NAME_LENGTH]


def strip_marker(name: str) -> str:
    """Returns the name of a run that is no longer recommended."""
    return name.removeprefix(_PASSING_MARKER).removeprefix(_NEAREST_MARKER)


def build_tags(finished_row: FinishedRow, ranking: RowRanking | None) -> dict[str, str]:
    """Returns the tags of `finished_row`. Without `ranking`, they lack `RANKING_TAGS`."""
    row, worst_row = finished_row.row, finished_row.worst_step
    chosen_trial = next((trial for trial in finished_row.trials if trial["chosen"]), None)
    tags = {
        "data": finished_row.subject["data"],
        "data_version": finished_row.data_version,
        "forget": _describe_request(finished_row),
        "model": row["model"],
        "scenario": row["scenario"],
        "method": row["method"],
        "budget": row["budget"] or "none",
        "status": row["status"],
        "reason": row.get("reason"),
        "verdict": worst_row["verdict"] or "none",
        "verdict_reason": worst_row["verdict_reason"],
        "step_verdict": (row["verdict"] or "none") if "step" in row["axes"] else None,
        "at_edge": ", ".join(f"{name} at its {bound}" for name, bound in row.get("at_edge", {}).items()),
        "chosen_trial": chosen_trial and f"{chosen_trial['trial']} of {chosen_trial['budget']}",
        **(_build_ranking_tags(ranking) if ranking else {}),
    }
    return {name: value[:_MAX_TAG_LENGTH] for name, value in tags.items() if value}


def build_description(finished_row: FinishedRow, ranking: RowRanking | None, model_note: str) -> str:
    """Returns the Markdown at the top of a run's page.

    Args:
        finished_row: The run's row.
        ranking: Its rank, if its table has finished.
        model_note: Markdown that says how to load a recommended run's model, or why it has none.
    """
    if ranking and ranking.is_summary_row:
        answer = build_answer(ranking.table.recommendation, ranking.table.rows)
        paragraphs = [
            f"**Is it gone? {escape_markdown(answer.headline)}** [Open the report]({ranking.report_link})",
            *(f"**{heading}:** {escape_markdown(text)}" for heading, text in answer.get_sections()),
            format_inline_code(answer.export),
            escape_markdown(answer.export_note),
            model_note,
        ]
    else:
        row, worst_row = finished_row.row, finished_row.worst_step
        reason = worst_row["verdict_reason"] or row.get("reason") or ""
        step_suffix = f" at step {get_step(worst_row)}" if "step" in row["axes"] else ""
        paragraphs = [
            f"**To forget:** {escape_markdown(_describe_request(finished_row))}, from "
            f"{escape_markdown(finished_row.subject['data'])}.",
            f"**Verdict{step_suffix}: {worst_row['verdict'] or 'none'}.** "
            f"{escape_markdown(reason and to_sentence(reason))}",
        ]
    return "\n\n".join(filter(None, paragraphs))[:_MAX_TAG_LENGTH]


def escape_markdown(text: str) -> str:
    """Returns Markdown that renders `text` literally, on one line."""
    text = html.escape(" ".join(text.split()), quote=False)
    text = re.sub(r"[\\`*_~|\[\]]", r"\\\g<0>", text)
    # MLflow's pages would make links and emoji of these.
    return re.sub(r":(?=\S)|@|(?<=www)\.", lambda match: f"&#{ord(match[0])};", text)


def format_inline_code(text: str) -> str:
    """Returns Markdown that renders `text` as inline code, because a block would widen the page."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return text and f"{fence} {text} {fence}"


def _describe_request(finished_row: FinishedRow) -> str:
    return format_forget_set(finished_row.subject, finished_row.row["axes"].get("step"))


def _build_ranking_tags(ranking: RowRanking) -> dict[str, str | None]:
    row, recommendation = ranking.row, ranking.table.recommendation
    # MLflow sorts tags as text. Ranks start at 1, and rows without one follow them.
    sort_key = f"{ranking.table_number:04}.{get_step(row):03}.{row['rank'] or 999:03}"
    tags = {"rank": str(row["rank"] or ""), "order": f"{0 if ranking.is_recommended else 1}.{sort_key}"}
    if ranking.is_summary_row:
        tags["answer"] = build_answer(recommendation, ranking.table.rows).headline
        tags["report"] = f"runs:/{ranking.report_run}/report.html"
    if ranking.is_recommended:
        tags["best"] = "true"
        tags["passes"] = "true" if recommendation["passes"] else "false"
        tags["tied_with"] = _format_cell_names(recommendation["tied_with"])
        tags["not_compared_with"] = _format_cell_names(recommendation["not_compared_with"])
    return dict(tags)


def _format_cell_names(cells: list[CellKeys]) -> str:
    return ", ".join(map(format_label, cells))
