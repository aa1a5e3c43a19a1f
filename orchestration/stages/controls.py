"""The stages that train control models, and that find memorised rows."""

from dataclasses import dataclass
from typing import Annotated

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.keys import StoredName
from orchestration.stages.references import ModelRef, TrainingData
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey
from unlearn_core.audits.controls import train_control
from unlearn_core.data.splits import Request
from unlearn_core.hardware import get_synchronized_time
from unlearn_core.models.architecture import Architecture
from unlearn_core.pipeline.memorisation import select_most_memorised
from unlearn_core.training.fast_recipe import FastRecipe
from unlearn_core.training.initialization import get_initialization_kind


@dataclass(frozen=True)
class ControlTrainingStage(Stage):
    """Trains a short negative control on the retain set, from weights that never saw `excluded_request`."""

    kind = "control"
    version = 3

    architecture: Annotated[Architecture, StoredName("architecture")]
    pretrained: Annotated[RecordKey | None, StoredName("pretrained")]
    """Public weights for the backbone to start from."""
    data: Annotated[TrainingData, StoredName("data")]
    excluded_request: Annotated[Request, StoredName("without")]
    recipe: Annotated[FastRecipe, StoredName("recipe")]
    seed: Annotated[int, StoredName("seed")]

    def run(self, workspace: Workspace) -> StageOutput:
        start_time, (model, _) = (
            get_synchronized_time(),
            workspace.build_untrained_model(self.architecture, self.pretrained, self.seed),
        )
        retain = workspace.get_splits(self.data)[0].divide(self.excluded_request).retain
        initialization = get_initialization_kind(model, self.pretrained is not None)
        train_control(model.to(workspace.device), initialization, retain, self.recipe, self.seed)
        return StageOutput({"train_s": get_synchronized_time() - start_time}, model.state_dict())


@dataclass(frozen=True)
class MemorizedSamplesStage(Stage):
    """Lists the `count` training rows that `original` has memorised most."""

    kind = "memorised"
    version = 1

    original: Annotated[ModelRef, StoredName("original")]
    fold_models: Annotated[tuple[ModelRef, ...], StoredName("without_fold")]
    count: Annotated[int, StoredName("count")]

    def run(self, workspace: Workspace) -> StageOutput:
        original, *fold_models = (
            workspace.get_model(model_ref.architecture, model_ref.weights)
            for model_ref in (self.original, *self.fold_models)
        )
        train, _ = workspace.get_splits(self.original.data)
        return StageOutput({"rows": select_most_memorised(original, fold_models, train, self.count)})
