"""Resolves user-supplied class names to indices, and reads lists of class names."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from unlearn_core.errors import InputError, build_unknown_name_error


def normalise_accents(text: str) -> str:
    """Returns `text` in Unicode NFC, as it is typed. macOS stores file names decomposed."""
    return unicodedata.normalize("NFC", text)


def _normalize_name(name: str) -> str:
    name = " ".join(normalise_accents(name).casefold().replace("_", " ").split())
    return str(int(name)) if name.isdecimal() else name


class ClassNameIndex:
    """Finds a class by its exact name, then ignoring case and underscores, then by its index.

    If any name is itself a number, a number is only ever a name: reading it as an index would be ambiguous.

    Args:
        kind: The noun for one name in messages, such as `class`.
        names: The names, in order.
        aliases: For each name, its other spellings.
    """

    def __init__(self, kind: str, names: Sequence[str], aliases: Sequence[Sequence[str]] = ()) -> None:
        self._kind, self.names = kind, names
        self._index_by_name = {name: index for index, name in enumerate(names)}
        if len(self._index_by_name) < len(names):
            repeated_name = next(
                name for index, name in enumerate(names) if self._index_by_name[name] != index
            )
            raise InputError(f"the {kind} {repeated_name!r} is listed twice", code="repeated_value")
        self._indices_by_normalized_name: dict[str, set[int]] = defaultdict(set)
        for index, name in enumerate(names):
            for spelling in (name, *(aliases[index] if aliases else ())):
                self._indices_by_normalized_name[_normalize_name(spelling)].add(index)
        self._has_numeric_names = any(name.isdecimal() for name in names)

    def find_index(self, name: str | int, by_position: bool = True) -> int:
        """Returns the index of a class, or raises `InputError`.

        Args:
            name: The user's spelling.
            by_position: Whether a number may be interpreted as an index.
        """
        text = str(name)
        if text in self._index_by_name:
            return self._index_by_name[text]
        matches = sorted(self._indices_by_normalized_name.get(_normalize_name(text), ()))
        if len(matches) > 1:
            raise InputError(
                f"{name!r} could mean {' or '.join(repr(self.names[match]) for match in matches)}",
                code="ambiguous_class",
            )
        if matches:
            return matches[0]
        if text.isdecimal() and by_position and not self._has_numeric_names:
            if int(text) < len(self.names):
                return int(text)
            raise InputError(
                f"there is no {self._kind} {name}: they are numbered 0 to {len(self.names) - 1}",
                code="index_out_of_range",
            )
        raise build_unknown_name_error(
            self._kind,
            name,
            self.names
            if len(self._indices_by_normalized_name) == len(self.names)
            else self._indices_by_normalized_name,
        )


def load_imagenet_classes() -> ClassNameIndex:
    """Returns the 1,000 outputs of an ImageNet-1k classifier."""
    from timm.data import ImageNetInfo

    return build_class_index(list(ImageNetInfo().label_names()))


def build_class_index(names: Sequence[str]) -> ClassNameIndex:
    """Returns an index of `names`. WordNet ids get their English labels as aliases."""
    if not all(re.fullmatch(r"n\d{8}", name) for name in names):
        return ClassNameIndex("class", names)
    from timm.data import ImageNetInfo

    labels = ImageNetInfo().label_descriptions(as_dict=True)
    assert isinstance(labels, dict)
    aliases = [[labels[name], *labels[name].split(", ")] if name in labels else [] for name in names]
    return ClassNameIndex("class", names, aliases)


def find_class_indices(names: Sequence[str], among: Sequence[str]) -> dict[str, int]:
    """Returns the index in `among` of each of `names` that is there."""
    known, indices = build_class_index(among), {}
    for name in names:
        with suppress(InputError):
            indices[name] = known.find_index(name, by_position=False)
    return indices


def read_class_names(path: Path) -> list[str]:
    """Reads class names in order from a file.

    Args:
        path: Text with one name a line, or JSON: a list, or a map between names and positions such as
            `class_to_idx`.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        if text.strip() and not text.lstrip().startswith(("[", "{")):
            return [normalise_accents(line.strip()) for line in text.splitlines() if line.strip()]
        parsed = json.loads(text)
        if isinstance(parsed, dict):
            pairs = [
                (value, key) if isinstance(value, int) else (int(key), value) for key, value in parsed.items()
            ]
            parsed = [dict(pairs)[index] for index in range(len(pairs))]
        return [normalise_accents(name if isinstance(name, str) else str(int(name))) for name in parsed]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} must be UTF-8 with one name a line, or JSON with a name for each position from 0",
            code="invalid_class_list",
        ) from error
