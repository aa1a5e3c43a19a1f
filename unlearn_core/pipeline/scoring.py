"""The score that selects a setting. It is built from training and validation data alone."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import Request, Split, get_sibling_mask

MISS_WEIGHT = 2
WORST_SCORE = -float(MISS_WEIGHT)


class TrialScore(NamedTuple):
    """A model's score, with the accuracies that it comes from."""

    score: float
    forget_acc: float
    val_retain_acc: float
    collapsed: bool


def has_collapsed(retain_accuracy: float, original_retain_accuracy: float) -> bool:
    """Whether a model has lost over half of the original's validation accuracy on the retained data."""
    return retain_accuracy < original_retain_accuracy / 2


@dataclass(frozen=True)
class Scorer:
    """Scores models on one request: validation retain accuracy, less twice the miss on the forget set."""

    request: Request
    rows: dict[str, DatasetView]
    """The rows whose accuracies `compute_score` takes, by the names of its arguments."""
    original_retain: float
    target: float
    """The accuracy on the forget set that counts as no miss."""
    miss_weight: float = MISS_WEIGHT

    @classmethod
    def from_request(
        cls, request: Request, train: Split, validation: Split, original_correct: Tensor, class_count: int
    ) -> "Scorer":
        """Prepares the rows and the target for `request`.

        Args:
            request: The union of the requests so far.
            train: The rows that the original was trained on.
            validation: The rows that were held out.
            original_correct: [len(validation)] marks the rows that the original classifies correctly.
            class_count: The number of the model's outputs.
        """
        forget = train.divide(request).forget
        is_retained = ~validation.get_forget_mask(request)
        retain, is_correct = validation.rows.select(is_retained), original_correct[is_retained].cpu().double()
        rows, target = {"forget": forget, "retain": retain}, 0.0
        if request.kind == "subclasses":
            target = 1 / class_count
            if (is_sibling := get_sibling_mask(retain, forget)).any():
                rows["sibling"] = retain.select(is_sibling)
        elif request.harmful:
            # An unharmed model gives such a row its listed label only as it gives any wrong label.
            target = (1 - float(is_correct.mean())) / max(1, class_count - 1)
        elif request.kind == "samples":
            # This is what the original would score on such samples had it never seen them.
            labels = retain.y.cpu()
            class_accuracies = labels.bincount(is_correct, class_count) / labels.bincount(
                minlength=class_count
            )
            target = float(class_accuracies.nan_to_num(float(is_correct.mean()))[forget.y.cpu()].mean())
        return cls(request, rows, float(is_correct.mean()), target)

    def compute_score(self, forget: float, retain: float, sibling: float | None = None) -> TrialScore:
        """Combines the accuracies on the `forget` set, `retain` validation rows and any `sibling` rows."""
        is_two_sided = self.request.kind == "samples" and not self.request.harmful
        miss = abs(forget - self.target) if is_two_sided else max(0.0, forget - self.target)
        utility = retain if sibling is None else (retain + sibling) / 2
        return TrialScore(
            utility - self.miss_weight * miss, forget, retain, has_collapsed(retain, self.original_retain)
        )
