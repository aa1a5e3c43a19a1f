"""Plans and trains the negative controls, which are brief trainings on the retained data alone."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.classifier import Classifier
from unlearn_core.training.fast_recipe import FastRecipe, build_fast_recipe, train_with_fast_recipe
from unlearn_core.training.initialization import InitializationKind

ControlMode = Literal["auto", "always", "never"]
MAX_CONTROL_ROWS = 1_000_000
"""The mode `auto` may skip controls that train on more rows than this, over all their epochs."""

SCREENING_SHARE, ESCALATED_SHARE = 0.05, 1.0
"""As shares of a retraining: controls that suffice to find a hidden class, and those that settle a doubt."""
MIN_SCREENING_ROWS = 25_000
"""Screening controls that would train on fewer rows learn too little, and would save little time."""

# Chosen on validation accuracy on CIFAR-10. The two differ, to cover the variance between retrainings.
_BASE_RECIPES: dict[InitializationKind, tuple[FastRecipe, FastRecipe]] = {
    "scratch": (
        FastRecipe(epochs=1, lr=0.01, backbone_lr=0.04),
        FastRecipe(epochs=1, lr=0.04, backbone_lr=0.04, smoothing=0.1),
    ),
    "pretrained": (
        FastRecipe(epochs=1, lr=0.01, backbone_lr=0.002),
        FastRecipe(optimizer="adam", epochs=1, lr=0.003, backbone_lr=0.0005),
    ),
    # Under Muon a lone hidden layer shows far less of an unseen class than it does under usual training.
    # A high rate shows most on easy data, and a low one keeps most of the backbone's general features.
    "frozen": (
        FastRecipe(optimizer="adam", epochs=1, lr=0.01, backbone_lr=0.01, batch_size=32),
        FastRecipe(optimizer="adam", epochs=1, lr=0.001, backbone_lr=0.001),
    ),
}


class ControlPlan(NamedTuple):
    recipes: list[FastRecipe]
    """The recipe of each control, even if they are skipped."""
    row_count: float
    """The number of rows that they train on, over all epochs."""
    skip_reason: Literal["disabled", "too_large"] | None


def plan_controls(
    initialization: InitializationKind,
    epochs: float,
    rows_per_epoch: int,
    *,
    retrained_count: int = 0,
    mode: ControlMode = "always",
    is_required: bool = False,
    is_affordable: Callable[[list[FastRecipe]], bool] = lambda _: False,
) -> ControlPlan:
    """Decides which brief negative controls an audit gets, for sweeps, `forget` and `audit` alike.

    Args:
        initialization: The kind of weights that the controls start from.
        epochs: The total number of passes over the retain data, for all of them.
        rows_per_epoch: The number of rows in one pass, summed over the requests.
        retrained_count: The number of retrained models that also serve as controls.
        mode: The user's setting. `auto` skips controls above `MAX_CONTROL_ROWS`.
        is_required: Whether another option needs the controls, so that `auto` keeps them.
        is_affordable: Whether `auto` keeps these recipes although they are above the limit.
    """
    recipes = build_control_recipes(initialization, epochs, retrained_count)
    row_count = rows_per_epoch * epochs
    if mode == "never":
        return ControlPlan(recipes, row_count, "disabled")
    is_large = mode == "auto" and not is_required and row_count > MAX_CONTROL_ROWS
    return ControlPlan(recipes, row_count, "too_large" if is_large and not is_affordable(recipes) else None)


def build_control_recipes(
    initialization: InitializationKind, epochs: float, retrained_count: int
) -> list[FastRecipe]:
    """Divides `epochs` between two recipes for `initialization`, or one if `retrained_count` is above 0."""
    recipes = _BASE_RECIPES[initialization][: 1 if retrained_count else 2]
    return [recipe.model_copy(update={"epochs": epochs / len(recipes)}) for recipe in recipes]


def train_control(
    model: Classifier, initialization: InitializationKind, retain: DatasetView, recipe: FastRecipe, seed: int
) -> None:
    """Trains `model` in place. A long `recipe` gets larger batches, since Muon's time is per step."""
    batch_size = build_fast_recipe(model, initialization, retain, recipe.epochs).batch_size
    recipe = recipe.model_copy(update={"batch_size": max(recipe.batch_size, batch_size)})
    train_with_fast_recipe(model, retain, recipe, seed)
