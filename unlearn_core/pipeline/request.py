"""An unlearning request, with all the data that a method could read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, RequestKind, Split
from unlearn_core.methods.context import DataSubsetName
from unlearn_core.training.initialization import UntrainedModel


@dataclass(frozen=True)
class UnlearningRequest:
    """What to forget, with the available rows. A method receives only the rows that it declares."""

    kind: RequestKind
    classes: Sequence[int]
    """The classes to forget. It is empty for sub-classes and samples."""
    known_classes: Sequence[int]
    """The classes that the model has before this request, without any that earlier requests removed."""
    data: Mapping[DataSubsetName, DatasetView]
    input_shape: tuple[int, ...]
    new_model: Callable[[int], UntrainedModel] | None = None
    """Builds the network for a seed, with public or random weights, where its description is known."""
    removed: DatasetView | None = None
    """The forget set together with its duplicates under other labels, if it has any."""
    validation: DatasetView | None = None
    """Held-out rows that neither this request nor an earlier one covers."""

    @classmethod
    def from_split(
        cls,
        train: Split,
        request: Request,
        earlier_requests: Sequence[Request] = (),
        validation: Split | None = None,
    ) -> "UnlearningRequest":
        """Divides `train` into the forget set and the retain set.

        Args:
            train: The rows that the original was trained on.
            request: The classes, sub-classes or rows to forget.
            earlier_requests: The requests before it in a sequence, whose rows are in neither set.
            validation: The rows that were held out of the original's training.
        """
        if earlier_requests:
            train = train.select(~train.get_removal_mask(Request.union(earlier_requests)))
        parts = train.divide(request)
        return cls(
            kind=request.kind,
            classes=request.items if request.kind == "classes" else (),
            known_classes=train.rows.y.unique().tolist(),
            data={"forget": parts.forget, "retain": parts.retain, "everything": train.rows},
            removed=train.rows.select(train.get_removal_mask(request)) if request.duplicates else None,
            input_shape=train.rows.input_shape,
            validation=validation.divide(Request.union([*earlier_requests, request])).retain
            if validation
            else None,
        )

    @property
    def kept_classes(self) -> list[int]:
        return [label for label in self.known_classes if label not in self.classes]

    @property
    def forget_fraction(self) -> float:
        """The forget set's fraction of all rows, or without those the fraction of classes to forget."""
        if "everything" in self.data:
            return len(self.data["forget"]) / len(self.data["everything"])
        return len(self.classes) / len(self.known_classes)
