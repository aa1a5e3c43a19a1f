"""Converts between a classifier and the weights that a model directory stores.

The weights have one of two layouts. `whole` has the keys of the user's own network, or of one `nn.Linear`,
so that the user's own code can load it. `parts` has the keys of a `Classifier`.
"""

import inspect
import re
from pathlib import Path

import torch

from unlearn_core.data.images import portable
from unlearn_core.errors import InputError
from unlearn_core.model_directory.metadata import LastLayerMetadata, ModelMetadata
from unlearn_core.models.checkpoints import alterations
from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.classifier import MASKED_SCORE, Classifier
from unlearn_core.models.heads import IdentityHead, LinearHead, RidgeHead
from unlearn_core.models.outputs import to_one_logit, to_two_classes
from unlearn_core.models.sources import get_network_source
from unlearn_core.models.unused_tensors import UnusedTensors

_HEAD_PREFIX = "head."
USER_NETWORK_PREFIX = "backbone.module."
"""The prefixes of these parts in a `Classifier`'s state dict."""
_RIDGE_SUM_KEYS = ("head.gram", "head.moments")


@torch.no_grad()
def flatten_model(
    metadata: ModelMetadata, model: Classifier, unused_tensors: UnusedTensors | None = None
) -> tuple[ModelMetadata, Weights]:
    """Returns `metadata` with its layout set, and the weights to store, in the layout `whole` if possible.

    Args:
        metadata: Describes `model`.
        model: Its projection and mask are folded into a linear head. A ridge head's sums are omitted.
        unused_tensors: The tensors of the user's network to clear.
    """
    unused_tensors = unused_tensors or UnusedTensors()
    weights = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
        if name not in _RIDGE_SUM_KEYS
    }
    if isinstance(model.head, IdentityHead):
        is_identity = weights["head.weight"].equal(torch.eye(model.classes))
        if model.projection is not None or model.masked.any() or not is_identity:
            raise InputError(
                "this method changes the last nn.Linear, and the network computes its scores in another way. "
                "Use a method that trains the whole network, as `forget --retain` does",
                code="needs_linear_head",
            )
        return _to_whole_layout(
            metadata, unused_tensors.clear_weights(_select_by_prefix(USER_NETWORK_PREFIX, weights))
        )
    is_linear = isinstance(model.head, LinearHead)
    if is_linear:
        _fold_into_head(weights)
    if is_linear and not metadata.neck and metadata.prefix is not None and metadata.task != "multi-label":
        _fold_mask_without_bias(weights)
    is_single_layer = is_linear and not metadata.neck and not weights["masked"].any()
    head, network = _select_by_prefix(_HEAD_PREFIX, weights), metadata.network
    if metadata.one_logit and is_single_layer:
        head = to_one_logit(head)
    if network is None and is_single_layer:
        return _to_whole_layout(metadata, head)
    if network and network.last:
        user_weights, last_prefix = _select_by_prefix(USER_NETWORK_PREFIX, weights), f"{network.last.name}."
        last_layer = _select_by_prefix(last_prefix, user_weights)
        if is_single_layer and last_layer.keys() == head.keys():
            resized = LastLayerMetadata(name=network.last.name, outputs=len(head["weight"]))
            metadata = metadata.model_copy(update={"network": network.model_copy(update={"last": resized})})
            return _to_whole_layout(
                metadata, unused_tensors.clear_weights({**user_weights, **_add_prefix(last_prefix, head)})
            )
        for tensor in last_layer.values():
            tensor.zero_()  # unused, but it would still recognise what has been deleted
        weights |= _add_prefix(USER_NETWORK_PREFIX, unused_tensors.clear_weights(user_weights))
    return metadata.model_copy(update={"layout": "parts", "prefix": None, "one_logit": False}), weights


def _to_whole_layout(metadata: ModelMetadata, weights: Weights) -> tuple[ModelMetadata, Weights]:
    """Rounds `weights` to the dtypes of the user's checkpoint, so that all files give the same scores."""
    if metadata.form and metadata.head == "ridge":  # a rounded ridge head would not be exact
        metadata = metadata.model_copy(update={"form": metadata.form.model_copy(update={"types": {}})})
    return metadata.model_copy(update={"layout": "whole"}), metadata.form.round_weights(
        weights
    ) if metadata.form else weights


def restore_model(metadata: ModelMetadata, weights: Weights) -> Classifier:
    """Builds a model in evaluation mode from the result of `flatten_model`.

    Args:
        metadata: Describes the model. It runs in float32, as in `load.py`, whatever precision this names.
        weights: In the layout of `metadata`. A ridge head's sums start at zero.
    """
    model = metadata.to_architecture().build(seed=0)
    model.autocast = False
    if metadata.layout == "whole":
        weights = {**_to_parts_layout(metadata, weights), "masked": model.masked}
    if "projection" in weights:
        model.attach_projection()
    sums = _add_prefix(_HEAD_PREFIX, model.head.sums) if isinstance(model.head, RidgeHead) else {}
    model.load_state_dict({**sums, **weights})
    return model.eval()


def build_loader_source(metadata: ModelMetadata) -> str:
    """Returns `load.py`: `loader_template.py` with the image functions, and those that build the network."""
    code = Path(__file__).with_name("loader_template.py").read_text(encoding="utf-8")
    code = re.sub(r"from unlearn_core\S+ import \([^)]+\)\n\n|  # noqa: F401", "", code)
    image_functions = (function for _, function in inspect.getmembers(portable, inspect.isfunction))
    # The template ends with the class that the network's functions are appended to.
    header, keyword, builder = code.rpartition("class ")
    code = "\n\n".join([header.rstrip() + "\n", *map(inspect.getsource, image_functions), keyword + builder])
    if metadata.network is None:
        return code
    source = get_network_source(metadata.network.name)
    code += "\n" + inspect.getsource(source.build)
    if not metadata.network.last:
        code += "\n" + inspect.getsource(source.split)
    if metadata.network.alterations:
        code += "\n\n" + inspect.getsource(alterations.alter_as_stored)
    return code


def _fold_into_head(weights: Weights) -> None:
    """Folds the projection in `weights` into the linear head, and the mask too if the head has a bias."""
    if "projection" in weights:
        weights["head.weight"] = weights["head.weight"] @ weights.pop("projection")
    if "head.bias" in weights:
        weights["head.weight"][weights["masked"]] = 0
        weights["head.bias"][weights["masked"]] = MASKED_SCORE
        weights["masked"].zero_()


def _fold_mask_without_bias(weights: Weights) -> None:
    """Gives each masked class the mean of the other scores, which is never the maximum. No other changes."""
    head_weight, masked = weights["head.weight"], weights["masked"]
    if masked.any() and int((~masked).sum()) > 1:
        head_weight[masked] = head_weight[~masked].mean(0)
        masked.zero_()


def _to_parts_layout(metadata: ModelMetadata, weights: Weights) -> Weights:
    last_layer = metadata.network.last if metadata.network else None
    if last_layer and last_layer.name is None:
        head = IdentityHead(last_layer.outputs).state_dict()
    else:
        head = _select_by_prefix(f"{last_layer.name}.", weights) if last_layer else weights
    parts = _add_prefix(_HEAD_PREFIX, to_two_classes(head) if metadata.one_logit else head)
    return {**_add_prefix(USER_NETWORK_PREFIX, weights), **parts} if last_layer else parts


def _select_by_prefix(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def _add_prefix(prefix: str, weights: Weights) -> Weights:
    return {prefix + name: tensor for name, tensor in weights.items()}
