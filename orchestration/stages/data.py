"""The stages that decode data, extract features and index splits, and the data of harm checks."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, cast

import numpy as np
import torch

from orchestration.stages.base import Stage, StageOutput
from orchestration.stages.keys import StoredName, exclude_from_key
from orchestration.stages.workspace import Workspace
from orchestration.store.records import RecordKey
from orchestration.store.scans import read_scanned_features
from unlearn_core.data.catalog import Shard
from unlearn_core.data.dataset_view import DatasetView, InputArray
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.io.containers import ContainerImages
from unlearn_core.data.io.encoded_images import EncodedImages, StreamingImageArray
from unlearn_core.errors import InputError
from unlearn_core.hardware import get_synchronized_time
from unlearn_core.models.architecture import Architecture


def _build_shard_output(values: torch.Tensor, seconds: float = 0.0) -> StageOutput:
    return StageOutput({"shape": list(values.shape), "backbone_s": seconds}, {"x": values})


def read_shard(shard: Shard, expected_digest: str, pixels: ImagePreprocessing | None) -> torch.Tensor:
    """Decodes `shard`. Raises `InputError` if its digest differs from the planned `expected_digest`."""
    values, actual_digest = shard.read(pixels)
    _validate_shard_digest(actual_digest, expected_digest)
    return torch.from_numpy(np.require(values, requirements="W"))


def _validate_shard_digest(actual_digest: str, expected_digest: str) -> None:
    if actual_digest != expected_digest:
        raise InputError(
            "the data changed while the sweep was reading it; run the command again", code="data_changed"
        )


@dataclass(frozen=True)
class DecodeShardStage(Stage):
    """Decodes one shard of the user's data, and stores it as a tensor."""

    kind = "pack"
    version = 1

    shard_digest: Annotated[str, StoredName("content")]
    """The digest of `shard`, which replaces it in the key."""
    preprocessing: Annotated[ImagePreprocessing | None, StoredName("pixels")]
    shard: Shard = exclude_from_key()

    def run(self, workspace: Workspace) -> StageOutput:
        return _build_shard_output(read_shard(self.shard, self.shard_digest, self.preprocessing))


@dataclass(frozen=True)
class ExtractFeaturesStage(Stage):
    """Stores a backbone's outputs for one shard of images, in float16."""

    kind = "features"
    version = 1

    architecture: Annotated[Architecture, StoredName("architecture")]
    weights: Annotated[RecordKey, StoredName("weights")]
    shard_digest: Annotated[str, StoredName("content")]
    decoded_shard_key: Annotated[RecordKey | None, StoredName("packed")]
    """The decoded images, if training needs them anyway. If not, `shard` is decoded here and not stored."""
    shard: Shard | None = exclude_from_key()
    scanned_features: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """The blobs in which `ScanContainersStage` left the features of the files of `shard`."""
    started_images: StreamingImageArray | None = field(default=None, compare=False, repr=False)

    def start_reading(self, workspace: Workspace) -> "ExtractFeaturesStage":
        if isinstance(self.shard, EncodedImages) and not self.scanned_features:
            with suppress(InputError, OSError):  # `run` reports it
                return replace(self, started_images=cast(StreamingImageArray, self._load_images(workspace)))
        return self

    def run(self, workspace: Workspace) -> StageOutput:
        if self.scanned_features and isinstance(self.shard, ContainerImages):
            digests = self.shard.compute_row_digests(np.arange(len(self.shard)))
            if stored := read_scanned_features(workspace.store, self.scanned_features, digests):
                return _build_shard_output(*stored)
        images = self.started_images or self._load_images(workspace)
        features, seconds = compute_features(workspace, self.architecture, self.weights, images)
        if isinstance(images, StreamingImageArray):
            _validate_shard_digest(images.compute_digest(), self.shard_digest)
        return _build_shard_output(features, seconds)

    def _load_images(self, workspace: Workspace) -> InputArray:
        assert self.architecture.backbone
        pixels = self.architecture.backbone.pixels
        if self.shard is None:
            return workspace.store.load_tensors(self.decoded_shard_key or "")["x"]
        if isinstance(self.shard, EncodedImages) and pixels:
            # Prefetching threads overlap decoding with GPU compute. On a CPU the two would compete for cores.
            return StreamingImageArray(self.shard, pixels, ahead=workspace.device.type != "cpu")
        return read_shard(self.shard, self.shard_digest, pixels)


def compute_features(
    workspace: Workspace, architecture: Architecture, weights: RecordKey, images: InputArray
) -> tuple[torch.Tensor, float]:
    """Returns the features [n, d] of `images` in float16, and the seconds that the backbone took."""
    assert architecture.backbone
    model, labels = (
        workspace.get_model(architecture, weights),
        torch.zeros(images.shape[0], device=workspace.device),
    )
    rows = DatasetView.from_array(images, labels, architecture.backbone.pixels)
    start_time = get_synchronized_time()
    features = model.over(rows, model.embed).half()
    seconds = get_synchronized_time() - start_time
    if not features.isfinite().all():
        raise FloatingPointError("the backbone's features are not finite in float16")
    return features, seconds - (images.seconds if isinstance(images, StreamingImageArray) else 0)


@dataclass(frozen=True)
class SplitIndexStage(Stage):
    """Stores the labels of the training or the test part, and the keys of its shards in order."""

    kind = "split"
    version = 1

    shards: Annotated[tuple[RecordKey, ...], StoredName("shards")]
    labels_digest: Annotated[str, StoredName("labels_digest")]
    labels: np.ndarray = exclude_from_key()
    """[3, n] each row's class, its sub-class, and whether it is validation data."""

    def run(self, workspace: Workspace) -> StageOutput:
        shards = [workspace.store.require(key) for key in self.shards]
        result = {
            "shards": self.shards,
            "lengths": [shard["shape"][0] for shard in shards],
            "shape": max(shard["shape"][1:] for shard in shards),
            "backbone_s": sum(shard["backbone_s"] for shard in shards),
        }
        return StageOutput(
            result, dict(zip(("y", "subclass", "held"), torch.tensor(self.labels), strict=True))
        )


@dataclass(frozen=True)
class HarmData:
    """References data that shows the effect of harmful rows. The store never holds a copy."""

    shard_digests: Annotated[tuple[str, ...], StoredName("contents")]
    """The hash of each shard."""
    labels_digest: Annotated[str, StoredName("labels_digest")]
    preprocessing: Annotated[ImagePreprocessing | None, StoredName("pixels")]
    frozen: Annotated[tuple[Architecture, RecordKey] | None, StoredName("frozen")]
    """The backbone and its weights, if the models take its features."""
    shards: tuple[Shard, ...] = exclude_from_key()
    labels: tuple[int, ...] = exclude_from_key()

    def build(self, workspace: Workspace) -> DatasetView:
        """Returns the rows in the input format of the table's models."""
        shard_tensors = [
            read_shard(*shard_and_digest, self.preprocessing)
            for shard_and_digest in zip(self.shards, self.shard_digests, strict=True)
        ]
        if self.preprocessing:
            image_size = max(tensor.shape[1] for tensor in shard_tensors)
            shard_tensors = [
                self.preprocessing.resize_to_side(tensor, image_size) for tensor in shard_tensors
            ]
        rows = DatasetView.from_array(
            torch.cat(shard_tensors), torch.tensor(self.labels, device=workspace.device), self.preprocessing
        )
        return workspace.get_model(*self.frozen).extract_features(rows) if self.frozen else rows
