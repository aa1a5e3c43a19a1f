"""Finds the paths in a sweep, so that it can be uploaded to a cluster or rerun from another directory."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from orchestration.config.document import ConfigNode, KeyPath
from orchestration.config.variants import SweepVariant

_HF_PREFIX = "hf:"


def iter_path_keys(variant: SweepVariant) -> Iterator[KeyPath]:
    """Yields the key path of each value in `variant` that names a file or a directory."""
    data, model = variant.sweep.data, variant.sweep.model
    for key, value in data:
        if key in data.PATHS and value:
            yield "data", key
    for key, value in (("weights", model.weights), ("from", model.folder), ("began_from", model.began_from)):
        if value not in (None, "imagenet") and not value.startswith(_HF_PREFIX):
            yield "model", key
    if isinstance(model.classes, str):
        yield "model", "classes"
    for entry_index, entry in enumerate(variant.sweep.forget):
        if entry.samples:
            yield "forget", entry_index, "samples"
        if entry.check:
            yield "forget", entry_index, "check"
        for step_index, step in enumerate(entry.sequence or ()):
            if step.samples:
                yield "forget", entry_index, "sequence", step_index, "samples"


def iter_hf_directories(variant: SweepVariant) -> Iterator[tuple[ConfigNode, Path]]:
    """Yields each `hf:` node of `variant` that holds a relative directory path, with that directory."""
    for key in ("backbone", "began_from"):
        node = variant.root.get_entries("model").get(key)
        if node and isinstance(node.value, str) and node.value.startswith(_HF_PREFIX):
            name = node.value.removeprefix(_HF_PREFIX)
            if not name.startswith(("/", "~")) and (node.base_directory / name).is_dir():
                yield node, node.base_directory / name


def to_dict_with_absolute_paths(root: ConfigNode, variants: Iterable[SweepVariant]) -> dict[str, Any]:
    """Returns the sweep as plain values that do not depend on the working directory.

    Args:
        root: The sweep, with its overrides.
        variants: Its combinations, which share its nodes, including those in `compare` and `rules`.
    """
    absolute_paths: dict[int, str] = {}
    for variant in variants:
        for keys in (*iter_path_keys(variant), ("data", "root")):
            node, _ = variant.root.find_deepest(keys)
            if isinstance(node.value, str) and not node.value.startswith(("s3://", "~")):
                absolute_paths[id(node)] = str(node.base_directory / node.value)
        absolute_paths.update(
            {id(node): f"{_HF_PREFIX}{directory}" for node, directory in iter_hf_directories(variant)}
        )

    def convert_node(node: ConfigNode) -> Any:
        if isinstance(node.value, dict):
            return {key: convert_node(child) for key, child in node.value.items()}
        if isinstance(node.value, list):
            return [convert_node(child) for child in node.value]
        return absolute_paths.get(id(node), node.value)

    return convert_node(root)
