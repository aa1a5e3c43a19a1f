"""The base of the methods that train on all retained data with the fast recipe."""

from typing import Annotated, Literal

from pydantic import Field
from torch import nn

from unlearn_core import seeds
from unlearn_core.methods.base import Method, NonNegativeFloat
from unlearn_core.methods.common.head_calibration import calibrate_head, can_calibrate
from unlearn_core.methods.context import MethodContext
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import LinearHead, RidgeHead
from unlearn_core.training.fast_recipe import Augmentation, build_fast_recipe, train_with_fast_recipe
from unlearn_core.training.initialization import InitializationKind


class FastTrainingMethod(Method):
    """A base for methods whose rate falls to zero over their whole budget."""

    rebuilds = True
    version = 3

    epochs: Annotated[int | float, Field(gt=0)] = 3
    """The passes over the retain set, of which the last may be part of one. A sweep gives the budget."""
    lr_scale: Annotated[float, Field(gt=0)] = 1.0
    """Multiplies the recipe's rates, which depend on the network and on what it starts from."""
    batch_size: Annotated[int, Field(ge=2)] | Literal["auto"] = "auto"
    """The number of samples in each step. `auto` takes more as the training gets longer."""
    augment: Augmentation = "auto"
    """`none`, `crop`, `flip-crop`, or `auto`, which mirrors images only if the labels survive that."""
    balance: NonNegativeFloat | Literal["auto"] = "auto"
    """0 favours frequent classes as the data does, and 1 favours none. `auto` follows the original."""

    def train_new_model(self, task: MethodContext) -> Classifier:
        """Returns a model that is trained on `task.retain` from random or public weights."""
        original = task.model
        if isinstance(original.head, RidgeHead):
            # Its neck is a fixed random layer, and the fit starts at zero.
            return self.train_on_retain_set(task, original, "frozen")
        model, initialization = task.untrained(seeds.derive_seed(task.seed, "fresh start"))
        if not isinstance(model.head.weight, nn.Parameter):  # fixed prototypes are independent of the data
            model.head.weight.copy_(original.head.weight)
        return self.train_on_retain_set(task, model, initialization)

    def train_on_retain_set(
        self,
        task: MethodContext,
        model: Classifier,
        initialization: InitializationKind,
        original: Classifier | None = None,
    ) -> Classifier:
        """Trains `model` in place on `task.retain`, and masks the outputs outside `task.kept_classes`.

        Args:
            task: Provides the retained training and validation rows.
            model: Holds the initial weights.
            initialization: The kind of those weights.
            original: With `balance: auto`, its predictions select one of `BALANCE_CANDIDATES`.
                The default is `task.model`.
        """
        recipe = build_fast_recipe(model, initialization, task.retain, self.epochs, self.lr_scale)
        overrides = {} if self.batch_size == "auto" else {"batch_size": self.batch_size}
        recipe = recipe.model_copy(update={"augment": self.augment, **overrides})
        model.masked.fill_(False)
        train_with_fast_recipe(model, task.retain, recipe, task.seed, task.checkpointer)
        if can_calibrate(model):
            balance = (original or task.model) if self.balance == "auto" else self.balance
            calibrate_head(model, task.retain.y, task.validation, balance)
        if model.head.name.startswith("sfx"):
            # A softmax ignores the scores' sum, so training leaves it an arbitrary feature. That can
            # separate a class that the model never saw, which is a false positive for an audit.
            for parameter in (
                head_parameter for head_parameter in model.head.parameters() if head_parameter.requires_grad
            ):
                parameter.detach().sub_(parameter.detach()[list(task.kept_classes)].mean(0))
        # A mask can be exported only through a bias. Without one, training has suppressed those outputs.
        if not isinstance(model.head, LinearHead) or model.head.bias is not None:
            model.masked.fill_(True)
            model.masked[list(task.kept_classes)] = False
        return model
