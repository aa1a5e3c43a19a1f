"""Checks for an imported model whose task is unknown, and which may be multi-label."""

from collections.abc import Collection, Sequence

from torch import Tensor

from unlearn_core.errors import InputError
from unlearn_core.model_directory.receipt import Receipt
from unlearn_core.models.outputs import find_most_changed_output, find_multi_label_evidence

_TASK_HINT = "Import it again with --task multi-label, or with --task single-label if it picks one class"
_MAX_POSITIVE_FRACTION, _MAX_OTHER_POSITIVES = 0.2, 3
"""A softmax's dropped output is often above zero only where many of its other scores are."""


def validate_single_label(scores: Tensor, labels: Tensor) -> None:
    """Raises `InputError` if `scores` [n, C], on rows with `labels`, indicate a multi-label model."""
    if evidence := find_multi_label_evidence(scores, labels):
        raise InputError(
            f"the model seems to be multi-label: {evidence}. This request would then damage its other "
            f"outputs. {_TASK_HINT}",
            code="seems_multi_label",
        )


def record_changed_outputs(
    receipt: Receipt, classes: Sequence[str], before: Tensor, after: Tensor, deleted_classes: Collection[int]
) -> None:
    """Records in `receipt` how the retained outputs changed, in case each is thresholded separately.

    Args:
        receipt: The request's receipt.
        classes: The name of each output.
        before: [n, C] the input model's scores on some rows.
        after: [n, C] the new model's scores.
        deleted_classes: The outputs that were meant to change.
    """
    output, changed_fraction = find_most_changed_output(before, after, deleted_classes)
    if changed_fraction:
        receipt.does_not_guarantee.append(
            f"The model is taken to pick one class. If it is multi-label, {changed_fraction:.1%} of the "
            f"answers of {classes[output]!r} on {len(before):,} rows have changed: import it with --task "
            "multi-label."
        )


def validate_output_negative(receipt: Receipt, class_name: str, label: int, scores: Tensor) -> None:
    """Raises `InputError` if a dropped output is often still positive, as one with no bias can be.

    Args:
        receipt: Receives a caveat if only a few rows are positive.
        class_name: The output's class.
        label: Its index.
        scores: [n, C] the scores of that class's rows, from the weights as they will be written.
    """
    positive_fraction = float((scores[:, label] > 0).double().mean())
    details = f"a sigmoid would still say yes to {class_name!r} on {positive_fraction:.1%} of its rows"
    if (
        positive_fraction > _MAX_POSITIVE_FRACTION
        and (scores > 0).sum() / len(scores) - positive_fraction <= _MAX_OTHER_POSITIVES
    ):
        raise InputError(
            f"the last layer has no bias, so its output can be made never the best, but {details}. "
            f"{_TASK_HINT}",
            code="unmaskable_output",
        )
    if positive_fraction:
        receipt.does_not_guarantee.append(f"The model is taken to pick one class. If it does not, {details}.")
