"""Parses YAML into a tree whose nodes record their source location, so that errors can name a line."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML, YAMLError, nodes

from unlearn_core.errors import InputError
from unlearn_core.options import describe_first_error

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
_MAX_DEPTH = 32
KeyPath = Sequence[str | int]


class LocatedError(InputError):
    """An `InputError` whose message already includes its location in the sweep."""


@dataclass(frozen=True)
class ConfigNode:
    """One value of a sweep, with its source location."""

    value: Any
    """A scalar, a list of nodes, or a dict of nodes."""
    location: str
    """Its location in error messages. It is empty if no user wrote the sweep."""
    base_directory: Path
    """The base directory of a relative path in this node."""

    @classmethod
    def from_value(cls, value: Any, location: str, base_directory: Path) -> "ConfigNode":
        """Returns a tree for the plain Python `value`, in which every node has the same `location`."""
        if isinstance(value, Mapping):
            value = {str(key): cls.from_value(item, location, base_directory) for key, item in value.items()}
        elif isinstance(value, list | tuple | range):
            value = [cls.from_value(item, location, base_directory) for item in value]
        elif isinstance(value, Path):
            value = str(value)
        return cls(value, location, base_directory)

    def to_plain(self) -> Any:
        """Returns the tree as plain Python values."""
        if isinstance(self.value, dict):
            return {key: node.to_plain() for key, node in self.value.items()}
        return [node.to_plain() for node in self.value] if isinstance(self.value, list) else self.value

    def get_child(self, key: str | int) -> "ConfigNode | None":
        if isinstance(self.value, dict):
            return self.value.get(key)
        if isinstance(self.value, list) and str(key).isdecimal() and int(key) < len(self.value):
            return self.value[int(key)]
        return None

    def get_entries(self, key: str) -> dict[str, "ConfigNode"]:
        """Returns the entries of the mapping under `key`, or {} if there is no such mapping."""
        child = self.get_child(key)
        return child.value if child and isinstance(child.value, dict) else {}

    def find_deepest(self, keys: KeyPath) -> tuple["ConfigNode", list[str]]:
        """Returns the deepest existing node on the path `keys`, and the keys that lead to it."""
        node, matched_keys = self, []
        for key in keys:
            if (child := node.get_child(key)) is None:
                break
            node = child
            matched_keys.append(str(key))
        return node, matched_keys

    def with_value(self, keys: KeyPath, new_node: "ConfigNode") -> "ConfigNode":
        """Returns a copy with `new_node` at the path `keys`, creating any missing mappings."""
        if not keys:
            return new_node
        child = self.get_child(keys[0])
        if isinstance(self.value, list):
            if child is None:
                raise LocatedError(
                    f"{new_node.location}: the list has no entry {keys[0]!r}; "
                    f"it has {len(self.value)}, from 0",
                    code="index_out_of_range",
                )
            items = list(self.value)
            items[int(keys[0])] = child.with_value(keys[1:], new_node)
            return replace(self, value=items)
        updated_child = (child or replace(new_node, value={})).with_value(keys[1:], new_node)
        entries = self.value if isinstance(self.value, dict) else {}
        return replace(self, value={**entries, keys[0]: updated_child})

    def create_error(self, keys: KeyPath, message: str, code: str) -> LocatedError:
        """Returns an error with `message`, located at the deepest existing node on the path `keys`."""
        node, matched_keys = self.find_deepest(keys)
        location = [node.location, ".".join(matched_keys)] if node.location else []
        return LocatedError(": ".join([*filter(None, location), message]), code=code)

    def locate_error(self, keys: KeyPath, error: InputError) -> LocatedError:
        """Returns `error` with the location of `keys`."""
        return self.create_error(keys, str(error), code=error.code)

    @contextmanager
    def locate_errors(self, *keys: str | int) -> Iterator[None]:
        """Adds the location of `keys` to any `InputError` or `ValidationError` raised in the block."""
        try:
            yield
        except LocatedError:
            raise
        except InputError as error:
            raise self.locate_error(keys, error) from error
        except ValidationError as error:
            location, problem = describe_first_error(error)
            raise self.create_error((*keys, *location), problem, code="invalid_value") from error


def read_document(path: Path) -> ConfigNode:
    """Reads and parses a sweep file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"cannot read the sweep file {path}: {error.strerror}", code="unreadable_file"
        ) from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 MB for a sweep file", code="size_limit")
    return parse_document(content, str(path), path.absolute().parent, with_line_numbers=True)


def parse_document(
    text: bytes | str, source_name: str, base_directory: Path, with_line_numbers: bool = False
) -> ConfigNode:
    """Parses YAML 1.2, in which `1e-5` is a number and `no` is a string.

    Args:
        text: The YAML source.
        source_name: The name of the source in error messages.
        base_directory: The directory against which relative paths are resolved.
        with_line_numbers: Whether error messages include a line number.
    """
    yaml, remaining_values = YAML(typ="safe", pure=True), MAX_VALUES

    def format_location(line: int) -> str:
        return f"{source_name}:{line + 1}" if with_line_numbers else source_name

    def convert_node(node: nodes.Node, line: int, depth: int) -> ConfigNode:
        nonlocal remaining_values
        if (remaining_values := remaining_values - 1) < 0 or depth > _MAX_DEPTH:
            raise InputError(
                f"{format_location(line)}: this expands past the limit of {MAX_VALUES:,} values, "
                f"{_MAX_DEPTH} deep",
                code="size_limit",
            )
        value: Any
        if isinstance(node, nodes.MappingNode):
            value, merged = {}, {}
            for key, item in node.value:
                child = convert_node(item, key.start_mark.line, depth + 1)
                if not isinstance(key, nodes.ScalarNode):
                    raise InputError(f"{child.location}: a key must be a name", code="invalid_key")
                if key.value == "<<" and isinstance(child.value, dict):
                    merged.update(child.value)
                elif key.value in value:
                    raise InputError(
                        f"{child.location}: the key {key.value!r} is repeated; "
                        f"it is also at {value[key.value].location}",
                        code="repeated_key",
                    )
                else:
                    value[key.value] = child
            value = {**merged, **value}
        elif isinstance(node, nodes.SequenceNode):
            value = [convert_node(item, item.start_mark.line, depth + 1) for item in node.value]
        elif str(node.tag).endswith("timestamp"):  # a name that looks like a date is still a name
            value = node.value
        else:
            value = yaml.constructor.construct_object(node)
        return ConfigNode(value, format_location(line), base_directory)

    try:
        root = yaml.compose(text)
        return (
            ConfigNode(None, format_location(0), base_directory)
            if root is None
            else convert_node(root, root.start_mark.line, 0)
        )
    except RecursionError as error:
        raise InputError(
            f"{format_location(0)}: this is nested past the limit of {_MAX_DEPTH} deep", code="size_limit"
        ) from error
    except InputError:
        raise
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise InputError(
            f"{format_location(mark.line if mark else 0)}: this is not valid YAML in UTF-8: {problem}",
            code="invalid_yaml",
        ) from error
