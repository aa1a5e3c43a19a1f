"""The stages that inspect a run's models: the measurement, each audit, and the report's views."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.data import HarmData
from orchestration.stages.keys import StoredName, exclude_from_key, include_in_key_if_set
from orchestration.stages.model_sources import ModelAtStep, ModelSource, UnlearningModelSource
from orchestration.stages.references import AuditRef, ModelRef
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey, RecordResult
from unlearn_core.audits.base import ModelAudit, Observation
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.data.splits import Request
from unlearn_core.methods.pulse import Pulse
from unlearn_core.metrics.base import Measurement
from unlearn_core.metrics.registry import METRICS
from unlearn_core.pipeline.model_summaries import compute_spectrum, sample_features
from unlearn_core.pipeline.trial import TrialContext
from unlearn_core.space import Range
from unlearn_core.training import distributed

_CURVE_ALPHAS = Range(min=0.5, max=1.0).build_grid(101)


@dataclass(frozen=True)
class InspectionStage(Stage):
    """Inspects each model of `source`. Its result has one entry for each of them, under `steps`."""

    source: Annotated[ModelSource, StoredName("source")]

    @abstractmethod
    def inspect_model(self, workspace: Workspace, context: TrialContext, checkpoint: ModelAtStep) -> Any:
        """Returns the JSON values to store for the model of `checkpoint`."""

    def run(self, workspace: Workspace) -> StageOutput:
        (result,) = _run_inspections(workspace, self.source, [self])
        return StageOutput(result)


def _run_inspections(
    workspace: Workspace, source: ModelSource, inspections: Sequence[InspectionStage]
) -> list[RecordResult]:
    """Produces each model of `source` once, and passes it to all `inspections`."""
    context = source.build_context(workspace)
    results: list[RecordResult] = [{"steps": []} for _ in inspections]
    for checkpoint in source.iter_models(workspace):
        for inspection, result in zip(inspections, results, strict=True):
            result["steps"].append(inspection.inspect_model(workspace, context, checkpoint))
    return results


@dataclass(frozen=True)
class EvaluationSpec:
    """Which metrics are computed, and on which test split."""

    test: Annotated[RecordKey, StoredName("test")]
    attacks: Annotated[bool, StoredName("attacks")]
    metrics: Annotated[dict[str, int], StoredName("metrics")]
    """The version of each registered metric, so that a new or changed metric measures the models again."""

    @classmethod
    def from_registered_metrics(cls, test: RecordKey, attacks: bool) -> "EvaluationSpec":
        return cls(test, attacks, {name: metric.version for name, metric in METRICS.items()})


@dataclass(frozen=True)
class MeasurementStage(InspectionStage):
    """Computes every metric of each model, and runs its companions while the models are in memory."""

    evaluation: Annotated[EvaluationSpec, StoredName("evaluation")]
    companions: tuple[InspectionStage, ...] = exclude_from_key()
    """The run's other inspections. Each has its own record, and can also run alone."""

    @cached_property
    def upstream(self) -> list[RecordKey]:
        companion_keys = (key for companion in self.companions for key in companion.upstream)
        return list(dict.fromkeys([*super().upstream, *companion_keys]))

    @property
    def side_output_keys(self) -> list[RecordKey]:
        return [companion.key for companion in self.companions]

    def inspect_model(
        self, workspace: Workspace, context: TrialContext, checkpoint: ModelAtStep
    ) -> Measurement:
        test = workspace.get_test_split(self.evaluation.test, self.source.model_ref.data)
        measurement = context.measure_all_metrics(
            checkpoint.model, checkpoint.step, test, self.evaluation.attacks
        )
        measurement["metrics"].update(checkpoint.notes)
        return measurement

    def run(self, workspace: Workspace) -> StageOutput:
        missing_companions = [
            companion
            for companion in self.companions
            if distributed.broadcast_from_rank_zero(workspace.store.get(companion.key) is None)
        ]
        measurement_result, *companion_results = _run_inspections(
            workspace, self.source, [self, *missing_companions]
        )
        for companion, result in zip(missing_companions, companion_results, strict=True):
            workspace.save_side_output(companion.key, companion.inputs, result)
        return StageOutput(measurement_result)


@dataclass(frozen=True)
class FinalRunStage(MeasurementStage):
    """Measures a complete run of a method's selected setting."""

    kind = "final"
    version = 1


@dataclass(frozen=True)
class BaselineStage(MeasurementStage):
    """Measures an original or a retrained model."""

    kind = "baseline"
    version = 1


@dataclass(frozen=True)
class AuditStage(InspectionStage):
    """Runs one audit on each model. It has no access to the test split."""

    kind = "audit"
    version = 1

    audit: Annotated[AuditRef[ModelAudit], StoredName("audit")]
    original: Annotated[ModelRef, StoredName("original")]
    """The full network, unless its backbone is frozen. A model without a backbone is given this one's."""
    learns_features: Annotated[bool, StoredName("learns_features")]
    verdict_only: Annotated[bool, StoredName("verdict_only")] = False
    excludes_tuning_rows: Annotated[bool, StoredName("spares_tuning_rows")] = include_in_key_if_set(False)
    """Whether to exclude the forget rows that the `residual` objective attacked during the search."""
    harm: Annotated[HarmData | None, StoredName("harm")] = include_in_key_if_set()

    def inspect_model(
        self, workspace: Workspace, context: TrialContext, checkpoint: ModelAtStep
    ) -> Observation | None:
        model, original = (
            checkpoint.model,
            workspace.get_model(self.original.architecture, self.original.weights),
        )
        if not model.is_finite():
            return None
        if self.source.model_ref.architecture.backbone is None:
            model = model.with_backbone(original.backbone, original.autocast)
        request, (train, validation) = (
            Request.union(context.steps[: checkpoint.step + 1]),
            workspace.get_splits(self.original.data),
        )
        harm = workspace.get_or_build(self.harm) if self.harm else None
        audit_inputs = build_audit_inputs(
            request,
            train,
            validation,
            original,
            self.learns_features,
            harm,
            exclude_tuning_rows=self.excludes_tuning_rows,
        )
        return self.audit.options.observe(model, audit_inputs, self.verdict_only)


@dataclass(frozen=True)
class ModelViewsStage(InspectionStage):
    """Summarises the last step's model for the report's charts."""

    kind = "views"
    version = 1

    def inspect_model(
        self, workspace: Workspace, context: TrialContext, checkpoint: ModelAtStep
    ) -> dict[str, Any]:
        if checkpoint.step < len(context.steps) - 1:
            return {}
        sample = sample_features(
            checkpoint.model, Request.union(context.steps), context.train, context.validation
        )
        return {
            "spectrum": compute_spectrum(checkpoint.model),
            "features": sample,
            **self._compute_alpha_curve(context),
        }

    def _compute_alpha_curve(self, context: TrialContext) -> dict[str, Any]:
        if not isinstance(self.source, UnlearningModelSource) or len(context.steps) > 1:
            return {}
        with self.source.setting.load_method() as method:
            if not isinstance(method, Pulse):
                return {}
            points = replace(context, checkpointer=None).run_trial(method, {"alpha": _CURVE_ALPHAS})["points"]
        curve = {
            "alpha": _CURVE_ALPHAS,
            "forget_acc": [point["forget_acc"] for point in points],
            "val_retain_acc": [point["val_retain_acc"] for point in points],
        }
        return {"alpha_curve": curve}
