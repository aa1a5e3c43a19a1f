"""Interprets a table's labels: markers of unlabelled rows, such as −1, and a model's class names."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from unlearn_core.data.class_names import build_class_index
from unlearn_core.errors import InputError


def _is_negative(label: str) -> bool:
    return bool(re.fullmatch(r"-\d+", label))


def has_hidden_labels(labels: np.ndarray) -> bool:
    """Whether a test split withholds its `labels`: each is missing, or all are one negative number."""
    distinct = set(labels.tolist()) - {None}
    return not distinct or (len(distinct) == 1 and _is_negative(distinct.pop()))


def describe_hidden_labels(source: str, has_validation: bool) -> str:
    """Returns the warning for the data `source`, whose test split is dropped."""
    outcome = "its validation split is the test part" if has_validation else "it has no test part of its own"
    return f"The test labels of {source} are hidden, so {outcome}."


def find_unlabelled_marker(labels: Collection[str], training_labels: Collection[str]) -> str | None:
    """Returns the label that marks unlabelled rows, if there is one.

    That is the only negative number among labels that count upwards. −1 and 1, with or without 0, are
    classes, as are several negative numbers. A negative number that no training row has is never a class.
    """
    negative_labels = [label for label in labels if _is_negative(label)]
    if len(negative_labels) != 1:
        return None
    other_labels = set(labels) - set(negative_labels)
    are_class_indices = all(label.isdecimal() for label in other_labels) and not other_labels <= {"0", "1"}
    is_test_only = bool(training_labels) and negative_labels[0] not in training_labels
    return negative_labels[0] if are_class_indices or is_test_only else None


_IMAGENET_CLASS_COUNT, _MIN_AGREEMENT_FRACTION = 1000, 0.9


def resolve_label_names(
    labels: Sequence[str], are_numbers: bool, are_named: bool, classes: Sequence[str], warnings: list[str]
) -> list[str]:
    """Returns a name for each of `labels`, which is the model's class name wherever that is unambiguous.

    Args:
        labels: The labels in order, or the names that the data lists for them.
        are_numbers: Whether the data holds numbers.
        are_named: Whether `labels` are the data's names for the numbers from 0.
        classes: The model's classes, if there is a model.
        warnings: Receives a message if numbers are read as the model's outputs.
    """
    if are_named:
        class_indices = _find_class_indices(labels, classes)
        if None not in class_indices and len(set(class_indices)) == len(class_indices):
            return [classes[class_index or 0] for class_index in class_indices]
        if _is_imagenet_variant(class_indices, classes):
            return list(classes)
        first_index_by_name = {name: index for index, name in reversed(list(enumerate(labels)))}
        return [
            name if first_index_by_name[name] == index else f"{name} ({index})"
            for index, name in enumerate(labels)
        ]
    could_be_indices = are_numbers and all(0 <= int(label) < len(classes) for label in labels)
    if labels and could_be_indices and not any(name.isdecimal() for name in classes):
        names = [classes[int(label)] for label in labels]
        warnings.append(
            f"The labels are numbers, and were read as the model's outputs: {labels[0]} is {names[0]!r}."
        )
        return names
    return list(labels)


def _is_imagenet_variant(class_indices: Sequence[int | None], classes: Sequence[str]) -> bool:
    """Whether `class_indices` are ImageNet's `classes` in order, apart from a few spelling variants.

    A label may match another class only if that class has its own label too, as with the two cranes.
    """
    if not len(class_indices) == len(classes) == _IMAGENET_CLASS_COUNT:
        return False
    agreement_count = sum(class_index == label_index for label_index, class_index in enumerate(class_indices))
    is_in_order = all(
        class_index is None or class_indices[class_index] == class_index for class_index in class_indices
    )
    return is_in_order and agreement_count >= _MIN_AGREEMENT_FRACTION * len(class_indices)


def _find_class_indices(labels: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """Finds each of `labels` in `classes`. Stops early once too many are unknown for the lists to agree."""
    class_indices: list[int | None] = [None] * len(labels)
    class_index, miss_count = build_class_index(classes), 0
    for label_index, label in enumerate(labels if classes else ()):
        with suppress(InputError):
            class_indices[label_index] = class_index.find_index(label, by_position=False)
        if (miss_count := miss_count + (class_indices[label_index] is None)) > (
            1 - _MIN_AGREEMENT_FRACTION
        ) * len(labels):
            break
    return class_indices
