from typing import Annotated

from pydantic import Field

from unlearn_core import seeds
from unlearn_core.data.dataset_view import ConcatDatasetView
from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    PositiveInt,
    SearchSpaceContext,
    UsesRetain,
)
from unlearn_core.methods.common.losses import compute_distillation_loss
from unlearn_core.methods.context import MethodContext, TensorDict
from unlearn_core.space import Domain, log_range
from unlearn_core.training.trainer import OptimizerName


class BadTeacher(UsesRetain, GradientMethod):
    """Bad Teacher: copy a random network on the forget set and the original on retain data.

    From Chundawat et al. (2023). With `retain: 0` it reads the forget set alone, as in PULSE's tables.
    The teachers answer once, on unaugmented inputs.
    """

    reads = ("forget", "retain")
    retain_is_optional = True

    retain: int | float = 0.3
    epochs: PositiveInt = 1
    lr: NonNegativeFloat = 1e-4
    optimizer: OptimizerName = "adam"
    temperature: Annotated[float, Field(gt=0)] = 1.0
    """The temperature of the softmax over the student's and the teacher's scores."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": log_range(1e-5, 3e-2)}

    def run(self, task: MethodContext) -> ModelIterator:
        def compute_teacher_scores() -> TensorDict:
            teacher = task.model.clone().cpu()
            with seeds.seed_global_rng(task.seed, "bad teacher"):
                for module in teacher.modules():
                    if reset_parameters := getattr(module, "reset_parameters", None):
                        reset_parameters()
            scores = {"forget": teacher.to(task.device).over(task.forget)}
            if self.retain:
                scores["retain"] = task.model.over(task.retain)
            return scores

        scores = task.shared("teachers", compute_teacher_scores, retain=self.retain)
        rows = ConcatDatasetView(
            *(task.data[subset_name].relabel(scores[subset_name]) for subset_name in self.get_required_data())
        )
        yield from self.loop(task).iter_epochs(
            rows, lambda batch: compute_distillation_loss(task.model(batch.x), batch.y, self.temperature)
        )
