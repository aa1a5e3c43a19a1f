"""Resolves the source of a variant's original, and which of its weights may have seen the data."""

from functools import cached_property
from typing import Any

from orchestration.config.variants import SweepVariant
from orchestration.planning.data.locations import resolve_path_or_uri
from orchestration.planning.models.architectures import (
    capture_checkpoint_code,
    get_trained_model_classes,
    open_checkpoint,
)
from orchestration.planning.models.source_directory import open_began_from_weights, open_source_directory
from orchestration.stages.base import Stage
from orchestration.stages.models import InitialWeightsStage, ModelDirectoryWeightsStage
from unlearn_core.data.class_names import ClassNameIndex, build_class_index
from unlearn_core.hardware import Precision
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.layout import USER_NETWORK_PREFIX
from unlearn_core.models.architecture import Architecture
from unlearn_core.models.hugging_face.repositories import is_published
from unlearn_core.models.outputs import TaskType, is_softmax_trained


class ModelOrigin:
    """Opens what a `model` section names: a checkpoint or a model directory, and any public weights."""

    def __init__(
        self, variant: SweepVariant, precision: Precision, preloaded_directory: ModelDirectory | None
    ) -> None:
        self._variant, self._model_config = variant, variant.sweep.model
        self.code = capture_checkpoint_code(variant)
        """The user's modules that build the network."""
        self.checkpoint = open_checkpoint(variant, precision, self.code)
        self.directory = open_source_directory(variant, precision, preloaded_directory)
        backbone, weights = None, {}
        if self.checkpoint:
            backbone, weights = self.checkpoint.backbone, self.checkpoint.weights
        elif self.directory:
            self.code, backbone = self.directory.code, self.directory.architecture.backbone
            weights = {
                name.removeprefix(USER_NETWORK_PREFIX): tensor
                for name, tensor in self.directory.weights.items()
                if name.startswith(USER_NETWORK_PREFIX)
            }
        self._public_weights = open_began_from_weights(variant, backbone, weights, self.code)

    @property
    def classes(self) -> ClassNameIndex | None:
        """The class names of an already trained model, or None if they are the data's."""
        return (
            build_class_index(self.directory.metadata.classes)
            if self.directory
            else get_trained_model_classes(self._variant, self.checkpoint)
        )

    @cached_property
    def has_clean_backbone(self) -> bool:
        """Whether the model is already trained, and that training did not update its backbone, if any."""
        if self._public_weights:
            return self._public_weights.are_unchanged
        return bool(self.directory and self.directory.has_clean_backbone)

    @property
    def may_have_seen_data(self) -> bool:
        """Whether the weights that training starts from may have been trained on the sweep's data."""
        model_config, backbone = self._model_config, self.checkpoint.backbone if self.checkpoint else None
        if model_config.may_have_seen_data or model_config.public_weights:
            return model_config.may_have_seen_data
        return bool(backbone and backbone.pretrained and not is_published(backbone.name))

    @property
    def is_public(self) -> bool:
        """Whether a user's network, if any, is known to have been initialized without the data."""
        is_user_network = self.checkpoint is not None or self.code is not None
        return self.has_clean_backbone or (is_user_network and not self.may_have_seen_data)

    @property
    def task(self) -> TaskType | None:
        """How the scores of a user's own model are read, if that is known."""
        if self.directory:
            return self.directory.metadata.task
        return self.checkpoint.task if self.checkpoint and not self._model_config.train else "single-label"

    @cached_property
    def is_single_label(self) -> bool:
        """Whether there is evidence that the original's scores go through one softmax."""
        if self.directory:
            return self.directory.picks_one_class
        if self.task or not self.checkpoint:
            return self.task != "multi-label"
        backbone = self.checkpoint.backbone
        assert backbone.own
        if backbone.gives_scores:
            return False
        head_model, head_name = (
            backbone.to_published_architecture().without_backbone().build(seed=0),
            backbone.own.head,
        )
        if not backbone.has_one_logit:
            head_model.head.load_state_dict(
                {
                    name: self.checkpoint.weights[f"{head_name}.{name}"]
                    for name in head_model.head.state_dict()
                }
            )
        return backbone.has_one_logit or is_softmax_trained(head_model)

    @property
    def metadata_fields(self) -> dict[str, Any]:
        """The format of the user's own model, as JSON fields for an export's metadata."""
        if self.directory:
            metadata = self.directory.metadata
            return metadata.model_dump(
                mode="json", include={"form", "task", "one_logit", *(() if metadata.network else ("prefix",))}
            )
        if not self.checkpoint:
            return {}
        checkpoint_format = self.checkpoint.form
        if self._model_config.train:  # trained weights need not keep the checkpoint's dtypes
            checkpoint_format = checkpoint_format.model_copy(update={"types": {}})
        return {"form": checkpoint_format.model_dump(mode="json"), "task": self.task}

    @property
    def source_descriptions(self) -> list[str]:
        """Descriptions of the user's own copies of the original."""
        if self.checkpoint and self._model_config.weights not in (None, "imagenet"):
            return [f"the checkpoint {resolve_path_or_uri(self._variant.root, ('model', 'weights'))}"]
        if self.checkpoint:
            return [self.checkpoint.location] if self.may_have_seen_data else []
        return (
            [f"the model folder {self.directory.location}", *self.directory.metadata.copies]
            if self.directory
            else []
        )

    def build_initial_weights_stage(
        self, architecture: Architecture
    ) -> InitialWeightsStage | ModelDirectoryWeightsStage:
        """Returns the stage of the weights that initialize training, or are used unchanged."""
        if self.directory:
            return ModelDirectoryWeightsStage(architecture, self.directory.digest, self.directory.weights)
        assert architecture.backbone
        # With only its published head, all heads and necks share the backbone's features.
        return InitialWeightsStage(
            architecture.backbone.to_published_architecture(),
            self.checkpoint.weights if self.checkpoint else None,
        )

    def build_public_weights_stage(self, architecture: Architecture) -> Stage | None:
        """Returns the stage of the original's initial weights, if they never saw the data."""
        backbone = architecture.backbone
        if self._public_weights:
            return InitialWeightsStage(
                self._public_weights.backbone.to_published_architecture(), self._public_weights.weights
            )
        if self.directory:
            is_library_backbone = backbone and backbone.pretrained and not backbone.own
            return (
                InitialWeightsStage(backbone.to_published_architecture(), None)
                if backbone and is_library_backbone
                else None
            )
        is_public = backbone and backbone.pretrained and not self.may_have_seen_data
        return self.build_initial_weights_stage(architecture) if is_public else None
