"""The stage that scores one trial of a search."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.data import HarmData
from orchestration.stages.keys import StoredName, include_in_key_if_set
from orchestration.stages.model_sources import RetentionPolicy, UnlearningModelSource, count_state_dict_bytes
from orchestration.stages.references import MethodSetting, ModelRef
from orchestration.stages.workspace import Workspace
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.audits.recovery import Recovery
from unlearn_core.data.splits import Request
from unlearn_core.pipeline.apply import UnlearningResult
from unlearn_core.pipeline.removal_objective import RemovalObjective
from unlearn_core.space import OptionValue


@dataclass(frozen=True)
class RemovalObjectiveSpec:
    """The inputs from which a trial builds its `RemovalObjective`."""

    audit_version: Annotated[int, StoredName("audit_version")]
    original: Annotated[ModelRef, StoredName("original")]
    request: Annotated[Request, StoredName("request")]
    controls: Annotated[tuple[ModelRef, ...], StoredName("controls")]
    learns_features: Annotated[bool, StoredName("learns_features")]
    harm: Annotated[HarmData | None, StoredName("harm")]

    def build(self, workspace: Workspace) -> RemovalObjective:
        original, *controls = (
            workspace.get_model(model_ref.architecture, model_ref.weights)
            for model_ref in (self.original, *self.controls)
        )
        train, validation = workspace.get_splits(self.original.data)
        harm = workspace.get_or_build(self.harm) if self.harm else None
        audit_inputs = build_audit_inputs(
            self.request, train, validation, original, self.learns_features, harm
        )
        return RemovalObjective(Recovery(), audit_inputs, controls)


@dataclass(frozen=True)
class TrialStage(Stage):
    """Scores one setting on one request and seed. It has no access to the test split."""

    kind = "trial"
    version = 1

    model_ref: Annotated[ModelRef, StoredName("subject")]
    steps: Annotated[tuple[Request, ...], StoredName("steps")]
    seed: Annotated[int, StoredName("seed")]
    setting: Annotated[MethodSetting, StoredName("setting")]
    workers: Annotated[int, StoredName("workers")]
    requested_values: Annotated[dict[str, list[OptionValue]], StoredName("wanted")]
    """For each option that is read off the run, the values to read."""
    removal: Annotated[RemovalObjectiveSpec | None, StoredName("removal")] = include_in_key_if_set()
    pruning_threshold: Annotated[float | None, StoredName("bar")] = include_in_key_if_set()
    """The pruning threshold: a result that scores below it cannot be selected."""
    keep_bytes: Annotated[float, StoredName("keep_bytes")] = field(
        default=0, kw_only=True, compare=False, repr=False
    )
    """The maximum size at which the best model is stored, for a final run with that setting to reuse."""

    def run(self, workspace: Workspace) -> StageOutput:
        tensor_cache = workspace.create_tensor_cache(
            self.model_ref, self.steps[0], self.seed, self.setting.code, searching=True
        )
        context = replace(
            workspace.build_trial_context(
                self.model_ref, self.steps, self.seed, self.setting.public_weights_key
            ),
            tensor_cache=tensor_cache,
            checkpointer=workspace.checkpointer,
            removal=workspace.get_or_build(self.removal) if self.removal else None,
        )
        best_results: list[tuple[dict[str, OptionValue], UnlearningResult]] = []

        def record_best(options: dict[str, OptionValue], unlearning_result: UnlearningResult) -> None:
            best_results[:] = [(options, unlearning_result)]

        # A model without a backbone is faster to retrain than to store.
        if context.original.has_backbone and count_state_dict_bytes(context.original) <= self.keep_bytes:
            context = replace(context, on_best=record_best)
        with self.setting.load_method() as method:
            result = context.run_trial(method, self.requested_values, self.pruning_threshold)
            for options, unlearning_result in best_results:
                all_options = type(method)(**{**self.setting.options, **options}).model_dump()
                setting = replace(self.setting, options=all_options)
                final_source = UnlearningModelSource(
                    self.model_ref, self.steps, self.seed, setting, self.workers, RetentionPolicy()
                )
                final_source.save_trial_model(workspace, context, method, unlearning_result)
        return StageOutput(dict(result))
