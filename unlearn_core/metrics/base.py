"""The interface of a metric, with its inputs and its stored results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypedDict

from torch import Tensor

from unlearn_core.data.splits import ForgetRetainSplit, RequestKind
from unlearn_core.metrics.info import MetricInfo
from unlearn_core.metrics.outputs import ModelOutputs
from unlearn_core.models.classifier import Classifier


class LatestRequestMasks(NamedTuple):
    """Masks of a sequence's newest request, among the training and the test rows of all requests so far."""

    forget: Tensor
    test_forget: Tensor


@dataclass(frozen=True)
class MetricContext:
    """One model's outputs on the data of one request."""

    model: Classifier
    kind: RequestKind
    train: ForgetRetainSplit
    test: ForgetRetainSplit
    outputs: dict[str, ModelOutputs]
    """By `forget`, `retain`, `test_forget`, `test_retain` and `val_retain`. A part with no rows is absent."""
    latest: LatestRequestMasks | None = None
    chart_data: dict[str, Any] = field(default_factory=dict)
    """A metric writes the data for the report's charts here."""

    @property
    def test_outputs(self) -> list[ModelOutputs]:
        return [self.outputs[name] for name in ("test_retain", "test_forget") if name in self.outputs]


class Measurement(TypedDict):
    """All that is stored of one model on one request."""

    metrics: dict[str, float]
    collapsed: bool
    class_acc: dict[str, float]
    """The test accuracy of each retained class, by class index."""
    confused_class: int | None
    """The retained class that this model most often predicts for unseen samples of a forgotten class."""
    idk_confusion: list[list[int]]
    idk_roc: list[list[float]]
    val_classes: dict[str, tuple[float, int]]
    """Each retained class's validation accuracy and number of rows."""
    forget_rows: int
    val_forget_rows: int
    target: float
    """The accuracy on the forget set that the score does not penalise."""


class Metric:
    """One value, or several that share a computation. A subclass defines `measure`, `compare`, or both."""

    reports: ClassVar[tuple[MetricInfo, ...]]
    """Describes each number that it can return."""
    needs_finite_outputs: ClassVar[bool] = True
    """Whether it is left out for a model that has diverged."""
    is_attack: ClassVar[bool] = False
    """Whether it is slow enough to be computed only on a scenario's first ten requests."""
    version: ClassVar[int] = 1
    """Increment it when `measure` changes, so that stored measurements are not reused."""

    def measure(self, evaluation: MetricContext) -> dict[str, float]:
        """Returns the metrics of the outputs in `evaluation`, omitting any whose data is missing."""
        return {}

    def compare(
        self, model: Measurement, original: Measurement | None, retrained: Sequence[Measurement]
    ) -> dict[str, float]:
        """Returns the metrics that compare `model` with `original` or with `retrained`."""
        return {}
