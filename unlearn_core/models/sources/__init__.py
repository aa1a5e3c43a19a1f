"""The registry of the sources that build networks by name. Each source has a module of its own."""

from unlearn_core.models.sources import (
    factories,
    small_cnn,
    timm_models,
    torchvision_models,
    transformers_models,
)
from unlearn_core.models.sources.base import NetworkSource

__all__ = [
    "SOURCES",
    "NetworkSource",
    "describe_checkpoint_sources",
    "get_network_source",
    "get_user_module",
    "resolve_network_name",
]

SOURCES: dict[str, NetworkSource] = {
    "small-cnn": small_cnn.SmallCnnSource(),
    "*": timm_models.TimmSource(),
    "torchvision:*": torchvision_models.TorchvisionSource(),
    "hf:*": transformers_models.TransformersSource(),
    "*:*": factories.FactorySource(),
}
"""Each source by the names that it takes: one name, or `PREFIX:*`. The order does not matter, since `*` and
`*:*` get only the names, without and with a colon, that no other source takes."""


def get_network_source(name: str) -> NetworkSource:
    """Returns the source that `name` belongs to, whether or not it has such a network."""
    prefix, colon, _ = name.partition(":")
    if colon:
        return SOURCES.get(f"{prefix}:*", SOURCES["*:*"])
    return SOURCES.get(name, SOURCES["*"])


def resolve_network_name(name: str) -> str:
    """Returns the name under which the network `name` is recorded, or raises `InputError` if unknown."""
    return get_network_source(name).resolve_name(name)


def get_user_module(name: str) -> str | None:
    """Returns the user's module that must be importable to build the network `name`, or None."""
    return get_network_source(name).get_user_module(name)


def describe_checkpoint_sources() -> str:
    """Lists, for a message, the ways to name the network of a checkpoint."""
    *others, last = (source.form for source in SOURCES.values() if source.takes_checkpoints)
    return f"{', '.join(others)} or {last}"
