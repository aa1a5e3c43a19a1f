"""A model folder's list of all that has been deleted, as a CSV file that `data.exclude` reads."""

import re
from collections.abc import Iterable, Sequence
from typing import Any
from urllib.parse import quote, unquote

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from unlearn_core.data.ids.sample_lists import DELETION_COLUMNS, ROW_COLUMN, SampleList
from unlearn_core.data.io.csv_reader import read_columns
from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.options import Options

_FINGERPRINT_KIND = "row-numbers-of"
_FIELD_BY_KIND = {"class": "classes", "subclass": "subclasses", "id": "ids", "group": "groups"}
# In the file, a row that began `id,` would be parsed as the header of a list of samples.
_KIND_BY_CSV_VALUE = {"class": "class", "subclass": "subclass", "sample-id": "id", "sample-group": "group"}
# Characters that a spreadsheet would parse as a formula or a separator, or that a reader would trim.
_UNSAFE_CHARACTERS = re.compile(r"""^[=+\-@'\s]|\s$|[%,;|"\x00-\x1f\x7f]""")


def _escape_name(name: str) -> str:
    return _UNSAFE_CHARACTERS.sub(lambda match: quote(match[0]).replace("-", "%2D"), name)


class DeletionList(Options):
    """The names of classes, sub-classes, samples and groups."""

    classes: list[str] = Field([])
    subclasses: list[str] = Field([])
    ids: list[str] = Field([])
    groups: list[str] = Field([])
    row_numbers_of: str | None = None
    """Where the ids are row numbers, the fingerprint of the one file whose rows they number."""

    @model_serializer(mode="wrap")
    def _serialize_without_none(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in handler(self).items() if value is not None}

    def __len__(self) -> int:
        return sum(len(self.get_names(kind)) for kind in _FIELD_BY_KIND)

    @classmethod
    def from_names(cls, kind: str, names: Iterable[str]) -> "DeletionList":
        """Returns a list of `names` of one `kind`: `class`, `subclass`, `id` or `group`."""
        return cls.model_validate({_FIELD_BY_KIND[kind]: list(names)})

    def get_names(self, kind: str) -> list[str]:
        """Returns the names of one `kind`: `class`, `subclass`, `id` or `group`."""
        return getattr(self, _FIELD_BY_KIND[kind])

    def with_fingerprint(self, fingerprint: str | None) -> "DeletionList":
        """Marks the ids as row numbers of the file with `fingerprint`, unless that is None."""
        return self.model_copy(update={"row_numbers_of": fingerprint}) if self.ids and fingerprint else self

    @classmethod
    def union(cls, parts: Sequence["DeletionList"]) -> "DeletionList":
        """Returns the names of all `parts`, deduplicated and in order."""
        names = {
            field: list(dict.fromkeys(name for part in parts for name in part.get_names(kind)))
            for kind, field in _FIELD_BY_KIND.items()
        }
        fingerprint = next(filter(None, (part.row_numbers_of for part in parts)), None)
        return cls.model_validate(names).with_fingerprint(fingerprint)

    def to_sample_lists(self, source: str) -> list[SampleList]:
        """Returns the ids and the groups as `SampleList`s, which messages call `source`."""
        lists = [
            SampleList(source, "id", dict.fromkeys(self.ids, 0), ROW_COLUMN if self.row_numbers_of else ""),
            SampleList(source, "group", dict.fromkeys(self.groups, 0)),
        ]
        return [sample_list for sample_list in lists if sample_list.lines]

    def to_csv(self) -> str:
        """Returns the text of a model folder's `deleted.csv`."""
        lines = [",".join(DELETION_COLUMNS)]
        if self.row_numbers_of:  # the prefix keeps a spreadsheet from taking it for a number
            lines.append(f"{_FINGERPRINT_KIND},data:{self.row_numbers_of}")
        lines += [
            f"{csv_kind},{_escape_name(name)}"
            for csv_kind, kind in _KIND_BY_CSV_VALUE.items()
            for name in self.get_names(kind)
        ]
        return "\n".join(lines) + "\n"

    @classmethod
    def from_csv(cls, content: bytes, source: str) -> "DeletionList":
        """Reads a model folder's `deleted.csv`.

        Args:
            content: The file's bytes.
            source: The file's name, for messages.
        """
        fields: dict[str, Any] = {field: [] for field in _FIELD_BY_KIND.values()}
        for line, (kind, name) in read_columns(content, source, DELETION_COLUMNS):
            if kind.casefold() == _FINGERPRINT_KIND:
                fields["row_numbers_of"] = name.removeprefix("data:")
            elif kind.casefold() in _KIND_BY_CSV_VALUE:
                fields[_FIELD_BY_KIND[_KIND_BY_CSV_VALUE[kind.casefold()]]].append(unquote(name))
            else:
                raise InputError(
                    f"{source}:{line}: {build_unknown_name_error('kind', kind, _KIND_BY_CSV_VALUE)}",
                    code="invalid_deletion_list",
                )
        return cls(**fields)
