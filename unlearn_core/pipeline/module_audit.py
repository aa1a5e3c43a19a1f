"""Builds and runs an audit from a Python caller's modules and data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from unlearn_core.audits.groups import ForgetGroups
from unlearn_core.audits.inputs import build_audit_inputs
from unlearn_core.data.splits import Request
from unlearn_core.data.user_data import LabeledData, concatenate_views
from unlearn_core.errors import InputError
from unlearn_core.models.checkpoints.loader import Weights
from unlearn_core.models.classifier import Classifier
from unlearn_core.models.comparison import are_weights_equal, get_backbone_weights, reorder_outputs
from unlearn_core.models.wrapping import FeatureExtractor
from unlearn_core.pipeline import user_input
from unlearn_core.pipeline.auditing import AuditOutcome, ControlTrainer
from unlearn_core.pipeline.pair_audit import PairAudit
from unlearn_core.training.initialization import InitializationKind, clone_reinitialized


def audit_modules(
    before: nn.Module,
    after: nn.Module,
    data: Mapping[str, LabeledData],
    *,
    classes: Sequence[int] | None,
    retrained: Sequence[nn.Module],
    pretrained: nn.Module | Mapping[str, Tensor] | None,
    controls: bool,
    control_epochs: float | None,
    progress: Callable[[str], None],
    trained_epochs: float | None = None,
    groups: Sequence[object] | None = None,
) -> AuditOutcome:
    """Implements `unlearn_core.audit`, which describes the arguments.

    `data` has the keys `forget`, `retain` and `unseen`.
    """
    rows = user_input.to_datasets(before, data)
    forget, train, unseen = rows["forget"], concatenate_views(rows["forget"], rows["retain"]), rows["unseen"]
    example = user_input.build_example_batch(before, [train])
    retrained_modules = {f"retrained[{index}]": module for index, module in enumerate(retrained)}
    models: dict[str, Classifier] = {}
    for name, module in {"before": before, "after": after, **retrained_modules}.items():
        model = user_input.to_classifier(module, example, [train, unseen] if name == "before" else [])
        models[name] = reorder_outputs(model, range(model.classes)).to(train.device)
        if model.classes != models["before"].classes:
            raise InputError(
                f"{name} has {model.classes} outputs, and before has {models['before'].classes}",
                code="class_mismatch",
            )
    deleted_classes = user_input.resolve_forget_classes(models["before"], forget, rows["retain"], classes)
    request = (
        Request("classes", tuple(deleted_classes))
        if deleted_classes
        else Request("samples", tuple(range(len(forget))))
    )
    forget_groups = None
    if groups is not None:
        if deleted_classes or len(groups) != len(forget):
            raise InputError(
                f"groups needs a request for samples, and a name for each of its {len(forget)} rows",
                code="invalid_value",
            )
        forget_groups = ForgetGroups("group", dict(enumerate(map(str, np.asarray(groups).tolist()))))

    public_weights = {} if pretrained is None else _match_public_weights(pretrained, before, models["before"])
    if all(are_weights_equal(get_backbone_weights(model), public_weights) for model in models.values()):
        # The models may differ in parameter-free operations, so their features must also agree.
        features = [model.eval().embed(example) for model in models.values()]
        if all(values.shape == features[0].shape and values.allclose(features[0]) for values in features):
            train, unseen = (models["before"].extract_features(subset) for subset in (train, unseen))
            models, public_weights = {name: model.without_backbone() for name, model in models.items()}, {}
    original = models["before"]
    learns_features = any(get_backbone_weights(model) or model.neck.state_dict() for model in models.values())
    audit_inputs = build_audit_inputs(request, train, unseen, original, learns_features)
    control_trainer = (
        replace(
            _create_control_trainer(original, public_weights, len(train.input_shape) == 1),
            epochs=control_epochs,
            trained_epochs=trained_epochs,
        )
        if controls
        else None
    )
    return PairAudit(
        audit_inputs,
        control_trainer,
        {name: models[name] for name in retrained_modules},
        progress,
        groups=forget_groups,
    ).audit_model(models["after"])


def _create_control_trainer(
    original: Classifier, public_weights: Weights, takes_vectors: bool
) -> ControlTrainer:
    original_weights = get_backbone_weights(original)
    parameters = dict(_get_network(original).named_parameters()).keys() & public_weights.keys()
    frozen = {name for name in parameters if original_weights[name].cpu().equal(public_weights[name].cpu())}

    def create_model(seed: int) -> Classifier:
        model = clone_reinitialized(original, seed)
        _get_network(model).load_state_dict(public_weights, strict=False)
        for name in frozen:
            _get_network(model).get_parameter(name).requires_grad_(False)
        return model

    start: InitializationKind = "frozen" if takes_vectors or frozen else "scratch"
    return ControlTrainer(create_model, "pretrained" if parameters - frozen else start)


def _get_network(model: Classifier) -> nn.Module:
    return model.backbone.module if isinstance(model.backbone, FeatureExtractor) else model.backbone


def _match_public_weights(
    pretrained: nn.Module | Mapping[str, Tensor], before: nn.Module, model: Classifier
) -> Weights:
    """Returns the weights of `pretrained` under the names of `model`'s backbone, without any last layer."""
    state = pretrained.state_dict() if isinstance(pretrained, nn.Module) else pretrained
    if not isinstance(state, Mapping) or not all(isinstance(tensor, Tensor) for tensor in state.values()):
        raise InputError(
            f"pretrained must be an nn.Module or a state dict of tensors, got {type(pretrained).__name__}",
            code="invalid_value",
        )
    if are_weights_equal(dict(state), dict(before.state_dict())):
        raise InputError(
            "pretrained holds the weights of before; give those that it began from", code="start_is_model"
        )
    model_weights = get_backbone_weights(model)

    def match_submodule(submodule_name: str) -> Weights:
        prefixed = {
            f"{submodule_name}.{name}" if submodule_name else name: tensor for name, tensor in state.items()
        }
        return {
            name: tensor
            for name, tensor in prefixed.items()
            if name in model_weights and model_weights[name].shape == tensor.shape
        }

    matches = sorted(
        (match_submodule(submodule_name) for submodule_name, _ in _get_network(model).named_modules()),
        key=len,
        reverse=True,
    )
    if not matches[0]:
        raise InputError(
            "no weight of pretrained has the name and shape of one in before, or in a part of it",
            code="start_of_other_network",
        )
    if len(matches) > 1 and len(matches[1]) == len(matches[0]):
        raise InputError(
            "pretrained fits several parts of before; give it under the names that before has",
            code="ambiguous_weights",
        )
    return matches[0]
