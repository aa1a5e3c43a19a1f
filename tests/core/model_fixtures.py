"""Small trained models with their data, and helpers that run a method on one."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.data.splits import Request, Split
from unlearn_core.methods import METHODS, Method
from unlearn_core.models.architecture import Architecture, Backbone
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import HeadName
from unlearn_core.pipeline.apply import MethodRun
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.pipeline.trial import TrialContext
from unlearn_core.training.recipes import Recipe, train_model

HEADS = ("sfx-ce", "sfx-mse", "cos-ce", "cos-mse", "orc-ce", "orc-mse", "msl-mse")
HEAD_AGNOSTIC_METHODS = [name for name, method_class in METHODS.items() if method_class.only_head is None]
CLASS_3_REQUEST = Request("classes", (3,))
MULTI_CLASS_REQUEST = Request("classes", (2, 7, 9))
SUBCLASS_REQUEST = Request("subclasses", (7,))
SAMPLE_REQUEST = Request("samples", tuple(range(0, 100, 7)))

_FAST_OPTIONS = {"noise_size": 4, "noise_steps": 1, "noise_copies": 2, "fisher_samples": 4, "draws": 2}


def build_fast_method(name: str, **options: Any) -> Method:
    """Returns the method `name` with small iteration counts, and several batches in each epoch."""
    method_class = METHODS[name]
    values = {**_FAST_OPTIONS, "epochs": 2, "batch_size": 32, **({"alpha": 1.5} if name == "ssd" else {})}
    return method_class(
        **{**{key: value for key, value in values.items() if key in method_class.model_fields}, **options}
    )


def copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def find_changed_tensors(before: dict[str, Tensor], model: nn.Module) -> set[str]:
    """Returns the names of the tensors of `model` that are not bit-identical to `before`."""
    after = model.state_dict()
    common = before.keys() & after.keys()
    return (before.keys() ^ after.keys()) | {name for name in common if not before[name].equal(after[name])}


def measure_model_accuracy(model: Classifier, rows: DatasetView) -> float:
    return int((model.over(rows).argmax(1) == rows.y).sum()) / len(rows)


@dataclass(frozen=True)
class ModelFixture:
    model: Classifier
    train: Split
    validation: Split

    def select_first(self, count: int) -> "ModelFixture":
        return replace(self, train=self.train.select(torch.arange(len(self.train.rows)) < count))

    def on_features(self) -> "ModelFixture":
        train, validation = (
            replace(split, rows=self.model.extract_features(split.rows))
            for split in (self.train, self.validation)
        )
        return ModelFixture(self.model.without_backbone(), train, validation)

    def run(
        self, method: Method, request: Request = CLASS_3_REQUEST, seed: int = 0, **options: Any
    ) -> MethodRun:
        return MethodRun(
            method, self.model, UnlearningRequest.from_split(self.train, request), seed, **options
        )

    def unlearn(
        self, method: Method, request: Request = CLASS_3_REQUEST, seed: int = 0, **options: Any
    ) -> Classifier:
        return self.run(method, request, seed, **options).run_to_completion().model

    def build_trial_context(self, *steps: Request, **options: Any) -> TrialContext:
        is_correct = self.model.over(self.validation.rows).argmax(1) == self.validation.rows.y
        return TrialContext(
            self.model, self.train, self.validation, is_correct, steps or [CLASS_3_REQUEST], 0, **options
        )


def _train_fixture(
    architecture: Architecture, x: Tensor, y: Tensor, count: int, recipe: Recipe
) -> ModelFixture:
    """The first `count` rows train the model. Each class has two sub-classes, by the parity of the row."""
    pixels = architecture.backbone.pixels if architecture.backbone else None
    subclass = 2 * y + torch.arange(len(y)) % 2
    training, validation = (
        Split(DatasetView.from_array(x[part], y[part], pixels), subclass[part], part.start == 0)
        for part in (slice(0, count), slice(count, count + 300))
    )
    model = architecture.build(0)
    train_model(model, training.rows, recipe, 0)
    return ModelFixture(model, training, validation)


def load_digit_tensors() -> tuple[Tensor, Tensor]:
    """Returns shuffled [n, 8, 8] images from 0 to 1, and their labels."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    return torch.tensor(data.images / 16).float()[order], torch.tensor(data.target)[order]


def build_features_fixture(head: HeadName, x: Tensor, y: Tensor) -> ModelFixture:
    """Returns a fixture that uses the flattened pixels of `x` as cached features."""
    architecture = Architecture(backbone=None, width=64, classes=10, neck=32, projection=True, head=head)
    return _train_fixture(architecture, x.flatten(1), y, 600, Recipe(epochs=20, lr=3e-3, batch_size=64))


def build_network_fixture(head: HeadName, x: Tensor, y: Tensor) -> ModelFixture:
    backbone = Backbone(
        name="small-cnn", pretrained=False, pixels=ImagePreprocessing(size=8), precision="float32"
    )
    architecture = Architecture(backbone=backbone, width=128, classes=10, head=head)
    images = (x * 255).round().byte()[..., None].repeat(1, 1, 1, 3)
    return _train_fixture(architecture, images, y, 400, Recipe(epochs=6, lr=3e-3, batch_size=64))
