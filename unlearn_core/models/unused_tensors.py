"""Finds the tensors of a user's network that its outputs do not depend on, and clears them.

No method changes an averaged copy, an auxiliary classifier or a queue of examples, and no audit reads them.
So they would retain the deleted data.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unlearn_core import seeds
from unlearn_core.models.checkpoints.checkpoint_format import Weights
from unlearn_core.models.checkpoints.entry_selection import EntrySizeLimit
from unlearn_core.models.wrapping import FeatureExtractor
from unlearn_core.torch_private import DYNAMIC_SHAPE_OPERATORS, TorchDispatchMode, tree_leaves

_INPUT_BIT = 1
"""The bit that stands for the network's input. Each of its tensors has a higher one."""


@dataclass(frozen=True)
class UnusedTensors:
    """The replacements for a network's unused tensors, by their keys."""

    copies: dict[str, str] = field(default_factory=dict)
    """For each tensor of an unused copy of some layers, the one that is used."""
    blank: Weights = field(default_factory=dict)
    """For each other unused tensor, untrained values."""
    doubtful: list[str] = field(default_factory=list)
    """Those that other inputs may use, since the network's path depends on its input. They stay."""

    def clear_weights(self, weights: Weights) -> Weights:
        """Returns the state dict `weights` with the values of its unused tensors replaced."""
        cleared = {**weights, **self.blank}
        for name, used_name in self.copies.items():
            has_same_shape = (
                weights[used_name].shape == weights[name].shape
            )  # the last layer may have been resized
            cleared[name] = weights[used_name].clone() if has_same_shape else torch.zeros_like(weights[name])
        return cleared


class _DataflowTracker(TorchDispatchMode):
    """Tracks which tensors each value was computed from, as a bit set for each storage."""

    def __init__(self) -> None:
        super().__init__()
        self.escaped = 0
        """The sources of the values that Python has read, or that have decided a shape."""
        self._sources: dict[int, int] = {}
        self._retained_tensors: list[Tensor] = []  # so that no address is used twice

    def mark_sources(self, tensor: Tensor, sources: int) -> None:
        self._retained_tensors.append(tensor)
        if tensor.layout != torch.strided:
            self.escaped |= sources
        elif tensor.numel():
            self._sources[tensor.untyped_storage().data_ptr()] = self.get_sources(tensor) | sources

    def get_sources(self, values: Any) -> int:
        source_bits = 0
        for leaf in tree_leaves(values):
            if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
                source_bits |= self._sources.get(leaf.untyped_storage().data_ptr(), 0)
        return source_bits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, sources = func(*args, **(kwargs or {})), self.get_sources((args, kwargs))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if not outputs or func in DYNAMIC_SHAPE_OPERATORS:
            self.escaped |= sources
        for output in outputs:
            self.mark_sources(output, sources)
        return result


class _ConversionTracker(TorchFunctionMode):
    """Reports to a `_DataflowTracker` the tensor conversions that bypass the dispatcher."""

    def __init__(self, tracker: _DataflowTracker) -> None:
        super().__init__()
        self._tracker = tracker

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self._tracker.escaped |= self._tracker.get_sources(args)
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def find_unused_tensors(backbone: FeatureExtractor, example: Tensor) -> UnusedTensors:
    """Runs a copy of a network once in evaluation mode, and sees which tensors reach its output.

    Args:
        backbone: The user's network. Counters and other small tensors outside layers are not reported.
        example: A batch of inputs.
    """
    network, tracker, x = copy.deepcopy(backbone.module).cpu().eval(), _DataflowTracker(), example.clone()
    state = network.state_dict()
    bits = {name: _INPUT_BIT << bit_index for bit_index, name in enumerate(state, 1)}
    tracker.mark_sources(x, _INPUT_BIT)
    for name, tensor in state.items():
        tracker.mark_sources(tensor, bits[name])
    with torch.random.fork_rng(devices=[]), _ConversionTracker(tracker), tracker:
        output = network(x)
    used_bits = tracker.get_sources(getattr(output, "logits", output)) | tracker.escaped
    unused = {name for name in state if not used_bits & bits[name]}
    copies = _find_unused_copies(network, unused, backbone.head)
    output_count = 0 if backbone.head is None else backbone.last_layer.out_features
    reset_weights = _reset_unused_tensors(
        network, unused - copies.keys(), EntrySizeLimit(output_count).is_small
    )
    if tracker.escaped & _INPUT_BIT:
        return UnusedTensors(doubtful=[*copies, *reset_weights])
    return UnusedTensors(copies, reset_weights)


def _find_unused_copies(network: nn.Module, unused: set[str], last_layer_name: str | None) -> dict[str, str]:
    """Pairs each unused block with a used one that has the same keys and shapes."""
    used_blocks: dict[object, str] = {}
    unused_blocks = {}
    for name, block in network.named_modules():
        shapes = tuple((key, tensor.shape) for key, tensor in block.state_dict().items())
        if not (name and shapes and (name == last_layer_name or any(block.children()))):
            continue
        if all(f"{name}.{key}" in unused for key, _ in shapes):
            unused_blocks[name] = shapes
        else:
            used_blocks.setdefault(shapes, name)
    copies: dict[str, str] = {}
    for name, shapes in unused_blocks.items():  # a block comes before its parts
        if used_name := used_blocks.get(shapes):
            copies = {f"{name}.{key}": f"{used_name}.{key}" for key, _ in shapes} | copies
    # What the used block itself does not use is reset in both.
    return {
        name: used_name
        for name, used_name in copies.items()
        if used_name not in unused or used_name.endswith("batches_tracked")
    }


def _reset_unused_tensors(
    network: nn.Module, unused: set[str], is_small: Callable[[Tensor], bool]
) -> Weights:
    """Gives unused layers new random weights, so that they can be trained again, and other tensors zeros."""
    state = network.state_dict()
    reset_weights = {
        name: torch.zeros_like(tensor)
        for name, tensor in state.items()
        if name in unused and not is_small(tensor)
    }
    for name, layer in network.named_modules():
        keys = [f"{name}.{key}" for key in layer.state_dict()]
        if unused.issuperset(keys) and callable(reset := getattr(layer, "reset_parameters", None)):
            with seeds.seed_global_rng("unused", name):
                for key in keys:
                    state[key].zero_()
                reset()
            reset_weights |= {key: state[key].contiguous().clone() for key in keys}
    return {name: tensor.contiguous() for name, tensor in reset_weights.items()}
