"""The models that the audit is evaluated on. Their data and weights are cached on disk.

In each setting, one set of models serves three requests: they are trained without one class, without some
random samples and without some users. A user is five rows with wrong labels, which only memorisation fits.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.splits import Request, Split
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.classifier import Classifier
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.fast_recipe import FastRecipe, train_with_fast_recipe
from unlearn_core.training.initialization import InitializationKind
from unlearn_core.training.recipes import Recipe
from unlearn_core.training.trainer import Trainer, build_optimizer

CLASS_COUNT, ROWS_PER_USER, SAMPLE_COUNT = 10, 5, 150
_IMAGES_PER_CLASS, _VALIDATION_PER_CLASS = 500, 150
_PIXELS = ImagePreprocessing(size=16)
RequestName = Literal["class", "samples", "users"]


@dataclass(frozen=True)
class Setting:
    """A network, its training data and the class to forget."""

    start: InitializationKind
    """`frozen` trains a neck on ResNet-18's features, and the others train `small-cnn` at 16 pixels."""
    row_count: int
    epochs: int
    label: int
    user_count: int = 20


SETTINGS = {
    "neck": Setting("frozen", 3500, 20, label=2),
    "neck-small": Setting("frozen", 1200, 40, label=8),
    "neck-200-users": Setting("frozen", 3500, 40, label=4, user_count=200),
    "scratch": Setting("scratch", 3000, 12, label=5),
    "pretrained": Setting("pretrained", 1200, 10, label=7),
}


@dataclass(frozen=True)
class Variant:
    """How a training differs from the original's."""

    length: float = 1.0
    optimizer: Literal["sgd", "adam", "adamw"] | None = None
    weight_decay: float | None = None
    augment: bool = False
    smoothing: float = 0.0
    weighs_classes: bool = False


VARIANTS = {
    "same": Variant(),
    "short": Variant(length=0.4),
    "long": Variant(length=5, augment=True),
    "sgd": Variant(length=0.7, optimizer="sgd", weight_decay=5e-3),
    "adamw": Variant(length=0.7, optimizer="adamw", weight_decay=0.05),
    "augmented": Variant(length=1.5, augment=True),
    "smoothed": Variant(smoothing=0.1),
    "weighted": Variant(length=0.7, weighs_classes=True),
}


class ModelZoo:
    """The models of one `setting` on ten classes of the image folder `images`, which has `train/`."""

    def __init__(self, images: Path, public_images: Path, setting: str, cache_directory: Path) -> None:
        self._images, self._public_images, self._cache_directory = images, public_images, cache_directory
        self.setting, self.directory = SETTINGS[setting], cache_directory / f"{images.name}-{setting}"
        self.directory.mkdir(parents=True, exist_ok=True)
        is_frozen = self.setting.start == "frozen"
        backbone = Backbone(name="small-cnn", pretrained=False, pixels=_PIXELS, precision="float32")
        self._architecture = Architecture(
            backbone=None if is_frozen else backbone,
            width=512 if is_frozen else 128,
            classes=CLASS_COUNT,
            neck=128 if is_frozen else None,
        )
        rows = self._load_rows(images, is_frozen)
        self.validation = rows.select(slice(CLASS_COUNT * _VALIDATION_PER_CLASS))
        train = rows.select(slice(len(self.validation), len(self.validation) + self.setting.row_count))
        others = train.index[train.y != self.setting.label]
        user_row_count = ROWS_PER_USER * self.setting.user_count
        self.requests: dict[RequestName, Request] = {
            "class": Request("classes", (self.setting.label,)),
            "samples": Request("samples", tuple(others[-SAMPLE_COUNT:].tolist())),
            "users": Request("samples", tuple(others[:user_row_count].tolist())),
        }
        kept_labels = torch.tensor([label for label in range(CLASS_COUNT) if label != self.setting.label])
        shifts = torch.randint(1, CLASS_COUNT - 1, (len(train),), generator=seeds.generator("wrong labels"))
        wrong_labels = kept_labels[(torch.searchsorted(kept_labels, train.y) + shifts) % len(kept_labels)]
        labels = torch.where(torch.isin(train.index, others[:user_row_count]), wrong_labels, train.y)
        self._train = Split(train.relabel(labels), labels, is_training_split=True)

    def select_rows(self, name: RequestName | None = None) -> DatasetView:
        """Returns the rows that no request names, together with those of the request `name`."""
        masks = [self._train.get_forget_mask(self.requests[key]) for key in self.requests if key != name]
        return self._train.rows.select(~torch.stack(masks).any(0))

    def build_model(self, seed: int) -> Classifier:
        model = self._architecture.build(seed)
        if self.setting.start == "pretrained":
            model.backbone.load_state_dict(self._public_model.backbone.state_dict())
        return model

    def load_or_train(self, name: str, rows: DatasetView, recipe: Variant | FastRecipe) -> Classifier:
        """Returns the model `name`, which is trained on `rows` unless it is cached."""
        seed = seeds.derive_seed(name)
        return self.load_or_create(
            name, lambda: self._train_model(self.build_model(seed), rows, recipe, seed)
        )

    def load_or_create(self, name: str, create_model: Callable[[], Classifier]) -> Classifier:
        file = self.directory / f"{name}.safetensors"
        if not file.exists():
            start_time, weights = time.process_time(), create_model().state_dict()
            save_file({key: tensor.contiguous() for key, tensor in weights.items()}, file)
            print(f"{self.directory.name} {name}: {time.process_time() - start_time:.1f} s", flush=True)
        model = self._architecture.build(0)
        model.load_state_dict(load_file(file))
        return model.eval()

    @cached_property
    def _public_model(self) -> Classifier:
        """A network that was trained on the other data set."""
        rows, recipe = (
            self._load_rows(self._public_images, False),
            FastRecipe(epochs=5, lr=0.01, backbone_lr=0.02),
        )
        return self.load_or_create(
            "public", lambda: self._train_model(self._architecture.build(0), rows, recipe, 0)
        )

    def _train_model(
        self, model: Classifier, rows: DatasetView, variant: Variant | FastRecipe, seed: int
    ) -> Classifier:
        if isinstance(variant, FastRecipe):
            train_with_fast_recipe(model, rows, variant, seed)
            return model
        start = self.setting.start
        name = variant.optimizer or ("sgd" if start == "scratch" else "adam")
        recipe = Recipe(
            epochs=round(variant.length * self.setting.epochs),
            lr=0.003 if name != "sgd" else 0.1 if start == "scratch" else 0.03,
            schedule="one-cycle",
        )
        decay = variant.weight_decay or (5e-4 if name == "sgd" else 0.0)
        trainer = Trainer(
            model,
            build_optimizer(name, model.get_trainable_parameters(), recipe.lr, 0.9, decay, True),
            batch_size=64,
            seed=seed,
            checkpointer=TrainingCheckpointer(),
            augment="flip-crop" if variant.augment and rows.pixels else "none",
        )
        weights = torch.linspace(0.5, 2, CLASS_COUNT) if variant.weighs_classes else None
        for epoch in range(recipe.epochs):
            trainer.run(
                rows,
                lambda batch: F.cross_entropy(
                    model(batch.x), batch.y, weights, label_smoothing=variant.smoothing
                ),
                lambda progress, epoch=epoch: recipe.compute_learning_rate(epoch, progress),
            )
        return model

    def _load_rows(self, images: Path, as_features: bool) -> DatasetView:
        """Returns the images of ten classes, or their features, with the classes interleaved."""
        file = self._cache_directory / f"{images.name}-{'features' if as_features else 'images'}.safetensors"
        if not file.exists():
            save_file(
                {
                    "x": _extract_features(_read_images(images, 64))
                    if as_features
                    else _read_images(images, 16)
                },
                file,
            )
        x = load_file(file)["x"]
        return DatasetView.from_array(x, torch.arange(len(x)) % CLASS_COUNT, None if as_features else _PIXELS)


def _read_images(images: Path, size: int) -> Tensor:
    directories = sorted((images / "train").iterdir())
    files = [
        sorted(path.iterdir())[:_IMAGES_PER_CLASS] for path in directories[:: len(directories) // CLASS_COUNT]
    ]
    arrays = [
        np.asarray(Image.open(file).convert("RGB").resize((size, size)))
        for row in zip(*files, strict=True)
        for file in row
    ]
    return torch.from_numpy(np.stack(arrays))


@torch.no_grad()
def _extract_features(images: Tensor) -> Tensor:
    network = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    return torch.cat(
        [network((batch.permute(0, 3, 1, 2) / 255 - 0.45) / 0.225) for batch in images.split(50)]
    )
