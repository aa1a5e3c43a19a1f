"""Two forms of PULSE that only these checks need. They are also examples of a user's own method."""

from copy import copy

from unlearn_core import seeds
from unlearn_core.methods.base import GradientMethod, ModelIterator, PositiveInt
from unlearn_core.methods.context import MethodContext
from unlearn_core.methods.pulse import Pulse
from unlearn_core.models.classifier import entropy
from unlearn_core.training.trainer import OptimizerName


class FewImages(Pulse):
    """PULSE that is shown only a sample of the forget set, both to train on and to choose α."""

    images: PositiveInt = 200

    def run(self, task: MethodContext) -> ModelIterator:
        fewer = copy(task)
        fewer.data = {"forget": task.forget.sample(self.images, seeds.generator(task.seed, "few images"))}
        return super().run(fewer)


class ConfidentAlone(GradientMethod):
    """P_forget in place of P, with nothing subtracted (PULSE, Table 13)."""

    reads = ("forget",)
    changes_backbone = False

    optimizer: OptimizerName = "adam"
    batch_size: PositiveInt = 256

    def run(self, task: MethodContext) -> ModelIterator:
        model = task.model.requires_grad_(False)
        model.attach_projection().requires_grad_()
        loop = self.loop(task)
        while True:
            loop.run(task.forget, lambda batch: entropy(model(batch.x)).mean())
            yield model
