"""Finds the candidate sets of a network's weights in a checkpoint, under any wrapper and any prefix."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from unlearn_core.models.checkpoints.checkpoint_format import Weights
from unlearn_core.models.checkpoints.entry_selection import is_optimizer_state

_WRAPPING_MODULES = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""What DataParallel, torch.compile, FSDP and activation checkpointing put anywhere in a key."""
_MAX_DEPTH, _MAX_STATE_DICT_COUNT = 6, 1000
_ROOT_NAME = "top"


@dataclass(frozen=True, eq=False)
class WeightSet:
    """The tensors of one state dict whose keys share a prefix."""

    wrapper: tuple[str, ...]
    prefix: str
    state: Weights
    """All of that state dict's tensors, under the file's keys."""
    keys: dict[str, str]
    """The file's key for each tensor of the set, by the network's key, or else by the rest of the file's."""

    @property
    def name(self) -> str:
        """The set's name in messages and in the option `key`."""
        parts = [part for part in self.prefix.split(".") if part and part not in _WRAPPING_MODULES]
        return ".".join([*self.wrapper, *parts]) or self.prefix.rstrip(".") or _ROOT_NAME

    @property
    def weights(self) -> Weights:
        return {name: self.state[key] for name, key in self.keys.items()}

    def is_named_by(self, key: str) -> bool:
        """Whether `key` is a run of consecutive components of this set's path."""
        path = ".".join([*self.wrapper, self.prefix])
        requested_path = re.sub("[/:]", ".", key).strip(".")
        return any(f".{requested_path}." in f".{candidate}." for candidate in (path, self.name))


def _iter_dictionaries(content: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Yields the key path and the items of each dictionary in `content`."""
    queue: list[tuple[tuple[str, ...], Any]] = [((), content)]
    for wrapper, mapping in queue:  # which grows
        if not isinstance(mapping, Mapping) or is_optimizer_state(mapping):
            continue
        string_items = {key: value for key, value in mapping.items() if isinstance(key, str)}
        yield wrapper, string_items
        if len(wrapper) < _MAX_DEPTH and len(queue) < _MAX_STATE_DICT_COUNT:
            queue += [
                ((*wrapper, key), child) for key, child in string_items.items() if isinstance(child, Mapping)
            ]


def iter_state_dicts(content: Any) -> Iterator[tuple[tuple[str, ...], Weights]]:
    """Yields the key path and the tensors of each dictionary in `content`."""
    for wrapper, items in _iter_dictionaries(content):
        if tensors := {key: value for key, value in items.items() if isinstance(value, Tensor)}:
            yield wrapper, tensors


def find_unnamed_sets(content: Any, weights: Weights) -> Iterator[str]:
    """Yields the path of each list in `content` with other values for `weights`, as EMA libraries save."""
    shapes = Counter(tensor.shape for tensor in weights.values())
    for wrapper, items in _iter_dictionaries(content):
        for key, values in items.items():
            if not isinstance(values, list | tuple) or not all(
                isinstance(tensor, Tensor) for tensor in values
            ):
                continue
            has_matching_shapes = (
                any(tensor.ndim > 1 for tensor in values)
                and Counter(tensor.shape for tensor in values) <= shapes
            )
            if has_matching_shapes and not all(
                any(tensor.equal(weight) for weight in weights.values()) for tensor in values
            ):
                yield ".".join((*wrapper, key))


def find_weight_sets(
    content: Any, expected_keys: Collection[str], layer_aliases: Mapping[str, str]
) -> list[WeightSet]:
    """Returns the sets that have most of a network's keys, or else each whole state dict.

    Args:
        content: The checkpoint.
        expected_keys: The keys of the network's state dict.
        layer_aliases: The network's name for each layer that a file may name differently.
    """

    def normalize_key(key: str) -> str:
        return ".".join(
            layer_aliases.get(part, part) for part in key.split(".") if part not in _WRAPPING_MODULES
        )

    key_by_normalized = {normalize_key(key): key for key in expected_keys}

    def build_set(wrapper: tuple[str, ...], prefix: str, state: Weights) -> WeightSet:
        keys: dict[str, str] = {}
        for key in (key for key in state if key.startswith(prefix)):
            suffix = key.removeprefix(prefix)
            name = (
                suffix
                if suffix in expected_keys
                else key_by_normalized.get(normalize_key(suffix), normalize_key(suffix))
            )
            keys[key if name in keys else name] = key
        return WeightSet(wrapper, prefix, state, keys)

    states = dict(iter_state_dicts(content))
    votes = Counter(
        (wrapper, prefix)
        for wrapper, state in states.items()
        for key in state
        for prefix in _list_prefixes(key)
        if normalize_key(key.removeprefix(prefix)) in key_by_normalized
    )
    if not votes:
        return [build_set(wrapper, "", state) for wrapper, state in states.items()]
    max_votes = max(votes.values())
    sets = [
        build_set(*location, states[location[0]])
        for location, count in votes.items()
        if 2 * count >= max_votes
    ]
    # `model.` and `model.module.` give one set. Its prefix is the one after which the keys are the network's.
    distinct: dict[object, WeightSet] = {}
    for weight_set in sorted(
        sets,
        key=lambda candidate: sum(candidate.prefix + name != key for name, key in candidate.keys.items()),
    ):
        matched = frozenset(key for name, key in weight_set.keys.items() if name in expected_keys)
        distinct.setdefault((weight_set.wrapper, matched), weight_set)
    return [weight_set for weight_set in sets if weight_set in distinct.values()]


def _list_prefixes(key: str) -> list[str]:
    return ["", *(key[: dot.end()] for dot in re.finditer(r"\.", key))]
