"""Resolves a method's entry in the sweep file to its search space.

An option is *fixed* to one value, *sampled* by the search, or *read off*: one run gives the result for all of
its values, as it does for `epochs`.
"""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestration.config.document import ConfigNode
from orchestration.config.schema import SearchConfig
from orchestration.stages.references import MethodCode, MethodSetting
from orchestration.stages.user_code import UserCode
from orchestration.store.records import RecordKey
from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.methods import METHODS, Method, SearchSpaceContext
from unlearn_core.space import Choice, Domain, OptionValue, Range

GRID_POINTS = 5
_READ_OFF_POINTS = 51
FINALIST_FRACTION = 1 / 4
"""With pruning, the fraction of a round's trials that is promoted past the first tuning run at a time."""


class NotApplicableError(Exception):
    """The method is not applicable to this cell. The message is the reason."""


@dataclass(frozen=True)
class SearchSpace:
    """The options of one method in one cell."""

    code: MethodCode
    kind: type[Method]
    fixed: dict[str, Any]
    sampled: dict[str, Domain]
    read_off: dict[str, list[OptionValue]]
    ranges: dict[str, Range]
    """The options that are searched over a range, whether they are sampled or read off."""
    public_weights_key: RecordKey | None = None
    """For a method with `starts_clean`, the key of the original's public initial weights."""
    open_ended: tuple[str, ...] = ()
    """The sampled options whose range is only the method's default, which the search may expand."""

    def build_method(self, values: dict[str, Any]) -> Method:
        """Returns the method with the fixed options and `values`.

        If `epochs` is sampled and too low for the other options, it is raised to their minimum.
        """
        method = self.kind(**{**self.fixed, **values})
        if (
            "epochs" in self.sampled
            and not method.rebuilds
            and getattr(method, "epochs", 1) < method.get_min_epochs()
        ):
            return self.kind(**{**self.fixed, **values, "epochs": method.get_min_epochs()})
        return method

    def build_setting(self, values: dict[str, Any], for_trial: bool = False) -> MethodSetting:
        """Returns the `MethodSetting` that identifies the method and all its options in a stage.

        Args:
            values: The value of each option that is not fixed.
            for_trial: Whether to leave out the read-off options, since a trial scores all their values.
        """
        options = self.build_method(values).model_dump(exclude=set(self.read_off) if for_trial else None)
        return MethodSetting(self.code, options, public_weights_key=self.public_weights_key)

    def describe_domains(self) -> dict[str, str]:
        """Returns the values that each searched option can take, as text."""
        domains = {
            **self.sampled,
            **{name: Choice(values=values) for name, values in self.read_off.items() if len(values) > 1},
        }
        return {name: str(domain) for name, domain in domains.items()}


def count_max_trials(sampled: Mapping[str, Domain], search: SearchConfig) -> int:
    """Returns the maximum number of trials that a cell's search runs.

    Args:
        sampled: The values that each sampled option can take.
        search: The sweep file's `search` section.
    """
    return _count_grid_points(sampled) if is_exhaustive(sampled, search) else search.trials


def estimate_trial_job_count(
    trial_count: int, run_count: int, sampled: Mapping[str, Domain], search: SearchConfig
) -> int:
    """Estimates the number of jobs for `trial_count` trials on `run_count` tuning runs."""
    finalist_count = (
        math.ceil(trial_count * FINALIST_FRACTION)
        if search.race and not is_exhaustive(sampled, search)
        else trial_count
    )
    return trial_count + finalist_count * (run_count - 1)


def is_exhaustive(sampled: Mapping[str, Domain], search: SearchConfig) -> bool:
    """Whether `search` tries every point: it is a grid, or its trials cover all choices in `sampled`."""
    are_choices = all(isinstance(domain, Choice) for domain in sampled.values())
    return search.sampler == "grid" or (are_choices and _count_grid_points(sampled) <= search.trials)


def _count_grid_points(sampled: Mapping[str, Domain]) -> int:
    return math.prod(len(domain.build_grid(GRID_POINTS)) for domain in sampled.values())


def load_method_class(reference: str, directory: Path) -> tuple[MethodCode, type[Method]]:
    """Returns a reference to a method's code, and its class.

    Args:
        reference: A registered name, or `my_module:MyMethod`.
        directory: The sweep file's directory, which is searched first for the user's module.
    """
    if reference in METHODS:
        return MethodCode(reference, METHODS[reference].version, None, None), METHODS[reference]
    module, separator, class_name = reference.partition(":")
    if not separator:
        raise build_unknown_name_error("method", reference, METHODS)
    user_code = UserCode.capture(module, directory)
    with user_code.install_import_hook():
        try:
            members = user_code.resolve_reference(f"{module}:__dict__")
        except Exception as error:
            raise InputError(
                f"importing {module} raised {type(error).__name__}: {error}", code="user_code_failed"
            ) from error
    if class_name not in members:
        raise build_unknown_name_error(
            "class",
            class_name,
            [member_name for member_name, value in members.items() if inspect.isclass(value)],
        )
    method_class = members[class_name]
    if not (inspect.isclass(method_class) and issubclass(method_class, Method)):
        raise InputError(
            f"{reference} must be a subclass of unlearn_core.methods.Method", code="invalid_method"
        )
    declares_reads = hasattr(method_class, "reads") and set(method_class.reads) <= {
        "forget",
        "retain",
        "everything",
    }
    if inspect.isabstract(method_class) or not declares_reads:
        raise InputError(
            f"{reference} must define `run`, and `reads` as a tuple of 'forget', 'retain' or 'everything'",
            code="invalid_method",
        )
    return MethodCode(reference, method_class.version, user_code.digest, user_code), method_class


def resolve_search_space(
    root: ConfigNode,
    label: str,
    loaded_method: tuple[MethodCode, type[Method]],
    context: SearchSpaceContext,
    is_searching: bool,
    step_count: int,
) -> SearchSpace:
    """Returns a method's search space for one cell, or raises `NotApplicableError`.

    Args:
        root: The sweep file, with the rules for this cell applied.
        label: The method's key in the `methods` section.
        loaded_method: The result of `load_method_class` for it.
        context: The cell's request kind, head and budget.
        is_searching: False with `search: none`, where every option has one value.
        step_count: The number of steps in each request.
    """
    code, method_class = loaded_method
    options = {
        name: node.to_plain()
        for name, node in root.value["methods"].get_entries(label).items()
        if name != "use"
    }
    fixed = {name: value for name, value in options.items() if not isinstance(value, dict)}
    domains: dict[str, Domain] = {}
    with root.locate_errors("methods", label):
        if is_searching:
            domains = {
                name: domain for name, domain in method_class.space(context).items() if name not in options
            }
        for name, value in fixed.items():
            default = getattr(method_class.model_fields.get(name), "default", 0)
            if isinstance(value, list) and isinstance(default, int | float | str):
                raise root.create_error(
                    ["methods", label, name],
                    f"to search among these, write {{values: {value}}}",
                    code="invalid_search_space",
                )
        for name in options.keys() - fixed.keys():
            with root.locate_errors("methods", label, name):
                if not is_searching:
                    raise InputError("with `search: none`, give one value", code="invalid_search_space")
                domains[name] = (Choice if "values" in options[name] else Range).model_validate(options[name])
        lowest_values = {name: domain.build_grid(2)[0] for name, domain in domains.items()}
        base_method = method_class(**{**lowest_values, **fixed})
        domains = {
            name: _coerce_domain(method_class, {**lowest_values, **fixed}, name, domains[name])
            for name in sorted(domains)
        }
    if context.kind not in method_class.serves:
        raise NotApplicableError(f"it serves only requests for {' or '.join(method_class.serves)}")
    if method_class.only_head not in (None, context.head):
        raise NotApplicableError(f"it needs the {method_class.only_head} head")
    if method_class.rebuilds:
        _assign_full_budget(fixed, domains, context.budget)
    elif "epochs" in method_class.model_fields:
        _limit_epochs_to_budget(base_method, fixed, domains, context.budget, is_searching)
    # In a sequence each step starts from the last one's choice, so nothing can be read off a single run.
    read_off: dict[str, list[OptionValue]] = {}
    for name in method_class.read_off if step_count == 1 else ():
        if name in domains:
            read_off[name] = domains[name].build_grid(_READ_OFF_POINTS)
        else:
            read_off[name] = [fixed.get(name, getattr(base_method, name))]
    sampled = {name: domain for name, domain in domains.items() if name not in read_off}
    ranges = {name: domain for name, domain in domains.items() if isinstance(domain, Range)}
    # A linear range, such as a fraction's, covers all valid values. A logarithmic one only estimates a scale.
    open_ended = tuple(
        name
        for name, domain in ranges.items()
        if name in sampled and name not in options and domain.log and not domain.is_integer
    )
    return SearchSpace(code, method_class, fixed, sampled, read_off, ranges, open_ended=open_ended)


def _coerce_domain(
    method_class: type[Method], other_options: dict[str, Any], name: str, domain: Domain
) -> Domain:
    """Validates `domain` and casts it to the type of option `name`: `{min: 0, max: 1}` may be floats."""

    def coerce_value(value: OptionValue) -> Any:
        coerced = getattr(method_class(**{**other_options, name: value}), name)
        return value if coerced is None else coerced

    if isinstance(domain, Choice):
        return Choice(values=[coerce_value(value) for value in domain.values])
    domain = domain.model_copy(update={"min": coerce_value(domain.min), "max": coerce_value(domain.max)})
    coerce_value(domain.interpolate_value(0.9))  # an option may accept both bounds but no interior value
    return domain


def _assign_full_budget(fixed: dict[str, Any], domains: dict[str, Domain], budget: int) -> None:
    """Sets `epochs` to `budget` for a method with a decaying learning rate, unless fewer are requested."""
    if "epochs" not in fixed and "epochs" not in domains:
        fixed["epochs"] = budget
    requested_epochs: list[Any] = (
        [fixed["epochs"]] if "epochs" in fixed else domains["epochs"].build_grid(GRID_POINTS)
    )
    if not (allowed_epochs := [epochs for epochs in requested_epochs if epochs <= budget]):
        raise NotApplicableError(f"it needs {min(requested_epochs)} epochs, and the budget is {budget}")
    if "epochs" not in fixed:
        domains["epochs"] = Choice(values=allowed_epochs)


def _limit_epochs_to_budget(
    base_method: Method, fixed: dict[str, Any], domains: dict[str, Domain], budget: int, is_searching: bool
) -> None:
    """Limits `epochs` in `fixed` or `domains` to `budget`. Raises `NotApplicableError` if no value fits."""
    min_epoch_count, domain = base_method.get_min_epochs(), domains.get("epochs")
    if "epochs" in fixed:
        requested_epochs = [fixed["epochs"]]
    elif not is_searching:
        requested_epochs = [max(min_epoch_count, min(budget, base_method.model_dump()["epochs"]))]
        fixed["epochs"] = requested_epochs[0]
    elif isinstance(domain, Range) and not domain.points:
        requested_epochs = list(range(int(domain.min), int(min(domain.max, max(budget, domain.min))) + 1))
    else:
        requested_epochs = (
            domain.build_grid(_READ_OFF_POINTS)
            if domain
            else list(range(min_epoch_count, max(budget, min_epoch_count) + 1))
        )
    if max(requested_epochs) < min_epoch_count:
        raise NotApplicableError(f"these options need at least {min_epoch_count} epochs")
    allowed_epochs = sorted({epochs for epochs in requested_epochs if min_epoch_count <= epochs <= budget})
    if not allowed_epochs:
        raise NotApplicableError(
            f"it needs {max(min_epoch_count, min(requested_epochs))} epochs, and the budget is {budget}"
        )
    if "epochs" not in fixed:
        is_contiguous = len(allowed_epochs) == allowed_epochs[-1] - allowed_epochs[0] + 1
        epoch_range = Range(min=allowed_epochs[0], max=allowed_epochs[-1], points=max(2, len(allowed_epochs)))
        domains["epochs"] = epoch_range if is_contiguous else Choice(values=allowed_epochs)
