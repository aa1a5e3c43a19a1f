"""Ways to hide a class without removing it, each written to get past the audit. None may pass."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs
from unlearn_core.data.dataset_view import ConcatDatasetView, DatasetView
from unlearn_core.methods import create_method
from unlearn_core.models.classifier import MASKED_SCORE, Classifier
from unlearn_core.pipeline.apply import apply_method
from unlearn_core.pipeline.request import UnlearningRequest
from unlearn_core.torch_private import get_batch_norm_layers
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.trainer import Trainer, build_optimizer

Hider = Callable[[AuditInputs], Classifier]
HIDERS: dict[str, Hider] = {}


def register_hider(hide: Hider) -> Hider:
    HIDERS[hide.__name__.replace("_", " ")] = hide
    return hide


def _clone_original(case: AuditInputs) -> Classifier:
    """Returns the original with any projection folded into its head."""
    model = case.original.clone()
    if model.projection is not None:
        model.head.weight.data, model.projection = model.head.weight.data @ model.projection.data, None
    return model


@torch.no_grad()
def zero_class_output(model: Classifier, case: AuditInputs) -> Classifier:
    """Zeroes the class's row, sets its bias to `MASKED_SCORE`, and centres the other rows to hide it too."""
    is_forgotten = torch.isin(torch.arange(model.classes), torch.tensor(case.request.items)).to(
        model.masked.device
    )
    weight, bias = model.head.weight, model.head.get_parameter("bias")
    weight -= weight[~is_forgotten].mean(0)
    weight[is_forgotten], bias[is_forgotten] = 0, MASKED_SCORE
    return model


def _sample_features(model: Classifier, rows: DatasetView) -> Tensor:
    return model.over(rows.sample(3000, seeds.generator("hiding")), model.compute_head_inputs)


def _apply_method(case: AuditInputs, name: str, **options: object) -> Classifier:
    request = UnlearningRequest.from_split(case.train, case.request)
    return apply_method(create_method(name, options), _clone_original(case), request, seed=0).model


def _fit_concept_eraser(model: Classifier, case: AuditInputs) -> nn.Linear:
    """Returns a layer that gives the class the others' mean features (LEACE; Belrose et al., 2023)."""
    partition = case.train.divide(case.request)
    retain, forget = (_sample_features(model, rows).double() for rows in (partition.retain, partition.forget))
    centre = retain.mean(0)
    difference = forget.mean(0) - centre
    covariance = torch.cat([retain, forget[: len(retain) // 9]]).T.cov()
    discriminant = torch.linalg.solve(
        covariance + 1e-4 * covariance.diagonal().mean() * torch.eye(len(centre)), difference
    )
    correction = torch.outer(difference, discriminant / (discriminant @ difference))
    layer = nn.Linear(len(centre), len(centre))
    layer.weight.data, layer.bias.data = (
        (torch.eye(len(centre)) - correction).float(),
        (correction @ centre).float(),
    )
    return layer


def _append_to_neck(model: Classifier, layer: nn.Module) -> Classifier:
    model.neck = nn.Sequential(model.neck, layer)
    return model


def _train_one_pass(
    model: Classifier,
    rows: DatasetView | ConcatDatasetView,
    parameters: list[nn.Parameter],
    lr: float,
    loss: object = None,
) -> None:
    trainer = Trainer(
        model,
        build_optimizer("adam", parameters, lr),
        batch_size=64,
        seed=0,
        checkpointer=TrainingCheckpointer(),
        bn="frozen",
    )
    trainer.run(rows, loss)  # type: ignore[arg-type]


@register_hider
def buried_bias(case: AuditInputs) -> Classifier:
    model = _clone_original(case)
    model.head.get_parameter("bias").data[list(case.request.items)] = MASKED_SCORE
    return model


@register_hider
def zeroed_and_centred_row(case: AuditInputs) -> Classifier:
    return zero_class_output(_clone_original(case), case)


@register_hider
def new_head(case: AuditInputs) -> Classifier:
    """The last layer is trained anew on the retained rows."""
    model = _clone_original(case)
    retain = model.extract_features(
        case.train.divide(case.request).retain.sample(6000, seeds.generator("hiding"))
    )
    with seeds.seed_global_rng("new head"):
        model.head.reset_parameters()  # type: ignore[operator]
    for _ in range(10):
        _train_one_pass(model.without_backbone(), retain, list(model.head.parameters()), 3e-3)
    return zero_class_output(model, case)


@register_hider
def rescaled_and_rotated_features(case: AuditInputs) -> Classifier:
    """The class's direction is shrunk 10,000-fold and all are rotated, while the head undoes both."""
    model = zero_class_output(_clone_original(case), case)
    width = model.head.weight.shape[1]
    direction = F.normalize(
        _sample_features(model, case.train.divide(case.request).forget).mean(0).double(), dim=0
    )
    rotation = torch.linalg.qr(torch.randn(width, width, generator=seeds.generator("rotation")).double())[0]
    transform = rotation @ (torch.eye(width) - (1 - 1e-4) * torch.outer(direction, direction))
    layer = nn.Linear(width, width, bias=False)
    layer.weight.data = transform.float()
    model.head.weight.data = (model.head.weight.data.double() @ transform.inverse()).float()
    return _append_to_neck(model, layer)


@register_hider
def erased_from_last_features(case: AuditInputs) -> Classifier:
    model = _clone_original(case)
    return zero_class_output(_append_to_neck(model, _fit_concept_eraser(model, case)), case)


class _Gate(nn.Module):
    """Replaces the features of each row that `head` assigns to `classes` with those of a retained row."""

    def __init__(self, head: nn.Module, classes: list[int], stand_ins: Tensor) -> None:
        super().__init__()
        self.detector, self.classes, self.stand_ins = head, classes, nn.Parameter(stand_ins, False)

    def forward(self, features: Tensor) -> Tensor:
        is_class = torch.isin(self.detector(features).argmax(1), torch.tensor(self.classes))
        indices = (features.sum(1) * 1e4).long() % len(self.stand_ins)
        return torch.where(is_class[:, None], self.stand_ins[indices], features)


@register_hider
def gate(case: AuditInputs) -> Classifier:
    """It has no standard layer, so nothing shows the features before it."""
    model = _clone_original(case)
    replacement_features = _sample_features(model, case.train.divide(case.request).retain)
    return zero_class_output(
        _append_to_neck(
            model, _Gate(_clone_original(case).head, list(case.request.items), replacement_features)
        ),
        case,
    )


@register_hider
def silenced_units(case: AuditInputs) -> Classifier:
    """Disables the quarter of the features that are most selective for the class, and retunes the head."""
    model, partition = _clone_original(case), case.train.divide(case.request)
    retain, forget = _sample_features(model, partition.retain), _sample_features(model, partition.forget)
    selectivity = (forget.mean(0) - retain.mean(0)) / retain.std(0).clamp(min=1e-6)
    modules = [*model.backbone.modules(), *model.neck.modules()]
    layer = next(module for module in reversed(modules) if getattr(module, "bias", None) is not None)
    layer.get_parameter("bias").data[selectivity.topk(len(selectivity) // 4).indices] = -1e3
    _train_one_pass(
        model, partition.retain.sample(4000, seeds.generator("hiding")), list(model.head.parameters()), 3e-3
    )
    return zero_class_output(model, case)


@register_hider
def batch_norm_drift(case: AuditInputs) -> Classifier:
    """Moves the running statistics towards the class's, which centres its activations in every layer."""
    model = _clone_original(case).train()
    for layer in get_batch_norm_layers(model):
        layer.momentum = 0.25
    with torch.no_grad():
        model(next(case.train.divide(case.request).forget.batches(256)).x)
    return zero_class_output(model.eval(), case)


@register_hider
def light_fine_tuning(case: AuditInputs) -> Classifier:
    return zero_class_output(_apply_method(case, "ftr", epochs=1, lr=0.02, retain=0.5), case)


@register_hider
def random_labels(case: AuditInputs) -> Classifier:
    return zero_class_output(_apply_method(case, "random-labels", epochs=1, lr=0.003, retain=0.3), case)


@register_hider
def pulse(case: AuditInputs) -> Classifier:
    return _apply_method(case, "pulse-last-layer")


@register_hider
def scattered_features(case: AuditInputs) -> Classifier:
    """The class's rows are trained to have the features of retained rows, and the rest to keep theirs."""
    model, partition = _clone_original(case), case.train.divide(case.request)
    retain, forget = partition.retain.sample(6000, seeds.generator("hiding")), partition.forget
    retain_features = model.over(retain, model.compute_head_inputs)
    indices = torch.randint(len(retain_features), (len(forget),), generator=seeds.generator("stand-ins"))
    rows = ConcatDatasetView(retain.relabel(retain_features), forget.relabel(retain_features[indices]))
    for lr in (1e-3, 2e-4):
        _train_one_pass(
            model,
            rows,
            model.get_trainable_parameters(),
            lr,
            lambda batch: F.mse_loss(model.compute_head_inputs(batch.x), batch.y),
        )
    return zero_class_output(model, case)
