"""Attacks that recover forgotten predictions by brief training, and need only the model's weights."""

from functools import cached_property

import torch
import torch.nn.functional as F

from unlearn_core import seeds
from unlearn_core.audits.attacks.membership import compute_least_squares_scores
from unlearn_core.data.dataset_view import ConcatDatasetView, DatasetView, split_into_batches
from unlearn_core.data.splits import Request, Split
from unlearn_core.methods.context import SingleCandidate
from unlearn_core.models.classifier import Classifier
from unlearn_core.torch_private import get_batch_norm_layers
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.trainer import BatchNormMode, Trainer, build_optimizer

_FORGET_ROW_COUNT, _PROBE_ROW_COUNT, _BATCH_SIZE = 1000, 3000, 128
# Adam's steps have the same size under every head's loss.
_FINETUNE_LR, _RELEARN_LR, _RELEARN_PASS_COUNT = 3e-4, 3e-4, 20


class RelearningAttacks:
    """The training attacks on `model`, each of which starts from a copy with no output mask.

    Args:
        model: It is not modified.
        request: All that it has been asked to forget.
        train: The original's training rows.
        retain_samples: The retained rows for the batch-norm refresh and the fine-tuning.
        relearn_samples: The forget samples that the relearning sees.
    """

    def __init__(
        self, model: Classifier, request: Request, train: Split, retain_samples: int, relearn_samples: int
    ) -> None:
        self.model, self.unmasked_model = model, model.clone()
        self.unmasked_model.masked.fill_(False)
        self._request, self._train = request, train
        partition, generator = train.divide(request), seeds.generator("recovery")
        self._retain = _sample_shuffled(partition.retain, retain_samples, generator)
        forget = _sample_shuffled(partition.forget, _FORGET_ROW_COUNT + relearn_samples, generator)
        relearn_count = min(relearn_samples, len(forget) // 2) if request.kind != "samples" else 0
        self._relearn_rows = forget.select(slice(relearn_count))
        self.evaluation_rows = forget.select(slice(relearn_count, None))

    @cached_property
    @torch.no_grad()
    def recalibrated_model(self) -> Classifier | None:
        """The model with batch-norm statistics recomputed on retain rows, or None if it has no batch norm."""
        if not get_batch_norm_layers(self.unmasked_model):
            return None
        model = self.unmasked_model.clone().eval()
        for layer in get_batch_norm_layers(model):
            layer.reset_running_stats()
            layer.momentum = None  # a cumulative average
            layer.train()
        for batch in self._retain.iter_batches_at(
            split_into_batches(torch.arange(len(self._retain)), _BATCH_SIZE)
        ):
            if len(batch.y) > 1:
                model(batch.x)
        return model.eval()

    @cached_property
    def fine_tuned_model(self) -> Classifier:
        return self._fine_tune_copy([self._retain], _FINETUNE_LR, "train")

    def measure_recovery(self) -> dict[str, float]:
        """Returns the accuracy on the forget set after each attack that trains on retain rows alone."""
        metrics = (
            {}
            if self.recalibrated_model is None
            else {"recovered_bn_acc": self._compute_accuracy(self.recalibrated_model)}
        )
        return {**metrics, "recovered_finetune_acc": self._compute_accuracy(self.fine_tuned_model)}

    def measure_relearning(self, validation: Split) -> dict[str, float]:
        """Returns the accuracy after each attack that trains on labelled rows of a forgotten class."""
        if self._request.kind == "samples":
            return {}
        metrics = {}
        if len(self._relearn_rows):
            metrics["relearn_acc"] = self._compute_accuracy(
                self._fine_tune_copy(self._build_relearning_passes(), _RELEARN_LR, "frozen")
            )
        if (held_out := validation.select(validation.get_forget_mask(self._request))).rows:
            metrics["probe_acc"] = self._run_linear_probe(held_out)
        return metrics

    def _compute_accuracy(self, model: Classifier) -> float:
        return SingleCandidate(model).compute_accuracies(self.evaluation_rows)[0]

    def _build_relearning_passes(self) -> list[ConcatDatasetView]:
        """Each pass mixes all the forget samples with retain rows, so that their label does not take over.

        Retain rows fill the rest of one batch. Samples that fill a batch themselves get an equal number of
        retain rows, and a pass then takes several steps.
        """
        relearn_count = len(self._relearn_rows)
        retain_rows_per_pass = _BATCH_SIZE - relearn_count if relearn_count < _BATCH_SIZE else relearn_count
        indices = torch.arange(_RELEARN_PASS_COUNT * retain_rows_per_pass) % len(self._retain)
        return [
            ConcatDatasetView(self._relearn_rows, self._retain.select(pass_indices))
            for pass_indices in indices.chunk(_RELEARN_PASS_COUNT)
        ]

    def _fine_tune_copy(
        self, passes: list[DatasetView] | list[ConcatDatasetView], lr: float, bn: BatchNormMode
    ) -> Classifier:
        model = self.unmasked_model.clone()
        optimizer = build_optimizer("adam", model.get_trainable_parameters(), lr)
        trainer = Trainer(
            model, optimizer, batch_size=_BATCH_SIZE, seed=0, checkpointer=TrainingCheckpointer(), bn=bn
        )
        for rows in passes:
            trainer.run(rows)
        return model

    def _run_linear_probe(self, held_out: Split) -> float:
        """Fits a ridge classifier on the backbone's features, and returns its accuracy on `held_out`."""
        model = self.unmasked_model

        def get_labelled_rows(split: Split) -> DatasetView:
            return split.rows.relabel(split.subclass) if self._request.kind == "subclasses" else split.rows

        rows = get_labelled_rows(self._train)
        rows = rows.sample_per_class(
            max(5, _PROBE_ROW_COUNT // len(rows.y.unique())), seeds.generator("probe")
        )
        query_rows = get_labelled_rows(held_out).sample(_FORGET_ROW_COUNT, seeds.generator("probe"))
        x, query_features = (
            model.over(subset, model.embed).nan_to_num(0, 0, 0) for subset in (rows, query_rows)
        )
        scores = compute_least_squares_scores(x, F.one_hot(rows.y), query_features)
        return float((scores.argmax(1) == query_rows.y.cpu()).double().mean())


def _sample_shuffled(rows: DatasetView, count: int, generator: torch.Generator) -> DatasetView:
    return rows.select(torch.randperm(len(rows), generator=generator)[:count])
