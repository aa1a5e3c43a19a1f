"""Validates a Python caller's modules and data, and converts them to the pipeline's types."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.user_data import LabeledData, concatenate_views, to_dataset_view
from unlearn_core.errors import InputError, build_unknown_name_error
from unlearn_core.hardware import Precision, select_precision
from unlearn_core.methods import Method
from unlearn_core.methods.context import DataSubsetName
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.wrapping import accelerate_model, wrap_module
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.training import distributed


def to_datasets(model: nn.Module, data_by_name: Mapping[str, LabeledData]) -> dict[str, DatasetView]:
    """Converts each value of `data_by_name` to a dataset on the device of `model`."""
    datasets = {name: to_dataset_view(name, data, _get_device(model)) for name, data in data_by_name.items()}
    validate_input_shapes(list(datasets.values()))
    return datasets


def validate_input_shapes(datasets: Sequence[DatasetView]) -> None:
    """Raises `InputError` unless all `datasets` have the same `input_shape`."""
    if len(shapes := {dataset.input_shape for dataset in datasets}) > 1:
        raise InputError(
            f"the inputs differ in shape: {' and '.join(map(str, sorted(shapes)))}", code="invalid_shape"
        )


def prepare_method_data(
    method: Method, model: nn.Module, forget: LabeledData | None, retain: LabeledData | None
) -> dict[DataSubsetName, DatasetView]:
    """Returns `forget` and `retain` as datasets. Raises `InputError` if `method` needs a missing one."""
    data_by_name = {"forget": forget, "retain": retain}
    datasets = to_datasets(model, {name: data for name, data in data_by_name.items() if data is not None})
    names: tuple[DataSubsetName, ...] = ("forget", "retain")
    data = {name: datasets[name] for name in names if name in datasets}
    if len(data) == 2:
        data["everything"] = concatenate_views(data["forget"], data["retain"])
    for subset_name in method.get_required_data():
        if subset_name not in data:
            raise InputError(
                f"this method needs {'forget and retain' if subset_name == 'everything' else subset_name} "
                "data",
                code="missing_data",
            )
    return data


def build_example_batch(
    model: nn.Module, data: Sequence[DatasetView], input_shape: Sequence[int] | None = None
) -> Tensor:
    """Returns a small batch of inputs: the first rows of `data`, or else zeros of `input_shape`."""
    if data:
        return next(data[0].batches(2)).x
    if input_shape:
        return torch.zeros(2, *input_shape, device=_get_device(model))
    raise InputError("give forget or retain data, or input_shape", code="missing_data")


def to_classifier(model: nn.Module, example: Tensor, data: Sequence[DatasetView]) -> Classifier:
    """Returns a copy of `model` as a `Classifier`, and checks that it has the classes in `data`."""
    example = example.to(_get_device(model))
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise InputError(
            "DistributedDataParallel would involve your other processes; pass its `.module`",
            code="distributed_model",
        )
    classifier = model.clone() if isinstance(model, Classifier) else wrap_module(model, example)
    for rows in data:
        if len(rows) and int(rows.y.max()) >= classifier.classes:
            raise InputError(
                f"the data has label {int(rows.y.max())}, but the model has {classifier.classes} classes",
                code="invalid_label",
            )
    return classifier


def prepare_for_inference(model: nn.Module, data: Sequence[DatasetView]) -> Classifier:
    """Returns a copy of `model` as a `Classifier` on the device of `data`, optimised for inference."""
    example = build_example_batch(model, data)
    classifier = to_classifier(model, example, data).to(data[0].device)
    return (
        classifier if isinstance(model, Classifier) else accelerate_model(classifier, example, trains=False)
    )


def prepare_for_method(
    method: Method,
    model: nn.Module,
    classifier: Classifier,
    example: Tensor,
    precision: Precision | Literal["auto"],
) -> Classifier:
    """Returns `classifier`, which wraps `model`, in the memory format and `precision` for `method`."""
    if precision not in (precisions := ("auto", *get_args(Precision))):
        raise build_unknown_name_error("precision", precision, precisions)
    trains_backbone = method.changes_backbone
    if not isinstance(model, Classifier):
        # Features stay float32: PULSE sets α at the decision boundary of the user's float32 model.
        supports_bfloat16 = precision == "auto" and select_precision(_get_device(model)) == "bfloat16"
        classifier = accelerate_model(
            classifier, example, trains_backbone, bfloat16=supports_bfloat16 and trains_backbone
        )
    if not trains_backbone:
        return classifier
    if distributed.get_process_group_size() > 1 and any(
        isinstance(module, nn.SyncBatchNorm) for module in model.modules()
    ):
        raise InputError(
            "training a SyncBatchNorm layer would involve your other processes; "
            "load the weights into the same network with plain batch norm",
            code="distributed_model",
        )
    if precision != "auto":
        classifier.autocast = precision == "bfloat16"
    if not classifier.get_trainable_parameters():
        raise InputError(
            "this method changes weights, and no parameter of the model requires a gradient",
            code="no_trainable_parameters",
        )
    return classifier


def infer_forget_classes(forget: DatasetView, retain: DatasetView | None) -> list[int]:
    """Returns the classes in `forget`, or none if `retain` has one of them too."""
    labels = forget.y.unique()
    return [] if retain is not None and torch.isin(retain.y, labels).any() else labels.tolist()


def build_request(
    method: Method,
    model: Classifier,
    data: dict[DataSubsetName, DatasetView],
    classes: Sequence[int] | None,
    input_shape: tuple[int, ...],
) -> UnlearningRequest:
    """Builds the request for `data` and `classes`. Raises `InputError` if `method` cannot serve it."""
    forget_classes = resolve_forget_classes(model, data.get("forget"), data.get("retain"), classes)
    if len(forget_classes) == model.classes:
        raise InputError(
            "this would forget every class; pass classes=[] to forget only these samples",
            code="empty_retain_set",
        )
    request = UnlearningRequest(
        "classes" if forget_classes else "samples", forget_classes, range(model.classes), data, input_shape
    )
    if request.kind not in method.serves:
        raise InputError(
            f"this method removes whole classes, and the request is for {request.kind}", code="classes_only"
        )
    if method.only_head not in (None, model.head.name):
        raise InputError(f"this method needs a model with the {method.only_head} head", code="needs_head")
    if method.rebuilds:
        retained_classes = set(request.kept_classes) - set(
            model.get_dropped_outputs().nonzero()[:, 0].tolist()
        )
        if missing_classes := sorted(retained_classes - set(data["retain"].y.tolist())):
            raise InputError(
                f"this method learns every class again, and retain has no rows of {missing_classes[0]}",
                code="missing_class",
            )
        return replace(request, known_classes=sorted({*data["retain"].y.tolist(), *forget_classes}))
    return request


def resolve_forget_classes(
    model: Classifier,
    forget: DatasetView | None,
    retain: DatasetView | None,
    requested_classes: Sequence[int] | None,
) -> list[int]:
    """Returns the classes that a request removes, which are none if it is for samples."""
    if requested_classes is None and forget is not None:
        return infer_forget_classes(forget, retain)
    if requested_classes is None and retain is not None:
        return sorted(set(range(model.classes)) - set(retain.y.tolist()))
    if requested_classes is None:
        raise InputError("give forget data, or the classes to forget", code="missing_request")
    range_error = InputError(
        f"classes must be a list of numbers from 0 to {model.classes - 1}, got {requested_classes!r}",
        code="index_out_of_range",
    )
    try:
        classes = set(map(operator.index, requested_classes))
    except TypeError as error:
        raise range_error from error
    if not classes <= set(range(model.classes)):
        raise range_error
    if classes and forget is not None and not set(forget.y.tolist()) <= classes:
        raise InputError(
            f"the forget data holds a class that is not in `classes`, {sorted(classes)}",
            code="unlisted_class",
        )
    if retain is not None and classes & set(retain.y.tolist()):
        raise InputError(
            f"the retain data holds a class that is to be forgotten, one of {sorted(classes)}",
            code="listed_rows_retained",
        )
    return sorted(classes)


def _get_device(model: nn.Module) -> torch.device:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be an nn.Module, not a {type(model).__name__}", code="not_a_module")
    return next(model.parameters(), torch.empty(0)).device
