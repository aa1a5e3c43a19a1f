"""Applies a method to a model. Sweeps, audits, `forget` and the Python interface all do so through here."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count

import torch

from unlearn_core import pass_counter, seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split
from unlearn_core.hardware import get_synchronized_time
from unlearn_core.methods.base import Method
from unlearn_core.methods.common.fast_training import FastTrainingMethod
from unlearn_core.methods.context import (
    MethodContext,
    ModelCandidates,
    SingleCandidate,
    TensorCache,
    compute_uncached,
)
from unlearn_core.models.classifier import Classifier
from unlearn_core.pipeline.construction import get_construction, is_isolated
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.space import OptionValue
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.initialization import UntrainedModel

RequestedValues = Mapping[str, Sequence[OptionValue]]
"""For each option that is read off one run, the values to read."""


@dataclass(frozen=True)
class UnlearningResult:
    """The model that a method produced, with its cost and options."""

    model: Classifier
    notes: dict[str, float]
    """Its timings and row counts, and any metrics that the method reports."""
    options: dict[str, OptionValue]
    """The options that were used, with any that the method derived."""


@dataclass(frozen=True)
class TrainableScope:
    """The part of `model` that a method changes: all of it, or only the layers after the backbone."""

    model: Classifier
    includes_backbone: bool

    @classmethod
    def from_method(cls, method: Method, model: Classifier) -> "TrainableScope":
        return cls(model, method.changes_backbone and model.has_backbone)

    def select_part(self, model: Classifier | None = None) -> Classifier:
        """Returns the trainable part of `self.model`, or of another `model` with the same backbone."""
        model = self.model if model is None else model
        return model if self.includes_backbone or not model.has_backbone else model.without_backbone()

    def prepare_inputs(self, rows: DatasetView) -> DatasetView:
        """Returns `rows` as inputs of the trainable part: as features, unless it includes the backbone."""
        return rows if self.includes_backbone else self.model.extract_features(rows)

    def to_full_model(self, part: Classifier) -> Classifier:
        """Returns the full model whose trainable part is `part`."""
        return (
            part if self.includes_backbone else part.with_backbone(self.model.backbone, self.model.autocast)
        )


def apply_method(
    method: Method,
    model: Classifier,
    request: UnlearningRequest,
    seed: int,
    tensor_cache: TensorCache = compute_uncached,
    checkpointer: TrainingCheckpointer | None = None,
) -> UnlearningResult:
    """Runs `method` to completion on a copy of `model`.

    Args:
        method: The method, with its options.
        model: A full network, or one without a backbone whose data are features.
        request: What to forget, with its data.
        seed: The same seed gives the same model.
        tensor_cache: Caches tensors that runs of this method on this model can share.
        checkpointer: Saves and resumes the method's epochs.
    """
    scope = TrainableScope.from_method(method, model)
    data = {
        subset_name: scope.prepare_inputs(request.data[subset_name])
        for subset_name in method.get_required_data()
    }
    request = replace(request, data={**request.data, **data})
    result = MethodRun(
        method, scope.select_part(), request, seed, tensor_cache=tensor_cache, checkpointer=checkpointer
    ).run_to_completion()
    return replace(result, model=scope.to_full_model(result.model).eval())


def apply_sequence(
    method: Method,
    model: Classifier,
    train: Split,
    steps: Sequence[Request],
    seed: int,
    tensor_cache: TensorCache = compute_uncached,
    checkpointer: TrainingCheckpointer | None = None,
    new_model: Callable[[int], UntrainedModel] | None = None,
    validation: Split | None = None,
) -> Iterator[UnlearningResult]:
    """Applies each request of `steps` to the result of the previous one, and yields each result.

    A step that covers no training row is skipped. The other arguments are those of `apply_method`.

    Args:
        train: The rows that the model was trained on.
        steps: One request, or a sequence of them.
        new_model: Builds the network for a seed, with weights that never saw those rows.
        validation: Held-out rows, on which a method that trains anew calibrates its head.
    """
    for step, step_request in enumerate(steps):
        request = replace(
            UnlearningRequest.from_split(train, step_request, steps[:step], validation), new_model=new_model
        )
        if not len(request.data["forget"]):
            continue
        # Cached tensors belong to the original, and later steps start from another model.
        step_cache = tensor_cache if step == 0 else compute_uncached
        step_checkpointer = checkpointer if len(steps) == 1 else None
        result = apply_method(method, model, request, seed, step_cache, step_checkpointer)
        model = result.model
        yield result


class MethodRun:
    """One run of a method: on its own copy of the model, with only its declared data, within its epochs."""

    def __init__(
        self,
        method: Method,
        original: Classifier,
        request: UnlearningRequest,
        seed: int,
        requested_values: RequestedValues | None = None,
        tensor_cache: TensorCache = compute_uncached,
        checkpointer: TrainingCheckpointer | None = None,
    ) -> None:
        """Prepares the run. By default, read-off options have only the method's values."""
        start_time = get_synchronized_time()
        self._method, self._pass_counter = method, pass_counter.ForwardPassCounter()
        is_isolated_method = is_isolated(type(method))
        data = {
            subset_name: request.data[subset_name]
            for subset_name in method.get_required_data()
            if subset_name == "retain" or not is_isolated_method
        }
        if request.removed and get_construction(type(method)) == "refit":
            data["forget"] = request.removed
        if "retain" in data:
            data["retain"] = method.sample_retain_rows(data["retain"], seed)
        read_off_names = method.read_off if method.rebuilds else {*method.read_off, "epochs"}
        default_values = {name: [getattr(method, name)] for name in read_off_names if hasattr(method, name)}
        self.task = MethodContext(
            model=original.clone(),
            kind=request.kind,
            classes=request.classes,
            kept_classes=request.kept_classes,
            forget_share=request.forget_fraction,
            input_shape=request.input_shape,
            seed=seed,
            data=data,
            requested_values={**default_values, **(requested_values or {})},
            tensor_cache=tensor_cache,
            checkpointer=checkpointer or TrainingCheckpointer(),
            new_model=request.new_model,
            validation=request.validation
            if isinstance(method, FastTrainingMethod) and not is_isolated_method
            else None,
        )
        if is_isolated_method:
            self.task.model = self.task.untrained(seeds.derive_seed(seed, "clean start")).model
        self.task.request_s = get_synchronized_time() - start_time

    def __iter__(self) -> Iterator[tuple[dict[str, OptionValue], ModelCandidates]]:
        """Yields each requested epoch, as an option, with the candidate models after that epoch."""
        task = self.task
        epochs = {int(epoch or 0) for epoch in task.requested_values.get("epochs", ())}
        steps = self._method.run(task)
        for epoch in range(1, max(epochs) + 1) if epochs else count(1):
            start_time = get_synchronized_time()
            with (
                seeds.seed_global_rng(task.seed, "method", epoch),
                torch.enable_grad(),
                pass_counter.count_forward_passes(self._pass_counter),
            ):
                step = next(steps, None)
            elapsed = get_synchronized_time() - start_time  # the step itself may have changed `request_s`
            task.request_s += elapsed
            if step is None:
                return
            candidates = step if isinstance(step, ModelCandidates) else SingleCandidate(step)
            if not epochs:
                yield {}, candidates
            elif (
                epoch in epochs
                and epoch >= self._method.get_min_epochs()
                and not task.checkpointer.is_replaying
            ):
                yield {"epochs": epoch}, candidates

    def run_to_completion(self) -> UnlearningResult:
        """Runs all epochs, and returns the model for the method's own options."""
        candidates_by_epoch = [candidates for _, candidates in self]
        if not candidates_by_epoch:
            raise RuntimeError(
                f"{type(self._method).__name__}.run ended before it yielded the requested model"
            )
        return self.build_result(candidates_by_epoch[-1])

    def build_result(self, candidates: ModelCandidates) -> UnlearningResult:
        """Returns the first of `candidates`, which were just yielded, with the run's cost so far."""
        start_time = get_synchronized_time()
        with pass_counter.count_forward_passes(self._pass_counter):
            model, notes = candidates.get_model(0).eval(), candidates.get_extra_metrics(0)
        seconds = (
            self.task.request_s
            + self.task.checkpointer.time_correction
            + get_synchronized_time()
            - start_time
        )
        notes = {**notes, "setup_s": self.task.setup_s, "request_s": seconds}
        notes.update(network_rows=self._pass_counter.rows, rows_read=sum(map(len, self.task.data.values())))
        return UnlearningResult(
            model, notes, candidates.get_resolved_options() or self._method.model_dump(exclude_none=True)
        )
