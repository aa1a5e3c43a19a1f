"""Every use of an interface that torch does not promise to keep.

When a new release of torch moves one of them, this is the only module to change.
"""

from importlib import import_module

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves

DYNAMIC_SHAPE_OPERATORS = (torch.ops.aten.nonzero.default, torch.ops.aten._unique2.default)
"""The operators whose result has a shape that depends on their input's values."""

disable_dispatch_modes = _disable_current_modes
"""A context manager inside which no `TorchDispatchMode` sees an operator."""

# These update a list of tensors in place, with one kernel launch on a GPU.
foreach_lerp_, foreach_mul_, foreach_sub_ = torch._foreach_lerp_, torch._foreach_mul_, torch._foreach_sub_


def get_batch_norm_layers(model: nn.Module) -> list[_BatchNorm]:
    """Returns the batch-norm layers of `model`, of every type. They share no public base class."""
    return [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]


def cpu_has_bfloat16() -> bool:
    """Returns whether this CPU has instructions for bfloat16, so that torch need not emulate it."""
    return torch.cpu._is_avx512_bf16_supported()


def preload_optimizer_imports() -> None:
    """Imports the slow modules that torch would otherwise import when the first optimiser is made."""
    import_module("torch._dynamo")
