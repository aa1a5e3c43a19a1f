"""Inputs that are optimised against a fixed model, for methods that may not see the forget data.

From The Art of Forgetting, section 4.1 and appendix B.1, after Tarun et al. (2023). The tensor itself is
optimised, with no generator network. With cross-entropy this follows the paper's text, which its
Algorithm 1 contradicts. On a frozen backbone the noise is in feature space.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import RequestKind
from unlearn_core.methods.base import Method, NonNegativeFloat, PositiveInt
from unlearn_core.methods.context import MethodContext, TensorDict
from unlearn_core.training.trainer import build_optimizer

_NOISE_EPOCH_COUNT = 10
NoiseObjective = Callable[[MethodContext, Tensor, int, float], Tensor]
"""Maps `task`, the noise's `scores`, its `label` and `epoch_progress` to the loss that the noise minimises.
The function's name is part of the stored noise's key, so it cannot be changed.
"""


def class_agnostic(task: MethodContext, scores: Tensor, label: int, epoch_progress: float) -> Tensor:
    """Makes the model mistake the noise for the other classes, as The Art of Forgetting does.

    With cross-entropy the targets are random retained classes, and each epoch's end maximises the error.
    With a squared error the scores are driven away from a target of all ones.
    """
    head = task.model.head
    if head.squared_error:
        return -head.loss(scores, torch.ones_like(scores))
    if epoch_progress > 0.95:
        return error_maximising(task, scores, label, epoch_progress)
    retained_classes = torch.tensor(task.kept_classes)
    return head.loss(
        scores, retained_classes[torch.randint(len(retained_classes), (len(scores),))].to(scores.device)
    )


def error_minimising(task: MethodContext, scores: Tensor, label: int, epoch_progress: float) -> Tensor:
    """Returns the model's loss on `scores` under `label`."""
    return task.model.head.loss(scores, torch.full((len(scores),), label, device=scores.device))


def error_maximising(task: MethodContext, scores: Tensor, label: int, epoch_progress: float) -> Tensor:
    """Returns the negated loss of the model on `scores` under `label`."""
    return -error_minimising(task, scores, label, epoch_progress)


class UsesNoise(Method):
    """A base for methods that train on optimised noise, which adds the noise's options."""

    serves: ClassVar[tuple[RequestKind, ...]] = ("classes",)

    noise_size: PositiveInt = 128
    """The number of noise samples for each class."""
    noise_steps: PositiveInt = 35
    """The steps in each of the noise's 10 epochs, which the budget does not count."""
    noise_penalty: NonNegativeFloat = 0.1
    """The strength of the penalty on the noise's squared norm."""
    noise_copies: PositiveInt = 10
    """How often one epoch of the method sees each noise sample."""

    def generate_noise(
        self, task: MethodContext, classes: Sequence[int], objective: NoiseObjective = class_agnostic
    ) -> DatasetView:
        """Returns noise for `classes`, with each sample labelled by class and repeated `noise_copies` times.

        Args:
            task: The noise is optimised against its unchanged model, once for all trials.
            classes: The classes to generate noise for.
            objective: The loss that the noise minimises.
        """
        class_noise = [
            task.shared(
                objective.__name__,
                partial(self._optimize_noise, task, label, objective),
                per_request=objective is not error_minimising,
                label=label,
                size=self.noise_size,
                steps=self.noise_steps,
                penalty=self.noise_penalty,
            )["noise"]
            for label in classes
        ]
        labels = torch.tensor(classes, device=task.device).repeat_interleave(self.noise_size)
        rows = DatasetView.from_array(torch.cat(class_noise), labels)
        return rows.select(rows.index.repeat(self.noise_copies))

    def _optimize_noise(self, task: MethodContext, label: int, objective: NoiseObjective) -> TensorDict:
        model = task.model.eval()
        with seeds.seed_global_rng(task.seed, "noise", label), torch.enable_grad():
            noise = torch.randn(self.noise_size, *task.input_shape).to(task.device).requires_grad_()
            optimizer = build_optimizer("adam", [noise], lr=0.01)
            for epoch in range(_NOISE_EPOCH_COUNT):
                optimizer.param_groups[0]["lr"] = 0.01 * 0.1 ** (epoch // 5)
                for step in range(1, self.noise_steps + 1):
                    penalty = self.noise_penalty * noise.square().sum() / len(noise)
                    optimizer.zero_grad()
                    loss = objective(task, model(noise), label, step / self.noise_steps) + penalty
                    loss.backward(inputs=[noise])
                    optimizer.step()
        return {"noise": noise.detach()}
