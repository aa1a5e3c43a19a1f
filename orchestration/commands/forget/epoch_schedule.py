"""Chooses the length of a request's next retraining, from the accuracy gap that earlier ones left."""

import math
from collections.abc import Sequence
from typing import NamedTuple

_FIRST_EPOCHS, _MAX_EPOCHS = 2, 32
_TRAINED_EPOCH_FRACTION = 0.2
"""The fast recipe matches a training with SGD in about this fraction of its epochs."""
_MIN_GAIN = 0.005
"""A smaller gap in accuracy is accepted, and a smaller gain ends the search."""
_DEFAULT_EXPONENT, _MIN_EXPONENT, _MAX_EXPONENT = 0.2, 0.1, 1.0
"""On CIFAR-10, the exponent was about 0.15 for a small network and 0.2 for ResNet-18 past six epochs."""
_MIN_GROWTH, _MAX_GROWTH = 1.5, 6


class ErrorRate(NamedTuple):
    """A model's error rate on the retained validation rows, beside the input model's."""

    value: float
    reference: float
    standard_error: float

    @property
    def excess(self) -> float:
        """By how much `value` exceeds `reference`, beyond what is accepted. It may be negative."""
        return self.value - self.reference - max(_MIN_GAIN, 2 * self.standard_error)


class TrainingOutcome(NamedTuple):
    epochs: float
    error: ErrorRate
    is_passing: bool


def select_next_epochs(outcomes: Sequence[TrainingOutcome], trained_epochs: int | None) -> int | None:
    """Returns the epoch count of the next retraining, or None if no longer one can change the result.

    The error rate is taken to fall as a power of the epochs, and is extrapolated to the input model's.

    Args:
        outcomes: The retrainings so far, from the shortest.
        trained_epochs: The length of the input model's own training, if it is known.
    """
    if not outcomes:
        return max(_FIRST_EPOCHS, round(_TRAINED_EPOCH_FRACTION * (trained_epochs or 0)))
    epochs, error, is_passing = outcomes[-1]
    max_epochs, exponent = max(_MAX_EPOCHS, trained_epochs or 0), _DEFAULT_EXPONENT
    if (is_passing and error.excess <= 0) or _MIN_GROWTH * epochs > max_epochs:
        return None
    if len(outcomes) > 1:
        previous = outcomes[-2]
        if is_passing and previous.error.value - error.value < _MIN_GAIN:
            return None
        error_ratio = max(previous.error.value, _MIN_GAIN) / max(error.value, _MIN_GAIN)
        exponent = math.log(error_ratio) / math.log(epochs / previous.epochs)
        exponent = min(max(exponent, _MIN_EXPONENT), _MAX_EXPONENT)
    growth = (error.value / max(error.reference, _MIN_GAIN)) ** (1 / exponent)
    # A class can fail its limit with no gap overall, which then predicts nothing.
    growth = min(max(growth, _MIN_GROWTH if is_passing else 2), _MAX_GROWTH)
    next_epochs = math.ceil(epochs * growth)
    return max_epochs if _MIN_GROWTH * next_epochs > max_epochs else next_epochs
