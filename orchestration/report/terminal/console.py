"""The console, lines and tables of all terminal output. Control characters in user text are escaped."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from orchestration.results.schema.results import JobCounts
from unlearn_core.errors import escape_control_characters, escape_message


class EscapingConsole(Console):
    """Escapes the control characters in all text. Rich's own styles and cursor movements are not text."""

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for text, style, control in super().render(renderable, options):
            yield Segment(text if control else escape_control_characters(text, keep="\n"), style, control)


def escape_strings(document: Any) -> Any:
    """Returns a copy of a JSON `document` with all control characters in its strings escaped."""
    if isinstance(document, dict):
        return {escape_strings(key): escape_strings(value) for key, value in document.items()}
    if isinstance(document, list | tuple):
        return [escape_strings(item) for item in document]
    return escape_control_characters(document) if isinstance(document, str) else document


def create_table(title: str) -> Table:
    """Returns an empty table with `title`, in the style that all commands share."""
    return Table(
        title=Text(title, "bold"),
        title_justify="left",
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )


def print_line(console: Console, text: str) -> None:
    """Prints `text` escaped, without markup or line wrapping, so that it can be copied."""
    console.print(Text(escape_message(text)), soft_wrap=True)


def format_job_counts(job_counts: JobCounts) -> str:
    """Formats the numbers of computed, reused and failed jobs in `job_counts`."""
    return f"{job_counts['computed']} computed, {job_counts['reused']} reused, {job_counts['failed']} failed"
