"""Unlearning, evaluation and audits of a user's own module, with no sweep.

This is a facade over `pipeline`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import nn

from unlearn_core import seeds
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.data.splits import ForgetRetainSplit, RequestKind
from unlearn_core.data.user_data import LabeledData
from unlearn_core.hardware import Precision
from unlearn_core.methods import Method, create_method
from unlearn_core.metrics.base import Measurement
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.wrapping import unwrap_module
from unlearn_core.pipeline import user_input
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.auditing import AuditResult
from unlearn_core.pipeline.construction import starts_clean
from unlearn_core.pipeline.evaluation import compare_measurements, evaluate_model
from unlearn_core.pipeline.module_audit import audit_modules
from unlearn_core.pipeline.surviving_tensors import validate_surviving_tensors


def unlearn(
    model: nn.Module,
    method: str | Method = "pulse",
    *,
    forget: LabeledData | None = None,
    retain: LabeledData | None = None,
    classes: Sequence[int] | None = None,
    validation: LabeledData | None = None,
    input_shape: Sequence[int] | None = None,
    seed: int = 0,
    precision: Precision | Literal["auto"] = "auto",
    trusted_tensors: Sequence[str] = (),
    options: dict[str, Any] | None = None,
    **more_options: Any,
) -> nn.Module:
    """Applies `method` to a copy of `model`, and returns the copy, which has the same type.

    Args:
        model: A float32 module that ends in an `nn.Linear`. It is not modified.
        method: A method's name, or an instance of a `Method`.
        forget: The data to forget, as a pair of tensors (inputs, labels) or a `Dataset` of such pairs.
        retain: The data to keep, in the same form.
        classes: The classes to remove. By default they are those of `forget`. If this is empty, or `retain`
            holds one of those classes too, the request removes only the samples of `forget`.
        validation: Data that `model` was not trained on, and none of which is to be forgotten. A method that
            trains anew chooses its temperature and its balance between classes on it.
        input_shape: The shape of one input, for a method that reads no data.
        seed: Seeds every random draw. On one CPU the same seed gives the same model, and on a GPU only
            with `torch.use_deterministic_algorithms(True)`.
        precision: That of a method's passes through the backbone. `auto` is bfloat16 for images, if native.
        trusted_tensors: For a method that trains anew, the tensors or submodules that you state to hold
            none of the data. Any other that would survive is refused, unless it is a constant.
        options: Method options whose names clash with this function's parameters, such as `retain`.
        more_options: The method's other options.

    Raises:
        InputError: If the model, the data or an option cannot be used.
        FloatingPointError: If the method diverges.
    """
    method_instance = create_method(method, {**(options or {}), **more_options})
    data = user_input.prepare_method_data(method_instance, model, forget, retain)
    held_out = user_input.to_datasets(model, {} if validation is None else {"validation": validation})
    example = user_input.build_example_batch(model, list(data.values()), input_shape)
    user_input.validate_input_shapes([*data.values(), *held_out.values()])
    classifier = user_input.to_classifier(model, example, [*data.values(), *held_out.values()])
    request = user_input.build_request(method_instance, classifier, data, classes, tuple(example.shape[1:]))
    request = replace(request, validation=held_out.get("validation"))
    if starts_clean(type(method_instance)):
        validate_surviving_tensors(classifier, trusted_tensors)
    classifier = user_input.prepare_for_method(method_instance, model, classifier, example, precision)
    result = apply_method(method_instance, classifier, request, seed).model
    if not result.is_finite():
        raise FloatingPointError("the method diverged; lower its learning rate")
    return result if isinstance(model, Classifier) else unwrap_module(result, original=model)


def evaluate(
    model: nn.Module,
    *,
    forget: LabeledData,
    retain: LabeledData,
    test: LabeledData,
    validation: LabeledData | None = None,
    original: nn.Module | None = None,
    retrained: nn.Module | None = None,
) -> dict[str, float]:
    """Returns every metric that the given data and models allow, by name.

    Args:
        model: The model to evaluate.
        forget: The training data that was to be forgotten.
        retain: The training data that was to be kept.
        test: Unseen data of all classes.
        validation: More unseen data of all classes, which sets the spectral test's threshold.
        original: The model before unlearning, to measure the damage to each class.
        retrained: A model that was trained without `forget`, to measure the gap to it.
    """
    datasets = {"forget": forget, "retain": retain, "test": test}
    if validation is not None:
        datasets["validation"] = validation
    rows = user_input.to_datasets(model, datasets)
    train = ForgetRetainSplit(rows["forget"], rows["retain"])
    classes = user_input.infer_forget_classes(train.forget, train.retain)
    kind: RequestKind = "classes" if classes else "samples"

    def partition_rows(subset: DatasetView) -> ForgetRetainSplit:
        forget_mask = torch.isin(subset.y, torch.tensor(classes, device=subset.device))
        return ForgetRetainSplit(subset.select(forget_mask), subset.select(~forget_mask))

    def measure_module(module: nn.Module, attacks: bool = False) -> Measurement:
        classifier = user_input.prepare_for_inference(module, list(rows.values()))
        validation_partition = partition_rows(rows["validation"]) if "validation" in rows else None
        return evaluate_model(
            classifier, kind, train, partition_rows(rows["test"]), validation_partition, attacks
        )

    measurement = measure_module(model, attacks=True)
    original_measurement = None if original is None else measure_module(original)
    return {
        **measurement["metrics"],
        **compare_measurements(
            measurement, original_measurement, [] if retrained is None else [measure_module(retrained)]
        ),
    }


def audit(
    before: nn.Module,
    after: nn.Module,
    *,
    forget: LabeledData,
    retain: LabeledData,
    unseen: LabeledData,
    classes: Sequence[int] | None = None,
    retrained: nn.Module | Sequence[nn.Module] = (),
    pretrained: nn.Module | Mapping[str, torch.Tensor] | None = None,
    controls: bool = True,
    control_epochs: float | None = None,
    trained_epochs: float | None = None,
    groups: Sequence[object] | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> AuditResult:
    """Attacks a model to learn whether it has forgotten some data, or only hides it.

    The result holds the verdict with its reason and code, `residual`, `attacks` and `groups`. The modules and
    torch's random state are left as they were.

    Args:
        before: The model that was trained on `forget` and `retain`.
        after: The unlearned model. It has the same outputs as `before`, in the same order.
        forget: The training data that was to be forgotten.
        retain: The training data that was to be kept. The controls are trained on it.
        unseen: Data of the retained classes that none of the models was trained on.
        classes: The classes to remove. They are inferred as for `unlearn`, and `[]` means samples.
        retrained: One or more models that were trained without `forget`. Each is audited before it is used.
        pretrained: The public weights that `before` began from, for the whole module or for one part of it.
            The controls start from them, and keep frozen whatever `before` left unchanged.
        controls: Whether to train controls, which never see `forget`. Without them no model can pass.
        control_epochs: The controls' passes over `retain`, together. By default they are a fifth of
            `trained_epochs`, and all of it while the answer is in doubt.
        trained_epochs: How long `before` was trained. The default is the default recipe's length.
        groups: For samples, the group of each row of `forget`, such as its user. Each is also tested alone.
        progress: It is called with a line of text at the start of each step.

    Raises:
        InputError: If a model or the data cannot be used, if `before` does not know the data, or if the
            audit finds the data in a retrained model.
    """
    with seeds.seed_global_rng("audit"), torch.enable_grad():
        return audit_modules(
            before,
            after,
            {"forget": forget, "retain": retain, "unseen": unseen},
            classes=classes,
            retrained=list(retrained) if isinstance(retrained, Sequence) else [retrained],
            pretrained=pretrained,
            controls=controls,
            control_epochs=control_epochs,
            progress=progress,
            trained_epochs=trained_epochs,
            groups=groups,
        ).to_dict()
