"""CIFAR-10 in memory, for benchmarks that need only `unlearn_core`."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from benchmarks.timing import BenchmarkContext
from unlearn_core import seeds
from unlearn_core.data.catalog import SampleTable
from unlearn_core.data.dataset_view import DatasetView, rank_in_class
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.sources import DataLocation, ReadOptions, open_source, resolve_location
from unlearn_core.data.sources.base import build_catalog
from unlearn_core.hardware import select_device, select_precision
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.classifier import Classifier

PIXELS = ImagePreprocessing(size=32)


@dataclass(frozen=True, kw_only=True)
class CoreBenchmarkContext(BenchmarkContext):
    noise: bool
    """Whether random images replace CIFAR-10, on a host that cannot download it."""
    small: bool
    """Whether to use only enough images for a smoke test."""


def is_small(context: BenchmarkContext) -> bool:
    return isinstance(context, CoreBenchmarkContext) and context.small


def _generate_noise_images(images_per_class: int) -> DatasetView:
    shape, generator = (10 * images_per_class, 32, 32, 3), seeds.generator("noise", images_per_class)
    images = torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    return DatasetView.from_array(
        images.to(select_device()),
        torch.arange(10).repeat_interleave(images_per_class).to(select_device()),
        PIXELS,
    )


def load_cifar10(
    context: BenchmarkContext, train_per_class: int = 5000, test_per_class: int = 1000
) -> tuple[DatasetView, DatasetView]:
    """Returns `train_per_class` and `test_per_class` images of each class, on the selected device."""
    if isinstance(context, CoreBenchmarkContext) and context.noise:
        return _generate_noise_images(train_per_class), _generate_noise_images(test_per_class)
    location = resolve_location(context.cifar10) if context.cifar10 else DataLocation("cifar10")
    catalog = build_catalog(open_source(location, ReadOptions(downloads=context.kept)))

    def read_rows(listing: SampleTable, images_per_class: int) -> DatasetView:
        ranks = rank_in_class(torch.from_numpy(listing.labels), seeds.generator("benchmark"))
        listing = listing.select((ranks < images_per_class).numpy())
        images = np.concatenate([shard.read(PIXELS)[0] for shard in listing.shards])
        return DatasetView.from_array(
            *(torch.from_numpy(array).to(select_device()) for array in (images, listing.labels)), PIXELS
        )

    return read_rows(catalog.train, train_per_class), read_rows(catalog.test, test_per_class)


def to_plain_module(model: Classifier) -> nn.Module:
    """Converts `model` to an ordinary float32 module, as a user would have it."""
    module = nn.Sequential(model.backbone, nn.Linear(*model.head.weight.shape[::-1]))
    module[1].load_state_dict(model.head.state_dict())
    return module.to(select_device(), memory_format=torch.contiguous_format)


def build_classifier(name: str, size: int = 32, classes: int = 10, seed: int = 0) -> Classifier:
    """Builds an untrained classifier with the backbone `name`, as a sweep would on this host."""
    backbone = Backbone(
        name=name,
        pretrained=False,
        pixels=ImagePreprocessing(size=size),
        precision=select_precision(select_device()),
    )
    architecture = Architecture(backbone=backbone, width=backbone.shape.width, classes=classes)
    return architecture.build(seed).to(select_device())
