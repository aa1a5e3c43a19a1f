"""Finds results in the records of release 0.1, which combined a run's metrics, audit, views and weights.

A legacy record replaces a current one only while the code that produces it has the same version.
"""

from collections.abc import Sequence
from typing import Any

from orchestration.stages.inspections import AuditStage, InspectionStage, MeasurementStage, ModelViewsStage
from orchestration.stages.jobs import LegacyRecord
from orchestration.stages.keys import to_key_inputs
from orchestration.stages.model_sources import UnlearningModelSource
from orchestration.stages.shadows import ShadowRunStage
from orchestration.store.records import RecordKey, RecordResult, Store

_LEGACY_METRIC_VERSIONS = dict.fromkeys(
    ("accuracy", "class-damage", "entropy", "membership", "retrain-gap", "spectral"), 1
)
_RECOVERY_METRICS = {"recovered_bn_acc", "recovered_finetune_acc", "relearn_acc", "probe_acc"}


def list_legacy_records(stage: InspectionStage, measurement_stage: MeasurementStage) -> list[LegacyRecord]:
    """Lists the legacy records that may hold the result of `stage`, if it is a measurement or its views.

    The audit of release 0.1 followed other rules, so no legacy record replaces an audit.
    """
    if stage.version != 1 or getattr(measurement_stage.source, "version", 1) != 1:
        return []
    recovery = next(
        (
            companion
            for companion in measurement_stage.companions
            if isinstance(companion, AuditStage) and companion.audit.name == "recovery"
        ),
        None,
    )
    has_views = any(isinstance(companion, ModelViewsStage) for companion in measurement_stage.companions)
    combined_key = _compute_legacy_key(measurement_stage, recovery, has_views)
    if stage is measurement_stage and measurement_stage.evaluation.metrics == _LEGACY_METRIC_VERSIONS:
        unaudited_key = _compute_legacy_key(measurement_stage, None, has_views=False)
        return [
            LegacyRecord(key, _extract_measurements) for key in dict.fromkeys([combined_key, unaudited_key])
        ]
    if isinstance(stage, ModelViewsStage):
        return [LegacyRecord(combined_key, lambda result: {"steps": [result["views"]]})]
    return []


def list_legacy_shadow_records(stage: ShadowRunStage) -> list[LegacyRecord]:
    """Lists the legacy record of `stage`. Release 0.1 had one shadow audit, so its keys omit `audit`."""
    if (stage.audit.name, stage.audit.version) != ("ulira", 1):
        return []
    inputs = {name: value for name, value in stage.inputs.items() if name != "audit"}
    return [LegacyRecord(RecordKey.from_identity(stage.kind, inputs), dict)]


def find_legacy_weights(store: Store, run: UnlearningModelSource) -> RecordKey | None:
    """Returns the key of the legacy record that holds the last model of `run`, or None."""
    expected_inputs = to_key_inputs(run)
    for name, _ in store.blobs.list_sizes("tensors/final"):
        key = RecordKey(name.removeprefix("tensors/").partition("-")[0])
        record = store.get_record(key)
        if record and all(record["inputs"][field] == value for field, value in expected_inputs.items()):
            return key
    return None


def _compute_legacy_key(
    measurement_stage: MeasurementStage, recovery: AuditStage | None, has_views: bool
) -> RecordKey:
    evaluation_inputs: dict[str, Any] = {
        "test": measurement_stage.evaluation.test,
        "attacks": measurement_stage.evaluation.attacks,
        "recovery": None,
        "whole": None,
        "views": has_views,
    }
    if recovery:
        evaluation_inputs["recovery"] = recovery.audit.options.model_dump(
            include={"retain_samples", "relearn_samples"}
        )
        if (
            recovery.original.architecture.backbone
            and not measurement_stage.source.model_ref.architecture.backbone
        ):
            evaluation_inputs["whole"] = to_key_inputs(recovery.original)
    inputs = {"version": 1, **measurement_stage.inputs["source"], "scrutiny": evaluation_inputs}
    if isinstance(measurement_stage.source, UnlearningModelSource):
        inputs["keep_weights"] = measurement_stage.source.retention.last_step
    return RecordKey.from_identity(measurement_stage.kind, inputs)


def _extract_measurements(result: RecordResult) -> RecordResult:
    steps: Sequence[dict[str, Any]] = result["steps"]
    return {
        "steps": [
            {
                **step,
                "metrics": {
                    name: value for name, value in step["metrics"].items() if name not in _RECOVERY_METRICS
                },
            }
            for step in steps
        ]
    }
