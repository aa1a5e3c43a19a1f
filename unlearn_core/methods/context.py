"""A method's input, `MethodContext`, and its output, `ModelCandidates`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch
from torch import Tensor

from unlearn_core import pass_counter, seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import RequestKind
from unlearn_core.hardware import get_synchronized_time
from unlearn_core.models.classifier import Classifier
from unlearn_core.space import OptionValue
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.initialization import UntrainedModel, clone_reinitialized, get_initialization_kind

DataSubsetName = Literal["forget", "retain", "everything"]
TensorDict = dict[str, Tensor]

_ROW_COUNT_KEY = "rows through the network"
"""The key of a cache entry's forward-pass count, so that a hit reports the same cost as a miss."""


class UndeclaredDataError(RuntimeError):
    """A method asked for data that it does not list in `reads`."""


class TensorCache(Protocol):
    """Caches tensors that trials share."""

    def __call__(
        self,
        name: str,
        options: Mapping[str, OptionValue],
        per_request: bool,
        compute: Callable[[], TensorDict],
    ) -> tuple[TensorDict, float]:
        """Returns the result of `compute`, cached by `name` and `options`, and the seconds that it took."""


def compute_uncached(
    name: str, options: Mapping[str, OptionValue], per_request: bool, compute: Callable[[], TensorDict]
) -> tuple[TensorDict, float]:
    """Calls `compute` uncached, and returns its tensors and the elapsed seconds."""
    start_time = get_synchronized_time()
    return compute(), get_synchronized_time() - start_time


@dataclass
class MethodContext:
    """The model, request and data that a method may use in one run."""

    model: Classifier
    """The method's own copy, to change in place."""
    kind: RequestKind
    classes: Sequence[int]
    """The classes that this request removes; empty for sub-classes and samples."""
    kept_classes: Sequence[int]
    forget_share: float
    """|F| / |D|."""
    input_shape: tuple[int, ...]
    seed: int
    data: Mapping[DataSubsetName, DatasetView]
    requested_values: Mapping[str, Sequence[OptionValue]]
    """The requested values of each option in the method's `read_off`."""
    tensor_cache: TensorCache = compute_uncached
    checkpointer: TrainingCheckpointer = field(default_factory=TrainingCheckpointer)
    new_model: Callable[[int], UntrainedModel] | None = None
    """Builds the network from a seed, with pretrained or random weights, if its architecture is known."""
    validation: DatasetView | None = None
    """Retained validation rows. Only the built-in methods that train anew get them, to calibrate the head."""
    setup_s: float = 0.0
    request_s: float = 0.0

    @property
    def device(self) -> torch.device:
        return self.model.masked.device

    @property
    def forget(self) -> DatasetView:
        return self._get_declared_rows("forget")

    @property
    def retain(self) -> DatasetView:
        return self._get_declared_rows("retain")

    @property
    def everything(self) -> DatasetView:
        """Forget and retain rows together."""
        return self._get_declared_rows("everything")

    def untrained(self, seed: int) -> UntrainedModel:
        """Returns a network like `model`, on its device, with weights drawn from `seed` or pretrained.

        A Python caller's module keeps its frozen parameters.
        """
        if self.new_model is None:
            model = clone_reinitialized(self.model, seed)
            for name, parameter in self.model.named_parameters():
                if not parameter.requires_grad and name != "projection":
                    model.get_parameter(name).requires_grad_(False).copy_(parameter)
            return UntrainedModel(model, get_initialization_kind(model, is_pretrained=False))
        model, initialization = self.new_model(seed)
        return UntrainedModel(model.to(self.device), initialization)

    def _get_declared_rows(self, subset_name: DataSubsetName) -> DatasetView:
        if subset_name not in self.data:
            raise UndeclaredDataError(
                f"the method read {subset_name!r} data, which it does not declare in `reads`"
            )
        return self.data[subset_name]

    def shared(
        self, name: str, compute: Callable[[], TensorDict], per_request: bool = True, **options: OptionValue
    ) -> TensorDict:
        """Computes tensors from the unchanged model once, and caches them for all trials.

        Args:
            name: Identifies the entry among the method's cached tensors.
            compute: Computes the tensors on a cache miss.
            per_request: Whether the result depends on the request, and not only on the model and its data.
            options: Every option that affects the result.
        """

        def compute_with_row_count() -> TensorDict:
            with pass_counter.count_forward_passes(pass_counter.ForwardPassCounter()) as counter:
                return {**compute(), _ROW_COUNT_KEY: torch.tensor(counter.rows)}

        start_time = get_synchronized_time()
        with seeds.seed_global_rng(
            self.seed, "shared", name
        ):  # or the method's later draws would depend on the cache
            tensors, seconds = self.tensor_cache(name, options, per_request, compute_with_row_count)
        pass_counter.add_forward_passes(int(tensors[_ROW_COUNT_KEY]))
        self.request_s -= get_synchronized_time() - start_time
        if per_request:
            self.request_s += seconds
        else:
            self.setup_s += seconds
        return {name: tensor.to(self.device) for name, tensor in tensors.items() if name != _ROW_COUNT_KEY}


class ModelCandidates(ABC):
    """The models of one epoch: one for each combination of the options that need no further training."""

    options: Sequence[Mapping[str, OptionValue]]

    @abstractmethod
    def compute_accuracies(self, rows: DatasetView) -> list[float]:
        """Returns each candidate's accuracy on `rows`."""

    @abstractmethod
    def get_model(self, index: int) -> Classifier: ...

    def get_extra_metrics(self, index: int) -> dict[str, float]:
        """Returns values to report beside the metrics of the candidate at `index`."""
        return {}

    def get_resolved_options(self) -> dict[str, OptionValue]:
        """Returns the options of the first candidate, if the method derived some of them itself."""
        return {}

    def has_diverged(self) -> bool:
        return not self.get_model(0).is_finite()


class SingleCandidate(ModelCandidates):
    """Wraps one model as `ModelCandidates`."""

    def __init__(self, model: Classifier, **options: OptionValue) -> None:
        self._model, self.options = model, [options]

    def compute_accuracies(self, rows: DatasetView) -> list[float]:
        return [int((self._model.predict(rows) == rows.y).sum()) / len(rows)]

    def get_model(self, index: int) -> Classifier:
        return self._model
