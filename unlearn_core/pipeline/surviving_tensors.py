"""Finds the tensors of a Python caller's module, which has no factory, that retraining would keep."""

import inspect
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import nn

from unlearn_core.errors import InputError, format_names
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.provenance import ProvenanceTrace, find_tensors
from unlearn_core.models.source_constants import NETWORK_LIBRARIES, SourceConstants
from unlearn_core.models.wrapping import FeatureExtractor
from unlearn_core.training.initialization import clone_reinitialized

_MAX_NAMES = 20


def validate_surviving_tensors(model: Classifier, trusted_names: Sequence[str]) -> None:
    """Raises `InputError` for a tensor that would survive, and warns of frozen parameters, which are kept.

    Args:
        model: The caller's module, wrapped.
        trusted_names: Names of tensors or submodules that the caller states to hold none of the data.
    """
    if isinstance(trusted_names, str):
        raise InputError(
            f"trusted_tensors must be a list of names, not the string {trusted_names!r}", code="invalid_value"
        )
    prefixes = tuple(f"{name}." for name in trusted_names)
    if names := [name for name in find_surviving_tensors(model) if not f"{name}.".startswith(prefixes)]:
        raise InputError(
            "training anew would keep these tensors, which may hold the data: "
            f"{format_names(names, _MAX_NAMES)}. Reset them in their module's reset_parameters(). If they "
            "are constants, or you have computed them again from the retained data alone, name them in "
            "trusted_tensors",
            code="surviving_tensors",
        )
    frozen = [name for name, values in _get_network(model).named_parameters() if not values.requires_grad]
    if names := [name for name in frozen if not f"{name}.".startswith(prefixes)]:
        warnings.warn(
            "these frozen parameters are kept with all that they have learnt: "
            f"{format_names(names, _MAX_NAMES)}. Unfreeze them, or if they never saw the data, name them in "
            "trusted_tensors",
            stacklevel=3,
        )


def find_surviving_tensors(model: Classifier) -> list[str]:
    """Names the tensors that `redrawn` leaves as `model` has them, unless they are known to be constants.

    With no factory to trace, a constant is a literal in the network's source, or a library layer's own.
    """
    module_names = {"__main__", *(type(layer).__module__ for layer in model.modules())}
    module_names = {name for name in module_names if not name.startswith("unlearn_core.")}
    source = replace(SourceConstants.from_modules(module_names), may_read_files=True)
    with ProvenanceTrace(source) as trace:
        reinitialized = clone_reinitialized(model, seed=0)
    names = [
        name
        for name, layer, value in find_tensors(_get_network(reinitialized))
        if not (trace.is_data_free(value) or _is_library_constant(type(layer), name.rpartition(".")[2]))
    ]
    return list(dict.fromkeys(names))


def _get_network(model: Classifier) -> nn.Module:
    return model.backbone.module if isinstance(model.backbone, FeatureExtractor) else model.backbone


def _is_library_constant(layer_type: type, attribute: str) -> bool:
    """Whether a library's layer defines `attribute`. Only its normalisation layers keep statistics."""
    pattern = re.compile(rf"""(self\.|["']){re.escape(attribute)}\b""")
    for base in layer_type.__mro__:
        if base.__module__.partition(".")[0] in NETWORK_LIBRARIES and "Norm" not in base.__name__:
            with suppress(OSError):
                if pattern.search(inspect.getsource(base)):
                    return True
    return False
