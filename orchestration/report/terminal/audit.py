"""The terminal output of `unlearn audit`, written for a reader who is not a specialist."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from orchestration.report.attack_text import ATTACK_HEADINGS, format_attack_cells
from orchestration.report.terminal.console import create_table, escape_strings, print_line
from unlearn_core.audits.findings import UNSETTLED_CODES
from unlearn_core.audits.groups import describe_groups
from unlearn_core.deletion.checking.result import AccuracyChange, DirectoryAuditResult
from unlearn_core.errors import format_names
from unlearn_core.metrics.info import MAX_RESIDUAL

_RETRAIN_ADVICE = (
    "Do not report the data as deleted. Ask for a model that was trained again without it, and audit that."
)
_ANSWER_AND_ADVICE = {
    "exact": (
        "PASS: {} is gone from this model.",
        "Use this model, and delete the old one and every copy of the data.",
    ),
    "no recovery found": (
        "PASS: no attack brought {} back. This is evidence, and not proof.",
        "Keep this report, and delete the old model. Where you need proof, retrain without the data.",
    ),
    "inconclusive": (
        "NOT SHOWN: the audit did not find {}, and cannot rule it out.",
        "This is a limit of the test, and no evidence against the model. The verdict says what settles it.",
    ),
    "not audited": (
        "NOT SHOWN: the audit cannot vouch that {} is gone.",
        "Do not report the data as deleted. Remove the cause above, and audit again.",
    ),
    "partly forgot": ("FAIL: the model's answers still show traces of {}.", _RETRAIN_ADVICE),
    "recoverable": ("FAIL: {} is hidden, but still in the model.", _RETRAIN_ADVICE),
    "did not forget": ("FAIL: the model still recognises {}.", _RETRAIN_ADVICE),
    "damages other classes": (
        "FAIL: the model became worse on data that it should keep, whatever became of {}.",
        "Do not use this model. Ask for a gentler method or a retraining, and audit that.",
    ),
    "collapsed": (
        "FAIL: the model no longer works, whatever became of {}.",
        "Check the order of its classes and its preprocessing. If those are right, do not use it.",
    ),
}
_CONTROL_ADVICE = " Give --trained-epochs, a higher --control-epochs, or --retrained."
_ADVICE_BY_CODE = {
    **dict.fromkeys(UNSETTLED_CODES, _CONTROL_ADVICE),
    "no_controls": " Give --controls always.",
}


def show_audit(console: Console, audit_result: DirectoryAuditResult) -> None:
    """Prints the verdict of `audit_result` and the next step, followed by the evidence and its limits."""
    classes, groups, audit_result = (
        audit_result["classes"],
        audit_result["groups"],
        escape_strings(audit_result),
    )
    accuracy = audit_result["accuracy"]
    forget_set_label = (
        f"the class {classes[0]!r}" if len(classes) == 1 else f"the data of {format_names(classes)}"
    )
    if not classes:
        forget_set_label = f"the listed data ({accuracy['forget']['rows']:,} samples)"
    answer, advice = _ANSWER_AND_ADVICE[audit_result["verdict"]]
    console.print(Text(answer.format(forget_set_label), "bold"), soft_wrap=True)
    print_line(console, f"Verdict: {audit_result['verdict']} ({audit_result['verdict_reason']}).")
    if audit_result["residual"] is not None:
        print_line(
            console,
            f"Residual: {audit_result['residual']:.2f} ± {audit_result['residual_error']:.2f}, where 1 is "
            f"all still there and 0 is nothing found. Attacks may leave at most {MAX_RESIDUAL:g}.",
        )
    if audit_result["verdict"] != "exact":
        for line in describe_groups(groups):
            print_line(console, line)
    print_line(console, f"What to do: {advice}{_ADVICE_BY_CODE.get(audit_result['verdict_code'], '')}\n")
    if audit_result["attacks"]:
        console.print(_build_attack_table(audit_result))
        print_line(
            console,
            "A model that forgot scores like those that never saw the data. An attack has no power if it "
            "cannot tell them from the original.\n",
        )
    changes = [
        _format_accuracy_change("the data to forget", accuracy["forget"]),
        _format_accuracy_change("unseen data that stays", accuracy["retained"]),
    ]
    if worst_class := accuracy["worst_class"]:
        changes.append(
            _format_accuracy_change(f"{worst_class['name']!r}, the class that fell most", worst_class)
        )
    for title, lines in (
        ("Accuracy", changes),
        ("Notes", audit_result["notes"]),
        ("Not tested", audit_result["not_tested"]),
    ):
        if lines:
            console.print(Text(title, "bold"))
            print_line(console, "\n".join(f"  {line}" for line in lines))


def _build_attack_table(audit_result: DirectoryAuditResult) -> Table:
    table = create_table("How well each attack does")
    for index, heading in enumerate(ATTACK_HEADINGS):
        table.add_column(heading, justify="left" if index < 2 else "right")
    for name, scores in audit_result["attacks"].items():
        table.add_row(*map(Text, format_attack_cells(name, scores)))
    return table


def _format_accuracy_change(data_label: str, change: AccuracyChange) -> str:
    return (
        f"On {data_label}: {change['before']:.1%} before, {change['after']:.1%} after ({change['rows']:,} "
        "rows)"
    )
