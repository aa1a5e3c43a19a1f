"""Screens an original's stored measurements, to decide whether its confusion matrix is needed.

A measurement has no confusion matrix, and pools the classes of a request. So these tests only decide whether
a fault is possible. A false positive costs one pass over cached features, and changes no row.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean

from orchestration.planning.cells import CellRun, TablePlan
from unlearn_core.data.splits import Request
from unlearn_core.metrics.base import Measurement
from unlearn_core.metrics.chance import (
    AccuracyEstimate,
    compute_near_chance_limit,
    compute_unknown_class_limit,
)

# A class whose output is permuted has an accuracy below this.
_MAX_PERMUTED_ACCURACY = 1 / 3


def find_suspect_seeds(table: TablePlan, runs: Mapping[CellRun, Sequence[Measurement]]) -> list[int]:
    """Returns the seeds whose original may be near chance, permute outputs or not know a requested class."""
    inputs, output_count = table.models.dataset, table.models.architecture.classes
    train_split = inputs.splits[0]
    class_counts = train_split.rows.y.bincount().tolist()
    subclass_counts = train_split.subclass.bincount().tolist()
    item_counts = subclass_counts if table.scenario.kind == "subclasses" else class_counts
    flagged_seeds: list[int] = []
    for (request, seed), measurements in runs.items():
        if seed in flagged_seeds:
            continue
        steps = table.scenario.requests[request]
        if (
            _may_be_near_chance(measurements[0], class_counts)
            or any(
                _may_have_unknown_class(*step, item_counts, output_count)
                for step in zip(measurements, steps, strict=True)
            )
            or (
                inputs.arrives_trained and _may_have_permuted_outputs(measurements[0], steps[0], class_counts)
            )
        ):
            flagged_seeds.append(seed)
    return flagged_seeds


def _may_be_near_chance(measurement: Measurement, class_counts: Sequence[int]) -> bool:
    train_count, metrics, classes = sum(class_counts), measurement["metrics"], measurement["val_classes"]
    if metrics["retain_acc"] <= compute_near_chance_limit(max(class_counts) / train_count):
        return True
    validation_counts = {int(label): count for label, (_, count) in classes.items()}
    chance_agreement = sum(
        count * class_counts[label] for label, count in validation_counts.items() if label < len(class_counts)
    )
    overall = AccuracyEstimate(
        metrics["val_retain_acc"],
        chance_agreement / train_count / sum(validation_counts.values()),
        sum(validation_counts.values()),
    )
    balanced = AccuracyEstimate(
        value=fmean(accuracy for accuracy, _ in classes.values()),
        chance=1 / sum(count > 0 for count in class_counts),
        rows=len(validation_counts) ** 2 / sum(1 / count for count in validation_counts.values()),
    )
    return any(
        estimate.value < estimate.reference_accuracy and not estimate.is_above_chance()
        for estimate in (overall, balanced)
    )


def _may_have_unknown_class(
    measurement: Measurement, request: Request, item_counts: Sequence[int], output_count: int
) -> bool:
    """Returns whether the forget-set errors could cover nearly all of the smallest class of `request`."""
    if request.kind == "samples":
        return False
    row_counts = [item_counts[item] for item in request.items]
    accuracy = measurement["metrics"].get("latest_forget_acc", measurement["metrics"]["forget_acc"])
    max_correct_count = int(compute_unknown_class_limit(1 / output_count) * min(row_counts) + 1e-9)
    return round((1 - accuracy) * sum(row_counts)) >= min(row_counts) - max_correct_count


def _may_have_permuted_outputs(
    measurement: Measurement, request: Request, class_counts: Sequence[int]
) -> bool:
    """Returns whether two classes fail on validation rows, with enough training errors to match."""
    metrics, forget_labels = measurement["metrics"], request.items if request.kind == "classes" else ()
    failing_class_counts = []
    for label, row_count in enumerate(class_counts):
        default_accuracy = metrics["forget_acc"] if forget_labels == (label,) else 0.0
        accuracy, _ = measurement["val_classes"].get(str(label), (default_accuracy, 0))
        if row_count and accuracy <= _MAX_PERMUTED_ACCURACY:
            failing_class_counts.append(row_count)
    forget_count = measurement["forget_rows"]
    error_count = (1 - metrics["forget_acc"]) * forget_count
    error_count += (1 - metrics["retain_acc"]) * (sum(class_counts) - forget_count)
    return len(failing_class_counts) >= 2 and error_count >= (1 - _MAX_PERMUTED_ACCURACY) * sum(
        sorted(failing_class_counts)[:2]
    )
