"""Wraps a user's own module as a `Classifier`, and turns the result back into such a module."""

import copy
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.errors import InputError
from unlearn_core.models.classifier import MASKED_SCORE, Classifier
from unlearn_core.models.heads import LinearHead
from unlearn_core.models.outputs import TaskType


class FeatureExtractor(nn.Module):
    """A backbone that runs a whole module, and returns what entered the module's last layer.

    Args:
        module: A classifier, whose `forward` may look like anything.
        head: The name of its last linear layer. If None, the module's scores are returned.
    """

    stored_name = "unlearn_core.models.wrapping.UpToHead"

    def __init__(self, module: nn.Module, head: str | None) -> None:
        super().__init__()
        self.module, self.head = module, head

    @property
    def last_layer(self) -> nn.Linear:
        assert self.head is not None
        return _get_linear_layer(self.module, self.head)

    def forward(self, x: Tensor) -> Tensor:
        if self.head is None:
            output = self.module(x.contiguous())
            return getattr(output, "logits", output)
        inputs: list[Tensor] = []
        with self.last_layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
            self.module(x.contiguous())  # its `forward` may call `view`, which channels-last would break
        return inputs[-1]


class _LinearCall(NamedTuple):
    layer: str
    output: Tensor


class LastLayerInfo(NamedTuple):
    name: str
    task: TaskType | None
    """The task that the activation after the layer implies, if there is one."""


@torch.no_grad()
def find_last_layer(module: nn.Module, example: Tensor) -> LastLayerInfo:
    """Finds the last `nn.Linear` that a module runs, and puts the module into evaluation mode.

    Args:
        module: A float32 classifier. Only a softmax, log-softmax or sigmoid may follow that layer.
        example: A batch of several inputs, which is run to find the layer.
    """
    if other_dtypes := {weight.dtype for weight in module.parameters()} - {torch.float32}:
        raise InputError(
            f"the model's weights must be float32, not {other_dtypes.pop()}; pass model.float()",
            code="not_float32",
        )
    output, calls = _run_recording_linear_calls(module.eval(), example)
    tasks = (
        _find_matching_tasks(output, calls[-1].output)
        if calls and len(calls[-1].output) == len(example)
        else []
    )
    if not tasks:
        raise InputError(
            "the model must end in an nn.Linear that gives its logits; only a softmax or sigmoid may follow",
            code="no_linear_head",
        )
    name = calls[-1].layer
    linear = _get_linear_layer(module, name)
    # The result is written to this layer's weight, which must therefore be its own and used once.
    reference_count = sum(
        weight is linear.weight for _, weight in module.named_parameters(remove_duplicate=False)
    )
    if reference_count != 1 or sum(call.layer == name for call in calls) != 1:
        raise InputError(
            "the weight of the model's last nn.Linear must not be shared or parametrised", code="shared_head"
        )
    return LastLayerInfo(name, tasks[0] if len(set(tasks)) == 1 else None)


@torch.no_grad()
def find_optional_last_layer(module: nn.Module, example: Tensor) -> LastLayerInfo | None:
    """Returns the result of `find_last_layer`, or None if `module` computes its logits in another way."""
    try:
        return find_last_layer(module, example)
    except InputError as error:
        if error.code not in ("no_linear_head", "shared_head"):
            raise
    scores = FeatureExtractor(module, None)(example)
    if not isinstance(scores, Tensor) or scores.shape[:-1] != example.shape[:1] or scores.shape[1] < 2:
        actual = list(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
        raise InputError(
            f"the model must return logits [batch, classes], got {actual} for {len(example)} inputs",
            code="no_logits",
        )
    if scores.min() >= 0 and torch.allclose(scores.sum(1), torch.ones(len(scores))):
        raise InputError(
            "the model returns probabilities, and no nn.Linear gives its logits; return the logits instead",
            code="no_logits",
        )
    return None


def wrap_module(module: nn.Module, example: Tensor) -> Classifier:
    """Returns a copy of a module as a classifier, with arguments as for `find_last_layer`."""
    module = copy.deepcopy(module)
    name, task = find_last_layer(module, example)
    if task == "multi-label":
        raise InputError(
            "the model must end in an nn.Linear that gives its logits; only a softmax may follow",
            code="no_linear_head",
        )
    return Classifier(
        FeatureExtractor(module, name), nn.Identity(), LinearHead("sfx-ce", _get_linear_layer(module, name))
    )


@torch.no_grad()
def unwrap_module(model: Classifier, original: nn.Module) -> nn.Module:
    """Returns the module inside `model`, with the projection and mask folded into its last layer.

    Args:
        model: The result of `wrap_module`, after any unlearning.
        original: The module that was wrapped. The result's weights get the same memory layout.
    """
    backbone, head = model.backbone, model.head
    assert isinstance(backbone, FeatureExtractor) and isinstance(head, LinearHead)
    linear = backbone.last_layer
    linear.weight.copy_(head.weight if model.projection is None else head.weight @ model.projection)
    if head.bias is not None:
        linear.weight[model.masked] = 0
        linear.bias.copy_(head.bias.masked_fill(model.masked, MASKED_SCORE))
    elif model.masked.any():
        raise InputError(
            "a class cannot be masked in a last layer that has no bias", code="unmaskable_output"
        )
    for weight, original_weight in zip(backbone.module.parameters(), original.parameters(), strict=True):
        if weight.stride() != original_weight.stride():
            weight.data = torch.empty_like(original_weight).copy_(weight)
    return backbone.module.eval()


def resize_last_layer(network: nn.Module, name: str, outputs: int) -> nn.Linear:
    """Replaces a network's last linear layer with a new one, and returns that.

    Args:
        network: It is changed in place.
        name: The layer's name within it.
        outputs: The number of classes of the new layer.
    """
    old_layer = _get_linear_layer(network, name)
    new_layer = nn.Linear(old_layer.in_features, outputs, bias=old_layer.bias is not None)
    network.set_submodule(name, new_layer)
    return new_layer


def to_channels_last[M: nn.Module](module: M) -> M:
    """Lays out a module's 2-D convolutions channels-last, in place.

    `Module.to` would refuse a network that also holds a 3-D convolution.
    """
    for weight in module.parameters():
        if weight.ndim == 4:
            weight.data = weight.data.to(memory_format=torch.channels_last)
    return module


def accelerate_model(model: Classifier, example: Tensor, trains: bool, bfloat16: bool = False) -> Classifier:
    """Returns a wrapped network for images in the fastest form in which it still runs.

    Args:
        model: The result of `wrap_module`, changed in place. Channels-last is always tried.
        example: A batch of inputs on which each form is tried.
        trains: Whether the backward pass must work too.
        bfloat16: Whether to try bfloat16 as well.
    """
    if example.ndim != 4:
        return model
    autocasts = (True, False) if bfloat16 else (False,)
    for is_channels_last, autocast in product((True, False), autocasts):
        candidate = to_channels_last(model.clone()) if is_channels_last else model.clone()
        candidate.autocast = autocast
        if _can_run(candidate, example, trains):
            model.autocast = autocast
            return to_channels_last(model) if is_channels_last else model
    return model


def _get_linear_layer(network: nn.Module, name: str) -> nn.Linear:
    layer = network.get_submodule(name)
    assert isinstance(layer, nn.Linear)
    return layer


def _run_recording_linear_calls(module: nn.Module, example: Tensor) -> tuple[object, list[_LinearCall]]:
    calls: list[_LinearCall] = []
    hooks = [
        layer.register_forward_hook(
            lambda _, args, output, name=name: calls.append(_LinearCall(name, output.clone()))
        )
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    try:
        output = module(example)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        shape = tuple(example.shape[1:])
        raise InputError(
            f"the model cannot take {example.dtype} inputs of shape {shape}: {error}", code="input_mismatch"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    return getattr(output, "logits", output), calls


def _find_matching_tasks(output: object, logits: Tensor) -> list[TaskType | None]:
    """Returns the task of each activation that maps `logits` [B, C] to `output`."""
    if (
        not isinstance(output, Tensor)
        or logits.ndim != 2
        or output.shape not in (logits.shape, logits.squeeze(1).shape)
    ):
        return []
    activations: list[tuple[Tensor, TaskType | None]] = [
        (logits, None),
        (logits.softmax(1), "single-label"),
        (logits.log_softmax(1), "single-label"),
        (logits.sigmoid(), "multi-label"),
    ]
    scores = output.reshape(logits.shape)
    return [
        task
        for activated, task in activations
        if torch.allclose(scores, activated, atol=1e-5, equal_nan=True)
    ]


def _can_run(model: Classifier, example: Tensor, trains: bool) -> bool:
    """Returns whether `model` can take `example`. It changes the gradients and buffers of `model`."""
    x = example.to(model.masked.device)
    try:
        with seeds.seed_global_rng("trial"), torch.set_grad_enabled(trains):
            model.eval()(x.clone())
            if trains:
                model.train()(x.clone()).sum().backward()
    except Exception:  # its `forward` calls `view`, say. Any other fault will show again in the real run
        return False
    return True
