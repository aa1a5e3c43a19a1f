"""`unlearn methods`: each method's options and default ranges, read from its class."""

import inspect
from collections.abc import Sequence
from pathlib import Path

from orchestration.planning.search_spaces import load_method_class
from orchestration.results.schema.commands import MethodDescription, OptionDescription
from unlearn_core.methods import METHODS, Method, SearchSpaceContext


def _get_option_description(method_class: type[Method], option_name: str) -> str | None:
    """Returns the description of `option_name`, inherited if `method_class` only changes its default."""
    fields = (base.model_fields.get(option_name) for base in method_class.__mro__ if issubclass(base, Method))
    return next((field.description for field in fields if field and field.description), None)


def describe_methods(names: Sequence[str]) -> list[MethodDescription]:
    """Describes the methods in `names`, or every built-in method if it is empty.

    The ranges are those for a class request on a full network with the `sfx-ce` head.
    """
    return [_describe_method(name) for name in names or METHODS]


def _describe_method(name: str) -> MethodDescription:
    _, method_class = load_method_class(name, Path.cwd())
    search_ranges = {
        option: str(domain) for option, domain in method_class.space(SearchSpaceContext()).items()
    }
    search_ranges.setdefault("epochs", "up to the budget")
    has_required_options = any(field.is_required() for field in method_class.model_fields.values())
    defaults = {} if has_required_options else method_class().model_dump()
    summary, _, details = (inspect.getdoc(method_class) or "").partition("\n")
    return {
        "name": name,
        "summary": summary,
        "details": details.strip(),
        "reads": method_class.reads,
        "serves": method_class.serves,
        "options": {
            option: OptionDescription(
                default=defaults.get(option),
                searched=search_ranges.get(option),
                meaning=_get_option_description(method_class, option),
            )
            for option in method_class.model_fields
        },
    }
