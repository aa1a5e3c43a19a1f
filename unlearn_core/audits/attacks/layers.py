"""Captures a model's activations at several depths, in one pass over the rows."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.data.dataset_view import Batch, DatasetView
from unlearn_core.models.classifier import Classifier

_WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MAX_LAYER_COUNT, _MAX_WIDTH = 8, 1024
# Layers in this final fraction of the FLOPs count as part of the head, so their inputs are features.
_TAIL_COST_FRACTION = 0.02


@dataclass(frozen=True)
class Activations:
    """A model's values on some rows, each of shape [n, width], on the CPU."""

    scores: Tensor
    features: list[Tensor]
    """The inputs of the head, and of any low-cost layers just before it."""
    inner: list[Tensor]
    """The inputs of some earlier layers, averaged over positions."""


@torch.no_grad()
def capture_activations(model: Classifier, datasets: Sequence[DatasetView]) -> Activations:
    """Returns the concatenated activations of `model` on `datasets`. They never include its input."""
    model.eval()
    inner, tail = _select_layers(model, next(datasets[0].batches(2)).x)
    layer_inputs: dict[nn.Module, Tensor] = {}

    def record_input(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer_inputs.setdefault(layer, _pool_activations(layer, inputs[0]))

    def read_batch(batch: Batch) -> list[Tensor]:
        layer_inputs.clear()
        with ExitStack() as hooks:
            for layer in (*inner, *tail):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
            hidden = model.neck(model.embed(batch.x))
        projected = hidden if model.projection is None else hidden @ model.projection.T
        return [model.head(projected), hidden, *(layer_inputs[layer] for layer in (*tail, *inner))]

    chunks = [chunk for rows in datasets for chunk in model.in_pieces(rows.batches(), read_batch)]
    scores, *layers = (
        torch.cat(values).float().cpu().nan_to_num(0, 0, 0) for values in zip(*chunks, strict=True)
    )
    hidden, *layers = map(_reduce_width, layers)
    distinct_tail = [values for values in layers[: len(tail)] if not values.equal(hidden)]
    return Activations(scores, [hidden, *distinct_tail], layers[len(tail) :])


def hash_structure(model: Classifier) -> int:
    """Returns a hash of the kinds and shapes of all that comes before a model's projection and head."""
    parts = nn.Sequential(model.backbone, model.neck)
    # Audit records store this hash, so each module class of this package has a fixed `stored_name`.
    kinds = [
        getattr(module_type, "stored_name", f"{module_type.__module__}.{module_type.__qualname__}")
        for module_type in map(type, parts.modules())
    ]
    return seeds.derive_seed(*kinds, *(str(tuple(tensor.shape)) for tensor in parts.state_dict().values()))


def _select_layers(model: Classifier, example: Tensor) -> tuple[list[nn.Module], list[nn.Module]]:
    """Returns some inner layers of `model`, and the low-cost layers at its end, each in execution order.

    Depth is measured in FLOPs on `example` and not in layers, so adding cheap layers does not change it.
    """
    costs: dict[nn.Module, int] = {}

    def record_cost(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        assert isinstance(layer, _WEIGHT_LAYERS)
        if len(inputs[0]) == len(example):  # a layer that mixes rows into its first axis cannot be read
            costs.setdefault(layer, output.numel() * layer.weight[0].numel())

    with ExitStack() as hooks:
        for layer in (*model.backbone.modules(), *model.neck.modules()):
            if isinstance(layer, _WEIGHT_LAYERS):
                hooks.enter_context(layer.register_forward_hook(record_cost))
        model.neck(model.embed(example))
    total_cost, cumulative_cost, inner, tail = sum(costs.values()), 0, [], []
    for layer, cost in costs.items():
        if cumulative_cost >= (1 - _TAIL_COST_FRACTION) * total_cost:
            tail.append(layer)
        elif (
            cumulative_cost >= total_cost / 4
        ):  # earlier layers hold edges and colours, which every model learns
            inner.append(layer)
        cumulative_cost += cost
    if len(inner) > _MAX_LAYER_COUNT:
        inner = [
            inner[index]
            for index in torch.linspace(0, len(inner) - 1, _MAX_LAYER_COUNT).round().long().tolist()
        ]
    return inner, tail[:_MAX_LAYER_COUNT]


def _pool_activations(layer: nn.Module, values: Tensor) -> Tensor:
    """Averages `values` over positions. Of a sequence it also keeps the first (class) token."""
    if values.ndim == 2:
        return values.to(torch.float32, copy=True)
    if not isinstance(layer, nn.Linear):
        return values.mean(tuple(range(2, values.ndim)), dtype=torch.float32)
    tokens = values.flatten(1, -2)
    return torch.cat([tokens[:, 0].float(), tokens.mean(1, dtype=torch.float32)], dim=1)


def _reduce_width(values: Tensor) -> Tensor:
    """Standardises `values` and projects them at random to `_MAX_WIDTH` columns, if they have more."""
    if values.shape[1] <= _MAX_WIDTH:
        return values
    projection = torch.randn(values.shape[1], _MAX_WIDTH, generator=seeds.generator("narrowing"))
    return (values / values.std(0).clamp(min=1e-20)) @ projection
