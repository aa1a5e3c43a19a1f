"""Determines which weights of a model directory cannot have seen the data, by reproducing them."""

from dataclasses import dataclass, field
from pathlib import Path

from unlearn_core.data.images.preprocessing import ImageSize
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import ModelMetadata
from unlearn_core.model_directory.verifier import DirectoryVerifier
from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.comparison import are_weights_equal, get_backbone_weights
from unlearn_core.models.hugging_face.importer import open_hugging_face
from unlearn_core.models.hugging_face.repositories import is_published
from unlearn_core.models.user_networks import NetworkOptions
from unlearn_core.training.initialization import find_unaccounted_tensors


@dataclass
class WeightProvenance:
    """Compares weights with published or newly initialised ones. Metadata only selects the reference."""

    notes: list[str] = field(default_factory=list)
    _published: dict[tuple[str, ImageSize], Weights | None] = field(default_factory=dict)

    def load_published_weights(self, metadata: ModelMetadata) -> Weights | None:
        """Returns the published initial weights of the backbone in `metadata`, or None if unavailable."""
        architecture = metadata.to_architecture()
        backbone = architecture.backbone
        if backbone is None or not backbone.pretrained:
            return None
        if backbone.own and not (
            metadata.network and metadata.network.public and is_published(backbone.name)
        ):
            return None
        key = backbone.name, backbone.image_size
        if key not in self._published:
            try:
                checkpoint = (
                    open_hugging_face(backbone.name, Path(), NetworkOptions()) if backbone.own else None
                )
                start_architecture = (
                    checkpoint.backbone.to_published_architecture() if checkpoint else architecture
                )
                self._published[key] = get_backbone_weights(
                    start_architecture.build_initial_model(checkpoint.weights if checkpoint else None)
                )
            except Exception as error:  # each hub's client has errors of its own
                self._published[key] = None
                self.notes.append(
                    f"The published weights of {backbone.name} could not be loaded ({type(error).__name__}), "
                    "so its backbone counts as trained on the data, and controls start from random weights."
                )
        return self._published[key]

    def has_clean_backbone(self, model_directory: ModelDirectory) -> bool:
        """Whether the backbone has no weights, or exactly the published or the randomly initialised ones."""
        weights, network = get_backbone_weights(model_directory.model), model_directory.metadata.network
        if not weights:
            return not find_unaccounted_tensors(
                model_directory.metadata.to_architecture(), has_public_weights=True
            )
        if network is None:
            return False
        if network.pretrained:  # a user's checkpoint has no published weights, so nothing can clear it
            return are_weights_equal(weights, self.load_published_weights(model_directory.metadata) or {})
        initial_models = (
            model_directory.metadata.to_architecture().build(seed)
            for seed in _get_candidate_seeds(model_directory)
        )
        return any(are_weights_equal(weights, get_backbone_weights(model)) for model in initial_models)

    def has_clean_neck(self, model_directory: ModelDirectory) -> bool:
        """Whether the model has no neck, or one that still has its initial weights, as with a ridge head."""
        weights = model_directory.model.neck.state_dict()
        initial_models = (
            model_directory.metadata.to_architecture().without_backbone().build(seed)
            for seed in _get_candidate_seeds(model_directory)
        )
        return not weights or any(
            are_weights_equal(weights, model.neck.state_dict()) for model in initial_models
        )


def _get_candidate_seeds(model_directory: ModelDirectory) -> set[int]:
    """Returns the seeds that may have initialised the weights. A wrong one can only fail to match."""
    assert model_directory.source
    source = DirectoryVerifier(model_directory.source, model_directory.metadata).first_receipt.get("source")
    seed = source.get("seed") if isinstance(source, dict) else None
    return {0, seed} if isinstance(seed, int) else {0}
