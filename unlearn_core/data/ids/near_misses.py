"""Finds the original of an unmatched entry that a spreadsheet or a manual edit has altered."""

import re
from bisect import bisect_left
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property

_SCIENTIFIC_NOTATION = re.compile(r"-?\d+([.,]\d+)?e[+-]?\d{1,3}")
_THOUSANDS_SEPARATED = re.compile(r"\d{1,3}([,.' \u00a0\u202f]\d{3})+")
_UUID = re.compile(r"(urn:uuid:)?\{?([0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12})\}?")
_EXTENSION = re.compile(r"\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|avif|heic|p[pg]m|dcm|npy)$")
_ZERO_FRACTION = re.compile(r"(?<=\d)[.,]0{1,2}$")
_WORD_SEPARATORS = re.compile(r"[\s_-]+")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")
_SPREADSHEET_PRECISION_DIGITS = 15
_HELD_OUT_DIRECTORIES = ("test", "val", "valid", "validation")


class NearMissIndex:
    """Finds known names despite lost zeros or digits, number formats, letter case or a path prefix.

    Args:
        known_names: The names that the data holds.
        test_prefix: If set, a held-out directory in a name separates it from a training image's.
    """

    def __init__(self, known_names: Iterable[str], test_prefix: str = "") -> None:
        self._test_prefixes = _HELD_OUT_DIRECTORIES if test_prefix else ()
        self._by_path: dict[tuple[str, ...], str] = {}
        self._by_suffix: dict[tuple[str, ...], str] = {}
        self._numbers: list[str] = []
        for name in known_names:
            parts = _normalize_path(name)
            for last_part in (parts[-1], *_list_rounded_forms(parts[-1])):
                self._by_path.setdefault((*parts[:-1], last_part), name)
            for start in range(1, len(parts)):
                if parts[start - 1] not in self._test_prefixes:
                    self._by_suffix.setdefault(parts[start:], name)
            if name.isdecimal():
                self._numbers.append(name)

    def find_original(self, entry: str) -> str | None:
        """Returns the known name that `entry` was probably derived from, or None."""
        parts = _normalize_path(entry)
        for start in range(len(parts)):
            if parts[start:] in self._by_path:
                return self._by_path[parts[start:]]
            if parts[start] in self._test_prefixes and start == 0:
                break
        return self._by_suffix.get(parts) or self._find_unrounded(entry.casefold())

    def _find_unrounded(self, entry: str) -> str | None:
        """Returns a known number that matches `entry`, in scientific notation, to its last digit."""
        if not (_SCIENTIFIC_NOTATION.fullmatch(entry) and self._numbers):
            return None
        value = Decimal(entry.replace(",", "."))
        index = bisect_left(self._sorted_numbers, value, key=Decimal)
        nearest = min(
            self._sorted_numbers[max(0, index - 1) : index + 1],
            key=lambda number: abs(Decimal(number) - value),
        )
        precision = Decimal(10) ** int(value.as_tuple().exponent)
        return nearest if abs(Decimal(nearest) - value) < precision else None

    @cached_property
    def _sorted_numbers(self) -> list[str]:
        return sorted(self._numbers, key=Decimal)


def find_near_identical_pair(values: Iterable[str]) -> tuple[str, str] | None:
    """Returns two `values` that differ only in formatting or unprintable characters, or None."""
    seen: dict[tuple[str, ...], str] = {}
    for value in sorted(set(values)):
        if (
            first := seen.setdefault(_normalize_path("".join(filter(str.isprintable, value))), value)
        ) != value:
            return first, value
    return None


def _list_rounded_forms(part: str) -> tuple[str, ...]:
    """Returns a long number `part` as a spreadsheet truncates it, and as a float rounds and prints it."""
    if len(part) <= _SPREADSHEET_PRECISION_DIGITS or not part.isdecimal():
        return ()
    truncated, rounded = part[:_SPREADSHEET_PRECISION_DIGITS].ljust(len(part), "0"), float(part)
    return truncated, f"{rounded:.0f}", f"{Decimal(repr(rounded)):.0f}"


def _normalize_path(name: str) -> tuple[str, ...]:
    """Splits `name` as a path, and normalizes each part to a form that reformatting preserves."""
    if name.isdecimal():  # the commonest kind of name needs none of the patterns
        return (name.lstrip("0") or "0",)
    *directories, file_name = name.casefold().replace("\\", "/").strip("'\"= \t\u00a0\u200b").split("/")
    return tuple(_normalize_part(part) for part in (*directories, _EXTENSION.sub("", file_name)))


def _normalize_part(part: str) -> str:
    if match := _UUID.fullmatch(part):
        return match[2].replace("-", "")
    part = _ZERO_FRACTION.sub("", part.removeprefix("+"))
    if _THOUSANDS_SEPARATED.fullmatch(part):
        part = re.sub(r"\D", "", part)
    if _SCIENTIFIC_NOTATION.fullmatch(part):  # an id such as 12e3 is itself turned into a number
        part = f"{Decimal(part.replace(',', '.')):f}"
    return _LEADING_ZEROS.sub("", _WORD_SEPARATORS.sub(" ", part))
