"""The options of one deletion request, and their validation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unlearn_core.data.class_names import ClassNameIndex
from unlearn_core.deletion.checks import AcceptanceThresholds
from unlearn_core.errors import InputError
from unlearn_core.methods import Method
from unlearn_core.methods.drop_output import DropOutput
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.training.user_function import TrainingFunction


@dataclass(frozen=True)
class ForgetOptions:
    """The options of `unlearn forget`."""

    data: Path
    classes: Sequence[str] = ()
    ids: Sequence[Path] = ()
    check: Path | None = None
    method: str | None = None
    method_options: dict[str, Any] = field(default_factory=dict)
    margin: float | None = None
    """How far PULSE exceeds the step that the given samples need, as a fraction of that step."""
    approximate: bool = False
    unlabelled: bool = False
    """The user's statement that all of the data is of the one class to forget."""
    columns: dict[str, str] = field(default_factory=dict)
    thresholds: AcceptanceThresholds = field(default_factory=AcceptanceThresholds)
    seed: int | None = None
    skip_unknown: bool = False
    """Whether listed entries that the model never held are only reported."""
    retain: Path | None = None
    """The retained data. With it, methods are tuned and audited."""
    harmful: bool = False
    harm: Path | None = None
    """Data that shows the effect of harmful rows."""
    minutes: float | None = None
    began_from: str | None = None
    """The public weights that the user's network was tuned from: `imagenet`, or a path."""
    skip_unreadable: bool = False
    """Whether to skip the images that cannot be decoded."""
    train: TrainingFunction | None = None
    """The user's own training, which then replaces every method."""
    trained_epochs: int | None = None
    """The length of the model's own training."""


def get_default_method(options: ForgetOptions, model_directory: ModelDirectory) -> str:
    """Returns the method for a request that names none. With --retain it is the one that always applies."""
    needs_backbone_update = options.harmful or (
        options.retain and model_directory.metadata.may_have_seen_data
    )
    if model_directory.ledger and not (needs_backbone_update or options.train):
        return "exact"
    if options.retain:
        return "fresh"
    return "drop-output" if options.classes else "pulse"


def parse_class_indices(values: Sequence[str], names: ClassNameIndex) -> list[int]:
    """Returns the indices in `names` of `values`, each a class or a comma-separated list of classes."""
    indices = []
    for entry in values:
        try:
            indices.append(names.find_index(entry))
        except InputError:
            indices += [names.find_index(part.strip()) for part in entry.split(",")]
    return list(dict.fromkeys(indices))


def validate_method(options: ForgetOptions, method_name: str, method: Method, has_ledger: bool) -> None:
    """Raises `InputError` if `method` cannot serve the request in `options` on this model.

    `has_ledger` is whether rows can be removed from the model exactly.
    """
    if options.classes and options.ids:
        raise InputError(
            "give --classes or --ids; to delete both, make two requests", code="conflicting_options"
        )
    if options.harmful and (options.classes or not options.retain or method.exact):
        raise InputError(
            "--harmful is for listed rows, and needs --retain and a method that can be audited",
            code="inapplicable_option",
        )
    if method.exact:
        if not has_ledger:
            raise InputError(
                "exact needs a model with the ridge head, and no approximate deletion since",
                code="needs_ridge_head",
            )
        return
    if options.retain:
        if not options.classes and "samples" not in method.serves:
            raise InputError(f"{method_name} removes only whole classes", code="classes_only")
        if method.control:
            raise InputError(
                f"{method_name} is only a control, and cannot pass; leave out --retain", code="control_method"
            )
        return
    if set(method.get_required_data()) - {"forget"}:
        raise InputError(
            f"{method_name} reads retained data; give that in --retain", code="needs_retain_data"
        )
    if options.classes:
        return
    if not options.approximate:
        raise InputError(
            f"name the classes to forget with --classes, or add --retain. Without that, "
            f"{method_name} cannot remove single samples: "
            "it only makes the model get them wrong, at a cost to their classes. "
            "To accept that, add --approximate",
            code="needs_retain_data",
        )
    if "samples" not in method.serves:
        raise InputError(f"{method_name} removes only whole classes", code="classes_only")
    if not options.check:
        raise InputError(
            "--approximate needs --check: unseen data of the same classes sets its target",
            code="needs_check_data",
        )


def validate_multi_label_request(options: ForgetOptions, method: Method) -> None:
    """Raises `InputError` unless `options` and `method` preserve a multi-label model's other outputs."""
    if (
        not options.classes
        or options.retain
        or not isinstance(method, DropOutput)
        or options.method_options.get("centre")
    ):
        raise InputError(
            "a multi-label model takes only --classes with drop-output, uncentred. Every other method, and "
            "--retain, trains with one label for each row, which would damage the other outputs",
            code="multi_label_method",
        )


def validate_no_unused_options(options: ForgetOptions, method_name: str, method: Method) -> None:
    """Raises `InputError` for any of `options` that `method` would silently ignore."""
    explicit_thresholds, is_unchecked_exact = (
        options.thresholds.model_fields_set,
        method.exact and not options.check,
    )
    uses_search = options.retain is not None and not method.exact
    rules = (
        ("--minutes", options.minutes is not None and not options.retain, "needs --retain"),
        ("--began-from", options.began_from is not None and not uses_search, "needs --retain"),
        ("--train", options.train is not None and not options.retain, "needs --retain"),
        ("--method", options.train is not None and options.method is not None, "is not for --train"),
        (
            "--minutes",
            options.train is not None and options.minutes is not None,
            "is not for --train, which runs once",
        ),
        ("--trained-epochs", options.trained_epochs is not None and not uses_search, "needs --retain"),
        ("--harm", options.harm is not None and not options.harmful, "needs --harmful"),
        (
            "--set",
            uses_search and bool(options.method_options) and not options.method,
            "needs --method with --retain",
        ),
        ("--margin", options.margin is not None and uses_search, "is not for --retain"),
        (
            "--approximate",
            options.approximate and uses_search,
            "is not for --retain, which audits its result",
        ),
        (
            "--margin",
            options.margin is not None and method_name != "pulse",
            f"is for --method pulse, not {method_name}",
        ),
        ("--target", "target" in explicit_thresholds and not options.classes, "is for classes, not samples"),
        (
            "--target",
            "target" in explicit_thresholds and is_unchecked_exact,
            f"needs --check with {method_name}",
        ),
        (
            "--min-recognised",
            "min_recognised" in explicit_thresholds and is_unchecked_exact,
            f"needs --check with {method_name}",
        ),
        (
            "--max-drop",
            "max_drop" in explicit_thresholds and not (options.check or uses_search),
            "needs --check to measure damage on",
        ),
        (
            "--max-class-drop",
            "max_class_drop" in explicit_thresholds and not (options.check or uses_search),
            "needs --check to measure damage on",
        ),
        ("--max-gain", "max_gain" in explicit_thresholds and not uses_search, "needs --retain"),
        ("--approximate", options.approximate and bool(options.classes), "is for samples, not classes"),
        (
            "--approximate",
            options.approximate and method.exact,
            f"is not for {method_name}; choose a --method",
        ),
        ("--unlabelled", options.unlabelled and not options.classes, "is for the data of one class"),
        (
            "--seed",
            options.seed is not None and method.exact,
            f"is not for {method_name}, which draws nothing",
        ),
    )
    for flag, is_unused, reason in rules:
        if is_unused:
            raise InputError(f"{flag} {reason}", code="inapplicable_option")
