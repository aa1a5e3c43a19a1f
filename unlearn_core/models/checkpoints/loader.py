"""Finds the one set of weights in a user's checkpoint that matches a network, or reports the mismatch."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from unlearn_core.data.class_names import normalise_accents
from unlearn_core.errors import InputError, build_unknown_name_error, format_names, prefix_errors
from unlearn_core.models.checkpoints.alterations import (
    Alteration,
    apply_alterations,
    find_alterations,
    get_layer_aliases,
)
from unlearn_core.models.checkpoints.checkpoint_format import (
    CheckpointFormat,
    Weights,
    get_non_default_dtypes,
)
from unlearn_core.models.checkpoints.entry_encoding import encode_entries
from unlearn_core.models.checkpoints.entry_selection import EntrySelector, EntrySizeLimit, find_class_lists
from unlearn_core.models.checkpoints.safe_reader import is_safetensors, read_checkpoint_file
from unlearn_core.models.checkpoints.weight_sets import WeightSet, find_unnamed_sets, find_weight_sets
from unlearn_core.models.wrapping import resize_last_layer

_IGNORABLE_KEY_PATTERN = re.compile(
    r"loss|criterion|metric|accuracy|(^|[._])acc([._]|$)|normali[sz]|^(mean|std)$|n_averaged|total_(ops|params)$"
)
"""Keys that may accompany a network's: those of a loss, a metric, the preprocessing or a counter."""
_MAX_DIFFERENCES_SHOWN = 3


@dataclass(frozen=True)
class WeightMatch:
    """How one set of weights compares with a network."""

    weight_set: WeightSet
    weights: Weights
    """The set's tensors whose keys the network has."""
    last: str | None
    """The name of the last linear layer: empty if that is the whole network, and None if it has none."""
    missing_keys: list[str] = field(default_factory=list)
    mismatched_keys: list[str] = field(default_factory=list)
    extra: list[str] = field(default_factory=list)
    """The file's unexpected keys."""
    alterations: Sequence[Alteration] = ()

    @property
    def differences(self) -> list[str]:
        """A phrase for each kind of difference."""
        omitted_count = len(self.mismatched_keys) - _MAX_DIFFERENCES_SHOWN
        return [
            *self.mismatched_keys[:_MAX_DIFFERENCES_SHOWN],
            *([f"{omitted_count} more have other shapes"] if omitted_count > 0 else []),
            *(
                [f"it lacks {format_names(self.missing_keys, _MAX_DIFFERENCES_SHOWN)}"]
                if self.missing_keys
                else []
            ),
            *([f"it has the extra {format_names(self.extra, _MAX_DIFFERENCES_SHOWN)}"] if self.extra else []),
        ]

    @property
    def file_keys(self) -> dict[str, str]:
        return {name: self.weight_set.keys[name] for name in self.weights}


@dataclass(frozen=True)
class SelectedWeights:
    """The weights that were selected from a checkpoint."""

    fit: WeightMatch
    key: str | None
    """The name of their set, if the checkpoint has others that fit."""
    form: CheckpointFormat
    notes: list[str]
    class_lists: list[list[str]]
    """The distinct lists of class names that the checkpoint holds, such as a `class_to_idx`."""

    @property
    def weights(self) -> Weights:
        """The network's state dict, in float32."""
        return {
            name: tensor.detach().float() if tensor.is_floating_point() else tensor
            for name, tensor in self.fit.weights.items()
        }

    def get_class_names(self, class_count: int) -> list[str] | None:
        """Returns the checkpoint's own `class_count` class names, unless it has none or they conflict."""
        candidates = [names for names in self.class_lists if len(set(names)) == len(names) == class_count]
        return list(map(normalise_accents, candidates[0])) if len(candidates) == 1 else None

    @property
    def prefix(self) -> str:
        return self.fit.weight_set.prefix


def load_checkpoint(
    network: nn.Module,
    last_layer_name: str | None,
    path: Path,
    key: str | None = None,
    may_alter: bool = False,
    keep_entries: Sequence[str] = (),
) -> SelectedWeights:
    """Loads a checkpoint into `network`. Raises `InputError` unless exactly one set of weights matches.

    Args:
        network: It is changed in place.
        last_layer_name: Its last linear layer, which is resized to the checkpoint's number of outputs.
        path: A file of safetensors or `torch.save`.
        key: Names the set of weights to load.
        may_alter: Whether the network is a library's, which the user may have modified in common ways.
        keep_entries: Dotted paths of other entries to pass on unexamined.
    """
    content, layer_aliases = read_checkpoint_file(path), get_layer_aliases(network) if may_alter else {}
    candidates = find_weight_sets(content, network.state_dict().keys(), layer_aliases)
    matches = [_match_weights(weight_set, network, last_layer_name, may_alter) for weight_set in candidates]
    selected = _select_weights(
        path, content, _filter_extra_keys(matches), key, keep_entries, "does not fit this architecture"
    )
    match = selected.fit
    apply_alterations(network, match.alterations)
    if match.last is not None:
        resize_last_layer(network, match.last, _count_outputs(match))
    network.load_state_dict({**network.state_dict(), **selected.weights})
    return selected


def read_linear_layer(
    path: Path, key: str | None = None, keep_entries: Sequence[str] = ()
) -> SelectedWeights:
    """Reads a checkpoint of one `nn.Linear`, with arguments as for `load_checkpoint`."""
    content, matches = read_checkpoint_file(path), []
    for weight_set in find_weight_sets(content, ("weight", "bias"), {}):
        weights = {name: tensor for name, tensor in weight_set.weights.items() if name in ("weight", "bias")}
        match = WeightMatch(
            weight_set,
            weights,
            "",
            extra=[key for key in weight_set.state if key not in weight_set.keys.values()],
        )
        match.extra.extend(key for name, key in weight_set.keys.items() if name not in weights)
        if "weight" not in weights or weights["weight"].ndim != 2:
            match.missing_keys.append("weight [outputs, inputs]")
        elif "bias" in weights and weights["bias"].shape != weights["weight"].shape[:1]:
            match.mismatched_keys.append("its bias does not have one value for each output")
        matches.append(match)
    return _select_weights(
        path, content, _filter_extra_keys(matches), key, keep_entries, "is not one linear layer"
    )


def _match_weights(
    weight_set: WeightSet, network: nn.Module, last_layer_name: str | None, may_alter: bool
) -> WeightMatch:
    checkpoint_weights, alterations = weight_set.weights, list[Alteration]()
    if may_alter:
        alterations, last_layer_name = find_alterations(network, last_layer_name, checkpoint_weights)
    shared_parameters = {
        id(parameter): parameter for parameter in network.parameters()
    }  # only their shapes are read
    if alterations:
        network = apply_alterations(copy.deepcopy(network, shared_parameters), alterations)
    shapes = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    if (
        last_weight := checkpoint_weights.get(f"{last_layer_name}.weight")
    ) is not None and last_weight.ndim == 2:
        for name in shapes.keys() & {f"{last_layer_name}.weight", f"{last_layer_name}.bias"}:
            shapes[name][0] = len(last_weight)
    weights = {name: tensor for name, tensor in checkpoint_weights.items() if name in shapes}
    return WeightMatch(
        weight_set,
        weights,
        last_layer_name,
        missing_keys=[
            name
            for name in shapes
            if name not in checkpoint_weights and not name.endswith("num_batches_tracked")
        ],
        mismatched_keys=[
            f"{weight_set.keys[name]} is {list(tensor.shape)}, not {shapes[name]}"
            for name, tensor in weights.items()
            if list(tensor.shape) != shapes[name]
        ],
        extra=[key for name, key in weight_set.keys.items() if name not in shapes],
        alterations=alterations,
    )


def _find_same_shape_sets(match: WeightMatch, matches: Sequence[WeightMatch]) -> list[WeightMatch]:
    """Returns the other `matches` in the same state dict as `match` that have the same shapes."""

    def get_shapes(candidate: WeightMatch) -> dict[str, Any]:
        return {name: tensor.shape for name, tensor in candidate.weights.items()}

    siblings = [
        candidate
        for candidate in matches
        if candidate is not match and candidate.weight_set.wrapper == match.weight_set.wrapper
    ]
    return [candidate for candidate in siblings if get_shapes(candidate) == get_shapes(match)]


def _filter_extra_keys(matches: Sequence[WeightMatch]) -> list[WeightMatch]:
    """Removes from each match's `extra` the keys of a second copy of the network, and ignorable keys."""

    def find_unexpected_keys(match: WeightMatch) -> list[str]:
        copy_keys = {
            key for duplicate in _find_same_shape_sets(match, matches) for key in duplicate.file_keys.values()
        }
        is_small, weight_set = EntrySizeLimit(_count_outputs(match)).is_small, match.weight_set
        return [
            key
            for key in match.extra
            if key not in copy_keys
            and not (
                _IGNORABLE_KEY_PATTERN.search(key.removeprefix(weight_set.prefix).lower())
                and is_small(weight_set.state[key])
            )
        ]

    return [replace(match, extra=find_unexpected_keys(match)) for match in matches]


def _count_outputs(match: WeightMatch) -> int:
    weight = match.weights.get(f"{match.last}.weight".lstrip("."))
    return len(weight) if weight is not None and weight.ndim else 0


def _select_weights(
    path: Path,
    content: Any,
    matches: Sequence[WeightMatch],
    key: str | None,
    keep_entries: Sequence[str],
    failure_message: str,
) -> SelectedWeights:
    if not matches:
        raise InputError(
            f"{path} holds no state dict, alone or in dictionaries. A whole pickled model is never loaded, "
            "since that could run code; if you trust it, load it yourself and save model.state_dict()",
            code="no_state_dict",
        )
    candidates = list(matches)
    if key is not None:
        candidates = [candidate for candidate in matches if candidate.weight_set.name == key]
        candidates = candidates or [
            candidate for candidate in matches if candidate.weight_set.is_named_by(key)
        ]
        if not candidates:
            known_keys = [candidate.weight_set.name for candidate in matches]
            with prefix_errors(str(path)):
                raise build_unknown_name_error("set of weights", key, known_keys)
    match, *other_matches = [candidate for candidate in candidates if not candidate.differences] or [
        _raise_closest_mismatch(path, candidates, failure_message)
    ]
    if not all(_are_equal(match.weights, candidate.weights) for candidate in other_matches):
        names = format_names([candidate.weight_set.name for candidate in (match, *other_matches)], 10)
        raise InputError(
            f"{path} holds several sets of weights that fit: {names}. "
            "Name the one that is deployed, with --key, or in a sweep with model.key",
            code="ambiguous_weights",
        )
    if key is None and (unnamed_paths := list(find_unnamed_sets(content, match.weights))):
        raise InputError(
            f"{path} holds other weights, such as averaged ones, as a list under "
            f"{format_names(unnamed_paths)}. If those are deployed, copy them into your network and save its "
            f"state dict, since a list has no keys. If not, add --key {match.weight_set.name}, or in a sweep "
            "model.key",
            code="ambiguous_weights",
        )
    for name, tensor in match.weights.items():
        if tensor.isnan().any():
            raise InputError(f"{path}: {match.weight_set.keys[name]} holds NaN", code="not_finite")
    checkpoint_format, notes = _build_format(
        path, content, match, _find_same_shape_sets(match, matches), keep_entries
    )
    has_choice = any(
        not (candidate.differences or _are_equal(match.weights, candidate.weights)) for candidate in matches
    )
    class_lists = list(map(list, dict.fromkeys(map(tuple, find_class_lists(content)))))
    key = match.weight_set.name if has_choice else None
    return SelectedWeights(match, key, checkpoint_format, notes, class_lists)


def _raise_closest_mismatch(path: Path, matches: Sequence[WeightMatch], failure_message: str) -> WeightMatch:
    """Raises `InputError` with the differences of the closest of `matches`."""
    match = min(
        matches,
        key=lambda candidate: (
            len(candidate.missing_keys) + len(candidate.mismatched_keys) + len(candidate.extra)
        ),
    )
    location = (
        f" Under {match.weight_set.name}," if match.weight_set.wrapper or match.weight_set.prefix else ""
    )
    differences = "; ".join(match.differences)
    raise InputError(
        f"{path} {failure_message}.{location} {differences}"
        if location
        else f"{path} {failure_message}: {differences}",
        code="weight_mismatch",
    )


def _are_equal(first: Weights, second: Weights) -> bool:
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def _build_format(
    path: Path,
    content: Any,
    match: WeightMatch,
    duplicates: Sequence[WeightMatch],
    keep_entries: Sequence[str],
) -> tuple[CheckpointFormat, list[str]]:
    """Returns the format of the checkpoint `content`, and notes on which weights were selected."""
    weight_set = match.weight_set
    # A strict loader needs the keys of a second set in the same state dict, so they get the new weights.
    keys = {
        name: [candidate.weight_set.keys[name] for candidate in (match, *duplicates)]
        for name in match.weights
    }
    selector = EntrySelector(weight_set.wrapper, keep_entries)
    entries = selector.select_entries(content, {key for file_keys in keys.values() for key in file_keys})
    for name in keep_entries:
        is_inside_kept_entry = any(name.startswith(f"{other}.") for other in keep_entries)
        if name not in selector.visited and not is_inside_kept_entry:
            raise InputError(
                f"{path}: {build_unknown_name_error('entry', name, sorted(selector.visited))}",
                code="unknown_name",
            )
    checkpoint_format = CheckpointFormat(
        wrapper=list(weight_set.wrapper),
        entries=encode_entries(entries),
        keep_entries=list(keep_entries),
        dropped_entries=selector.dropped,
        keys={name: file_keys for name, file_keys in keys.items() if file_keys != [weight_set.prefix + name]},
        types=get_non_default_dtypes(match.weights),
        safetensors=is_safetensors(path),
    )
    notes = (
        [f"The weights are those under {weight_set.name}."] if weight_set.wrapper or weight_set.prefix else []
    )
    if duplicates:
        names = format_names([duplicate.weight_set.name for duplicate in duplicates])
        notes.append(f"The weights under {names} are not passed on. Their keys get the chosen weights.")
    return checkpoint_format, [*notes, *checkpoint_format.describe_dropped_entries()]
