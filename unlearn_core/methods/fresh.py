from unlearn_core.methods.base import ModelIterator, SearchSpaceContext
from unlearn_core.methods.common.fast_training import FastTrainingMethod
from unlearn_core.methods.context import MethodContext
from unlearn_core.space import Choice, Domain


class Fresh(FastTrainingMethod):
    """Train again on the retain set with a fast recipe, from weights that never saw the forget set.

    Those are new ones, or the public ones that the original began from. It is the baseline that any other
    method must beat.
    """

    reads = ("retain",)
    starts_clean = True

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"lr_scale": Choice(values=[0.5, 1.0, 2.0])}

    def run(self, task: MethodContext) -> ModelIterator:
        yield self.train_new_model(task)
