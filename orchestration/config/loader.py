"""Loads a sweep from a file or a dict, and applies the overrides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestration.config import document
from orchestration.config.document import ConfigNode, LocatedError
from orchestration.config.schema import DATA_SOURCES, SweepConfig
from unlearn_core.errors import InputError

SweepInput = str | Path | Mapping[str, Any]


@dataclass(frozen=True)
class SweepSource:
    """A sweep with its overrides applied, before `compare`, `rules` and validation."""

    root: ConfigNode
    as_written: ConfigNode
    """The sweep before the overrides. A rule about something that an override removed is not a mistake."""
    overrides: Mapping[str, ConfigNode]
    config: SweepConfig | None = None
    """Set if a command built the sweep. It is then the only variant, and is not validated again."""

    @classmethod
    def from_config(cls, config: SweepConfig) -> "SweepSource":
        """Wraps `config`, which has no `compare` or `rules`. Its errors name no location in a sweep file."""
        root = ConfigNode.from_value(config.model_dump(exclude_unset=True), "", Path.cwd())
        return cls(root, root, {}, config)

    def reapply_overrides(self, root: ConfigNode) -> ConfigNode:
        """Applies the overrides to `root` again, so that they take precedence over `compare` and `rules`."""
        for key, value in self.overrides.items():
            if key == "methods":  # this selects the methods; rules still set the options that it omits
                for label, options in (
                    _normalize_sections(replace(value, value={key: value})).get_entries(key).items()
                ):
                    for name, option in options.value.items() if isinstance(options.value, dict) else ():
                        root = root.with_value([key, label, name], option)
            elif key.split(".")[0] not in ("compare", "rules"):
                root = set_dotted_key(root, key, value)
        return root


def is_overriding_key(key: str, other_key: str) -> bool:
    """Returns whether setting the dotted `key` replaces the value of `other_key`."""
    data_source_keys = {f"data.{name}" for name in DATA_SOURCES}
    return f"{other_key}.".startswith(f"{key}.") or {key, other_key} <= data_source_keys


def load_sweep(sweep: SweepInput, overrides: Sequence[str] = ()) -> SweepSource:
    """Reads a sweep, and applies its overrides in order.

    Args:
        sweep: The path of a sweep file, or a dict with the same keys.
        overrides: Changes such as `search.trials=5`, whose values are YAML.
    """
    root = (
        ConfigNode.from_value(sweep, "sweep", Path.cwd())
        if isinstance(sweep, Mapping)
        else document.read_document(Path(sweep))
    )
    if not isinstance(root.value, dict):
        raise InputError(
            f"{root.location}: a sweep file is a mapping with name, data, model, forget and methods",
            code="not_a_mapping",
        )
    root = as_written = _normalize_sections(root)
    active_overrides: dict[str, ConfigNode] = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not (key and separator):
            raise InputError(
                f"the override {override!r} must look like key=value, as in search.trials=5",
                code="malformed_option",
            )
        value = document.parse_document(text, f"override {override!r}", Path.cwd())
        previous_root, root = root, set_dotted_key(root, key, value)
        replaced_keys = (
            list(root.get_entries("compare")) if key == "compare" else [key.removeprefix("compare.")]
        )
        inheriting_labels = _get_inheriting_labels(root) if key == "methods" else []
        active_overrides = {
            old_key: node
            for old_key, node in active_overrides.items()
            if not any(is_overriding_key(new_key, old_key) for new_key in replaced_keys)
            or any(is_overriding_key(f"methods.{label}", old_key) for label in inheriting_labels)
        }
        active_overrides[key] = value
        if compare_axes := root.get_entries("compare"):
            axes = {
                axis: values
                for axis, values in compare_axes.items()
                if not _is_axis_overridden(key, axis, root)
            }
            root = root.with_value(["compare"], replace(root.value["compare"], value=axes))
        for label in inheriting_labels:
            root = _inherit_options(
                root, label, {**as_written.get_entries("methods"), **previous_root.get_entries("methods")}
            )
    return SweepSource(root, as_written, active_overrides)


def _get_inheriting_labels(root: ConfigNode) -> list[str]:
    """Returns the labels in `methods` that select a method, and do not define one with `use`."""
    methods = root.get_entries("methods")
    return [
        label for label, node in methods.items() if isinstance(node.value, dict) and "use" not in node.value
    ]


def _inherit_options(root: ConfigNode, label: str, definitions: Mapping[str, ConfigNode]) -> ConfigNode:
    """Returns `root` with the options of `label` in `definitions` as defaults for those in `root`."""
    if label not in definitions or not isinstance(definitions[label].value, dict):
        return root
    options = {**definitions[label].value, **root.get_entries("methods")[label].value}
    return root.with_value(["methods", label], replace(definitions[label], value=options))


def _is_axis_overridden(key: str, axis: str, root: ConfigNode) -> bool:
    """Returns whether an override of `key` leaves nothing for the `compare` key `axis` to vary.

    An override of `methods` keeps an axis over a selected method's option, unless it sets that option too.
    """
    if key == "methods" and is_overriding_key(key, axis):
        return len(root.find_deepest(axis.split("."))[1]) != 2 or axis.count(".") < 2
    return is_overriding_key(key, axis)


def set_dotted_key(root: ConfigNode, key: str, value: ConfigNode) -> ConfigNode:
    """Returns a copy of `root` with the dotted `key` set to `value`."""
    keys = key.split(".", 1) if key.startswith("compare.") else key.split(".")
    if keys[0] == "data" and keys[1:] and keys[1] in DATA_SOURCES:  # a new source replaces the old one
        other_entries = {
            name: node for name, node in root.get_entries("data").items() if name not in DATA_SOURCES
        }
        root = root.with_value(["data"], replace(root.get_child("data") or value, value=other_entries))
    return _normalize_sections(root.with_value(keys, value))


def _normalize_sections(root: ConfigNode) -> ConfigNode:
    """Normalises `forget` in `root` to a list, and `methods` to a mapping from label to options."""
    if root.get_entries("forget"):
        root = root.with_value(["forget"], replace(root.value["forget"], value=[root.value["forget"]]))
    methods = root.get_child("methods")
    if methods is None or not isinstance(methods.value, list | dict | str):
        return root
    options_by_label: dict[str, ConfigNode] = {}
    for entry in methods.value if isinstance(methods.value, list) else [methods]:
        entry_options = (
            entry.value
            if isinstance(entry.value, dict)
            else {str(entry.to_plain()): replace(entry, value=None)}
        )
        for label, options in entry_options.items():
            if label in options_by_label:
                raise LocatedError(
                    f"{options.location}: methods: {label!r} is repeated; give each its own label and `use`",
                    code="repeated_method",
                )
            options_by_label[label] = replace(options, value={}) if options.value is None else options
    return root.with_value(["methods"], replace(methods, value=options_by_label))
