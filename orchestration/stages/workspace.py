"""A worker's caches between jobs: data on its device, models, and tensors that trials share."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Protocol

import torch
from torch import Tensor

from orchestration.stages.keys import to_key_inputs
from orchestration.stages.references import ModelRef, TrainingData
from orchestration.store.records import DamagedRecordError, RecordKey, RecordResult, Store
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.sharded_array import join_shards
from unlearn_core.data.splits import Request, Split
from unlearn_core.methods.context import TensorCache, TensorDict, compute_uncached
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.classifier import Classifier, predict_classes
from unlearn_core.pipeline.trial import TrialContext
from unlearn_core.space import OptionValue
from unlearn_core.training import distributed
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.initialization import UntrainedModel, build_initial_model, build_untrained_model


class Buildable[T](Protocol):
    """A frozen description of an object that several jobs use, and that is cached in memory only."""

    def __hash__(self) -> int: ...

    def build(self, workspace: "Workspace") -> T: ...


class Workspace:
    def __init__(self, store: Store, device: torch.device) -> None:
        self.store, self.device = store, device
        self.checkpointer = TrainingCheckpointer()
        """Saves and resumes the training of the current job."""
        self.side_outputs: dict[str, RecordResult] = {}
        """The results that the current job has stored besides its own."""
        self.get_model = lru_cache(maxsize=4)(self.load_model)
        """Returns a model that jobs share, so it must be cloned before any change."""
        self.get_validation_hits = lru_cache(maxsize=64)(self._compute_validation_hits)
        self.get_splits = lru_cache(maxsize=4)(self._load_splits)
        self._get_split = lru_cache(maxsize=6)(self._read_split)
        self._build_cached = lru_cache(maxsize=12)(lambda spec: spec.build(self))

    def get_or_build[T](self, spec: Buildable[T]) -> T:
        """Returns the result of `spec.build`, which is cached for later jobs."""
        return self._build_cached(spec)

    def build_untrained_model(
        self, architecture: Architecture, public_weights_key: RecordKey | None, seed: int
    ) -> UntrainedModel:
        """Builds a model that never saw the data, from random weights or with a stored public backbone."""
        return build_untrained_model(
            architecture, seed, self.load_backbone_weights(public_weights_key) if public_weights_key else None
        )

    def build_initial_model(
        self, architecture: Architecture, weights_key: RecordKey | None, seed: int
    ) -> Classifier:
        """Builds a model for an ordinary training, from random weights or with a stored backbone."""
        return build_initial_model(
            architecture, seed, self.load_backbone_weights(weights_key) if weights_key else None
        )

    def get_test_split(self, key: RecordKey, data: TrainingData) -> Split:
        """Returns the test split at `key`, without the rows that are held out for validation."""
        return self._get_split(key, data.preprocessing, False)[0]

    def load_backbone_weights(self, weights_key: RecordKey) -> dict[str, Tensor]:
        """Returns the backbone's state dict from the record at `weights_key`, without the key prefix."""
        return {
            name.removeprefix("backbone."): tensor
            for name, tensor in self.store.load_tensors(weights_key).items()
            if name.startswith("backbone.")
        }

    def create_tensor_cache(
        self, model_ref: ModelRef, request: Request, seed: int, method_version: object, searching: bool
    ) -> TensorCache:
        """Returns a cache that reads shared tensors from the store, and writes those that other jobs need.

        A per-request entry can be as large as the model. Only a search runs a request many times, so unless
        `searching` is set such entries are read but never written.
        """

        def get_or_compute(
            name: str,
            options: Mapping[str, OptionValue],
            per_request: bool,
            compute: Callable[[], TensorDict],
        ) -> tuple[TensorDict, float]:
            scope = {
                "subject": model_ref,
                "request": request if per_request else None,
                "method": method_version,
            }
            inputs = to_key_inputs(
                {**scope, "seed": seed, "name": name, "options": dict(options), "version": 2}
            )
            key = RecordKey.from_identity("shared", inputs)
            try:
                return self.store.load_tensors(key), self.store.require(key)["seconds"]
            except DamagedRecordError:
                tensors, seconds = compute_uncached(name, options, per_request, compute)
                if per_request and not searching:
                    return tensors, seconds
                seconds = self.store.put(key, inputs, {"seconds": seconds}, tensors)["seconds"]
                return self.store.load_tensors(key), seconds

        return get_or_compute

    def load_model(self, architecture: Architecture, weights_key: RecordKey) -> Classifier:
        return architecture.load(self.store.load_tensors(weights_key)).to(self.device)

    def build_trial_context(
        self,
        model_ref: ModelRef,
        steps: Sequence[Request],
        seed: int,
        public_weights_key: RecordKey | None = None,
    ) -> TrialContext:
        model = self.get_model(model_ref.architecture, model_ref.weights)
        train, validation = self.get_splits(model_ref.data)
        model_factory = partial(self.build_untrained_model, model_ref.architecture, public_weights_key)
        return TrialContext(
            model,
            train,
            validation,
            self.get_validation_hits(model_ref),
            steps,
            seed,
            new_model=model_factory,
        )

    def get_backbone_seconds_per_row(self, model_ref: ModelRef) -> float:
        """Returns the mean time that extracting one row of the cached features of `model_ref` took."""
        split_index = self.store.require(model_ref.data.train)
        return split_index["backbone_s"] / sum(split_index["lengths"])

    def save_side_output(
        self, key: RecordKey, inputs: object, result: RecordResult, tensors: TensorDict | None = None
    ) -> None:
        """Stores a record that a job produces besides its own. Only data-parallel rank 0 writes."""
        if distributed.get_rank() == 0:
            self.side_outputs[key] = self.store.put(key, inputs, result, tensors)

    def _compute_validation_hits(self, model_ref: ModelRef) -> Tensor:
        rows = self.get_splits(model_ref.data)[1].rows
        return predict_classes(self.get_model(model_ref.architecture, model_ref.weights).over(rows)) == rows.y

    def _load_splits(self, data: TrainingData) -> tuple[Split, Split]:
        """Returns the training and the validation rows."""
        train, validation = self._get_split(data.train, data.preprocessing, True)
        if data.validation_from:
            _, validation = self._get_split(data.validation_from, data.preprocessing, False)
        return train, validation

    def _read_split(
        self, key: RecordKey, pixels: ImagePreprocessing | None, is_training_split: bool
    ) -> tuple[Split, Split]:
        """Returns the split at `key` without its validation rows, and those validation rows."""
        split_index, labels = self.store.require(key), self.store.load_tensors(key)

        def load_shard(shard_index: int) -> Tensor:
            values = self.store.load_tensors(split_index["shards"][shard_index])["x"]
            return pixels.resize_to_side(values, split_index["shape"][0]) if pixels else values

        rows = DatasetView.from_array(
            join_shards(load_shard, split_index["lengths"], split_index["shape"], self.device),
            labels["y"].to(self.device),
            pixels,
        )
        full_split, is_validation = (
            Split(rows, labels["subclass"].to(self.device), is_training_split),
            labels["held"].to(self.device),
        )
        return full_split.select(is_validation == 0), full_split.select(is_validation == 1)
