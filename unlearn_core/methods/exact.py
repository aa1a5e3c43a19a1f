from unlearn_core.methods.base import Method, ModelIterator
from unlearn_core.methods.context import MethodContext
from unlearn_core.training import ridge


class Exact(Method):
    """Subtract the forget set from a `ridge` head's sums and solve again, which gives the retrained head.

    It never reads the retain set. The backbone is untouched, so this says nothing of data that trained it.
    """

    reads = ("forget",)
    only_head = "ridge"
    changes_backbone = False
    exact = True

    def run(self, task: MethodContext) -> ModelIterator:
        ridge.remove_rows(task.model, task.forget)
        yield task.model
