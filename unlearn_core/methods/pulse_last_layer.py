import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.methods.base import (
    Method,
    ModelIterator,
    NonNegativeFloat,
    SearchSpaceContext,
    UnitFraction,
)
from unlearn_core.methods.context import MethodContext, SingleCandidate
from unlearn_core.methods.pulse import Pulse
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.heads import LinearHead
from unlearn_core.space import Domain, OptionValue, Range

# These constants were chosen on held-out training data of CIFAR-10 and CIFAR-100.
_STEP_COUNT, _BATCH_SIZE, _DEFAULT_LEVEL = 16, 256, 0.0005
_MEDIAN_SCORE_MARGIN = 1.0
"""The scores are scaled to this median top-two margin, so that the entropy has a gradient."""
_RELATIVE_LEARNING_RATE = 500.0
"""The learning rate is this divided by the features' mean squared norm."""
_BIAS_ENERGY_FRACTION = 0.3
"""The square of the bias's constant input, as a fraction of that norm.

A step moves each sample by its product with the forgotten ones. With centred embeddings many such products
are negative, and would pull samples into the class.
"""


class LastLayerPulse(Method):
    """PULSE on the last layer's own weights, with a rate and a margin that need no tuning.

    This is what `unlearn forget` runs. It takes about 16 steps of SGD, whatever the budget. A cosine head has
    no such layer, and keeps its projection and `pulse`'s usual rate.
    """

    reads = ("forget",)
    changes_backbone = False
    version = 2

    level: UnitFraction | None = None
    """The accuracy on the forget set to aim at. Left out, it is 0.05%, and a margin is added."""
    margin: NonNegativeFloat | None = None
    """How much further to go than the forget set needs, as a share of the step."""
    pulse_options: dict[str, OptionValue] = Field({})
    """Options of `pulse` that replace those worked out here. This is for `forget --set` and for Python."""

    @classmethod
    def space(cls, situation: SearchSpaceContext) -> dict[str, Domain]:
        return {"level": Range(min=0.02, max=1.0)} if situation.kind == "samples" else {}

    def run(self, task: MethodContext) -> ModelIterator:
        rows, model = task.forget, task.model
        layer = _LastLayerProjection.from_model(model, rows) if isinstance(model.head, LinearHead) else None
        pulse = self._build_pulse(len(rows), layer)
        initial_model = layer.to_projection_model() if layer else model
        initial_projection = initial_model.attach_projection().detach().clone()
        requested_values = {name: [getattr(pulse, name)] for name in pulse.read_off}
        epoch_iterator = pulse.run(
            replace(
                task,
                model=initial_model,
                data={"forget": layer.rows if layer else rows},
                requested_values=requested_values,
            )
        )
        for _ in range(pulse.epochs):
            candidates = next(epoch_iterator)
        assert not isinstance(candidates, Classifier)
        result, margin = candidates.get_model(0), self._compute_margin(len(rows))
        final_projection = result.attach_projection().detach()
        final_projection.add_(final_projection - initial_projection, alpha=margin)
        resolved_options = {
            **pulse.model_dump(exclude_none=True),
            **candidates.get_extra_metrics(0),
            "margin": margin,
        }
        yield _ResolvedCandidate(
            layer.apply_projection(final_projection) if layer else result, resolved_options
        )

    def _build_pulse(self, sample_count: int, layer: "_LastLayerProjection | None") -> Pulse:
        options: dict[str, OptionValue] = {
            "epochs": math.ceil(_STEP_COUNT / math.ceil(sample_count / _BATCH_SIZE)),
            "batch_size": _BATCH_SIZE,
            "level": _DEFAULT_LEVEL if self.level is None else self.level,
            "rescale": True,
        }
        if layer:
            options.update(optimizer="sgd", lr=_RELATIVE_LEARNING_RATE / layer.energy)
        return Pulse.model_validate({**options, **self.pulse_options})

    def _compute_margin(self, sample_count: int) -> float:
        """Grows as `sample_count` falls: the minimal step for n samples misses about 1 in n unseen ones."""
        if self.margin is not None:
            return self.margin
        if self.level is not None or {"alpha", "level"} & self.pulse_options.keys():
            return 0.0
        return min(0.5, 0.25 * (160 / sample_count) ** 0.75)


class _ResolvedCandidate(SingleCandidate):
    def __init__(self, model: Classifier, resolved_options: dict[str, OptionValue]) -> None:
        super().__init__(model)
        self._resolved_options = resolved_options

    def get_resolved_options(self) -> dict[str, OptionValue]:
        return self._resolved_options


@dataclass(frozen=True)
class _LastLayerProjection:
    """A linear head's weight W and bias as the projection, with the identity as the head behind it.

    Behind W, a step on a square P moves the scores by WWᵀ times the gradient. A deleted class's row of W is
    long and comes to dominate that product: four requests in a row then cost 5 points or more, against none.
    """

    top: Classifier
    rows: DatasetView
    """The head's inputs, with a constant column for the bias."""
    constant: float
    energy: float
    scale: float

    @classmethod
    def from_model(cls, model: Classifier, rows: DatasetView) -> "_LastLayerProjection":
        """Takes ownership of `model`, and folds any projection into its head."""
        if model.projection is not None:
            with torch.no_grad():
                model.head.weight.copy_(model.head.weight @ model.projection)
                nn.init.eye_(model.projection)
        top_scores, hidden = model.over(rows).topk(2).values, model.over(rows, model.neck)
        energy = max(float(hidden.square().sum(1).mean()), 1e-12)
        constant = math.sqrt(_BIAS_ENERGY_FRACTION * energy)
        if model.head.bias is not None:
            hidden = F.pad(hidden, (0, 1), value=constant)
        scale = _MEDIAN_SCORE_MARGIN / max(float((top_scores[:, 0] - top_scores[:, 1]).median()), 1e-12)
        return cls(model, DatasetView.from_array(hidden, rows.y), constant, energy + constant**2, scale)

    @torch.no_grad()
    def to_projection_model(self) -> Classifier:
        head, weight = self.top.head, self.top.head.weight
        if head.bias is not None:
            weight = torch.column_stack([weight, head.get_parameter("bias") / self.constant])
        identity = nn.utils.skip_init(nn.Linear, len(weight), len(weight), bias=False, device=weight.device)
        nn.init.eye_(identity.weight)
        model = Classifier(nn.Identity(), nn.Identity(), LinearHead("sfx-ce", identity))
        model.projection, model.masked = nn.Parameter(weight * self.scale), self.top.masked
        return model

    @torch.no_grad()
    def apply_projection(self, projection: Tensor) -> Classifier:
        model, weight = self.top.clone(), projection / self.scale
        model.head.weight.copy_(weight[:, : model.head.weight.shape[1]])
        if model.head.bias is not None:
            model.head.get_parameter("bias").copy_(weight[:, -1] * self.constant)
        return model
