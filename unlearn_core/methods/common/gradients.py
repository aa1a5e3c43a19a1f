"""Gradients and masks as flat vectors over all of a model's trainable weights."""

from collections.abc import Callable
from functools import reduce

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import Batch, DatasetView, split_into_batches
from unlearn_core.methods.context import DataSubsetName, MethodContext, TensorDict
from unlearn_core.models.classifier import Classifier
from unlearn_core.training.trainer import Trainer


def compute_gradient(
    model: Classifier, batch: Batch, objective: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """Returns the flat gradient of the mean loss of `model` on `batch`, in evaluation mode.

    Args:
        model: Its `grad` attributes are left unchanged.
        batch: The inputs and their labels.
        objective: Maps scores [B, C] to a mean over the rows, which replaces the loss.
    """

    def compute_chunk_gradient(chunk: Batch) -> Tensor:
        with torch.enable_grad():
            loss = objective(model(chunk.x)) if objective else model.loss(chunk.x, chunk.y)
            loss = loss * (len(chunk.y) / len(batch.y))
            gradients = torch.autograd.grad(loss, model.get_trainable_parameters(), materialize_grads=True)
        return torch.cat([parameter_gradient.reshape(-1) for parameter_gradient in gradients])

    return reduce(Tensor.add_, model.in_pieces([batch], compute_chunk_gradient, gradients=True))


def compute_mean_gradient(model: Classifier, rows: DatasetView) -> Tensor:
    """Returns the flat gradient of the mean loss of `model` over `rows`."""
    total = torch.zeros((), device=rows.device)
    for batch in rows.batches(256):
        total = total + compute_gradient(model, batch) * (len(batch.y) / len(rows))
    return total


def compute_importance(
    task: MethodContext,
    subset_name: DataSubsetName,
    batch_size: int,
    measure_batch: Callable[[Batch], Tensor],
) -> Tensor:
    """Returns the mean of `measure_batch` over shuffled batches of `task.data[subset_name]`, cached."""

    def compute_mean() -> TensorDict:
        rows = task.data[subset_name]
        order = torch.randperm(len(rows), generator=seeds.generator(task.seed, "importance"))
        batches = split_into_batches(order, batch_size)
        total = sum(map(measure_batch, rows.iter_batches_at(batches)))
        return {"importance": torch.as_tensor(total) / len(batches)}

    return task.shared(subset_name, compute_mean, subset_name == "forget", batch_size=batch_size)[
        "importance"
    ]


def split_by_parameter(model: Classifier, vector: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Pairs each trainable parameter of `model` with its segment of `vector`.

    Args:
        model: Its parameters are returned, not copies of them.
        vector: One value for each trainable weight, in the order of `compute_gradient`.
    """
    parameters = model.get_trainable_parameters()
    segments = vector.split([parameter.numel() for parameter in parameters])
    return [
        (parameter, segment.view(parameter.shape))
        for parameter, segment in zip(parameters, segments, strict=True)
    ]


def compute_saliency_mask(
    task: MethodContext, rows: DatasetView, fraction: float, **options: int | float
) -> Tensor:
    """Returns a flat mask of the weights with the largest absolute gradient.

    Args:
        task: Provides the model, and caches the ranking for all trials.
        rows: The data whose mean loss gives the gradient.
        fraction: The fraction of the weights to select.
        options: The method's options that determine `rows`.
    """

    def rank_weights() -> TensorDict:
        return {
            "order": compute_mean_gradient(task.model, rows).abs().argsort(descending=True, stable=True).int()
        }

    order = task.shared("saliency", rank_weights, per_request=True, **options)["order"]
    mask = torch.zeros_like(order, dtype=torch.bool)
    mask[order[: round(fraction * len(order))]] = True
    return mask


def freeze_weights(trainer: Trainer, frozen_mask: Tensor) -> None:
    """Makes `trainer` restore the weights in the flat `frozen_mask` after each step.

    Zeroing their gradients would not stop weight decay.
    """
    snapshots = [
        (weight, mask, weight.detach().clone())
        for weight, mask in split_by_parameter(trainer.model, frozen_mask)
    ]

    @torch.no_grad()
    def restore_weights(*_: object) -> None:
        for weight, mask, initial_value in snapshots:
            torch.where(mask, initial_value, weight, out=weight)

    trainer.optimizer.register_step_post_hook(restore_weights)
