"""The model that all training, unlearning and measuring works on."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unlearn_core import pass_counter
from unlearn_core.data.dataset_view import Batch, DatasetView
from unlearn_core.hardware import has_bfloat16
from unlearn_core.models import inference
from unlearn_core.models.heads import Head

MASKED_SCORE = -1e4
"""The score of a class that must never be predicted."""


class Classifier(nn.Module):
    """A model that runs as backbone → neck → projection → head, and gives scores [B, C].

    Args:
        backbone: Turns inputs into features [B, d]. It is `nn.Identity` if the inputs are features already.
        neck: A hidden layer, or `nn.Identity`.
        head: Turns features into scores.
        autocast: Whether the backbone runs in bfloat16, on a device that has it natively. Everything after
            the backbone, and every weight, is float32.
    """

    masked: Tensor
    """[C] true for each class that is never predicted."""
    projection: nn.Parameter | None
    """[d, d] a square matrix before the head, which is what PULSE changes."""

    def __init__(self, backbone: nn.Module, neck: nn.Module, head: Head, autocast: bool = False) -> None:
        super().__init__()
        self.backbone, self.neck, self.head, self.autocast = backbone, neck, head, autocast
        self._row_bytes_cache: dict[object, int] = {}
        self.register_parameter("projection", None)
        self.register_buffer("masked", torch.zeros(self.classes, dtype=torch.bool, device=head.weight.device))

    @property
    def classes(self) -> int:
        """The number of classes."""
        return len(self.head.weight)

    @property
    def has_backbone(self) -> bool:
        """Whether its inputs pass through a network, and are not features already."""
        return not isinstance(self.backbone, nn.Identity)

    def get_dropped_outputs(self) -> Tensor:
        """Returns a mask [C] of the classes that are masked, or whose row of the head has been erased."""
        return self.masked | (self.head.weight == 0).all(1)

    def attach_projection(self) -> nn.Parameter:
        """Returns the projection, after adding an identity matrix if there is none yet."""
        if self.projection is None:
            self.projection = nn.Parameter(torch.eye(self.head.weight.shape[1], device=self.masked.device))
        return self.projection

    def embed(self, x: Tensor) -> Tensor:
        """Returns the backbone's output for the inputs `x`, in float32."""
        pass_counter.add_forward_passes(
            len(x) * (pass_counter.FORWARD_PASSES_PER_TRAINING_ROW if torch.is_grad_enabled() else 1)
        )
        in_bfloat16 = self.autocast and has_bfloat16(x.device)
        with torch.autocast(x.device.type, torch.bfloat16, enabled=in_bfloat16):
            return self.backbone(x).float()

    def compute_head_inputs(self, x: Tensor) -> Tensor:
        """Returns the head's input for the inputs `x`."""
        hidden = self.neck(self.embed(x))
        return hidden if self.projection is None else F.linear(hidden, self.projection)

    def mask_scores(self, scores: Tensor) -> Tensor:
        """Returns `scores` with `MASKED_SCORE` for each masked class."""
        return scores.masked_fill(self.masked, MASKED_SCORE)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.neck(self.embed(x))
        if self.projection is None:
            return self.mask_scores(self.head(hidden))
        return self.mask_scores(self.head.compute_projected_scores(self.projection, hidden))

    def loss(self, x: Tensor, target: Tensor) -> Tensor:
        """Returns the head's mean loss for `x`, against `target`: labels [B] or vectors [B, C]."""
        return self.head.loss(self(x), target)

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        """Returns the parameters that require a gradient."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def with_backbone(self, backbone: nn.Module, autocast: bool = False) -> "Classifier":
        """Returns a model that shares this one's neck, projection, head and mask, after another backbone.

        Args:
            backbone: Gives features of the same width.
            autocast: Whether it runs in bfloat16.
        """
        model = Classifier(backbone, self.neck, self.head, autocast)
        model.projection, model.masked = self.projection, self.masked
        return model

    def without_backbone(self) -> "Classifier":
        """Returns all that follows the backbone, shared and not copied, for use on cached features."""
        return self.with_backbone(nn.Identity())

    def clone(self) -> "Classifier":
        """Returns a copy that shares nothing with this model."""
        return copy.deepcopy(self)

    def is_finite(self) -> bool:
        """Returns whether no weight or buffer holds NaN or infinity."""
        return all(bool(tensor.isfinite().all()) for tensor in self.state_dict().values())

    @torch.no_grad()
    def over(self, rows: DatasetView, output: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Runs `rows` in evaluation mode, and returns their scores [n, C] or another output.

        Args:
            rows: They are read a batch at a time.
            output: Maps a batch of inputs to the values to return in place of the scores, as `embed` does.
        """
        return torch.cat(list(self.in_pieces(rows.batches(), lambda chunk: (output or self)(chunk.x))))

    def in_pieces[T](
        self, batches: Iterable[Batch], compute: Callable[[Batch], T], gradients: bool = False
    ) -> Iterator[T]:
        """Yields a result for each chunk of `batches`, in evaluation mode. Chunks are sized to fit memory.

        Args:
            batches: The rows.
            compute: Runs one chunk through this model. If memory runs out, it is retried on smaller chunks.
            gradients: Whether `compute` takes a gradient, for which all activations are kept.
        """
        self.eval()
        return inference.map_chunks(batches, compute, partial(self._get_max_chunk_rows, gradients))

    def _get_max_chunk_rows(self, gradients: bool, x: Tensor) -> int | None:
        # A CPU's inference batches are small already, so as to fit its cache.
        if not self.has_backbone or len(x) <= 2 or (x.device.type == "cpu" and not gradients):
            return None
        cache_key = x.shape[1:], x.device, x.requires_grad, gradients, self.autocast
        if cache_key not in self._row_bytes_cache:
            self._row_bytes_cache[cache_key] = inference.measure_row_bytes(
                self.embed, x[:2].clone(), gradients
            )
        return inference.compute_chunk_rows(self._row_bytes_cache[cache_key], x.device)

    def predict(self, rows: DatasetView) -> Tensor:
        """Returns the predicted class [n] of `rows`, with -1 where the best score is not finite."""
        return predict_classes(self.over(rows))

    def extract_features(self, rows: DatasetView) -> DatasetView:
        """Returns `rows` with the backbone's output as their inputs, for `without_backbone()`."""
        if not self.has_backbone:
            return rows
        return DatasetView.from_array(self.over(rows, self.embed), rows.y)


def predict_classes(scores: Tensor) -> Tensor:
    """Returns the argmax [n] of `scores`, with -1 where the maximum is not finite."""
    max_scores, predicted = scores.max(dim=-1)
    return predicted.masked_fill(~max_scores.isfinite(), -1)


def entropy(scores: Tensor) -> Tensor:
    """Returns the entropy [n] of the softmax of each row of scores, in nats."""
    log_probabilities = scores.log_softmax(1)
    return -(log_probabilities.exp() * log_probabilities).sum(1)
