"""The stage that applies a method to a shadow model for a shadow audit."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.keys import StoredName
from orchestration.stages.references import AuditRef, MethodSetting, ModelRef
from orchestration.stages.workspace import Workspace
from unlearn_core.audits import ShadowAudit
from unlearn_core.data.splits import Request
from unlearn_core.pipeline.apply import apply_sequence


@dataclass(frozen=True)
class ShadowRunStage(Stage):
    """Unlearns one shadow model's subset of a request, and records the audit's observation of the result."""

    kind = "shadow"
    version = 1

    model_ref: Annotated[ModelRef, StoredName("subject")]
    excluded_request: Annotated[Request, StoredName("unseen")]
    """The training rows that this shadow never saw."""
    steps: Annotated[tuple[Request, ...], StoredName("steps")]
    seed: Annotated[int, StoredName("seed")]
    setting: Annotated[MethodSetting | None, StoredName("setting")]
    """None for the original's row, where nothing is unlearned."""
    audit: Annotated[AuditRef[ShadowAudit], StoredName("audit")]

    def run(self, workspace: Workspace) -> StageOutput:
        model = workspace.get_model(self.model_ref.architecture, self.model_ref.weights)
        train, validation = workspace.get_splits(self.model_ref.data)
        shadow_train = train.select(~train.get_forget_mask(self.excluded_request))
        if self.setting:
            model_factory = partial(
                workspace.build_untrained_model, self.model_ref.architecture, self.setting.public_weights_key
            )
            with self.setting.load_method() as method:
                for result in apply_sequence(
                    method,
                    model,
                    shadow_train,
                    self.steps,
                    self.seed,
                    new_model=model_factory,
                    validation=validation,
                ):
                    model = result.model
        return StageOutput(self.audit.options.observe(model, Request.union(self.steps), train, shadow_train))
