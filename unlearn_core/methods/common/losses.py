"""Losses and training targets that several methods share."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import Batch, DatasetView
from unlearn_core.methods.context import MethodContext
from unlearn_core.models.classifier import Classifier
from unlearn_core.training.trainer import LossFunction


def build_l1_loss(model: Classifier, gamma: float) -> LossFunction:
    """Returns a loss function: that of `model`, plus `gamma` times the L1 norm of its trainable weights."""

    def compute_loss(batch: Batch) -> Tensor:
        norm = torch.stack([weight.abs().sum() for weight in model.get_trainable_parameters()]).sum()
        return model.loss(batch.x, batch.y) + gamma * norm

    return compute_loss


def compute_distillation_loss(scores: Tensor, teacher_scores: Tensor, temperature: float = 1.0) -> Tensor:
    """Returns the batch's mean KL(teacher ‖ student), times T² to preserve the gradient's magnitude.

    Args:
        scores: [B, C] the student's.
        teacher_scores: [B, C] the teacher's.
        temperature: T, by which both are divided before the softmax.
    """
    student, teacher = (F.log_softmax(logits / temperature, dim=1) for logits in (scores, teacher_scores))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * temperature**2


def randomize_forget_labels(task: MethodContext, epoch: int) -> DatasetView:
    """Returns `task.forget` with random wrong labels from `task.kept_classes`, redrawn for each `epoch`."""
    rows, retained_classes = task.forget, torch.tensor(task.kept_classes)
    generator = seeds.generator(task.seed, "wrong labels", epoch)
    if task.classes:
        class_indices = torch.randint(len(retained_classes), (len(rows),), generator=generator)
    else:  # each row's true class is retained too, and must not be drawn
        offsets = torch.randint(1, len(retained_classes), (len(rows),), generator=generator)
        class_indices = (torch.searchsorted(retained_classes, rows.y.cpu()) + offsets) % len(retained_classes)
    return rows.relabel(retained_classes[class_indices].to(rows.device))
