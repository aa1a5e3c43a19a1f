from unlearn_core.methods.base import (
    GradientMethod,
    ModelIterator,
    NonNegativeFloat,
    SearchSpaceContext,
    UsesRetain,
)
from unlearn_core.methods.common.losses import build_l1_loss
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, log_range


class SparseFineTune(UsesRetain, GradientMethod):
    """Fine-tune on the retain set under an L1 penalty (Jia et al., 2023).

    The loss is added. Equation 8 of The Art of Forgetting subtracts it, which would ascend on retain data.
    """

    reads = ("retain",)

    gamma: NonNegativeFloat = 1e-4
    """The strength of the L1 penalty on all trainable weights."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(3e-4, 3e-1), "gamma": log_range(1e-6, 1e-2)}

    def run(self, task: MethodContext) -> ModelIterator:
        yield from self.loop(task).iter_epochs(task.retain, build_l1_loss(task.model, self.gamma))
