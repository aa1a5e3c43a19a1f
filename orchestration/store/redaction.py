"""Removes credentials from text that will be displayed or stored."""

import os
import re

_SECRET_VARIABLE_PATTERN = re.compile(r"(?i)secret|passw(or)?d|token$|(access|api)_key")
_MIN_SECRET_LENGTH = 6  # a shorter value, such as `true`, would match ordinary text


def strip_credentials(text: str) -> str:
    """Returns `text` without URI credentials, and without passwords and tokens in query parameters."""
    without_login = re.sub(r"(?<!sqlite)://\S*@", "://", text)
    return re.sub(r"(?i)(password|passwd|pwd|token|secret)(=|%3D)[^&\s]*", r"\1\2", without_login)


def redact_secrets(text: str) -> str:
    """Removes secrets from arbitrary `text`, such as a traceback.

    In addition to `strip_credentials`, it removes the signatures of presigned URLs, and the value of each
    environment variable whose name matches `_SECRET_VARIABLE_PATTERN`.
    """
    for name in filter(_SECRET_VARIABLE_PATTERN.search, list(os.environ)):
        if len(value := os.environ.get(name, "")) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, f"${name}")
    return re.sub(r"(?i)(signature|credential)=[^&\s]*", r"\1=", strip_credentials(text))
