"""Expands `compare` and `rules` into one validated sweep for each combination, and for each cell."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from orchestration.config.document import ConfigNode
from orchestration.config.loader import SweepSource, is_overriding_key, set_dotted_key
from orchestration.config.schema import SweepConfig
from unlearn_core.errors import build_unknown_name_error

MAX_VARIANTS = 1000
CELL_KEYS = ("scenario", "method", "budget")
_SWEEP_WIDE_KEYS = ("name", "compare", "rules", "precision", "limits")


def validate_sweep(root: ConfigNode) -> SweepConfig:
    """Validates `root` against the schema. An error names the invalid line."""
    with root.locate_errors():
        return SweepConfig.model_validate(root.to_plain())


@dataclass(frozen=True)
class SweepVariant:
    """The sweep for one combination of the values in `compare`."""

    axes: dict[str, Any]
    root: ConfigNode
    """The sweep with the `compare` values, and every rule that does not depend on the cell."""
    sweep: SweepConfig
    _source: SweepSource
    _before_rules: ConfigNode

    def has_overrides(self, section: str) -> bool:
        """Returns whether the command line or `compare` changes any key in `section`."""
        return any(key.split(".")[0] == section for key in (*self._source.overrides, *self.sweep.compare))

    def resolve_cell(self, scenario: str, method: str, budget: str) -> ConfigNode:
        """Returns the sweep with the rules for `scenario`, `method` and `budget` applied too."""
        return _apply_rules(
            self._source, self._before_rules, {"scenario": scenario, "method": method, "budget": budget}
        )


def expand_variants(source: SweepSource) -> Iterator[SweepVariant]:
    """Yields a validated sweep for each combination of `compare` in `source`, or one if it has none."""
    root = source.root
    if source.config:
        yield SweepVariant({}, root, source.config, source, root)
        return
    compare_axes = root.get_entries("compare")
    for key, values in compare_axes.items():
        if key.split(".")[0] in _SWEEP_WIDE_KEYS:
            raise root.create_error(
                ["compare", key], "this key is the same for the whole sweep", code="sweep_wide_key"
            )
        if not isinstance(values.value, list) or not values.value:
            raise root.create_error(
                ["compare", key], "must be a list of one or more values", code="invalid_value"
            )
        if len({repr(value) for value in values.to_plain()}) < len(values.value):
            raise root.create_error(["compare", key], "a value is repeated", code="repeated_value")
    if math.prod(len(values.value) for values in compare_axes.values()) > MAX_VARIANTS:
        raise root.create_error(
            ["compare"], f"this makes more than the limit of {MAX_VARIANTS:,} combinations", code="size_limit"
        )
    for combination in itertools.product(*(values.value for values in compare_axes.values())):
        variant_root = root
        for key, value in zip(compare_axes, combination, strict=True):
            variant_root = set_dotted_key(variant_root, key, value)
        variant_root = source.reapply_overrides(variant_root)
        _validate_rules(source, variant_root)
        resolved_root = _apply_rules(source, variant_root, {})
        axes = {key: value.to_plain() for key, value in zip(compare_axes, combination, strict=True)}
        yield SweepVariant(axes, resolved_root, validate_sweep(resolved_root), source, variant_root)


def _get_rules(root: ConfigNode) -> list[ConfigNode]:
    rules = root.get_child("rules")
    return rules.value if rules else []


def _get_alternatives(node: ConfigNode) -> list[ConfigNode]:
    return node.value if isinstance(node.value, list) else [node]


def _validate_rules(source: SweepSource, root: ConfigNode) -> None:
    """Rejects a rule that can never match or sets a forbidden key, which would silently give wrong cells."""
    validate_sweep(root)
    known_names = {}
    for key, section, defaults in (
        ("method", "methods", ()),
        ("budget", "budgets", SweepConfig.model_fields["budgets"].default),
    ):
        compared_roots = (
            set_dotted_key(root, axis, value)
            for axis, values in root.get_entries("compare").items()
            if is_overriding_key(section, axis)
            for value in values.value
        )
        known_names[key] = [
            name
            for candidate_root in (root, source.as_written, *compared_roots)
            for name in candidate_root.get_entries(section) or defaults
        ]
    labels = known_names["method"]
    for rule_index, rule in enumerate(_get_rules(root)):
        conditions = rule.get_entries("when")
        for key, expected in conditions.items():
            for value in _get_alternatives(expected):
                if key in known_names and value.value not in known_names[key]:
                    raise root.locate_error(
                        ["rules", rule_index, "when", key],
                        build_unknown_name_error(key, value.to_plain(), known_names[key]),
                    )
                if key.split(".")[0] not in (*CELL_KEYS, *SweepConfig.model_fields):
                    raise root.locate_error(
                        ["rules", rule_index, "when", key],
                        build_unknown_name_error("key", key, [*CELL_KEYS, *SweepConfig.model_fields]),
                    )
                if key not in CELL_KEYS:
                    validate_sweep(set_dotted_key(root, key, value))
        for key in rule.get_entries("set"):
            top_key, *subkeys = key.split(".")
            key_path = ("rules", rule_index, "set", key)
            if top_key in _SWEEP_WIDE_KEYS:
                raise root.create_error(
                    key_path, "this key is the same for the whole sweep", code="sweep_wide_key"
                )
            if any(is_overriding_key(key, axis) for axis in root.get_entries("compare")):
                raise root.create_error(
                    key_path,
                    "`compare` sets this, and its rows are labelled with its values",
                    code="compared_key",
                )
            if conditions.keys() & CELL_KEYS and not (top_key == "methods" and subkeys):
                raise root.create_error(
                    key_path,
                    "a rule for some scenarios, methods or budgets can set only a method's options",
                    code="rule_scope",
                )
            if top_key == "methods" and subkeys and subkeys[0] not in labels:
                raise root.locate_error(key_path, build_unknown_name_error("method", subkeys[0], labels))


def _apply_rules(source: SweepSource, root: ConfigNode, cell: Mapping[str, str]) -> ConfigNode:
    for rule in _get_rules(root):
        if all(
            _matches_condition(root, cell, key, expected)
            for key, expected in rule.get_entries("when").items()
        ):
            for key, value in rule.get_entries("set").items():
                top_key, *subkeys = key.split(".")
                if not (top_key == "methods" and subkeys and subkeys[0] not in root.get_entries("methods")):
                    root = set_dotted_key(root, key, value)
            root = source.reapply_overrides(root)
    return root


def _matches_condition(root: ConfigNode, cell: Mapping[str, str], key: str, expected: ConfigNode) -> bool:
    """Returns whether `key` has an `expected` value, as one condition of a rule's `when`."""
    if key in CELL_KEYS:
        return key in cell and any(cell[key] == value.value for value in _get_alternatives(expected))
    node, matched_keys = root.find_deepest(key.split("."))
    if matched_keys == key.split(".") and isinstance(node.value, str | int | float) and node.value != "none":
        return any(node.value == value.value for value in _get_alternatives(expected))
    # Otherwise it has this value if setting it changes nothing, which also covers defaults and `none`.
    current_config = validate_sweep(root).model_dump()
    return any(
        validate_sweep(set_dotted_key(root, key, value)).model_dump() == current_config
        for value in _get_alternatives(expected)
    )
