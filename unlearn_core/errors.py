"""The error for input that a user can correct, and the quoting of a user's text in messages."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
"""C0 and C1 controls, line separators, bidirectional overrides, and undecodable bytes of file names."""


class InputError(ValueError):
    """Bad input. `message` names the cause, and is shown without a traceback.

    `code` identifies the kind of cause, and stays the same when the wording of `message` changes.
    """

    def __init__(self, message: str, code: str = "invalid_input") -> None:
        super().__init__(message)
        self.code = code
        self.add_note(f"[{code}]")


@contextmanager
def prefix_errors(name: str) -> Iterator[None]:
    """Prefixes the message of any `InputError` raised in the block with `name`, such as a file's."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}", code=error.code) from error


def escape_control_characters(text: str, keep: str = "") -> str:
    """Returns `text` with each control character that is not in `keep` as a Python escape sequence."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def escape_message(message: str) -> str:
    """Escapes a multi-line `message`, and indents its later lines so that none passes for a new message."""
    return re.sub(r"\n(?!  |\Z)", "\n  ", escape_control_characters(message, keep="\n"))


def format_names(names: Sequence[str], max_count: int = 5) -> str:
    """Quotes the first `max_count` of `names` for a message, and counts the rest."""
    quoted_names = ", ".join(map(repr, names[:max_count]))
    return f"{quoted_names} and {len(names) - max_count:,} more" if len(names) > max_count else quoted_names


def build_unknown_name_error(category: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Returns the error for a `name` that is not in `valid_names`, with the closest match."""
    names_by_casefold = {option.casefold(): option for option in valid_names}
    message = f"unknown {category} {name!r}"
    for nearest in difflib.get_close_matches(str(name).casefold(), names_by_casefold, n=1, cutoff=0):
        message += f"; the nearest is {names_by_casefold[nearest]!r}"
    if 1 < len(names_by_casefold) <= 24:
        message += f" (choose from {escape_control_characters(', '.join(names_by_casefold.values()))})"
    return InputError(message, code="unknown_name")
