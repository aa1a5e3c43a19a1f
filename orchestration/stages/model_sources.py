"""The sources of the models that are measured and audited: an unlearning run, or training."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

from orchestration.stages.keys import StoredName, exclude_from_key, include_in_key_if_set, to_key_inputs
from orchestration.stages.original_checks import PublicWeightsCheck
from orchestration.stages.references import MethodSetting, ModelRef
from orchestration.stages.workspace import Workspace
from orchestration.store.records import DamagedRecordError, RecordKey
from unlearn_core.data.splits import Request
from unlearn_core.methods.base import Method
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.apply import UnlearningResult
from unlearn_core.pipeline.trial import TrialContext
from unlearn_core.training import distributed


@dataclass(frozen=True)
class ModelAtStep:
    """The model after one step of a request."""

    step: Annotated[int, StoredName("step")]
    model: Annotated[Classifier, StoredName("model")]
    notes: Annotated[dict[str, float], StoredName("notes")]
    """The cost of producing it, and any metrics that its method reports."""


def count_state_dict_bytes(model: Classifier) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@dataclass(frozen=True)
class RetentionPolicy:
    """Which of a run's models are stored."""

    last_step: Annotated[bool, StoredName("last_step")] = False
    """Whether the last one is stored regardless of its size."""
    all_within_bytes: Annotated[float, StoredName("all_within_bytes")] = 0
    """All are stored if their total size is at most this."""


@dataclass(frozen=True)
class UnlearningModelSource:
    """One method's run on one request and seed.

    Each model that it keeps has its own record, so a later audit, metric or export need not run it again.
    """

    version: ClassVar[int] = 1

    model_ref: Annotated[ModelRef, StoredName("subject")]
    steps: Annotated[tuple[Request, ...], StoredName("steps")]
    seed: Annotated[int, StoredName("seed")]
    setting: Annotated[MethodSetting, StoredName("setting")]
    workers: Annotated[int, StoredName("workers")]
    retention: RetentionPolicy = exclude_from_key()

    def build_context(self, workspace: Workspace) -> TrialContext:
        tensor_cache = workspace.create_tensor_cache(
            self.model_ref, self.steps[0], self.seed, self.setting.code, searching=False
        )
        return replace(
            workspace.build_trial_context(
                self.model_ref, self.steps, self.seed, self.setting.public_weights_key
            ),
            tensor_cache=tensor_cache,
            checkpointer=workspace.checkpointer,
        )

    def iter_models(self, workspace: Workspace) -> Iterator[ModelAtStep]:
        """Yields the model after each step, from the store if all of their records are intact."""
        steps = range(len(self.steps))
        if distributed.broadcast_from_rank_zero(
            all(workspace.store.is_intact(self._compute_key(step)) for step in steps)
        ):
            return (self._load_model(workspace, step) for step in steps)
        return self._compute_models(workspace)

    def load_stored_model(self, workspace: Workspace, step: int) -> Classifier | None:
        with suppress(DamagedRecordError):
            return self._load_model(workspace, step).model
        return None

    def _get_key_inputs(self, step: int) -> dict[str, object]:
        return {"version": self.version, **to_key_inputs(self), "step": step}

    def _compute_key(self, step: int) -> RecordKey:
        return RecordKey.from_identity("unlearned", self._get_key_inputs(step))

    def _load_model(self, workspace: Workspace, step: int) -> ModelAtStep:
        key = self._compute_key(step)
        return ModelAtStep(
            step, workspace.load_model(self.model_ref.architecture, key), workspace.store.require(key)
        )

    def save_trial_model(
        self, workspace: Workspace, context: TrialContext, method: Method, result: UnlearningResult
    ) -> None:
        """Stores a trial's `result`, so that this single-step run need not compute it again."""
        notes = self._collect_run_metrics(workspace, context, method, 0, result)
        workspace.save_side_output(
            self._compute_key(0), self._get_key_inputs(0), notes, result.model.state_dict()
        )

    def _compute_models(self, workspace: Workspace) -> Iterator[ModelAtStep]:
        context = self.build_context(workspace)
        with self.setting.load_method() as method:
            for step, result in enumerate(context.apply_steps(method)):
                notes = self._collect_run_metrics(workspace, context, method, step, result)
                if self._should_store_model(step, result.model):
                    workspace.save_side_output(
                        self._compute_key(step), self._get_key_inputs(step), notes, result.model.state_dict()
                    )
                yield ModelAtStep(step, result.model, notes)

    def _collect_run_metrics(
        self, workspace: Workspace, context: TrialContext, method: Method, step: int, result: UnlearningResult
    ) -> dict[str, float]:
        metrics, seconds_per_row = dict(result.notes), workspace.get_backbone_seconds_per_row(self.model_ref)
        metrics["setup_s"] += workspace.store.require(self.model_ref.weights).get("setup_s", 0.0)
        # Add the time of the backbone passes that the cached features saved this run.
        if "forget" in method.get_required_data():
            metrics["request_s"] += seconds_per_row * int(
                context.train.get_forget_mask(self.steps[step]).sum()
            )
        if {"retain", "everything"} & set(method.get_required_data()):
            metrics["setup_s"] += seconds_per_row * len(context.train.rows)
        return metrics

    def _should_store_model(self, step: int, model: Classifier) -> bool:
        if self.retention.last_step and step == len(self.steps) - 1:
            return True
        return count_state_dict_bytes(model) * len(self.steps) <= self.retention.all_within_bytes


@dataclass(frozen=True)
class TrainedModelSource:
    """An original or a retrained model, which is the same for several steps of a request."""

    model_ref: Annotated[ModelRef, StoredName("subject")]
    original: Annotated[ModelRef, StoredName("original")]
    steps: Annotated[tuple[Request, ...], StoredName("steps")]
    first_step: Annotated[int, StoredName("first_step")]
    """The model applies to this step and all later ones."""
    public_start: Annotated[PublicWeightsCheck | None, StoredName("public_start")] = include_in_key_if_set()
    """Adds the measurement of the stated public weights to an original's notes."""

    def build_context(self, workspace: Workspace) -> TrialContext:
        context = workspace.build_trial_context(self.model_ref, self.steps, seed=0)
        return replace(context, original_hits=workspace.get_validation_hits(self.original))

    def iter_models(self, workspace: Workspace) -> Iterator[ModelAtStep]:
        training_result = workspace.store.require(self.model_ref.weights)
        metrics = {"setup_s": training_result.get("setup_s", 0.0)}
        if self.model_ref != self.original:
            row_count = len(workspace.get_splits(self.model_ref.data)[0].rows)
            metrics["request_s"] = training_result["train_s"]
            metrics["setup_s"] += workspace.get_backbone_seconds_per_row(self.model_ref) * row_count
        elif "train_s" in training_result:
            metrics["train_s"] = training_result["train_s"]
        if self.public_start:
            metrics.update(workspace.get_or_build(self.public_start))
        model = workspace.get_model(self.model_ref.architecture, self.model_ref.weights)
        return (ModelAtStep(step, model, metrics) for step in range(self.first_step, len(self.steps)))


ModelSource = UnlearningModelSource | TrainedModelSource
