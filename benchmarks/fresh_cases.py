"""The data, requests and ordinary trainings that `benchmarks.fresh` compares the method `fresh` with."""

import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView, rank_in_class
from unlearn_core.data.images.preprocessing import IMAGENET_PREPROCESSING, ImagePreprocessing
from unlearn_core.data.poisoning import add_trigger
from unlearn_core.data.splits import Request, Split
from unlearn_core.hardware import get_synchronized_time, select_device, select_precision
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.classifier import Classifier
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.initialization import UntrainedModel, build_untrained_model
from unlearn_core.training.recipes import Recipe
from unlearn_core.training.trainer import Trainer, build_optimizer

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
BACKDOOR_LABEL = 0
_VALIDATION_ROWS_PER_CLASS = 200


@dataclass(frozen=True)
class Case:
    """A network, its training data and its user's recipe: SGD with a cosine schedule, flips and crops."""

    name: str
    network: str
    image_size: int
    class_sizes: tuple[int, ...]
    epochs: int
    lr: float = 0.1
    batch_size: int = 128
    is_pretrained: bool = False
    is_class_weighted: bool = False
    poisoned_row_count: int = 0


CASES = {
    case.name: case
    for case in (
        Case("balanced", "small-cnn", 16, (500,) * 10, 40),
        Case(
            "imbalanced",
            "small-cnn",
            16,
            (2000, 1327, 881, 585, 388, 258, 171, 113, 75, 50),
            40,
            lr=0.05,
            is_class_weighted=True,
        ),
        Case("pretrained", "resnet18", 32, (100,) * 10, 10, lr=0.01, batch_size=64, is_pretrained=True),
        Case("backdoor", "small-cnn", 16, (500,) * 10, 40, poisoned_row_count=150),
        Case("resnet18", "resnet18", 32, (5000,) * 10, 60, lr=0.2, batch_size=256),
    )
}


def _read_image(size: int, path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def read_images(directory: Path, class_sizes: tuple[int, ...], size: int) -> tuple[np.ndarray, Tensor]:
    """Returns the first `class_sizes` images of each class in `directory`, as uint8, and their labels."""
    paths = [
        path
        for name, class_size in zip(CLASSES, class_sizes, strict=True)
        for path in sorted((directory / name).iterdir())[:class_size]
    ]
    labels = torch.arange(len(CLASSES)).repeat_interleave(torch.tensor(class_sizes))
    return np.stack([_read_image(size, path) for path in paths]), labels


class Experiment:
    """One case's splits and models. A fifth of CIFAR-10's test images are the validation rows."""

    def __init__(self, case: Case, cifar10: Path, cache_directory: Path, test_class_size: int = 1000) -> None:
        self.case, self._cache_directory, self.device = case, cache_directory, select_device()
        pixels = IMAGENET_PREPROCESSING if case.is_pretrained else ImagePreprocessing(size=case.image_size)
        self.pixels = pixels.model_copy(update={"size": case.image_size, "crop": 1.0})
        images, labels = read_images(cifar10 / "train", case.class_sizes, case.image_size)
        order = torch.randperm(len(labels), generator=seeds.generator("poison"))
        self.poisoned_rows = order[labels[order] != BACKDOOR_LABEL][: case.poisoned_row_count]
        labels[self.poisoned_rows] = BACKDOOR_LABEL
        images = add_trigger(images, np.isin(np.arange(len(labels)), self.poisoned_rows))
        self.train = self._build_split(images, labels, is_training_split=True)
        images, labels = read_images(cifar10 / "test", (test_class_size,) * len(CLASSES), case.image_size)
        held_out = self._build_split(images, labels)
        ranks = rank_in_class(labels, seeds.generator("validation")).to(self.device)
        is_validation = ranks < test_class_size * _VALIDATION_ROWS_PER_CLASS // 1000
        self.validation, self.test = held_out.select(is_validation), held_out.select(~is_validation)
        triggered = self._build_split(add_trigger(images, np.ones(len(labels), bool)), labels)
        self.triggered_validation, self.triggered_test = (
            triggered.rows.select(mask & (triggered.rows.y != BACKDOOR_LABEL))
            for mask in (is_validation, ~is_validation)
        )
        backbone = Backbone(
            name=f"{case.network}.tv_in1k" if case.is_pretrained else case.network,
            pretrained=case.is_pretrained,
            pixels=self.pixels,
            precision=select_precision(self.device),
        )
        self.architecture = Architecture(backbone=backbone, width=backbone.shape.width, classes=len(CLASSES))
        self._public_weights = (
            self.architecture.build_initial_model().backbone.state_dict() if case.is_pretrained else None
        )

    def _build_split(self, images: np.ndarray, labels: Tensor, is_training_split: bool = False) -> Split:
        labels = labels.to(self.device)
        rows = DatasetView.from_array(torch.from_numpy(images).to(self.device), labels, self.pixels)
        return Split(rows, labels, is_training_split)

    def build_untrained(self, seed: int) -> UntrainedModel:
        untrained = build_untrained_model(self.architecture, seed, self._public_weights)
        return untrained._replace(model=untrained.model.to(self.device))

    def parse_request(self, name: str) -> Request:
        """Parses a class's name, `random-COUNT-SEED` or `poisoned-PERCENT-SEED`."""
        if name in CLASSES:
            return Request("classes", (CLASSES.index(name),))
        kind, amount, seed = name.split("-")
        is_harmful = kind == "poisoned"
        rows = self.poisoned_rows if is_harmful else torch.arange(len(self.train.rows))
        row_count = len(rows) * int(amount) // 100 if is_harmful else int(amount)
        rows = rows[torch.randperm(len(rows), generator=seeds.generator("request", int(seed)))[:row_count]]
        return Request("samples", tuple(sorted(rows.tolist())), is_harmful)

    def get_reference(self, request_name: str | None, seed: int) -> tuple[Classifier, float]:
        """Returns the cached model that the user trains without the request, and the seconds it took."""
        path = self._cache_directory / f"{self.case.name}-{request_name or 'original'}-{seed}.safetensors"
        if not path.exists():
            rows = (
                self.train.divide(self.parse_request(request_name)).retain
                if request_name
                else self.train.rows
            )
            model, start_time = self.build_untrained(seed).model, get_device_seconds()
            _train_reference(model, rows, self.case, seed)
            tensors = {name: tensor.contiguous() for name, tensor in model.state_dict().items()}
            save_file({**tensors, "seconds": torch.tensor(get_device_seconds() - start_time)}, path)
        tensors = load_file(path)
        seconds = float(tensors.pop("seconds"))
        return self.architecture.load(tensors).to(self.device), seconds


def get_device_seconds() -> float:
    """Returns the process's CPU time, or the wall time where a GPU does the work."""
    return time.process_time() if select_device().type == "cpu" else get_synchronized_time()


def shrink_case(case: Case) -> Case:
    """Returns `case` with only enough rows and epochs for a smoke test."""
    return replace(
        case,
        name=f"small-{case.name}",
        class_sizes=tuple(min(class_size, 8) for class_size in case.class_sizes),
        epochs=1,
        poisoned_row_count=min(case.poisoned_row_count, 10),
    )


def _train_reference(model: Classifier, rows: DatasetView, case: Case, seed: int) -> None:
    recipe = Recipe(epochs=case.epochs, lr=case.lr, schedule="cosine")
    trainer = Trainer(
        model,
        build_optimizer("sgd", model.get_trainable_parameters(), case.lr, 0.9, 5e-4, nesterov=True),
        batch_size=case.batch_size,
        seed=seed,
        checkpointer=TrainingCheckpointer(),
        augment="flip-crop",
    )
    class_weights = (
        1 / rows.y.bincount(minlength=model.classes).clamp(min=1) if case.is_class_weighted else None
    )
    for epoch in range(case.epochs):
        trainer.run(
            rows,
            lambda batch: F.cross_entropy(model(batch.x), batch.y, class_weights),
            partial(recipe.compute_learning_rate, epoch),
        )
