"""The audit interfaces: `ModelAudit` attacks each model, and `ShadowAudit` needs shadow models."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from pydantic import Field

from unlearn_core.audits.findings import Attack, Finding
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.metrics.info import MetricInfo
from unlearn_core.models.classifier import Classifier
from unlearn_core.options import Options

Observation = dict[str, Any]
"""The JSON values that an audit stores for one model."""


@dataclass(frozen=True)
class AuditInputs:
    """One request and its data, which are the same for the original, the controls and unlearned models."""

    request: Request
    train: Split
    validation: Split
    original: Classifier
    learns_features: bool
    """Whether anything before the head was trained on this data."""
    harm: DatasetView | None = None
    """For harmful rows, unseen data that shows their effect, such as images with a trigger."""
    tuning_rows: DatasetView | None = None
    """The forget rows that `train` lacks because a search attacked them. Only per-group tests read them."""


@dataclass(frozen=True)
class AuditConditions:
    """The properties of a table that affect the interpretation of an audit's results."""

    frozen_backbone: bool
    arrives_trained: bool
    has_retrained_models: bool


class Audit(Options):
    """An attempt to find forgotten data in a model. Its fields are its options in the sweep file.

    An audit never receives test data, so its results may decide a verdict.
    """

    reports: ClassVar[tuple[MetricInfo, ...]]
    """Describes each number that it can return."""
    version: ClassVar[int] = 1
    """Increment it when the audit changes, so that its stored results are not reused."""

    def to_key_options(self) -> Self:
        """Returns a copy for use in keys, with the options that affect no stored result set to constants."""
        return self

    def get_notes(self, conditions: AuditConditions) -> list[str]:
        """Returns the caveats that apply to this audit's results under `conditions`."""
        return []


class ModelAudit(Audit):
    """Attacks the original, the retrained model and each method's, on a scenario's first ten requests."""

    @abstractmethod
    def measure(
        self, model: Classifier, request: Request, train: Split, validation: Split
    ) -> dict[str, float]:
        """Attacks one model, and returns finite numbers by the names in `reports`.

        Args:
            model: The network, without its backbone if that is frozen. Clone it before any change.
            request: All that the model has been asked to forget.
            train: The original's training rows. `train.divide(request)` gives the forget and the retain set.
            validation: The rows that were held out, which divide in the same way.
        """

    def observe(self, model: Classifier, case: AuditInputs, verdict_only: bool) -> Observation:
        """Returns all that is stored of one model: its numbers under `metrics`, and whatever `find` needs.

        Args:
            model: As for `measure`.
            case: The request, with its data and its original.
            verdict_only: Whether to skip what only `metrics` would show, as for a negative control.
        """
        return {
            "metrics": {} if verdict_only else self.measure(model, case.request, case.train, case.validation)
        }

    def find(
        self,
        own: Observation,
        original: Observation,
        controls: Sequence[Observation],
        others: Sequence[Attack],
    ) -> Finding | None:
        """Returns whether the data is still in a model, or None to take no part in the verdict.

        Args:
            own: The result of `observe` for the model.
            original: The same for its original.
            controls: The same for each model that never saw the forget set.
            others: The attacks of any shadow audits on this request, to be weighed with its own.
        """
        return None

    def estimate_forward_passes(self, training_row_count: int) -> int:
        """Estimates its cost for `plan`, in single-row forward passes. Training on a row counts as three."""
        return training_row_count


class ShadowAudit(Audit):
    """Applies a method to shadow models, which have the original's recipe and a subset of its data."""

    shadows: int = Field(64, ge=1)
    """The number of shadow models. All cells of a model share them."""
    requests: int = Field(1, ge=1, le=10)
    """How many of a scenario's requests are attacked."""
    fast_epochs: int | None = Field(None, ge=1)
    """Trains the shadows for this many epochs of the fast recipe, in place of the original's recipe."""

    def to_key_options(self) -> Self:
        return self.model_copy(update={"shadows": 0, "requests": 0, "fast_epochs": None})

    @abstractmethod
    def left_out(self, train: Split, shadow: int) -> Request:
        """Returns the rows of `train` that are excluded from the shadow model with index `shadow`."""

    @abstractmethod
    def observe(self, model: Classifier, request: Request, train: Split, seen: Split) -> Observation:
        """Records what the attack needs of one shadow model, after it has been through the method.

        Args:
            model: The shadow model.
            request: All that it has been asked to forget.
            train: The original's training rows.
            seen: Those of them that this shadow was trained on.
        """

    @abstractmethod
    def conclude(self, observations: Sequence[Observation]) -> dict[str, float]:
        """Reduces all shadows' `observations`, in order, to finite numbers by the names in `reports`."""

    def build_attacks(
        self, model_metrics: Mapping[str, float], original_metrics: Mapping[str, float]
    ) -> list[Attack]:
        """Builds the verdict's attacks from the results of `conclude` for a method and for the original."""
        return []
