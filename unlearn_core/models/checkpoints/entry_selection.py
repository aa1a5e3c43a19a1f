"""Selects the non-weight entries of a checkpoint that a new model may inherit.

Strings, lists, dictionary keys and long runs of scalars can all hold ids or rows. The selection is
therefore an allowlist: known settings, the model's own class names, and the entries that the user names.
"""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unlearn_core.errors import prefix_errors
from unlearn_core.models.checkpoints.entry_encoding import (
    NAMESPACES,
    ClassNamesEntry,
    decode_entries,
    encode_entries,
    parse_class_names,
)
from unlearn_core.models.checkpoints.entry_vocabulary import (
    is_class_map_name,
    is_setting_name,
    mask_key,
    split_words,
)
from unlearn_core.models.checkpoints.safe_reader import is_stub

_MAX_SMALL_ARRAY_SIZE = 16
_MAX_SETTING_COUNT = 64
"""More scalars than this, at all levels together, could be a row of the data."""
_MAX_DEPTH = 3
_MAX_LIST_LENGTH = 4
_INTEGER_LIST_WORDS = {"channels", "depths", "dims", "milestones", "resolution", "shape", "size", "sizes"}
_FLOAT_LIST_LENGTHS = {"mean": (1, 3), "std": (1, 3), "betas": (2,)}
_ARCHITECTURE_WORDS = {"arch", "architecture", "backbone", "encoder", "model", "name", "net", "network"}
_VERSION = re.compile(r"\d{1,2}(\.\d{1,2}){1,2}(\.?(a|b|rc|dev|post)\d{1,2})?(\+(cpu|cu\d{2,3}))?")
_TRAINING_STATE = re.compile("optim|sched|scaler", re.IGNORECASE)
_CLASS_WORD = re.compile("class|categories|label.?(names|map)|2label|label2", re.IGNORECASE)
_LOSS_BUFFER = re.compile(r"(loss|criterion|metric|acc).*\.")
_DROPPED = object()
_Path = tuple[Any, ...]


def is_optimizer_state(value: Any) -> bool:
    return isinstance(value, Mapping) and "param_groups" in value


@dataclass
class EntrySizeLimit:
    """The size limit for the entries of a checkpoint whose model has `outputs` outputs."""

    outputs: int

    def is_small(self, values: Tensor | np.ndarray) -> bool:
        """Whether `values` is a vector of at most `_MAX_SMALL_ARRAY_SIZE` numbers, or one per class."""
        size = math.prod(values.shape)
        is_vector = size == max(values.shape, default=1)
        return is_vector and (size <= _MAX_SMALL_ARRAY_SIZE or size == self.outputs)


@dataclass
class EntrySelector:
    """Applies the allowlist to one checkpoint. Applying it to its own result changes nothing."""

    wrapper: Sequence[str]
    """The keys that lead to the state dict."""
    keep_entries: Collection[str] = ()
    """Dotted paths of entries to keep unexamined."""
    dropped: list[str] = field(default_factory=list)
    """The masked path of each entry that was dropped or reset."""
    visited: set[str] = field(default_factory=set)
    """The dotted path of each entry that was considered."""

    def select_entries(self, content: Mapping[Any, Any], weight_keys: Collection[str] = ()) -> dict[Any, Any]:
        """Returns the permitted entries of `content`, without the state dict's `weight_keys`."""
        return self._select_level(content, weight_keys, ())

    def _select_level(self, items: Mapping[Any, Any], weight_keys: Collection[str], path: _Path) -> Any:
        """Selects from the checkpoint's root, or from a dictionary that `wrapper` leads through."""
        is_state_dict = len(path) == len(self.wrapper)
        nested_keys = weight_keys if is_state_dict else [self.wrapper[len(path)]]
        selected = self._select_items({key: items[key] for key in items if key not in nested_keys}, path)
        counts = {key: self._count_settings(value, (*path, key)) for key, value in selected.items()}
        while sum(counts.values()) > _MAX_SETTING_COUNT:
            max_count = max(counts.values())
            for key in [key for key, count in counts.items() if count == max_count]:
                del selected[key], counts[key]
                self._record_dropped((*path, key))
        if not is_state_dict:
            key = self.wrapper[len(path)]
            selected[key] = self._select_level(items[key], weight_keys, (*path, key))
        return {key: selected[key] for key in items if key in selected}

    def _select_items(self, items: Mapping[Any, Any], path: _Path) -> dict[Any, Any]:
        selected = {}
        for key, value in items.items():
            if (result := self._select_value(value, (*path, key))) is _DROPPED:
                self._record_dropped((*path, key))
            else:
                selected[key] = result
        return selected

    def _select_value(self, value: Any, path: _Path) -> Any:
        key, name, children = path[-1], _join_path(path), _get_children(value)
        self.visited.add(name)
        if name in self.keep_entries:
            with prefix_errors(f"cannot keep the entry {name!r}"):
                encode_entries(value)
            return value
        has_named_child = any(kept_path.startswith(f"{name}.") for kept_path in self.keep_entries)
        if is_class_map_name(key) and not has_named_child:
            if isinstance(value, ClassNamesEntry):
                return value
            is_settings = children is not None and all(map(is_setting_name, children))
            if not is_settings and (class_names := ClassNamesEntry.from_value(value)):
                return class_names
        if children is not None:
            is_training_state = is_optimizer_state(value) or _TRAINING_STATE.search(str(key))
            is_settings = is_setting_name(key) and not is_training_state and not is_stub(value)
            if has_named_child or (is_settings and len(path) - len(self.wrapper) <= _MAX_DEPTH):
                return _rebuild_container(value, self._select_items(children, path))
            return _DROPPED
        if not is_setting_name(key):
            return _DROPPED
        last_word = split_words(key)[-1]
        if _is_setting_value(value, last_word):
            return value
        if (
            path[:-1] == tuple(self.wrapper)
            and _LOSS_BUFFER.search(key)
            and _is_dense(value)
            and value.ndim == 1
        ):
            # A strict loader needs the key of a loss's or metric's buffer, but not its values.
            neutral = torch.full_like(value, last_word == "weight")
            if not neutral.equal(value):
                self._record_dropped(path)
            return neutral
        return _DROPPED

    def _count_settings(self, value: Any, path: _Path) -> int:
        if _join_path(path) in self.keep_entries or isinstance(value, ClassNamesEntry):
            return 0
        if (children := _get_children(value)) is not None:
            return sum(self._count_settings(child, (*path, key)) for key, child in children.items())
        return len(value) if isinstance(value, list | tuple) else 1

    def _record_dropped(self, path: _Path) -> None:
        self.dropped.append(".".join(map(mask_key, path)))


def _join_path(path: _Path) -> str:
    return ".".join(map(str, path))


def _get_children(value: Any) -> Mapping[Any, Any] | None:
    if type(value) in NAMESPACES.values():
        return vars(value)
    return value if isinstance(value, Mapping) else None


def _rebuild_container(container: Any, children: dict[Any, Any]) -> Any:
    return children if isinstance(container, Mapping) else type(container)(**children)


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def _is_number(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**32)


def _is_setting_value(value: Any, last_word: str) -> bool:
    """Whether `value` is a scalar, a known string or a short list that suits the `last_word` of its key."""
    if _is_dense(value) or isinstance(value, np.ndarray | np.generic):
        if math.prod(value.shape) > _MAX_LIST_LENGTH:
            return False
        value = value.reshape(-1).tolist() if value.ndim else value.item()
    if isinstance(value, list | tuple):
        if last_word in _INTEGER_LIST_WORDS:
            return len(value) <= _MAX_LIST_LENGTH and all(type(n) is int and _is_number(n) for n in value)
        return len(value) in _FLOAT_LIST_LENGTHS.get(last_word, ()) and all(map(_is_number, value))
    if isinstance(value, str):
        if last_word == "version":
            return bool(_VERSION.fullmatch(value))
        return is_setting_name(value) or (last_word in _ARCHITECTURE_WORDS and _is_architecture_name(value))
    return value is None or isinstance(value, torch.device) or _is_number(value)


def _is_architecture_name(name: str) -> bool:
    import timm
    import torchvision

    return name in {*torchvision.models.list_models(), *timm.list_models(), *timm.list_pretrained()}


def resolve_class_names(entries: Any, class_names: Sequence[str]) -> Any:
    """Replaces each `ClassNamesEntry` in `entries` by its value, or drops it if `class_names` differ."""
    if (children := _get_children(entries)) is None:
        return entries
    resolved = {}
    for key, value in children.items():
        if not isinstance(value, ClassNamesEntry):
            resolved[key] = resolve_class_names(value, class_names)
        elif (names := value.to_value(class_names)) is not None:
            resolved[key] = names
    return _rebuild_container(entries, resolved)


def find_class_lists(entries: Any, depth: int = _MAX_DEPTH) -> Iterator[list[str]]:
    """Yields the names, in output order, of each class map within `depth` levels of a file's `entries`."""
    for key, value in (_get_children(entries) or {}).items():
        if is_class_map_name(key) and _CLASS_WORD.search(key) and (parsed := parse_class_names(value)):
            yield parsed[1]
        elif depth > 1:
            yield from find_class_lists(value, depth - 1)


def find_mismatched_class_names(entries: Any, class_names: Sequence[str]) -> Iterator[str]:
    """Yields the masked path of each entry that `resolve_class_names` drops."""
    for key, value in (_get_children(entries) or {}).items():
        if isinstance(value, ClassNamesEntry) and value.to_value(class_names) is None:
            yield mask_key(key)
        yield from (f"{mask_key(key)}.{path}" for path in find_mismatched_class_names(value, class_names))


def list_entry_names(entries: dict[str, Any], wrapper: Sequence[str]) -> list[str]:
    """Returns the top-level names of encoded `entries`, with those inside each dictionary of `wrapper`."""
    names = []
    for key, value in entries["dict"]:
        if wrapper and key == wrapper[0]:
            names += [f"{key}.{name}" for name in list_entry_names(value, wrapper[1:])]
        else:
            names.append(str(decode_entries(key)))
    return names
