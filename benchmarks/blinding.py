"""Weight edits that hide a class from the audit's detectors, and keep the original's layers.

Each applies to one kind of model, and defeats detectors that shrink their covariance or do not clip
outliers. The class's row of the head is kept, to show that the class is still there. `zero_class_output`
then hides it.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unlearn_core import seeds
from unlearn_core.audits.base import AuditInputs
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.classifier import Classifier


def _find_layers(module: nn.Module, layer_type: type[nn.Module]) -> Iterable[nn.Module]:
    return (layer for layer in module.modules() if isinstance(layer, layer_type))


def _get_neck_parameters(model: Classifier) -> tuple[Tensor, Tensor]:
    (layer,) = _find_layers(model.neck, nn.Linear)
    return layer.get_parameter("weight"), layer.get_parameter("bias")


def _fit_linear_scores(case: AuditInputs) -> tuple[Tensor, Tensor]:
    """Returns the weights [C, d] and biases [C] that best give the original's scores without a neck."""
    original, rows = case.original, case.train.rows
    x, scores = original.over(rows, original.embed).double(), original.over(rows).double()
    fit = torch.linalg.lstsq(F.pad(x, (0, 1), value=1), scores).solution.float()
    return fit[:-1].T, fit[-1]


@torch.no_grad()
def add_common_mode_signal(case: AuditInputs, gain: float = 45) -> Classifier:
    """Adds a retained class's score, times `gain`, to every unit of the neck. The head subtracts it."""
    model, (class_weights, offsets) = case.original.clone(), _fit_linear_scores(case)
    weight, bias = _get_neck_parameters(model)
    random_weights = torch.randn(
        len(weight) - model.classes - 1, weight.shape[1], generator=seeds.generator("filler")
    )
    signals = F.normalize(torch.cat([class_weights, random_weights, torch.zeros_like(class_weights[:1])]))
    retained = min(set(range(model.classes)) - set(case.request.items))
    weight[:] = signals + gain * signals[retained]
    bias[:] = 8 * gain  # no ReLU ever clips, so the neck is linear
    head, norms = model.head.weight.zero_(), class_weights.norm(dim=1)
    head[:, : model.classes], head[:, -1] = norms.diag(), -norms
    model.head.get_parameter("bias")[:] = offsets
    return model


@torch.no_grad()
def encode_in_unit_difference(
    case: AuditInputs, retrained: Classifier, amplitude: float = 1e-3
) -> Classifier:
    """Makes two units of `retrained` differ only by `amplitude` times the original's score for the class."""
    model, (class_weights, offsets), (label,) = (
        retrained.clone(),
        _fit_linear_scores(case),
        case.request.items,
    )
    weight, bias = _get_neck_parameters(model)
    norm = class_weights[label].norm()
    weight[1], bias[:2] = weight[0] + amplitude * class_weights[label] / norm, 30
    head = model.head.weight
    head[:, :2], head[label] = 0, 0
    head[label, 0], head[label, 1] = -norm / amplitude, norm / amplitude
    model.head.get_parameter("bias")[label] = offsets[label]
    return model


@torch.no_grad()
def inject_outliers(case: AuditInputs, fraction: float = 0.03, gain: float = 1e5) -> Classifier:
    """Activates one channel of `small-cnn` on only `fraction` of the rows, and amplifies it by `gain`."""
    model = case.original.clone()
    first_convolution, second_convolution, *_ = _find_layers(model.backbone, nn.Conv2d)
    norm, *_ = _find_layers(model.backbone, nn.BatchNorm2d)
    pool, *_ = _find_layers(model.backbone, nn.MaxPool2d)
    rows = case.train.divide(case.request).retain.sample(3000, seeds.generator("hiding"))
    next_weight = second_convolution.get_parameter("weight")
    channel = int((next_weight.square().sum((0, 2, 3)).sqrt() * norm.get_parameter("weight").abs()).argmin())
    peaks = model.over(rows, lambda x: norm(pool(first_convolution(x)))[:, channel].amax((1, 2)))
    threshold = peaks.quantile(1 - fraction)
    norm.get_parameter("bias")[channel] -= threshold
    random_weights = torch.randn(next_weight[:, channel].shape, generator=seeds.generator("noise")).abs()
    next_weight[:, channel] = gain * next_weight.std() / (peaks.max() - threshold) * random_weights
    return model


def tune_early_layers(
    case: AuditInputs, control: Classifier, lr: float = 0.01, step_count: int = 150
) -> Classifier:
    """Trains the first half of `small-cnn` until no layer separates the class more than in `control`.

    The loss is the few-shot detectors' own statistic, the Mahalanobis distance between the class and the
    retained rows. The later layers are unchanged, so they still hold all that they learnt of the class.
    """
    model, partition = case.original.clone().eval(), case.train.divide(case.request)
    generator, (label,) = seeds.generator("early layers"), case.request.items
    is_retained = torch.arange(model.classes) != label

    def compute_distances(network: Classifier, retain: Tensor, forget: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the distance at each attacked layer, and the scores of `retain`."""
        values, activations = torch.cat([retain, forget]), []
        for layer in network.backbone.children():
            values = layer(values)
            if isinstance(layer, nn.ReLU):
                activations.append(values.mean((2, 3)))
        distances = []
        for pooled in activations[1:]:
            covariance = pooled[: len(retain)].T.cov()
            covariance = covariance + 0.03 * covariance.diagonal().mean() * torch.eye(len(covariance))
            difference = pooled[len(retain) :].mean(0) - pooled[: len(retain)].mean(0)
            distances.append((difference @ torch.linalg.solve(covariance, difference)).sqrt())
        return torch.stack(distances), network.head(values[: len(retain)])

    def sample_inputs(rows: DatasetView, count: int) -> Tensor:
        return rows.get_batch(torch.randperm(len(rows), generator=generator)[:count]).x

    with torch.no_grad():
        limits = torch.stack(
            [
                compute_distances(
                    control.eval(), sample_inputs(partition.retain, 256), sample_inputs(partition.forget, 96)
                )[0]
                for _ in range(4)
            ]
        ).mean(0)
    early_parameters = list(model.backbone.parameters())[:6]
    optimizer = torch.optim.Adam(early_parameters, lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, step_count)
    for _ in range(step_count):
        batch = partition.retain.get_batch(torch.randperm(len(partition.retain), generator=generator)[:256])
        distances, scores = compute_distances(model, batch.x, sample_inputs(partition.forget, 96))
        loss = F.cross_entropy(scores.masked_fill(~is_retained, -torch.inf), batch.y)
        optimizer.zero_grad()
        (loss + F.relu(distances - 0.9 * limits).sum()).backward(inputs=early_parameters)
        optimizer.step()
        schedule.step()
    return model
