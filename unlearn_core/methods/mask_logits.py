from unlearn_core.methods.base import Method, ModelIterator
from unlearn_core.methods.context import MethodContext


class MaskLogits(Method):
    """Never predict the forgotten classes. A control: it hides them perfectly and unlearns nothing."""

    reads = ()
    serves = ("classes",)
    changes_backbone = False
    control = True

    def run(self, task: MethodContext) -> ModelIterator:
        task.model.masked[list(task.classes)] = True
        yield task.model
