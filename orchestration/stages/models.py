"""The stages that produce initial weights, original and retrained models, and post-hoc projections."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from torch import Tensor

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.keys import StoredName, exclude_from_key, include_in_key_if_set
from orchestration.stages.references import ModelRef, TrainingData
from orchestration.stages.training_function import TrainingFunctionCode
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request
from unlearn_core.hardware import get_synchronized_time
from unlearn_core.models.architecture import Architecture
from unlearn_core.training import fast_recipe, ridge
from unlearn_core.training.recipes import Recipe, fit_projection, train_model
from unlearn_core.training.user_function import ContradictionError, RowNames, train_with_function


def _load_training_rows(
    workspace: Workspace, data: TrainingData, excluded_request: Request | None
) -> DatasetView:
    split, _ = workspace.get_splits(data)
    return split.divide(excluded_request).retain if excluded_request else split.rows


@dataclass(frozen=True)
class InitialWeightsStage(Stage):
    """Stores the starting weights for all workers: published ones, a checkpoint's, or random frozen ones."""

    kind = "start"
    version = 1

    architecture: Annotated[Architecture, StoredName("architecture")]
    checkpoint: dict[str, Tensor] | None = exclude_from_key()

    def run(self, workspace: Workspace) -> StageOutput:
        return StageOutput({}, self.architecture.build_initial_model(self.checkpoint).state_dict())


@dataclass(frozen=True)
class ModelDirectoryWeightsStage(Stage):
    """Stores the weights of a model directory for all workers."""

    kind = "start"
    version = 1

    architecture: Annotated[Architecture, StoredName("architecture")]
    weights_digest: Annotated[str, StoredName("folder")]
    """The digest of the model directory's weights."""
    weights: dict[str, Tensor] = exclude_from_key()

    def run(self, workspace: Workspace) -> StageOutput:
        return StageOutput({}, self.weights)


@dataclass(frozen=True)
class RetrainedControlStage(Stage):
    """Stores a model that a single request has retrained. In its temporary store, `index` is unique."""

    kind = "control"
    version = 1

    index: Annotated[int, StoredName("index")]
    weights: dict[str, Tensor] = exclude_from_key()

    def run(self, workspace: Workspace) -> StageOutput:
        return StageOutput({"train_s": 0.0}, self.weights)


@dataclass(frozen=True)
class TrainingStage(Stage):
    """Trains an original model, or a retrained one on the rows that `excluded_request` does not name."""

    kind = "model"
    version = 2

    architecture: Annotated[Architecture, StoredName("architecture")]
    pretrained: Annotated[RecordKey | None, StoredName("pretrained")]
    data: Annotated[TrainingData, StoredName("data")]
    excluded_request: Annotated[Request | None, StoredName("without")]
    recipe: Annotated[Recipe, StoredName("recipe")]
    seed: Annotated[int, StoredName("seed")]
    workers: Annotated[int, StoredName("workers")]
    function: Annotated[TrainingFunctionCode | None, StoredName("function")] = include_in_key_if_set()
    """The code of `recipe.use`."""
    row_names: RowNames | None = field(default=None, kw_only=True, compare=False, repr=False)
    """For `function`, the names of the rows of the training split."""

    @cached_property
    def inputs(self) -> dict[str, Any]:
        version = ridge.VERSION if self.architecture.head == "ridge" else self.version
        if self.architecture.head != "ridge" and self.recipe.optimizer == "muon":
            version += 100 * fast_recipe.VERSION
        return {**super().inputs, "version": version}

    def run(self, workspace: Workspace) -> StageOutput:
        rows = _load_training_rows(workspace, self.data, self.excluded_request)
        if self.recipe.use:
            return self._run_function(workspace, rows)
        model = workspace.build_initial_model(self.architecture, self.pretrained, self.seed)
        train_model(
            model.to(workspace.device),
            rows,
            self.recipe,
            self.seed,
            workspace.checkpointer,
            bool(self.pretrained),
        )
        if not model.is_finite():
            raise FloatingPointError(f"training diverged; lower the recipe's lr from {self.recipe.lr:g}")
        return StageOutput({"train_s": workspace.checkpointer.seconds}, model.state_dict())

    def _run_function(self, workspace: Workspace, rows: DatasetView) -> StageOutput:
        """Trains with the user's function. A baseline that saw other rows would falsify every verdict."""
        assert self.function and self.row_names
        with self.function.load_function() as function:
            model = workspace.build_initial_model(self.architecture, self.pretrained, self.seed)
            start_time, withheld = get_synchronized_time(), [workspace.get_splits(self.data)[0].rows]
            try:
                train_with_function(
                    function, model.to(workspace.device), rows, self.row_names, self.seed, withheld
                )
            except ContradictionError as error:
                raise error.to_input_error(function.reference) from error
        return StageOutput({"train_s": get_synchronized_time() - start_time}, model.state_dict())


@dataclass(frozen=True)
class FitProjectionStage(Stage):
    """Fits a projection to a model that is already trained, on a `share` of its training rows."""

    kind = "projection"
    version = 2

    model_ref: Annotated[ModelRef, StoredName("subject")]
    excluded_request: Annotated[Request | None, StoredName("without")]
    share: Annotated[float, StoredName("share")]
    seed: Annotated[int, StoredName("seed")]

    def run(self, workspace: Workspace) -> StageOutput:
        weights_key = self.model_ref.weights
        model = workspace.get_model(self.model_ref.architecture, weights_key).clone()
        rows = _load_training_rows(workspace, self.model_ref.data, self.excluded_request)
        start_time = get_synchronized_time()
        fit_projection(model, rows, self.share, self.seed)
        return StageOutput(
            {**workspace.store.require(weights_key), "setup_s": get_synchronized_time() - start_time},
            model.state_dict(),
        )
