import torch
from torch import nn

from unlearn_core.methods.base import Method, ModelIterator
from unlearn_core.methods.context import MethodContext
from unlearn_core.models.heads import LinearHead


class DropOutput(Method):
    """Erase a class's output, so that it is never predicted. The features still hold the class.

    Softmax training leaves a linear head's rows summing to about zero, so the other rows would give back one
    that was only zeroed. They are therefore centred, which changes none of their softmax answers.
    """

    reads = ()
    serves = ("classes",)
    changes_backbone = False

    centre: bool = True
    """Subtract the remaining outputs' mean from each. Turn it off if each score is read by itself."""

    @torch.no_grad()
    def run(self, task: MethodContext) -> ModelIterator:
        model, head = task.model, task.model.head
        is_dropped = model.get_dropped_outputs()
        is_dropped[list(task.classes)] = True
        is_centred = self.centre and isinstance(head, LinearHead)
        for parameter in head.parameters():
            parameter[is_dropped] = 0
            if is_centred:
                parameter[~is_dropped] -= parameter[~is_dropped].mean(0)
        # The best of several centred scores is above zero, so a layer with no bias needs no mask. That
        # matters, since a mask can be exported to the user's network only through a bias.
        needs_no_mask = (
            is_centred and not isinstance(head.bias, nn.Parameter) and int((~is_dropped).sum()) > 1
        )
        if not needs_no_mask:
            model.masked |= is_dropped
        yield model
