"""The interface of an unlearning method, and base classes for common options."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.images.preprocessing import AugmentationKind
from unlearn_core.data.splits import RequestKind
from unlearn_core.methods.context import DataSubsetName, MethodContext, ModelCandidates
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import HeadName
from unlearn_core.options import Options
from unlearn_core.space import Domain, Range, log_range
from unlearn_core.training.trainer import BatchNormMode, OptimizerName, Trainer, build_optimizer

PositiveInt = Annotated[int, Field(ge=1)]
NonNegativeFloat = Annotated[float, Field(ge=0)]
UnitFraction = Annotated[float, Field(ge=0, le=1)]
ModelIterator = Iterator[Classifier | ModelCandidates]
"""What `Method.run` yields: one model at a time, or `ModelCandidates` that need no more training."""
_CLEAN_START_VERSION = 100
"""Added to the version of each method that starts clean, a user's too. Raise it when `untrained` changes."""


@dataclass(frozen=True)
class SearchSpaceContext:
    """The properties of a sweep's cell that a method's default search space may depend on."""

    head: HeadName = "sfx-ce"
    kind: RequestKind = "classes"
    """What the request names: classes, sub-classes or samples."""
    on_features: bool = False
    """Whether the method trains on cached features, with no backbone."""
    budget: int = 20
    """The maximum number of epochs."""
    forget_share: float = 0.1
    """The forget set's fraction of the training data."""

    def rates(self, low: float, high: float) -> Range:
        """Returns a range of learning rates for SGD, moved up for heads whose gradients are smaller.

        Args:
            low: The lowest rate for the `sfx-ce` head.
            high: The highest rate for that head.
        """
        if self.head == "sfx-ce":
            return log_range(low, high)
        # On ten classes, the best rates were up to 40 times higher for these heads, and 200 for the others.
        factor = 30 if self.head in ("msl-mse", "ridge") else 100
        return log_range(float(f"{low * 10:.3g}"), float(f"{high * factor:.3g}"))


class Method(Options):
    """An unlearning method. Its fields are its options, and its docstring's first line is its summary."""

    reads: ClassVar[tuple[DataSubsetName, ...]]
    """The data subsets that it may read."""
    serves: ClassVar[tuple[RequestKind, ...]] = ("classes", "subclasses", "samples")
    """The kinds of request that it supports."""
    only_head: ClassVar[HeadName | None] = None
    """The one head that it works on, if there is such a limit."""
    read_off: ClassVar[tuple[str, ...]] = ()
    """The options for which one run yields every value, so that the search need not sample them."""
    changes_backbone: ClassVar[bool] = True
    """Whether it trains the backbone. If not, it receives only the later layers, and cached features."""
    control: ClassVar[bool] = False
    """Whether it is a control, which is reported for comparison but never recommended."""
    exact: ClassVar[bool] = False
    """Marks the built-in ridge subtraction. On a user's method it has no effect on any verdict."""
    rebuilds: ClassVar[bool] = False
    """Whether it learns every class again, in one training whose length is `epochs`, and so yields once."""
    starts_clean: ClassVar[bool] = False
    """Whether it asks for an untrained `task.model` and retained rows alone. See `protocol.construction`."""
    version: ClassVar[int] = 1
    """Increment it when the algorithm changes, so that stored results are not reused."""

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        super().__pydantic_init_subclass__(**kwargs)
        if cls.starts_clean:
            cls.version += _CLEAN_START_VERSION

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        """Returns the default search space: the values that a search may give to each tuned option."""
        return {}

    @abstractmethod
    def run(self, task: MethodContext) -> ModelIterator:
        """Unlearns, and yields the result: after each epoch, if the method has an `epochs` option.

        The caller decides when to stop iterating, so the algorithm must not depend on `epochs`.

        Args:
            task: The method's own copy of the model, the request, and the data of `get_required_data`.
        """

    def get_required_data(self) -> tuple[DataSubsetName, ...]:
        """Returns the data subsets that it reads with its current options: all or some of `reads`."""
        return self.reads

    def sample_retain_rows(self, rows: DatasetView, seed: int) -> DatasetView:
        """Returns the subset of the retain `rows` that the method receives, sampled with `seed`."""
        return rows

    def get_min_epochs(self) -> int:
        """Returns the minimum number of epochs after which its model is a valid result."""
        return 1

    def damaging_epochs(self) -> int:
        """Returns the number of initial epochs that lower accuracy by design, which pruning ignores."""
        return 0

    def should_stop_on_collapse(self) -> bool:
        """Returns whether a run should end once the model has lost most of its accuracy.

        Without retain data, later epochs cannot restore that accuracy.
        """
        return "retain" not in self.get_required_data()


class UsesRetain(Method):
    """A base for methods that read a sample of the retain data, which adds the option `retain`."""

    retain_is_optional: ClassVar[bool] = False
    """Whether the method also works with `retain: 0`."""

    retain: int | float = 1000
    """How much retain data: a whole number is samples a class, and a fraction up to 1.0 a share of all."""

    @field_validator("retain")
    @classmethod
    def _validate_retain(cls, value: int | float) -> int | float:
        if value < 0 or (isinstance(value, float) and value > 1):
            raise ValueError("must be a whole number of samples a class, or a share from 0.0 to 1.0")
        if value == 0 and not cls.retain_is_optional:
            raise ValueError("must be above 0: this method cannot work without retain data")
        return value

    def get_required_data(self) -> tuple[DataSubsetName, ...]:
        return tuple(subset_name for subset_name in self.reads if subset_name != "retain" or self.retain)

    def sample_retain_rows(self, rows: DatasetView, seed: int) -> DatasetView:
        generator = seeds.generator(seed, "retain")
        if isinstance(self.retain, int):
            return rows.sample_per_class(self.retain, generator)
        return rows.sample(math.ceil(self.retain * len(rows)), generator)


class GradientMethod(Method):
    """A base for methods that train at a constant rate, so that `epochs` can be read off one long run."""

    read_off: ClassVar[tuple[str, ...]] = ("epochs",)
    version: ClassVar[int] = 2

    epochs: PositiveInt = 3
    """The number of passes over the method's data."""
    lr: NonNegativeFloat = 1e-2
    """Learning rate."""
    optimizer: OptimizerName = "sgd"
    """The optimiser: `sgd`, `adam` or `adamw`."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The momentum of SGD. The other optimisers ignore it."""
    weight_decay: NonNegativeFloat = 0.0
    """The optimiser's weight decay."""
    batch_size: PositiveInt = 128
    """The number of samples in each step, over all workers together."""
    augment: AugmentationKind = "none"
    """How images are augmented: `none`, `crop` or `flip-crop`. Features and noise never are."""
    bn: BatchNormMode | None = None
    """Batch-norm statistics: `train` or `frozen`. Left out: `train` only if the method reads retain data."""

    @model_validator(mode="after")
    def _set_default_bn(self) -> Self:
        if self.bn is None:
            object.__setattr__(self, "bn", "train" if "retain" in self.get_required_data() else "frozen")
        return self

    def loop(self, task: MethodContext, model: Classifier | None = None) -> Trainer:
        """Returns a `Trainer` with this method's options and a new optimiser.

        Args:
            task: Provides the seed, and the checkpointer that makes the training resumable.
            model: The model to train. The default is `task.model`.
        """
        model = task.model if model is None else model
        optimizer = build_optimizer(
            self.optimizer, model.get_trainable_parameters(), self.lr, self.momentum, self.weight_decay
        )
        return Trainer(
            model,
            optimizer,
            batch_size=self.batch_size,
            seed=task.seed,
            checkpointer=task.checkpointer,
            augment=self.augment,
            bn=self.bn or "frozen",
        )
