"""The training loop for original models, retrained models and unlearning methods."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unlearn_core import pass_counter, seeds
from unlearn_core.data.dataset_view import (
    Batch,
    ConcatDatasetView,
    DatasetView,
    read_in_chunks,
    split_into_batches,
)
from unlearn_core.data.images.preprocessing import AugmentationKind, draw_augmentation_params
from unlearn_core.models.classifier import Classifier
from unlearn_core.torch_private import get_batch_norm_layers
from unlearn_core.training import distributed
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.steps import StepRunner

OptimizerName = Literal["sgd", "adam", "adamw"]
BatchNormMode = Literal["train", "frozen"]
LossFunction = Callable[[Batch], Tensor]


def build_optimizer(
    name: OptimizerName,
    parameters: Iterable[Tensor],
    lr: float,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
) -> torch.optim.Optimizer:
    """Builds a fused optimiser.

    Args:
        name: The optimiser's type.
        parameters: The tensors to update.
        lr: The learning rate.
        momentum: The momentum of SGD.
        weight_decay: As torch's optimiser of that name applies it.
        nesterov: Whether SGD uses Nesterov's momentum, if it has any momentum.
    """
    if name == "sgd":
        return torch.optim.SGD(
            parameters,
            lr,
            momentum,
            weight_decay=weight_decay,
            nesterov=nesterov and momentum > 0,
            fused=True,
        )
    adam = torch.optim.Adam if name == "adam" else torch.optim.AdamW
    return adam(parameters, lr, weight_decay=weight_decay, fused=True)


class _LossModule(nn.Module):
    """Wraps any loss function in one forward call, which DistributedDataParallel requires."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: LossFunction, batch: Batch) -> Tensor:
        return loss(batch)


class Trainer:
    """Trains `model` in place, one pass over the data at a time.

    Each pass seeds its order, augmentation and dropout from `seed` and its own index, so a short run is a
    prefix of a longer one and resuming changes no result. On a GPU, `StepRunner` replays steps.

    Args:
        model: It is left in evaluation mode after each pass.
        optimizer: Holds the model's parameters.
        batch_size: The samples in a step, summed over all workers.
        seed: Seeds every random draw.
        checkpointer: Counts the passes, saves a checkpoint after each, and skips completed ones.
        augment: The image augmentation.
        bn: Whether batch-norm statistics are updated or frozen.
    """

    def __init__(
        self,
        model: Classifier,
        optimizer: torch.optim.Optimizer,
        *,
        batch_size: int,
        seed: int,
        checkpointer: TrainingCheckpointer,
        augment: AugmentationKind = "none",
        bn: BatchNormMode = "train",
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self._batch_size, self._seed, self._augment, self._bn = batch_size, seed, augment, bn
        self._checkpointer = checkpointer
        checkpointer.register_model(model, optimizer)
        self._runner = StepRunner(optimizer, model.masked.device)
        self._loss_module: nn.Module = _LossModule(model)
        if distributed.get_world_size() > 1:
            self._loss_module = DistributedDataParallel(
                self._loss_module, broadcast_buffers=False, find_unused_parameters=True
            )

    def set_learning_rate(self, lr: float) -> None:
        """Sets each parameter group's learning rate to `lr` times the group's `lr_scale`, if any."""
        for group in self.optimizer.param_groups:
            group_lr = lr * group.get("lr_scale", 1)
            group["lr"] = group["lr"].fill_(group_lr) if isinstance(group["lr"], Tensor) else group_lr

    def run(
        self,
        rows: DatasetView | ConcatDatasetView,
        loss: LossFunction | None = None,
        rate: Callable[[float], float] | None = None,
        jitter: Callable[[torch.Generator], Tensor | None] | None = None,
    ) -> None:
        """Runs one pass over `rows`, in a random order.

        Args:
            rows: The training data.
            loss: Maps a batch to the loss to minimise. The default is the model's loss.
            rate: Maps the completed fraction of the pass to a learning rate. By default the rate is constant.
            jitter: Samples this pass's augmentation, overriding `augment`.
        """
        if not self._checkpointer.skip_pass():
            with pass_counter.count_forward_passes(pass_counter.ForwardPassCounter()) as counter:
                self._run_pass(rows, loss or self._compute_model_loss, rate, jitter)
            self._checkpointer.end_pass(distributed.all_reduce_sum(counter.rows))
        pass_counter.add_forward_passes(self._checkpointer.get_pass_row_count())

    def iter_epochs(
        self, rows: DatasetView | ConcatDatasetView, loss: LossFunction | None = None
    ) -> Iterator[Classifier]:
        """Calls `run` with `rows` and `loss` without end, and yields `model` after each pass."""
        while True:
            self.run(rows, loss)
            yield self.model

    def _run_pass(
        self,
        rows: DatasetView | ConcatDatasetView,
        loss: LossFunction,
        schedule: Callable[[float], float] | None,
        sample_augmentation: Callable[[torch.Generator], Tensor | None] | None,
    ) -> None:
        generator = seeds.generator(self._seed, "pass", self._checkpointer.passes)
        batches = split_into_batches(torch.randperm(len(rows), generator=generator), self._batch_size)
        local_batches, weights = zip(*map(distributed.shard_batch, batches), strict=True)
        sample_augmentation = sample_augmentation or partial(
            draw_augmentation_params, len(rows), self._augment
        )
        inputs, loss_weights = (
            read_in_chunks(rows, local_batches, sample_augmentation(generator)),
            iter(weights),
        )

        def run_step(batch: Batch) -> Tensor:
            # A failed capture repeats a step. That needs a single worker, whose weights are all 1.
            loss_value, weight = self._loss_module(loss, batch), next(loss_weights, 1)
            (loss_value if weight == 1 else loss_value * weight).backward()
            self.optimizer.step()
            self.model.zero_grad()
            return loss_value.detach()

        if schedule:
            inputs = self._apply_schedule(schedule, inputs, len(batches))
        full_batch_count = sum(len(batch) == self._batch_size for batch in batches)
        self._set_training_mode()
        with (
            seeds.seed_global_rng(self._seed, "dropout", self._checkpointer.passes, distributed.get_rank()),
            torch.enable_grad(),
        ):
            self._runner.run_pass(run_step, inputs, full_batch_count, [self.model, loss])
        distributed.broadcast_tensors(buffer for buffer in self.model.buffers() if buffer.is_floating_point())
        self.model.eval()

    def _apply_schedule(
        self, schedule: Callable[[float], float], batches: Iterator[Batch], batch_count: int
    ) -> Iterator[Batch]:
        """Yields each batch after setting its learning rate in a tensor. A graph would freeze a float."""
        for group in self.optimizer.param_groups:
            if group.get("fused"):
                group["lr"] = torch.zeros((), device=group["params"][0].device)
        for index, batch in enumerate(batches):
            self.set_learning_rate(schedule((index + 0.5) / batch_count))
            yield batch

    def _compute_model_loss(self, batch: Batch) -> Tensor:
        return self.model.loss(batch.x, batch.y)

    def _set_training_mode(self) -> None:
        self.model.train()
        if self._bn == "frozen":
            for layer in get_batch_norm_layers(self.model):
                layer.eval()
