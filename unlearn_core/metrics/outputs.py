"""The single inference pass whose results every metric reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unlearn_core.data.dataset_view import Batch, DatasetView
from unlearn_core.models.classifier import Classifier, entropy, predict_classes


@dataclass(frozen=True, eq=False)
class ModelOutputs:
    """One entry for each row, on the CPU."""

    labels: Tensor
    predicted: Tensor
    entropy: Tensor
    confidence: Tensor
    """The softmax's probability for the true label."""
    features: Tensor
    """[n, d] the head's inputs. d is 0 unless `with_features` was set."""
    mean_probabilities: Tensor
    """[C] over all rows."""

    @classmethod
    @torch.no_grad()
    def from_model(cls, model: Classifier, rows: DatasetView, with_features: bool = True) -> "ModelOutputs":
        def measure_batch(batch: Batch) -> tuple[Tensor, tuple[Tensor, ...]]:
            features = (
                model.compute_head_inputs(batch.x) if with_features else batch.x.new_empty(len(batch.y), 0)
            )
            scores = model.mask_scores(model.head(features)) if with_features else model(batch.x)
            probabilities = scores.softmax(1)
            confidence = probabilities.gather(1, batch.y[:, None])[:, 0]
            return probabilities.sum(0), (
                batch.y,
                predict_classes(scores),
                entropy(scores),
                confidence,
                features,
            )

        chunks, probability_sum = [], torch.zeros(model.classes, device=rows.device)
        for chunk_sum, chunk in model.in_pieces(rows.batches(), measure_batch):
            probability_sum += chunk_sum
            chunks.append(chunk)
        labels, predicted, entropies, confidence, features = (
            torch.cat(column).cpu() for column in zip(*chunks, strict=True)
        )
        return cls(labels, predicted, entropies, confidence, features, probability_sum.cpu() / len(rows))

    def is_finite(self) -> bool:
        """Tests only the extremes, to which NaN propagates: several times faster than testing all values."""
        nonempty_tensors = (values for values in (self.entropy, self.features) if values.numel())
        return all(bool(extreme.isfinite()) for values in nonempty_tensors for extreme in values.aminmax())

    def compute_accuracy(self, mask: Tensor | None = None) -> float:
        is_correct = self.predicted == self.labels
        return float((is_correct if mask is None else is_correct[mask.cpu()]).double().mean())

    def compute_class_accuracies(self) -> dict[str, float]:
        """Returns the accuracy of each class that has rows, by class index."""
        counts = self.labels.bincount().tolist()
        correct_counts = self.labels.bincount((self.predicted == self.labels).double()).tolist()
        return {str(label): correct_counts[label] / count for label, count in enumerate(counts) if count}

    def find_most_predicted_class(self, classes: Tensor) -> int:
        """Returns the most often predicted of `classes`, with ties broken by mean probability."""
        prediction_counts = self.predicted[self.predicted >= 0].bincount(
            minlength=len(self.mean_probabilities)
        )
        return int(
            classes[(prediction_counts.double() + self.mean_probabilities.nan_to_num() / 2)[classes].argmax()]
        )
