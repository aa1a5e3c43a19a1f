"""Plans the jobs that produce a variant's original and retrained models from its data."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import cast

from orchestration.config.schema import JobResourcesConfig, PostHocProjectionConfig
from orchestration.config.variants import SweepVariant
from orchestration.planning.data.resolver import DatasetResolver
from orchestration.planning.data.sweep_dataset import SweepDataset, get_decode_preprocessing
from orchestration.planning.models.architectures import (
    adapt_architecture_to_dataset,
    capture_training_functions,
    list_intensity_range_warnings,
    resolve_architecture,
    resolve_recipes,
)
from orchestration.planning.models.origin import ModelOrigin
from orchestration.planning.resources.costs import (
    Workload,
    WorkSize,
    estimate_job_cost,
    select_extraction_resources,
)
from orchestration.planning.resources.machine import Machine
from orchestration.planning.search_spaces import SearchSpace
from orchestration.stages.base import Stage
from orchestration.stages.controls import ControlTrainingStage, MemorizedSamplesStage
from orchestration.stages.data import DecodeShardStage, ExtractFeaturesStage, SplitIndexStage
from orchestration.stages.jobs import Job, JobCost, Phase, ResourceSlot
from orchestration.stages.models import (
    FitProjectionStage,
    InitialWeightsStage,
    RetrainedControlStage,
    TrainingStage,
)
from orchestration.stages.original_checks import PublicWeightsCheck
from orchestration.stages.references import ModelRef, TrainingData
from orchestration.stages.training_function import TrainingFunctionCode
from orchestration.stages.user_code import enable_user_imports
from orchestration.store.records import RecordKey
from unlearn_core import seeds
from unlearn_core.audits.controls import build_control_recipes
from unlearn_core.data.catalog import SampleTable, Shard, hash_array
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.splits import Request
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.hugging_face.repositories import is_published
from unlearn_core.models.lineage import has_replaced_last_layer
from unlearn_core.models.sources.transformers_models import HF_PREFIX
from unlearn_core.pipeline.construction import get_construction, is_isolated
from unlearn_core.pipeline.guarantee import Construction, Exposure, WeightFacts
from unlearn_core.pipeline.memorisation import split_folds
from unlearn_core.training.fast_recipe import FastRecipe
from unlearn_core.training.initialization import InitializationKind, find_unaccounted_tensors
from unlearn_core.training.recipes import Recipe
from unlearn_core.training.user_function import RowNames, describe_trusted_function

_DECODE_SECONDS_PER_PIXEL, _DECODE_SECONDS_PER_IMAGE = 1.2e-8, 1.3e-4
_FOLD_EPOCH_FRACTION = 0.3
"""With no recipe, the fold models that find memorised rows train for this fraction of the default epochs."""


class ModelJobPlanner:
    """Returns references to one variant's models, and plans the jobs that they need on first use.

    Args:
        variant: One combination of the sweep file's values.
        resolver: Opens the data, once for all variants.
        machine: The hardware that the plan is for.
        jobs: The plan's jobs by key. Each new job is added to it, with its upstream jobs.
    """

    def __init__(
        self, variant: SweepVariant, resolver: DatasetResolver, machine: Machine, jobs: dict[str, Job]
    ) -> None:
        self.sweep, self.machine, self._resolver, self._jobs = variant.sweep, machine, resolver, jobs
        self.variant = variant
        self.origin = ModelOrigin(
            variant, machine.precision, resolver.prepared.model_directory if resolver.prepared else None
        )
        directory = self.origin.directory
        self.dataset: SweepDataset = resolver.open_dataset(
            variant, self.origin.classes, directory.metadata if directory else None
        )
        if directory:
            self.architecture = adapt_architecture_to_dataset(variant, self.dataset, directory.architecture)
        else:
            self.architecture = resolve_architecture(
                variant, self.dataset, machine.precision, self.origin.checkpoint, self.origin.code
            )
        resolver.warnings += list_intensity_range_warnings(self.architecture)
        resolver.warnings += self.origin.checkpoint.notes if self.origin.checkpoint else []
        self.recipes = resolve_recipes(variant, self.dataset, self.architecture)
        self.training_functions = capture_training_functions(variant, self.recipes or ())
        """The user's functions that `recipes` name, by reference."""
        backbone = self.architecture.backbone
        self.is_single_request = resolver.prepared is not None
        trains_backbone = resolver.prepared and resolver.prepared.trains_backbone
        keeps_backbone = self.origin.has_clean_backbone and not trains_backbone
        self.on_features = self.sweep.model.frozen or backbone is None or keeps_backbone
        network_name = backbone.name if directory and backbone else self.sweep.model.backbone
        self.label = f"{network_name or 'features'}/{self.architecture.head}"
        self._split_keys: dict[RecordKey | None, tuple[RecordKey, RecordKey]] = {}
        """The training and test split keys, by the weights that extract their features (None: raw inputs)."""
        self._originals: dict[tuple[int, bool], tuple[ModelRef, RecordKey]] = {}

    def estimate_cost(
        self,
        phase: Phase,
        timing_group: str,
        architecture: Architecture,
        work: WorkSize,
        resources: JobResourcesConfig,
        *other_workloads: Workload,
    ) -> JobCost:
        """Calls `estimate_job_cost` for this machine, with the network's name added to `timing_group`."""
        network_name = architecture.backbone.name if architecture.backbone else "top"
        return estimate_job_cost(
            phase,
            f"{timing_group} {network_name}",
            [(architecture, work), *other_workloads],
            resources,
            self.machine,
        )

    @property
    def inference_resources(self) -> JobResourcesConfig:
        """The resources for work that trains nothing, and so never needs Ray Train."""
        return self.sweep.resources.trial.model_copy(update={"workers": None})

    def plan_original(self, seed: int, top_only: bool) -> tuple[ModelRef, RecordKey]:
        """Returns an original model, and the key of its test split.

        Args:
            seed: The seed of its training.
            top_only: Whether to give only the layers after the backbone, on that backbone's cached features.
        """
        if (seed, top_only) not in self._originals:
            model_ref, test_key, backbone_key = self._plan_training(seed, None)
            if top_only and not self.on_features:
                train_key, test_key = self._plan_feature_extraction(self.architecture, backbone_key)
                model_ref = ModelRef(
                    self.architecture.without_backbone(),
                    model_ref.weights,
                    self._build_training_data(train_key, test_key, on_features=True),
                )
            self._originals[seed, top_only] = model_ref, test_key
        return self._originals[seed, top_only]

    def plan_retrained(self, seed: int, excluded_request: Request) -> tuple[ModelRef, RecordKey]:
        """Returns a retrained model, and the key of its test split.

        Args:
            seed: The seed of its training, which is its original's.
            excluded_request: The rows that it is never trained on.
        """
        model_ref, test_key, _ = self._plan_training(seed, excluded_request)
        return model_ref, test_key

    @property
    def learns_features(self) -> bool:
        """Whether anything before the head is trained on this data."""
        return not self.on_features or bool(self.architecture.neck and self.architecture.head != "ridge")

    @property
    def is_retraining_clean(self) -> bool:
        """Whether a retrained model is known never to have seen its excluded rows."""
        return self.on_features or not self.origin.may_have_seen_data

    def get_weight_facts(self, construction: Construction | None) -> WeightFacts:
        """Returns what planning establishes about the tensors of a result.

        Args:
            construction: How the result is built. With None, the facts are about its controls and backbone.
        """
        exposure: Exposure | None = None
        if construction != "retrained" or self.on_features:
            if self.recipes and self.origin.may_have_seen_data:
                exposure = "checkpoint"
            elif self.dataset.arrives_trained and self.on_features and not self.origin.has_clean_backbone:
                exposure = "frozen_backbone"
        assumptions, backbone = [], self.architecture.backbone
        if backbone and backbone.pretrained and (self.on_features or self.public_weights_key):
            assumptions.append(f"{self._public_start_name} never saw the data")
        if backbone and self.origin.code:
            assumptions.append(f"the source code of {backbone.name} holds none of the data")
        if construction != "retrained" and (function := self._retraining_function):
            assumptions.append(describe_trusted_function(function.use, function.source_digest))
        return WeightFacts(
            construction, exposure, self._unaccounted_tensors, assumptions, self._contradictions
        )

    def get_method_facts(self, space: SearchSpace) -> WeightFacts:
        """Returns `get_weight_facts` for the result of a cell's method."""
        facts = self.get_weight_facts(get_construction(space.kind))
        if not is_isolated(space.kind):
            return facts
        assumption = (
            f"the method {space.code.use} uses only the untrained model and retained rows it is handed"
        )
        return replace(facts, trusted=[*facts.trusted, assumption])

    @cached_property
    def public_start_check(self) -> PublicWeightsCheck | None:
        """The check of the initial weights, if only the user's statement says that they are public."""
        model_config = self.sweep.model
        name = model_config.began_from or model_config.backbone or ""
        if not (model_config.began_from or model_config.public_weights) or "imagenet" in (
            name,
            model_config.weights,
        ):
            return None
        if not (stage := self.origin.build_public_weights_stage(self.architecture)) or self._is_published(
            name
        ):
            return None
        stage = cast(InitialWeightsStage, stage)
        architecture = stage.architecture
        assert architecture.backbone and architecture.backbone.own
        if all(key.startswith(f"{architecture.backbone.own.head}.") for key in stage.checkpoint or ()):
            return None  # only the last layer has weights, and no result keeps those
        original, _ = self.plan_original(self.sweep.seeds[0], top_only=False)
        initial_model = ModelRef(
            architecture.without_backbone() if self.on_features else architecture,
            self._add_job(stage, self._initial_weights_cost),
            original.data,
        )
        is_file = bool(model_config.began_from) and not (self.on_features or name.startswith(HF_PREFIX))
        return PublicWeightsCheck(initial_model, original if is_file else None)

    def _is_published(self, name: str) -> bool:
        return (
            is_published(name)
            and not (self.variant.root.base_directory / name.removeprefix(HF_PREFIX)).exists()
        )

    @property
    def _public_start_name(self) -> str:
        if began_from := self.sweep.model.began_from:
            return f"the starting weights {Path(began_from).name}"
        return "the starting weights of the backbone"

    @cached_property
    def _unaccounted_tensors(self) -> list[str]:
        with enable_user_imports(self.origin.code):
            is_loaded = bool(self.on_features or self.public_weights_key)
            return find_unaccounted_tensors(self.architecture, has_public_weights=is_loaded)

    @cached_property
    def _contradictions(self) -> list[str]:
        checkpoint = self.origin.checkpoint
        if not (self.public_start_check and self.sweep.model.public_weights and checkpoint):
            return []
        assert checkpoint.backbone.own
        head = checkpoint.backbone.own.head
        if head is None or (checkpoint.is_classifier and has_replaced_last_layer(checkpoint.weights, head)):
            return [
                "model.weights has no trained last layer to show another task, so it may be a model of this "
                "data; give the publisher's unchanged checkpoint"
            ]
        return []

    @cached_property
    def public_weights_key(self) -> RecordKey | None:
        """The key of the weights that the backbone was trained from, if they never saw the data."""
        stage = None if self.on_features else self.origin.build_public_weights_stage(self.architecture)
        return self._add_job(stage, self._initial_weights_cost) if stage else None

    @property
    def control_initialization(self) -> InitializationKind:
        if self.on_features:
            return "frozen"
        return "pretrained" if self.public_weights_key else "scratch"

    @cached_property
    def missing_classes(self) -> list[str]:
        """The classes that a trained model has not deleted, and that the data has no rows of."""
        if not self.dataset.arrives_trained:
            return []
        present_labels = set(self.dataset.splits[0].rows.y.unique().tolist())
        deleted_classes = set(self.origin.directory.metadata.deleted.classes if self.origin.directory else ())
        return [
            name
            for label, name in enumerate(self.dataset.catalog.classes)
            if label not in present_labels and name not in deleted_classes
        ]

    @property
    def trained_epochs(self) -> int | None:
        """The length of an already trained model's training, if the sweep or its directory states it."""
        directory = self.origin.directory
        return self.sweep.model.trained_epochs or (directory.metadata.trained_epochs if directory else None)

    @cached_property
    def retraining_epochs(self) -> int:
        """The epoch count of a retraining: the sweep file's, or else the default recipe's."""
        if self.recipes:
            return self.recipes[1].epochs
        if self.trained_epochs:
            return self.trained_epochs
        row_count = len(self.dataset.splits[0].rows)
        return (
            Recipe()
            .fill_defaults(
                self.architecture.head, self.architecture.width, self.control_initialization, row_count
            )
            .epochs
        )

    @property
    def _retraining_function(self) -> TrainingFunctionCode | None:
        """The user's function that trains the retrained models and the controls, if any."""
        return self.training_functions.get(self.recipes[1].use or "") if self.recipes else None

    def plan_retrained_controls(self) -> tuple[ModelRef, ...]:
        """Returns the models that a single request has retrained already, if any."""
        original, _ = self.plan_original(self.sweep.seeds[0], top_only=False)
        architecture = original.architecture.model_copy(update={"projection": False})
        stages = (RetrainedControlStage(*item) for item in enumerate(self._resolver.control_weights))
        return tuple(
            ModelRef(architecture, self._add_job(stage, self._initial_weights_cost), original.data)
            for stage in stages
        )

    def plan_control(self, excluded_request: Request, recipe: FastRecipe, index: int) -> ModelRef:
        """Returns a control model trained without `excluded_request`. `index` determines its seed.

        The user's training function, if there is one, replaces `recipe`.
        """
        original, _ = self.plan_original(self.sweep.seeds[0], top_only=False)
        architecture = original.architecture.model_copy(update={"projection": False})
        seed = seeds.derive_seed("control", index)
        inputs = architecture, self.public_weights_key, original.data
        stage: Stage = ControlTrainingStage(*inputs, excluded_request, recipe, seed)
        if self.recipes and (function := self._retraining_function):
            request, names = replace(excluded_request, harmful=False), self._row_names
            stage = TrainingStage(
                *inputs, request, self.recipes[1], seed, 1, function=function, row_names=names
            )
        return ModelRef(architecture, self._add_job(stage, self.estimate_control_cost(recipe)), original.data)

    def estimate_control_cost(self, recipe: FastRecipe) -> JobCost:
        architecture = self.architecture.without_backbone() if self.on_features else self.architecture
        epochs = self.retraining_epochs if self._retraining_function else recipe.epochs
        work = WorkSize(len(self.dataset.splits[0].rows) * epochs, batch_size=recipe.batch_size)
        resources = self.sweep.resources.train
        return self.estimate_cost(
            "audits", "control", architecture, work, resources.model_copy(update={"workers": None})
        )

    def plan_memorization_job(self, count: int) -> Job:
        """Returns the job that lists the `count` most memorised rows of the first seed's original."""
        original, _ = self.plan_original(self.sweep.seeds[0], top_only=False)
        train = self.dataset.splits[0]
        fold_models = tuple(
            self._plan_fold_model(fold, index) for index, fold in enumerate(split_folds(train))
        )
        cost = self.estimate_cost(
            "models",
            "memorised",
            original.architecture,
            WorkSize(inferred_rows=2 * len(train.rows)),
            self.inference_resources,
        )
        return Job(MemorizedSamplesStage(original, fold_models, count), cost)

    def _plan_fold_model(self, fold: Request, index: int) -> ModelRef:
        """Returns a model trained without `fold`, with the original's recipe where possible.

        A short training would also misclassify rows that are only hard to learn.
        """
        if self.recipes and self.is_retraining_clean:
            return self.plan_retrained(seeds.derive_seed("fold", index), fold)[0]
        (recipe,) = build_control_recipes(
            self.control_initialization, _FOLD_EPOCH_FRACTION * self.retraining_epochs, retrained_count=1
        )
        return self.plan_control(fold, recipe, 2 + index)

    def estimate_original_seconds(self) -> float:
        """Estimates the duration of all jobs that produce the originals and their features, stored or not."""
        model_refs = [self.plan_original(seed, top_only=True)[0] for seed in self.sweep.seeds]
        pending_keys, required_keys = (
            [key for model_ref in model_refs for key in (model_ref.weights, model_ref.data.train)],
            set(),
        )
        while pending_keys:
            if (key := pending_keys.pop()) not in required_keys:
                required_keys.add(key)
                pending_keys += self._jobs[key].stage.upstream
        return sum(self._jobs[key].cost.seconds for key in required_keys)

    def plan_feature_cache(self) -> tuple[RecordKey, RecordKey]:
        """Returns the keys of the training and test splits as features of a frozen backbone."""
        if not self.on_features and self.recipes:
            raise self.variant.root.create_error(
                ["model", "frozen"],
                "only a frozen backbone, or one with `train: none`, has a feature cache",
                code="needs_frozen_backbone",
            )
        return (
            self._plan_feature_extraction(self.initial_architecture, self._initial_weights_key)
            if self.architecture.backbone
            else self._decoded_split_keys
        )

    @property
    def frozen_backbone_key(self) -> RecordKey | None:
        """The key of the backbone's weights, if trained models hold only the layers that follow it."""
        return self._initial_weights_key if self.on_features and self.architecture.backbone else None

    @property
    def shard_digests(self) -> list[str]:
        """The digests of all the data's shards."""
        return [
            shard_digest
            for listing in self._sample_tables
            for shard_digest in self._resolver.get_shard_digests(listing)
        ]

    @property
    def split_keys(self) -> list[str]:
        """The keys of all the splits that have been planned so far."""
        return [key for pair in self._split_keys.values() for key in pair]

    def _add_job(self, stage: Stage, cost: JobCost) -> RecordKey:
        self._jobs.setdefault(stage.key, Job(stage, cost))
        return stage.key

    def _build_training_data(
        self, train_key: RecordKey, test_key: RecordKey, on_features: bool
    ) -> TrainingData:
        backbone = None if on_features else self.architecture.backbone
        validation_from = test_key if self.dataset.arrives_trained else None
        return TrainingData(train_key, validation_from, backbone.pixels if backbone else None)

    def _plan_training(
        self, seed: int, excluded_request: Request | None
    ) -> tuple[ModelRef, RecordKey, RecordKey]:
        """Returns a model, and the keys of its test split and of its weights before any post-hoc fit."""
        model_config, row_count = self.sweep.model, len(self.dataset.splits[0].rows)
        architecture = self.architecture.without_backbone() if self.on_features else self.architecture
        train_key, test_key = self.plan_feature_cache() if self.on_features else self._decoded_split_keys
        data = self._build_training_data(train_key, test_key, self.on_features)
        if self.recipes:
            original_recipe, retrain_recipe = self.recipes
            recipe = original_recipe if excluded_request is None else retrain_recipe
            resources = self.sweep.resources.train
            initial_weights_key = (
                self._initial_weights_key
                if architecture.backbone and architecture.backbone.pretrained
                else None
            )
            excluded_request = excluded_request and replace(excluded_request, harmful=False)
            stage = TrainingStage(
                architecture,
                initial_weights_key,
                data,
                excluded_request,
                recipe,
                seed,
                resources.workers or 1,
                function=self.training_functions.get(recipe.use or ""),
                row_names=self._row_names if recipe.use else None,
            )
            work = WorkSize(
                row_count * (1 if architecture.head == "ridge" else recipe.epochs),
                batch_size=recipe.batch_size,
            )
            weights_key = self._add_job(
                stage, self.estimate_cost("models", "train", architecture, work, resources)
            )
        else:
            weights_key = self._initial_weights_key
        model_ref = ModelRef(architecture, weights_key, data)
        if isinstance(model_config.projection, PostHocProjectionConfig):
            work = WorkSize(inferred_rows=row_count * model_config.projection.post_hoc, seconds=0.2)
            projection_stage = FitProjectionStage(
                model_ref, excluded_request, model_config.projection.post_hoc, seed
            )
            model_ref = replace(
                model_ref,
                weights=self._add_job(
                    projection_stage,
                    self.estimate_cost("models", "attach", architecture, work, self.inference_resources),
                ),
            )
        return model_ref, test_key, weights_key

    @cached_property
    def initial_architecture(self) -> Architecture:
        """The architecture of the stored weights that initialize training, or are used unchanged."""
        return self.origin.build_initial_weights_stage(self.architecture).architecture

    @cached_property
    def _initial_weights_key(self) -> RecordKey:
        return self._add_job(
            self.origin.build_initial_weights_stage(self.architecture), self._initial_weights_cost
        )

    @property
    def _initial_weights_cost(self) -> JobCost:
        return self.estimate_cost(
            "data", "start", self.architecture, WorkSize(seconds=3), self.inference_resources
        )

    @cached_property
    def _row_names(self) -> RowNames:
        return RowNames.from_tables(self.dataset.catalog.train)

    @property
    def _sample_tables(self) -> tuple[SampleTable, SampleTable]:
        return self.dataset.catalog.train, self.dataset.catalog.test

    @cached_property
    def _cpu_slot(self) -> ResourceSlot:
        return ResourceSlot(self.sweep.resources.trial.cpus)

    def _list_shards(self) -> list[list[tuple[str, Shard]]]:
        """Returns the (digest, shard) pairs of the training split and of the test split."""
        return [
            list(zip(self._resolver.get_shard_digests(sample_table), sample_table.shards, strict=True))
            for sample_table in self._sample_tables
        ]

    @cached_property
    def _decode_seconds_per_row(self) -> float:
        image_size = self.dataset.catalog.side
        return _DECODE_SECONDS_PER_IMAGE + _DECODE_SECONDS_PER_PIXEL * image_size**2 if image_size else 1e-5

    @cached_property
    def _decode_preprocessing(self) -> ImagePreprocessing | None:
        backbone = self.architecture.backbone
        return get_decode_preprocessing(self.dataset, backbone.pixels if backbone else None)

    def _plan_shard_decode(self, shard_digest: str, shard: Shard) -> RecordKey:
        return self._add_job(
            DecodeShardStage(shard_digest, self._decode_preprocessing, shard),
            JobCost("data", self._cpu_slot, self._decode_seconds_per_row * len(shard), "pack"),
        )

    @property
    def _decoded_split_keys(self) -> tuple[RecordKey, RecordKey]:
        """The keys of the training and test splits as decoded inputs."""
        if None not in self._split_keys:
            shard_keys = [
                [self._plan_shard_decode(*digest_and_shard) for digest_and_shard in split]
                for split in self._list_shards()
            ]
            self._split_keys[None] = self._plan_split_indexes(shard_keys, "data")
        return self._split_keys[None]

    def _plan_feature_extraction(
        self, architecture: Architecture, weights_key: RecordKey
    ) -> tuple[RecordKey, RecordKey]:
        """Plans feature extraction with `weights_key`, and returns the training and test split keys."""
        is_trained = bool(self.recipes) and not self.on_features
        resources = (
            self.inference_resources if is_trained else select_extraction_resources(self.sweep, self.machine)
        )

        def plan_shard(shard_digest: str, shard: Shard) -> RecordKey:
            decoded_key = self._plan_shard_decode(shard_digest, shard) if is_trained else None
            work = WorkSize(
                inferred_rows=len(shard),
                seconds=0 if is_trained else self._decode_seconds_per_row * len(shard) / resources.cpus,
            )
            stage = ExtractFeaturesStage(
                architecture, weights_key, shard_digest, decoded_key, None if is_trained else shard
            )
            if names := self._resolver.scan_cache.find_scanned_features(shard, architecture, weights_key):
                cost = JobCost("features", self._cpu_slot, 0.02, "scanned features")
                return self._add_job(replace(stage, scanned_features=names), cost)
            return self._add_job(
                stage, self.estimate_cost("features", "features", architecture, work, resources)
            )

        if weights_key not in self._split_keys:
            self._split_keys[weights_key] = self._plan_split_indexes(
                [
                    [plan_shard(*digest_and_shard) for digest_and_shard in split]
                    for split in self._list_shards()
                ],
                "features",
            )
        return self._split_keys[weights_key]

    def _plan_split_indexes(
        self, shard_keys: list[list[RecordKey]], phase: Phase
    ) -> tuple[RecordKey, RecordKey]:
        cost = JobCost(phase, self._jobs[shard_keys[0][0]].cost.slot, 0.02, "split")
        train_key, test_key = (
            self._add_job(SplitIndexStage(tuple(keys), hash_array(labels), labels), cost)
            for keys, labels in zip(shard_keys, self.dataset.labels, strict=True)
        )
        return train_key, test_key
