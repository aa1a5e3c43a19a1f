"""Serializes a stage's fields to the JSON values whose hash is its key."""

from collections.abc import Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from typing import Any

from pydantic import BaseModel

from orchestration.store.records import RecordKey, hash_json
from unlearn_core.data.splits import Request


@dataclass(frozen=True)
class StoredName:
    """Annotates a field with its name in keys and stored records. Changing `value` orphans those records."""

    value: str


def _get_stored_name(dataclass_field: Field) -> str:
    for annotation in getattr(dataclass_field.type, "__metadata__", ()):
        if isinstance(annotation, StoredName):
            return annotation.value
    raise TypeError(f"the field {dataclass_field.name!r} enters a key, so annotate it with a StoredName")


def exclude_from_key() -> Any:
    """Marks a field that affects no result, or that another field represents in the key."""
    return field(compare=False, repr=False)


def include_in_key_if_set(default: Any = None) -> Any:
    """Marks a field that is omitted from the key while it equals `default`, so older keys stay valid."""
    return field(default=default, kw_only=True, metadata={"optional": True})


def to_key_inputs(value: Any) -> Any:
    """Returns JSON values for everything in `value` that affects a result."""
    if isinstance(value, Request):
        return _serialize_request(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if is_dataclass(value):
        return {
            _get_stored_name(dataclass_field): to_key_inputs(getattr(value, dataclass_field.name))
            for dataclass_field in fields(value)
            if dataclass_field.compare
            and not (
                dataclass_field.metadata.get("optional")
                and getattr(value, dataclass_field.name) == dataclass_field.default
            )
        }
    if isinstance(value, dict):
        return {name: to_key_inputs(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_key_inputs(item) for item in value]
    return value


def _serialize_request(request: Request) -> dict[str, Any]:
    key_inputs: dict[str, Any] = {"kind": request.kind, "items": list(request.items)}
    if request.kind == "samples":
        key_inputs = {"kind": request.kind, "count": len(request.items), "digest": hash_json(request.items)}
    if request.harmful:
        key_inputs["harmful"] = True
    if request.duplicates:
        key_inputs["duplicates"] = hash_json(request.duplicates)
    if request.test_rows:
        key_inputs["test_rows"] = hash_json(request.test_rows)
    return key_inputs


def iter_record_keys(value: Any) -> Iterator[RecordKey]:
    """Yields each record key that is nested in the JSON `value`."""
    if isinstance(value, RecordKey):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_record_keys(item)
