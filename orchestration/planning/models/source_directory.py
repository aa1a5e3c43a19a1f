"""Opens the model directory of `model.from`, and the public weights of `model.began_from`."""

from dataclasses import dataclass
from pathlib import Path

import torch

from orchestration.config.variants import SweepVariant
from orchestration.planning.data.locations import locate_read_errors, resolve_local_file, resolve_path_or_uri
from orchestration.stages.user_code import UserCode, enable_user_imports
from unlearn_core.deletion.checking.weight_provenance import WeightProvenance
from unlearn_core.errors import InputError
from unlearn_core.hardware import Precision
from unlearn_core.model_directory.content_ledger import ContentLedger
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.model_directory.metadata import METADATA_FILE, WEIGHTS_FILE, ModelMetadata, read_metadata
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.classifier import MASKED_SCORE
from unlearn_core.models.public_weights import PublicWeights, open_public_weights
from unlearn_core.models.sources import get_user_module
from unlearn_core.models.sources.transformers_models import HF_PREFIX


@dataclass(frozen=True)
class SourceModelDirectory:
    """A model directory that is a sweep's original."""

    location: str
    metadata: ModelMetadata
    architecture: Architecture
    weights: Weights
    """The state dict of a `Classifier`."""
    code: UserCode | None
    has_clean_backbone: bool
    """Whether it has no backbone, or one that is known never to have been trained on the data."""
    picks_one_class: bool
    content_ledger: ContentLedger | None

    @property
    def digest(self) -> str:
        return self.metadata.sha256[WEIGHTS_FILE]


def capture_model_directory_code(variant: SweepVariant) -> UserCode | None:
    """Captures the user's modules that build the network of `model.from`, if it has a factory."""
    network = read_metadata(_get_local_directory(variant)).network
    module = get_user_module(network.name) if network else None
    return None if module is None else UserCode.capture(module, variant.root.base_directory)


def open_source_directory(
    variant: SweepVariant, precision: Precision, preloaded_directory: ModelDirectory | None
) -> SourceModelDirectory | None:
    """Opens the model directory of `model.from`, if it is set, or reuses `preloaded_directory`."""
    if not variant.sweep.model.folder:
        return None
    with locate_read_errors(variant.root, ("model", "from")):
        code = capture_model_directory_code(variant)
        with enable_user_imports(code):
            preloaded_directory = preloaded_directory or ModelDirectory.from_path(
                _get_local_directory(variant)
            )
            # A ridge head becomes a plain layer, since only its ledger records which rows may be subtracted.
            directory = preloaded_directory.replace_model(preloaded_directory.model, None)
            architecture = _add_runtime_fields(directory.metadata.to_architecture(), precision, code)
            network = directory.metadata.network
            is_clean = bool(
                network and network.public and network.frozen
            ) or WeightProvenance().has_clean_backbone(directory)
    model = directory.model
    if (bias := getattr(model.head, "bias", None)) is not None:
        with torch.no_grad():  # a mask that is folded into the bias would dominate further training
            model.masked |= model.get_dropped_outputs() & (bias < 0.99 * MASKED_SCORE)  # bfloat16 rounds it
            bias[model.masked] = 0
    location = resolve_path_or_uri(variant.root, ("model", "from"))
    return SourceModelDirectory(
        location,
        directory.metadata,
        architecture,
        model.state_dict(),
        code,
        is_clean,
        preloaded_directory.is_single_label,
        preloaded_directory.content_ledger,
    )


def open_began_from_weights(
    variant: SweepVariant, backbone: Backbone | None, model_weights: Weights, code: UserCode | None
) -> PublicWeights | None:
    """Opens the weights of `model.began_from`, or returns None if it is unset.

    Args:
        variant: One combination of the sweep file's values.
        backbone: The network of the already trained model.
        model_weights: That network's weights.
        code: The user's modules that build it.
    """
    if not (began_from := variant.sweep.model.began_from):
        return None
    keys = ("model", "began_from")
    with locate_read_errors(variant.root, keys), enable_user_imports(code):
        if backbone is None or backbone.own is None:
            raise InputError(
                "this is for a network of your own; any other records what it began from",
                code="inapplicable_key",
            )
        is_model_name = began_from == "imagenet" or began_from.startswith(HF_PREFIX)
        weights_source = began_from if is_model_name else resolve_local_file(variant.root, keys)[0]
        return open_public_weights(backbone, weights_source, model_weights, variant.root.base_directory)


def _get_local_directory(variant: SweepVariant) -> Path:
    location = resolve_path_or_uri(variant.root, ("model", "from"))
    if location.startswith("s3://"):
        raise InputError(
            f"a model folder must be on disk, with its {METADATA_FILE}; `submit` ships a relative path",
            code="unsupported_location",
        )
    return Path(location)


def _add_runtime_fields(
    architecture: Architecture, precision: Precision, code: UserCode | None
) -> Architecture:
    """Returns `architecture` with the FLOPs, `code` digest and `precision`, which model metadata omits."""
    backbone = architecture.backbone
    if backbone is None:
        return architecture
    user_network = backbone.own and backbone.own.model_copy(
        update={"flops": backbone.shape.flops, "code": code.digest if code else None}
    )
    backbone = backbone.model_copy(
        update={"own": user_network, "precision": precision if backbone.pixels else "float32"}
    )
    return architecture.model_copy(update={"backbone": backbone})
