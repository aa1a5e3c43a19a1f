"""Checks of an original model: its confusion matrices, its preprocessing and its public weights."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated

import numpy as np

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.keys import StoredName, exclude_from_key
from orchestration.stages.references import ModelRef
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey
from unlearn_core.data.catalog import Shard
from unlearn_core.metrics.confusion import count_predictions
from unlearn_core.metrics.preprocessing_mismatch import find_preprocessing_mismatch
from unlearn_core.models.architecture import Architecture
from unlearn_core.pipeline.public_start import measure_features, measure_last_layer


@dataclass(frozen=True)
class ConfusionMatrixStage(Stage):
    """Computes the training and validation confusion matrices of an original that may be broken.

    It has no access to the test split.
    """

    kind = "answers"
    version = 1

    model_ref: Annotated[ModelRef, StoredName("subject")]

    def run(self, workspace: Workspace) -> StageOutput:
        model = workspace.get_model(self.model_ref.architecture, self.model_ref.weights)
        train, validation = workspace.get_splits(self.model_ref.data)
        return StageOutput(
            {"train": count_predictions(model, train), "validation": count_predictions(model, validation)}
        )


@dataclass(frozen=True)
class PreprocessingCheckStage(Stage):
    """Stores the `PreprocessingMismatch` of a trained model on a sample of the training part, or None."""

    kind = "preprocessing"
    version = 2

    architecture: Annotated[Architecture, StoredName("architecture")]
    weights: Annotated[RecordKey, StoredName("weights")]
    split: Annotated[RecordKey, StoredName("split")]
    """The training split. With `deleted_classes` it determines the sample, and replaces it in the key."""
    deleted_classes: Annotated[tuple[int, ...], StoredName("deleted_classes")]
    shards: Sequence[Shard] = exclude_from_key()
    labels: np.ndarray = exclude_from_key()

    def run(self, workspace: Workspace) -> StageOutput:
        pixels = self.architecture.backbone.pixels if self.architecture.backbone else None
        assert pixels
        model = workspace.get_model(self.architecture, self.weights)
        mismatch = find_preprocessing_mismatch(model, pixels, self.shards, self.labels)
        return StageOutput({"mismatch": mismatch and asdict(mismatch)})


@dataclass(frozen=True)
class PublicWeightsCheck:
    """Measures weights that the user states are public. It runs in the original's measurement job."""

    start: Annotated[ModelRef, StoredName("start")]
    """The stated public weights, with the original's data."""
    original: Annotated[ModelRef | None, StoredName("original")]
    """The model that is stated to be initialized from them, if their weights are to be compared."""
    version: Annotated[int, StoredName("version")] = 1

    def build(self, workspace: Workspace) -> dict[str, float]:
        """Returns the metrics that `find_contradictions` reads."""
        initial_model = workspace.get_model(self.start.architecture, self.start.weights)
        train, validation = workspace.get_splits(self.start.data)
        if self.start.data.validation_from is None:  # the weights may have seen the validation rows too
            return measure_last_layer(initial_model, train.rows)
        original = (
            workspace.get_model(self.original.architecture, self.original.weights) if self.original else None
        )
        return measure_features(initial_model, train.rows, validation.rows, original)
