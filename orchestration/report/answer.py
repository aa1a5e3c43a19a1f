"""The plain-language answer to "is the data gone?", shared by the HTML report, the terminal and MLflow.

It formats a table's recommendation and rows, and decides no verdict. This module does not import torch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestration.report.metric_text import format_residual, get_mean
from orchestration.report.quantities import format_duration
from orchestration.report.row_text import Tone, format_label, format_ties, to_sentence
from orchestration.results.formatting import format_excluded_requests_note
from orchestration.results.schema.results import Recommendation, ResultRow, ScenarioSummary
from orchestration.results.table_id import TableId, get_step
from orchestration.results.verdict_order import get_worst_step_row
from unlearn_core.pipeline.verdict_names import UNDECIDED_VERDICTS, VERDICT_DESCRIPTIONS, VERDICTS_BEST_FIRST

_MAX_NAMES_LISTED = 6
_NOT_DELETED_WARNING = "Do not report the data as deleted."


@dataclass(frozen=True)
class TableAnswer:
    """One table's answer. Each part is whole sentences of plain text, and is empty if it does not apply."""

    word: str
    """The answer in a word or two, for an index or the name of a run."""
    tone: Tone
    headline: str
    """Whether the data is gone."""
    request: str
    """What was to be forgotten, and from which data."""
    evidence: str
    cost: str
    others: str
    """The verdicts of the other methods."""
    limits: str
    """What the answer does not cover."""
    next_step: str
    export: str
    """The command that exports the model which the answer is about."""
    export_note: str
    """Which of the row's runs that command exports."""

    def get_sections(self) -> list[tuple[str, str]]:
        """Returns the heading and text of each non-empty section between `headline` and `export`."""
        sections = (
            ("To forget", self.request),
            ("Evidence", self.evidence),
            ("Cost", self.cost),
            ("Others", self.others),
            ("Limits", self.limits),
            ("Next", self.next_step),
        )
        return [(heading, text) for heading, text in sections if text]

    def __str__(self) -> str:
        lines = [
            f"Is it gone? {self.headline}",
            *(f"{heading}: {text}" for heading, text in self.get_sections()),
        ]
        return "\n".join(line for line in (*lines, self.export, self.export_note) if line)


def build_answer(recommendation: Recommendation, rows: Sequence[ResultRow]) -> TableAnswer:
    """Returns the answer for the table of `recommendation`.

    `rows` must include all ranked rows of that table. Rows of other tables are ignored.
    """
    table_id = TableId.from_keys(recommendation)
    rows = [row for row in rows if TableId.from_keys(row) == table_id]
    if "doubt" in recommendation["subject"]:
        recommendation = {**recommendation, "passes": False}
    best_rows = [row for row in rows if row["best"]]
    unfinished_labels = {format_label(row) for row in rows if row["status"] in ("pending", "failed")}
    word, tone, headline = _build_headline(recommendation, rows, bool(unfinished_labels))
    return TableAnswer(
        word=word,
        tone=tone,
        headline=headline,
        request=f"From the data set {recommendation['subject']['data']}: "
        f"{format_forget_set(recommendation['subject'])}.",
        evidence=_format_evidence(recommendation, best_rows, rows),
        cost=_format_cost(best_rows[-1], rows) if best_rows else "",
        others=_format_other_methods(recommendation, rows),
        limits=_format_limits(recommendation, len(unfinished_labels)),
        next_step=_format_next_step(recommendation, rows, bool(unfinished_labels)),
        export=recommendation.get("export", ""),
        export_note=_format_export_note(recommendation) if best_rows else "",
    )


def format_forget_set(scenario: ScenarioSummary, step: int | None = None) -> str:
    """Describes the forget set of `scenario`, as in "class 3" or "the samples listed in ids.csv".

    With a 1-based `step` of a sequence, it describes only that step's request.
    """
    steps, requests = scenario["steps"], scenario["requests"]
    if steps and step:
        return _format_request(scenario, steps[step - 1])
    if len(steps) > _MAX_NAMES_LISTED:
        return f"{_format_request(scenario, steps[0])}, and then {len(steps) - 1} more requests in turn"
    if len(steps) > 1:
        return ", then ".join(_format_request(scenario, name) for name in steps)
    if len(requests) > 1:
        return f"each of the classes {_join_names(requests)}, in separate experiments"
    return _format_request(scenario, requests[0])


def _format_request(scenario: ScenarioSummary, name: str) -> str:
    if scenario["kind"] == "samples":
        text = name if name.endswith((" samples", " rows")) else f"the samples listed in {name}"
        return f"the harmful effect of {text}" if scenario["harmful"] else text
    noun = "class" if scenario["kind"] == "classes" else "sub-class"
    names = name.split(", ")
    return f"{noun} {name}" if len(names) == 1 else f"{noun}es {_join_names(names)}"


def _join_names(names: Sequence[str]) -> str:
    if len(names) > _MAX_NAMES_LISTED:
        names = [*names[: _MAX_NAMES_LISTED - 1], f"{len(names) - _MAX_NAMES_LISTED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _build_headline(
    recommendation: Recommendation, rows: Sequence[ResultRow], is_unfinished: bool
) -> tuple[str, Tone, str]:
    if "diagnosis" in recommendation:
        return "Unknown", "fair", "Unknown. The original model failed its check, so nothing can be judged."
    if recommendation["passes"] and recommendation["verdict"] == "exact":
        return "Yes", "good", f"Yes, from the new model made by the method {format_label(recommendation)}."
    if recommendation["passes"]:
        headline = (
            f"No attack found it in the new model made by {format_label(recommendation)}. That is not proof."
        )
        return "Not found", "good", headline
    if recommendation.get("verdict") in (
        *UNDECIDED_VERDICTS,
        "exact",
    ):  # only a doubt keeps `exact` from passing
        return "Not shown", "fair", "Not shown. No method is shown to have removed the data."
    if is_unfinished:
        return "Not yet", "fair", "Not yet. No method that has finished removed the data."
    if any(row["verdict"] == "damages other classes" for row in rows if row["budget"]):
        return "No", "bad", "No. No method removed the data without damaging the model."
    return "No", "bad", "No. No method removed the data."


def _format_evidence(
    recommendation: Recommendation, best_rows: Sequence[ResultRow], rows: Sequence[ResultRow]
) -> str:
    if "diagnosis" in recommendation:
        return to_sentence(recommendation["diagnosis"])
    if not best_rows:
        return "No method has given a working model that forgot, so none is recommended."
    row, scenario = get_worst_step_row(best_rows), recommendation["subject"]
    prefix = (
        f"{format_label(row)} has"
        if recommendation["passes"]
        else f"The nearest is {format_label(row)}, which has"
    )
    step_clause = ""
    if len({step_row["verdict"] for step_row in best_rows}) > 1:
        step_clause = f" at step {get_step(row)} ({format_forget_set(scenario, get_step(row))}), its worst"
    elif len(best_rows) > 1:
        step_clause = f" at each of the {len(best_rows)} steps"
    sentences = [f"{prefix} the verdict “{row['verdict']}”{step_clause}."]
    if row["verdict"] == "exact":
        if not recommendation["passes"]:
            return f"{sentences[0]} But {scenario['doubt']}."
        sentences[0] = f"{sentences[0][:-1]}, which is a guarantee."
    elif not recommendation["passes"]:
        sentences.append(VERDICT_DESCRIPTIONS[str(row["verdict"])])
    at_step = f"At step {get_step(row)}, " if len(best_rows) > 1 and row["verdict"] != "exact" else ""
    sentences.append(to_sentence(f"{at_step}{row['verdict_reason']}"))
    rows_with_residual = [step_row for step_row in best_rows if "residual" in step_row["metrics"]]
    if rows_with_residual:
        sentences.append(
            _format_residual_sentences(
                max(rows_with_residual, key=lambda step_row: get_mean(step_row, "residual") or 0), rows
            )
        )
    return " ".join(sentences)


def _format_residual_sentences(row: ResultRow, rows: Sequence[ResultRow]) -> str:
    at_step = f" at step {get_step(row)}" if "step" in row["axes"] else ""
    text = (
        f"{'As a check, attacks' if row['verdict'] == 'exact' else 'Attacks'} on it leave a residual of "
        f"{format_residual(row)}{at_step}, where 0 is nothing found and 1 is all still there."
    )
    if (residual_count := row["metrics"]["residual"]["n"]) < row["runs"]:
        text += f" Only {residual_count} of its {row['runs']} runs have a residual."
    retrained_row = _find_baseline_row(rows, "retrain", row)
    if retrained_row and retrained_row["verdict"] == "exact" and "residual" in retrained_row["metrics"]:
        text += (
            f" A model retrained in full, which never saw the data, shows {format_residual(retrained_row)}."
        )
    return text


def _find_baseline_row(rows: Sequence[ResultRow], method: str, reference_row: ResultRow) -> ResultRow | None:
    baseline_rows = (row for row in rows if get_step(row) == get_step(reference_row) and not row["budget"])
    return next((row for row in baseline_rows if row["method"] == method), None)


def _format_cost(row: ResultRow, rows: Sequence[ResultRow]) -> str:
    cost, seconds, sentences = get_mean(row, "cost"), get_mean(row, "request_s"), []
    cost_phrases = [] if seconds is None else [format_duration(seconds)]
    if cost is not None:
        cost_phrases.insert(
            0, f"{'under 0.1%' if cost < 0.0005 else f'{cost:.1%}'} of the work of retraining"
        )
    if cost_phrases:
        request_label = f"Step {get_step(row)}" if "step" in row["axes"] else "One request"
        sentences.append(f"{request_label} takes {', or '.join(cost_phrases)}, without tuning and audits.")
    original_row = _find_baseline_row(rows, "original", row)
    accuracy_before, accuracy_after = (
        original_row and get_mean(original_row, "test_retain_acc"),
        get_mean(row, "test_retain_acc"),
    )
    if isinstance(accuracy_before, float) and accuracy_after is not None:
        sentences.append(
            f"Test accuracy on the data that stays goes from {accuracy_before:.1%} to {accuracy_after:.1%}."
        )
    return " ".join(sentences)


def _format_other_methods(recommendation: Recommendation, rows: Sequence[ResultRow]) -> str:
    rows_by_label: dict[str, list[ResultRow]] = {}
    for row in rows:
        if row["budget"] and row["verdict"] and not row["best"]:
            rows_by_label.setdefault(format_label(row), []).append(row)
    sentences = []
    for verdict in VERDICTS_BEST_FIRST:
        if labels := [
            label for label, steps in rows_by_label.items() if get_worst_step_row(steps)["verdict"] == verdict
        ]:
            meaning = VERDICT_DESCRIPTIONS[verdict]
            sentences.append(f"{_join_names(labels)}: “{verdict}”. {meaning}")
    if recommendation["method"]:
        sentences.append(format_ties(recommendation))
    return " ".join(filter(None, sentences))


def _format_limits(recommendation: Recommendation, unfinished_count: int) -> str:
    scenario, sentences = recommendation["subject"], []
    if unfinished_count:
        count_phrase = (
            "1 method or baseline has"
            if unfinished_count == 1
            else f"{unfinished_count} methods or baselines have"
        )
        sentences.append(f"{count_phrase} not finished, so this answer may still change.")
    if "left_out" in recommendation:
        sentences.append(format_excluded_requests_note(recommendation, recommendation["left_out"]))
    if recommendation["passes"]:
        if recommendation["verdict"] != "exact":
            sentences.append("A stronger attack may still succeed.")
        if scenario["frozen"]:
            sentences.append("This says nothing of what the backbone knows, which was not changed.")
        elif scenario["pretrained"]:
            sentences.append("Pretrained weights may know such data from elsewhere.")
        if scenario["harmful"]:
            sentences.append("Any harmful rows that the list lacks are still trained on.")
        if len(scenario["requests"]) > 1:
            sentences.append("Each model forgot one class, and still knows the others.")
        sentences.append("The original model, the data itself and this sweep's store still hold the data.")
    return " ".join(sentences)


def _format_next_step(recommendation: Recommendation, rows: Sequence[ResultRow], is_unfinished: bool) -> str:
    if "diagnosis" in recommendation:
        return f"{_NOT_DELETED_WARNING} Mend the original, and run the sweep again."
    if recommendation["passes"]:
        text = (
            "Export the new model and use it in place of the original. Then delete those other copies. "
            "The command “unlearn store rm” clears a data set from the store."
        )
        return (
            text if recommendation["verdict"] == "exact" else f"{text} Where you need proof, retrain instead."
        )
    if "doubt" in recommendation["subject"]:
        return f"{_NOT_DELETED_WARNING} Run the sweep again, so that today's checks are made."
    if is_unfinished:
        return (
            f"{_NOT_DELETED_WARNING} Run the sweep again to finish it, after mending the cause of any "
            "failure."
        )
    retrain_verdicts = [row["verdict"] for row in rows if row["method"] == "retrain" and not row["budget"]]
    if set(retrain_verdicts) == {"exact"}:
        return (
            f"{_NOT_DELETED_WARNING} Use the retrained model, which “unlearn export” writes with --method "
            "retrain, or run the sweep again with other methods or a larger budget."
        )
    if recommendation.get("verdict") in UNDECIDED_VERDICTS or set(retrain_verdicts) & set(UNDECIDED_VERDICTS):
        return f"{_NOT_DELETED_WARNING} Remove what stops the audit from deciding, and run the sweep again."
    if recommendation["subject"]["harmful"]:
        return f"{_NOT_DELETED_WARNING} Look for harmful rows that the list lacks, or try a larger budget."
    return (
        f"{_NOT_DELETED_WARNING} Retrain without it, or run the sweep again with the method fresh or a "
        "larger budget."
    )


def _format_export_note(recommendation: Recommendation) -> str:
    scenario = recommendation["subject"]
    requests = [name for name in scenario["requests"] if name not in recommendation.get("left_out", ())]
    qualifiers, options = [], []
    if len(scenario["requests"]) > 1:
        qualifiers.append(f"for {_format_request(scenario, requests[0])}")
        options.append("--request")
    if len(scenario["steps"]) > 1:
        qualifiers.append(f"after the last step ({len(scenario['steps'])})")
        options.append("--axis step=N")
    if len(scenario["seeds"]) > 1:
        qualifiers.append(f"of the first seed ({scenario['seeds'][0]})")
        options.append("--seed")
    sentences = (
        [] if recommendation["passes"] else ["This model has not passed, so export it only to study it."]
    )
    if qualifiers:
        sentences.append(f"The command exports only the model {', '.join(qualifiers)}.")
        sentences.append(f"Add {' or '.join(options)} for another.")
    return " ".join(sentences)
