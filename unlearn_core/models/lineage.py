"""Reads from weights alone whether a checkpoint may be a version of the user's own model."""

from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor

from unlearn_core.models.checkpoints.checkpoint_format import Weights

_RELATED_COSINE, _MAX_COPY_DISTANCE_RATIO = 0.3, 0.2
_SIMILAR_ROW_COSINE, _COPIED_ROW_COSINE = 0.8, 0.99
# On digits, layers of 4 and 10 outputs measured 7.6 or more after 200 steps, and random ones up to 4.6.
_TRAINED_ALIGNMENT_Z = 5.0
_COMPARED_LAYER_COUNT = 3
# Four ImageNet last layers measured 1.65 to 9.5. Independent draws give at most about 1.
_TRAINED_SPECTRAL_RATIO, _MIN_SPECTRAL_SIZE = 1.3, 100


def are_related(first: Weights, second: Weights) -> bool:
    """Whether the matrices and kernels of two state dicts correlate, as after fine-tuning or added noise."""
    cosines = [
        float(F.cosine_similarity(_centre(values), _centre(second[name]), dim=0))
        for name, values in first.items()
        if _is_matrix(values)
    ]
    return bool(cosines) and median(cosines) > _RELATED_COSINE


def is_derived_from(weights: Weights, model: Weights, public_weights: Weights | None) -> bool:
    """Whether `weights` were trained from those of `model`, and not anew or from `public_weights`.

    Two fine-tunings of the same `public_weights` are always related, so then only a near copy is found.
    """
    if public_weights is None:
        return are_related(weights, model)
    matrices = {name: values.cpu() for name, values in model.items() if _is_matrix(values)}
    distance, public_distance = (
        sum(float((other[name].cpu() - values).square().sum()) for name, values in matrices.items()) ** 0.5
        for other in (weights, public_weights)
    )
    return distance < _MAX_COPY_DISTANCE_RATIO * public_distance


def shares_output_rows(candidate: Tensor, model: Tensor) -> bool:
    """Whether last layer `candidate` [k, d] copies a row of `model` [C, d], or resembles most of them."""
    if candidate.shape[1] != model.shape[1]:
        return False
    cosines = (F.normalize(model.float()) @ F.normalize(candidate.float()).T).amax(1)
    return bool(cosines.max() > _COPIED_ROW_COSINE or cosines.median() > _SIMILAR_ROW_COSINE)


def is_trained_layer(weight: Tensor, body: Weights) -> bool:
    """Whether a last layer shows training, which a constant or independent random draws do not.

    Args:
        weight: The layer's weight [outputs, width].
        body: The state dict of the layers before it.
    """
    weight = (weight - weight.mean(0)).double()
    row_count, width = weight.shape
    if not weight.any():
        return False
    random_norm = weight.std() * (row_count**0.5 + width**0.5)
    if min(row_count, width) >= _MIN_SPECTRAL_SIZE and (
        torch.linalg.matrix_norm(weight, 2) > _TRAINED_SPECTRAL_RATIO * random_norm
    ):
        return True
    layers = [values for values in body.values() if _is_matrix(values) and len(values) == width]
    return any(
        _compute_alignment_z(weight, layer) > _TRAINED_ALIGNMENT_Z
        for layer in layers[-_COMPARED_LAYER_COUNT:]
    )


def _compute_alignment_z(weight: Tensor, layer: Tensor) -> float:
    """Returns the z-score by which features that `layer` computes alike are also read alike by `weight`."""
    columns, rows = F.normalize(weight.T), F.normalize(layer.flatten(1).double())
    products = ((columns @ columns.T) * (rows @ rows.T)).fill_diagonal_(0)
    return float(products.sum() / (2 * products.square().sum()).sqrt())


def _has_default_range(weight: Tensor) -> bool:
    """Whether `weight` is within ±1/√fan_in, where torch initialises it. 1% allows for half precision."""
    return bool(weight.abs().max() <= 1.01 * weight[0].numel() ** -0.5)


def has_replaced_last_layer(weights: Weights, last_layer: str) -> bool:
    """Whether the layer named `last_layer` is untrained in a state dict whose other layers are trained."""
    key = f"{last_layer}.weight"
    body = {name: values for name, values in weights.items() if name != key and _is_matrix(values)}
    return not (is_trained_layer(weights[key], body) or all(map(_has_default_range, body.values())))


def _is_matrix(values: Tensor) -> bool:
    return values.ndim > 1 and values.is_floating_point() and values.numel() > 1 and bool(values.std() > 0)


def _centre(values: Tensor) -> Tensor:
    flat = values.detach().flatten().double().cpu()
    return flat - flat.mean()
