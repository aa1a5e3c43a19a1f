from unlearn_core.methods.base import GradientMethod, ModelIterator, SearchSpaceContext, UsesRetain
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Domain, log_range


class FineTune(UsesRetain, GradientMethod):
    """Fine-tune on the retain set (Warnecke et al., 2021)."""

    reads = ("retain",)

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr": situation.rates(1e-3, 1), "weight_decay": log_range(1e-5, 1e-2)}

    def run(self, task: MethodContext) -> ModelIterator:
        yield from self.loop(task).iter_epochs(task.retain)
