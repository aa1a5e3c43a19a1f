"""The result of an audit of two model directories."""

from collections.abc import Sequence
from typing import TypedDict

from unlearn_core.pipeline.auditing import AuditOutcome, AuditResult


class AccuracyChange(TypedDict):
    """An accuracy of the original and of the audited model, on the same rows."""

    before: float
    after: float
    rows: int


class ClassAccuracyChange(AccuracyChange):
    name: str


class AuditAccuracies(TypedDict):
    forget: AccuracyChange
    retained: AccuracyChange
    """On the unseen rows of the retained classes."""
    worst_class: ClassAccuracyChange | None
    """The retained class with the largest accuracy drop, if any has one."""


class DirectoryAuditResult(AuditResult):
    classes: list[str]
    """The classes to forget. There are none in a request for samples."""
    accuracy: AuditAccuracies
    notes: list[str]
    not_tested: list[str]


def summarize_accuracies(outcome: AuditOutcome, class_names: Sequence[str]) -> AuditAccuracies:
    """Returns the accuracies in `outcome`, for a model with `class_names`."""
    measurement, original = outcome.evidence.measurement, outcome.evidence.original
    class_changes = [
        ClassAccuracyChange(
            name=class_names[int(label)],
            before=accuracy_before,
            after=measurement["val_classes"][label][0],
            rows=row_count,
        )
        for label, (accuracy_before, row_count) in original["val_classes"].items()
    ]
    worst = max(class_changes, key=lambda class_change: class_change["before"] - class_change["after"])

    def build_change(metric: str, row_count: int) -> AccuracyChange:
        return AccuracyChange(
            before=original["metrics"][metric], after=measurement["metrics"][metric], rows=row_count
        )

    return AuditAccuracies(
        forget=build_change("forget_acc", measurement["forget_rows"]),
        retained=build_change("val_retain_acc", sum(class_change["rows"] for class_change in class_changes)),
        worst_class=worst if worst["after"] < worst["before"] else None,
    )
