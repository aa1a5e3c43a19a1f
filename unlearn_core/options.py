"""The base class of typed option groups, and the formatting of their validation errors."""

import re
from typing import Any, ClassVar

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError

from unlearn_core.errors import build_unknown_name_error


class Options(BaseModel):
    """A frozen group of options that rejects unknown keys, wrong types and non-finite numbers."""

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        serialize_by_alias=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        valid_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in values:
            if key not in valid_keys:
                context = {"key": key, "message": str(build_unknown_name_error("key", key, valid_keys))}
                raise PydanticCustomError("unknown_key", "{message}", context)
        return values


class StoredOptions(Options):
    """Options whose dump is hashed or stored, and so must not change when a field is added."""

    dumped_if_set: ClassVar[tuple[str, ...]] = ()
    """The fields that are left out of the dump while they have their defaults."""

    @model_serializer(mode="wrap")
    def _omit_default_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        dump, fields = serialize(self), type(self).model_fields
        for name in self.dumped_if_set:
            if getattr(self, name) == fields[name].default:
                dump.pop(name, None)
        return dump


def describe_first_error(error: ValidationError) -> tuple[tuple[str | int, ...], str]:
    """Returns the location and a readable message for the first failure in `error`.

    The location is a path of keys and indices, which may end in the name of a union's member.
    """
    details = _select_error(error.errors())
    location, context, input_value = details["loc"], details.get("ctx", {}), details["input"]
    match details["type"]:
        case "unknown_key":
            return (*location, context["key"]), context["message"]
        case "missing":
            return location[:-1], f"the key {location[-1]!r} is required"
        case "literal_error":
            return location, str(
                build_unknown_name_error("value", input_value, re.findall(r"'([^']*)'", context["expected"]))
            )
        case "value_error":
            return location, str(context["error"])
        case "model_type" | "dict_type":
            return location, f"should be a mapping of keys to values, not {input_value!r:.60}"
        case "too_short" | "string_too_short" if context["min_length"] == 1:
            return location, "must not be empty"
    return location, f"{details['msg'].removeprefix('Input ')}, not {input_value!r:.60}"


def _select_error(errors: list[ErrorDetails]) -> ErrorDetails:
    """Returns the first of `errors`. For a string given to a union, it prefers the literal's error."""
    first_error, *other_errors = errors
    option_location = first_error["loc"][:-1]  # the last part names the member of a union
    if isinstance(first_error["input"], str) and option_location:
        for error in other_errors:
            if error["type"] == "literal_error" and error["loc"][:-1] == option_location:
                return error
    return first_error
