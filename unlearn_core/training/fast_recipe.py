"""The fast recipe, which trains a model in very few passes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.data.dataset_view import Batch, DatasetView
from unlearn_core.data.images.preprocessing import AugmentationKind, draw_augmentation_params
from unlearn_core.hardware import has_bfloat16
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import RidgeHead
from unlearn_core.options import Options
from unlearn_core.torch_private import get_batch_norm_layers
from unlearn_core.training import distributed, ridge
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.initialization import InitializationKind
from unlearn_core.training.optimizers import MAX_ITERATION_COUNT, Muon
from unlearn_core.training.trainer import Trainer

Augmentation = AugmentationKind | Literal["auto"]

VERSION = 2
"""Enters the key of a model with `optimizer: muon`. Raise it, and `FastTrainingMethod.version`, together."""

_MOMENTUM, _WARM_UP_FRACTION = 0.8, 0.05

# From scratch, backbone_lr × weight_decay × step count equals _TOTAL_DECAY. With batch norm, where the
# weights' scale does not limit the scores, it grows with the epoch count up to _MAX_TOTAL_DECAY.
_TOTAL_DECAY, _MAX_TOTAL_DECAY, _MIN_STEP_COUNT = 1.5, 6.0, 300
# With batch norm, a new softmax head's rate is _HEAD_LR_SUM over the step count, but at least _MIN_HEAD_LR.
# Together, the two rules gave `small-cnn` 2.5 points of validation accuracy at 10 epochs.
_HEAD_LR_SUM, _MIN_HEAD_LR = 1.5, 0.003
_SUFFICIENT_STEP_COUNT = 450
"""On CIFAR-10, ResNet-18 and `small-cnn` gained no validation accuracy from more steps on the same rows."""

# `augment: auto` flips images if that retains this fraction of the accuracy on held-out rows.
_MIN_FLIPPED_ACCURACY_RATIO, _FLIP_TEST_ROW_COUNT = 0.85, 400
_MIN_EPOCHS_FOR_CROPPING = 10


class FastRecipe(Options):
    """A short training whose learning rate warms up, may stay constant, and decays linearly to zero."""

    optimizer: Literal["muon", "adam"] = "muon"
    """`muon` updates the backbone's and the neck's matrices, and uses AdamW for all other parameters."""
    epochs: float = Field(gt=0)
    """The number of passes over the data, which may be fractional."""
    lr: float = Field(gt=0)
    """The learning rate of the neck and the head."""
    backbone_lr: float = Field(gt=0)
    vector_lr: float | None = None
    """The learning rate of the backbone's biases, scales and embeddings, if not `backbone_lr`."""
    weight_decay: float = 0.0
    """The weight decay of the backbone's matrices."""
    hold: float = _WARM_UP_FRACTION
    """The fraction of the training after which the learning rate decays."""
    orthogonal_steps: int = Field(5, ge=1, le=MAX_ITERATION_COUNT)
    """The Newton-Schulz iterations in each of Muon's steps."""
    batch_size: int = Field(64, ge=2)
    smoothing: float = Field(0.0, ge=0, lt=1)
    """Label smoothing: the fraction of each target that is spread over the classes by frequency."""
    augment: Augmentation = "none"


def build_fast_recipe(
    model: Classifier,
    initialization: InitializationKind,
    rows: DatasetView,
    epochs: float,
    lr_scale: float = 1.0,
) -> FastRecipe:
    """Returns the recipe that gives `model` the highest accuracy after `epochs` passes over `rows`.

    The learning rates, which `lr_scale` multiplies, were chosen on validation accuracy on CIFAR-10 without
    `ship`, for `small-cnn` and a small ViT from scratch, and for a pretrained ResNet-18 and ViT-Tiny.
    """
    has_batch_norm = bool(get_batch_norm_layers(model))
    if initialization == "frozen":
        rates = {"lr": 0.005, "backbone_lr": 0.005}
    elif initialization == "pretrained" and has_batch_norm:
        rates = {"lr": 0.002, "backbone_lr": 0.002, "vector_lr": 0.001}
    elif initialization == "pretrained":  # under Adam, a wider layer moves further at the same rate
        rates = {"lr": 0.003, "backbone_lr": 0.003 / math.sqrt(model.head.weight.shape[1])}
    elif has_batch_norm:  # the output is invariant to the weights' scale, so steps can be much larger
        rates = {"lr": 0.04, "backbone_lr": 0.02, "vector_lr": 0.01}
    else:
        rates = {"lr": 0.01, "backbone_lr": 0.007, "vector_lr": 0.007}
    if model.head.name == "msl-mse":  # its scores are unbounded, so large steps overshoot
        rates["lr"] = min(rates["lr"], 0.003)
    # A short training needs many small steps. But Muon's time is per step, and under 256 rows underuse a GPU.
    max_batch_size, row_count = 256 if math.prod(rows.input_shape) <= 3 * 64 * 64 else 128, epochs * len(rows)
    target_size = math.sqrt(row_count) / 3
    if initialization == "scratch" and has_batch_norm:
        target_size = max(target_size, row_count / _SUFFICIENT_STEP_COUNT)
    batch_size = min(max_batch_size, 2 ** int(math.log2(max(32, target_size))))
    step_count, weight_decay = row_count / batch_size, 0.0
    if initialization == "scratch":
        total_decay = min(max(epochs, _TOTAL_DECAY), _MAX_TOTAL_DECAY) if has_batch_norm else _TOTAL_DECAY
        weight_decay = total_decay / (max(_MIN_STEP_COUNT, step_count) * rates["backbone_lr"])
        if has_batch_norm and model.head.name == "sfx-ce":
            rates["lr"] = min(rates["lr"], max(_MIN_HEAD_LR, _HEAD_LR_SUM / step_count))
    return FastRecipe.model_validate(
        {
            **{name: rate * lr_scale for name, rate in rates.items()},
            "optimizer": "muon" if "vector_lr" in rates else "adam",
            "epochs": epochs,
            "weight_decay": weight_decay,
            "hold": 0.2,
            "orthogonal_steps": 3,
            "batch_size": batch_size,
            "smoothing": 0.1 if model.head.name == "sfx-ce" and initialization != "frozen" else 0.0,
            "augment": "auto",
        }
    )


def train_with_fast_recipe(
    model: Classifier,
    rows: DatasetView,
    recipe: FastRecipe,
    seed: int,
    checkpointer: TrainingCheckpointer | None = None,
) -> None:
    """Trains `model` in place. Any projection is left unchanged.

    Args:
        model: Holds the initial weights. A `ridge` head is fitted in closed form instead.
        rows: The training data.
        recipe: The epoch count and the learning rates.
        seed: Seeds the order, the augmentation and any dropout.
        checkpointer: Records the time, and makes the run resumable.
    """
    if isinstance(model.head, RidgeHead):
        ridge.fit_head(model, rows)
        return
    checkpointer, optimizer = checkpointer or TrainingCheckpointer(), _build_optimizer(model, recipe)
    trainer = Trainer(
        model,
        optimizer,
        batch_size=recipe.batch_size,
        seed=seeds.derive_seed(seed, "fresh"),
        checkpointer=checkpointer,
    )
    # Uniform smoothing would give a rare class more target mass from other classes' rows than from its own.
    smoothing_targets, class_indices = (
        recipe.smoothing * rows.y.bincount(minlength=model.classes) / len(rows),
        torch.arange(model.classes, device=rows.device),
    )

    def compute_smoothed_loss(batch: Batch) -> Tensor:
        return model.loss(
            batch.x, (1 - recipe.smoothing) * (batch.y[:, None] == class_indices) + smoothing_targets
        )

    augmenter = _Augmenter(model, rows, recipe, seed, checkpointer)
    for epoch in range(math.ceil(recipe.epochs)):
        epoch_fraction = min(1.0, recipe.epochs - epoch)
        epoch_rows = augmenter.first_pass_rows if epoch == 0 else rows
        # A fraction of an epoch is at least one batch, since a few rows would skew batch-norm statistics.
        epoch_rows = epoch_rows.sample(
            max(recipe.batch_size, round(epoch_fraction * len(rows))), seeds.generator(seed, "last pass")
        )
        schedule, sample_augmentation = (
            partial(_compute_learning_rate, recipe, epoch, epoch_fraction),
            augmenter.create_sampler(epoch, len(epoch_rows)),
        )
        trainer.run(
            epoch_rows, compute_smoothed_loss if recipe.smoothing else None, schedule, sample_augmentation
        )


class _Augmenter:
    """Samples each pass's augmentation parameters.

    With `auto`, a few rows are held out of the first pass, and test whether horizontal flips preserve labels,
    as for animals and not for digits. If so, every second pass is flipped, which repeats fewer inputs than
    random flips do.
    """

    def __init__(
        self,
        model: Classifier,
        rows: DatasetView,
        recipe: FastRecipe,
        seed: int,
        checkpointer: TrainingCheckpointer,
    ) -> None:
        self._model, self._recipe, self._notes = model, recipe, checkpointer.notes
        self.first_pass_rows, self._held_out_rows = rows, None
        if (
            recipe.augment == "auto"
            and recipe.epochs > 1
            and rows.pixels
            and len(rows) >= 5 * _FLIP_TEST_ROW_COUNT
        ):
            order = torch.randperm(len(rows), generator=seeds.generator(seed, "mirror rows"))
            self._held_out_rows, self.first_pass_rows = (
                rows.select(order[:_FLIP_TEST_ROW_COUNT]),
                rows.select(order[_FLIP_TEST_ROW_COUNT:]),
            )

    def create_sampler(self, epoch: int, row_count: int) -> Callable[[torch.Generator], Tensor | None]:
        """Returns a function that samples the augmentation parameters of `row_count` rows in `epoch`."""
        if self._recipe.augment != "auto":
            return partial(draw_augmentation_params, row_count, self._recipe.augment)

        def sample_params(generator: torch.Generator) -> Tensor:
            augmentation_params = torch.full((row_count, 3), 0.5)
            if self._recipe.epochs >= _MIN_EPOCHS_FOR_CROPPING:  # half as far as `crop`, which slows learning
                augmentation_params = 0.25 + torch.rand(row_count, 3, generator=generator) / 2
            augmentation_params[:, 2] = epoch % 2 and self._can_flip()
            return augmentation_params

        return sample_params

    def _can_flip(self) -> bool:
        """Decides once, after the first pass. The checkpoint stores the result for a resumed run."""
        if self._held_out_rows is not None and "mirror" not in self._notes:
            rows, model = self._held_out_rows, self._model
            correct_count, flipped_correct_count = (
                int((model.over(rows, forward).argmax(1) == rows.y).sum())
                for forward in (model, lambda x: model(x.flip(-1)))
            )
            # A model at chance level is equally accurate on both, whatever the data.
            is_above_chance = correct_count > 1.5 * int(rows.y.bincount().max())
            self._notes["mirror"] = distributed.broadcast_from_rank_zero(
                is_above_chance and flipped_correct_count >= _MIN_FLIPPED_ACCURACY_RATIO * correct_count
            )
        return self._notes.get("mirror", False)


def _compute_learning_rate(
    recipe: FastRecipe, epoch: int, epoch_fraction: float, pass_progress: float
) -> float:
    progress = (epoch + epoch_fraction * pass_progress) / recipe.epochs
    return recipe.lr * min(progress / _WARM_UP_FRACTION, 1.0, (1 - progress) / (1 - recipe.hold))


def _build_optimizer(model: Classifier, recipe: FastRecipe) -> torch.optim.Optimizer:
    neck, head = (
        [parameter for parameter in module.parameters() if parameter.requires_grad]
        for module in (model.neck, model.head)
    )
    # A user's own network holds its last layer too, so the head may be among the backbone's parameters.
    backbone = [
        parameter
        for parameter in model.backbone.parameters()
        if parameter.requires_grad and parameter not in set(head)
    ]
    embeddings = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    matrices = [
        parameter
        for parameter in backbone
        if parameter.ndim > 1 and len(parameter) > 1 and parameter not in embeddings
    ]
    groups: list[dict[str, Any]] = [
        {"params": matrices, "lr_scale": recipe.backbone_lr / recipe.lr, "weight_decay": recipe.weight_decay},
        {
            "params": [parameter for parameter in backbone if parameter not in set(matrices)],
            "lr_scale": (recipe.vector_lr or recipe.backbone_lr) / recipe.lr,
            "use_adam": True,
        },
        {"params": neck},
        {"params": head, "use_adam": True},
    ]
    groups = [group for group in groups if group["params"]]
    if recipe.optimizer == "adam":
        return torch.optim.Adam(groups, recipe.lr, fused=True)
    in_bfloat16 = model.autocast and has_bfloat16(model.masked.device)
    dtype = torch.bfloat16 if in_bfloat16 else torch.float32
    return Muon(groups, recipe.lr, _MOMENTUM, recipe.orthogonal_steps, dtype)
