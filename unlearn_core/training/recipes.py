"""Trains original models and their retrained counterparts."""

import math
from functools import partial
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import AugmentationKind
from unlearn_core.hardware import get_synchronized_time
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import HeadName, RidgeHead
from unlearn_core.options import StoredOptions
from unlearn_core.training import ridge
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.fast_recipe import build_fast_recipe, train_with_fast_recipe
from unlearn_core.training.initialization import InitializationKind, get_initialization_kind
from unlearn_core.training.trainer import OptimizerName, Trainer, build_optimizer

_MIN_STEP_COUNT = 500
"""Small data gets more epochs by default, so that training takes about this many steps."""


class Recipe(StoredOptions):
    """The options with which a model is trained. `fill_defaults` supplies those that are not set."""

    dumped_if_set = ("use",)

    use: str | None = None
    """The user's own training, as `MODULE:FUNCTION`. Its only option is `epochs`, which states its cost."""
    epochs: int = Field(10, ge=1)
    optimizer: OptimizerName | Literal["muon"] = "adam"
    """`muon` selects the fast recipe of the method `fresh`, which takes no option but `epochs`."""
    lr: float = Field(1e-3, gt=0)
    batch_size: int = Field(256, ge=2)
    momentum: float = Field(0.9, ge=0, lt=1)
    nesterov: bool = True
    weight_decay: float = Field(0.0, ge=0)
    schedule: Literal["constant", "one-cycle", "cosine", "step"] = "constant"
    step_epochs: int = Field(20, ge=1)
    """With `schedule: step`, the epochs between tenfold reductions of the learning rate."""
    augment: AugmentationKind = "none"

    @model_validator(mode="after")
    def _validate_exclusive_options(self) -> Self:
        if self.use and (extra_options := sorted(self.model_fields_set - {"use", "epochs"})):
            raise ValueError(f"the function {self.use} chooses its own {extra_options[0]}; leave it out")
        if self.optimizer == "muon" and (
            extra_options := sorted(self.model_fields_set - {"optimizer", "epochs"})
        ):
            raise ValueError(
                f"the fast recipe of `optimizer: muon` chooses its own {extra_options[0]}; leave it out"
            )
        return self

    def fill_defaults(
        self, head: HeadName, width: int, initialization: InitializationKind, sample_count: int
    ) -> "Recipe":
        """Returns the recipe with a suitable value for each option that is not set.

        Args:
            head: The model's head, whose loss decides the size of the gradients.
            width: The number of features that enter the head.
            initialization: The kind of initial weights.
            sample_count: The number of training rows.
        """
        if self.use:
            return self
        if self.optimizer == "muon":
            return Recipe(optimizer="muon", epochs=self.epochs if "epochs" in self.model_fields_set else 3)
        values: dict[str, Any] = {}
        if initialization != "frozen":
            values.update(schedule="one-cycle", batch_size=128)
        if initialization == "scratch":
            values.update(optimizer="sgd")
        explicit_options = self.model_dump(exclude_unset=True)
        values.update(explicit_options)
        if values.get("optimizer") == "sgd":
            rate = _get_default_sgd_rate(head, width)
            # Decay acts through the product with the rate, so a head with a larger rate gets less of it.
            values = {
                "lr": rate if initialization == "scratch" else rate / 10,
                "weight_decay": 5e-5 / rate,
                **values,
            }
        if "epochs" not in explicit_options:
            steps_per_epoch = math.ceil(sample_count / values.get("batch_size", self.batch_size))
            values["epochs"] = max(self.epochs, min(200, math.ceil(_MIN_STEP_COUNT / steps_per_epoch)))
        return Recipe(**values)

    def to_settings(self) -> dict[str, Any]:
        """Returns the options that apply, for display."""
        return self.model_dump(include={"use", "epochs"} if self.use else None)

    def compute_learning_rate(self, epoch: int, epoch_progress: float) -> float:
        """Returns the learning rate after the fraction `epoch_progress` of the zero-based `epoch`."""
        progress = (epoch + epoch_progress) / self.epochs
        match self.schedule:
            case "one-cycle":
                return self.lr * min(progress / 0.2, (1 - progress) / 0.8)
            case "cosine":
                return self.lr * (1 + math.cos(math.pi * progress)) / 2
            case "step":
                return self.lr * 0.1 ** (epoch // self.step_epochs)
        return self.lr


def _get_default_sgd_rate(head: HeadName, width: int) -> float:
    """Returns the default SGD learning rate from scratch, for a `head` with `width` input features.

    Squared errors are divided by C and cosines are bounded, which both shrink the gradient. The curvature of
    `msl-mse` grows with the features' squared norm, so a wider head takes a lower rate. The values were
    chosen on validation accuracy of `small-cnn` on CIFAR-10 and digits.
    """
    if head in ("msl-mse", "ridge"):
        return 0.3 * min(1.0, 128 / width)
    if head == "sfx-ce":
        return 0.1
    return 3.0 if head.endswith("mse") else 1.0


def train_model(
    model: Classifier,
    rows: DatasetView,
    recipe: Recipe,
    seed: int,
    checkpointer: TrainingCheckpointer | None = None,
    is_pretrained: bool = False,
) -> None:
    """Trains `model` in place.

    Args:
        model: A `ridge` head is fitted to `rows` alone, in closed form, and `recipe` is ignored.
        rows: The training data.
        recipe: The optimiser, schedule and number of epochs.
        seed: Seeds the order, augmentation and dropout.
        checkpointer: Records the time, and makes the run resumable.
        is_pretrained: Whether the backbone starts from trained weights, which the fast recipe depends on.
    """
    if isinstance(model.head, RidgeHead):
        start_time = get_synchronized_time()
        ridge.fit_head(model, rows)
        if checkpointer:
            checkpointer.seconds += get_synchronized_time() - start_time
        return
    if recipe.optimizer == "muon":
        fast_options = build_fast_recipe(
            model, get_initialization_kind(model, is_pretrained), rows, recipe.epochs
        )
        train_with_fast_recipe(model, rows, fast_options, seed, checkpointer)
        return
    optimizer = build_optimizer(
        recipe.optimizer,
        model.get_trainable_parameters(),
        recipe.lr,
        recipe.momentum,
        recipe.weight_decay,
        recipe.nesterov,
    )
    trainer = Trainer(
        model,
        optimizer,
        batch_size=recipe.batch_size,
        seed=seeds.derive_seed(seed, "train"),
        checkpointer=checkpointer or TrainingCheckpointer(),
        augment=recipe.augment,
    )
    for epoch in range(recipe.epochs):
        trainer.run(rows, rate=partial(recipe.compute_learning_rate, epoch))


# The PULSE paper (section 4.3) says only "a few epochs". A low rate keeps P near the identity.
_POST_HOC_RECIPE = Recipe(epochs=3, lr=1e-4)


def fit_projection(model: Classifier, rows: DatasetView, fraction: float, seed: int) -> None:
    """Attaches a projection to the trained `model`, and fits it with all other parameters frozen.

    Args:
        model: It is changed in place.
        rows: The training data.
        fraction: The fraction of `rows` to fit on.
        seed: Seeds the selection of rows and their order.
    """
    sample = model.extract_features(
        rows.sample(math.ceil(fraction * len(rows)), seeds.generator(seed, "post hoc"))
    )
    head_model = model.without_backbone().clone().requires_grad_(False)
    head_model.attach_projection().requires_grad_(True)
    train_model(head_model, sample, _POST_HOC_RECIPE, seed)
    model.projection = head_model.projection
