"""Formats the titles, notes and commands that are stored in the results and repeated by every report."""

import json
import shlex
from collections.abc import Sequence

from orchestration.results.schema.results import DiagnosisFields, Recommendation, ResultRow, TableKeys

_AXES_IN_MODEL_LABEL = ("model.head", "model.backbone")


def format_option_value(value: object) -> str:
    """Returns `value` unchanged if it is a string, and as JSON otherwise."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def format_table_title(item: TableKeys, with_step: bool = True) -> str:
    """Returns the title of the table of `item`, with a sequence's step if `with_step` is set.

    Titles are not unique, so join on `TableId` instead.
    """
    hidden_keys = _AXES_IN_MODEL_LABEL if with_step else (*_AXES_IN_MODEL_LABEL, "step")
    axes = [
        f"{key} {format_option_value(value)}" for key, value in item["axes"].items() if key not in hidden_keys
    ]
    return " · ".join([item["model"], item["scenario"], *axes])


def list_diagnosis_notes(item: TableKeys, fields: DiagnosisFields) -> list[str]:
    """Returns the notes on any fault that `fields` report of the original in the table of `item`."""
    if "diagnosis" in fields:
        return [f"No recommendation for {format_table_title(item, with_step=False)}: {fields['diagnosis']}."]
    return [format_excluded_requests_note(item, fields["left_out"])] if "left_out" in fields else []


def format_excluded_requests_note(item: TableKeys, requests: Sequence[str]) -> str:
    """Returns the note that the table of `item` excludes the named `requests`."""
    names = ", ".join(map(repr, requests))
    return (
        f"The original never knew {names}, so no figure of {format_table_title(item, with_step=False)} "
        "counts that as forgotten, and it cannot be exported."
    )


def format_export_command(cell: ResultRow | Recommendation, sweep_name: str, store_location: str) -> str:
    """Returns the shell command that exports the first run of `cell`, after its last step."""
    arguments = ["unlearn", "export", sweep_name, "--store", store_location]
    arguments += ["--model", cell["model"], "--scenario", cell["scenario"]]
    for key, value in cell["axes"].items():
        if key != "step":
            arguments += ["--axis", f"{key}={format_option_value(value)}"]
    arguments += ["--method", str(cell["method"])]
    if budget := cell["budget"]:
        arguments += ["--budget", budget]
    return shlex.join([*arguments, "--out", "model"])
