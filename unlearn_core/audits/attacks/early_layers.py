"""Attacks that change only the early layers, and so show whether the later layers still hold a class.

A model can hide a class from every detector by changing what its later layers receive. Brief training of
the early layers, or the original's copy of them, undoes that, but only if the class is still there.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from unlearn_core.audits.attacks.detectors import DetectorData
from unlearn_core.audits.findings import AttackScore, build_recall_score, compute_recall
from unlearn_core.data.dataset_view import Batch
from unlearn_core.models.classifier import Classifier
from unlearn_core.training.checkpointer import TrainingCheckpointer
from unlearn_core.training.trainer import Trainer

_MAX_ROWS_PER_TARGET, _BATCH_SIZE, _RIDGE_PENALTY = 100, 64, 0.01
_RELATIVE_LR = 0.1
"""Adam's learning rate for a tensor, as a fraction of its root mean square."""


def run_relearning_attack(model: Classifier, data: DetectorData, teacher_scores: Tensor) -> list[AttackScore]:
    """Returns the recall of each of `data.targets` after relearning, or [] if layers or rows are too few.

    Args:
        model: It is not modified.
        data: Up to a third of each target's rows is trained on, and the others are scored.
        teacher_scores: [len(data.training), C] the original's scores, which the training distils.
    """
    model = model.clone()
    parameters = _select_early_parameters(model)
    counts = [min(_MAX_ROWS_PER_TARGET, len(target.positives) // 3) for target in data.targets]
    if not (parameters and counts and all(counts)):
        return []
    logits = teacher_scores - teacher_scores.mean(1, keepdim=True)
    logits = (logits / logits.std(0).mean().clamp(min=1e-12)).to(data.training.device)

    def compute_features(x: Tensor) -> Tensor:
        return model.neck(model.embed(x))

    # The model's own head may lack the class, so a linear probe replaces it.
    fit_rows = data.training.select(slice(data.fitted))
    weight, bias = _fit_probe(model.over(fit_rows, compute_features), logits[: data.fitted])

    def compute_log_probabilities(x: Tensor) -> Tensor:
        return (compute_features(x) @ weight + bias).log_softmax(1)

    def compute_loss(batch: Batch) -> Tensor:
        return F.kl_div(compute_log_probabilities(batch.x), batch.y, reduction="batchmean")

    model.requires_grad_(False)
    groups = [
        {"params": [parameter.requires_grad_()], "lr_scale": float(parameter.detach().square().mean().sqrt())}
        for parameter in parameters
    ]
    optimizer = torch.optim.Adam(groups, _RELATIVE_LR, fused=True)
    trainer = Trainer(
        model, optimizer, batch_size=_BATCH_SIZE, seed=0, checkpointer=TrainingCheckpointer(), bn="frozen"
    )
    forget = torch.cat([target.positives[:count] for target, count in zip(data.targets, counts, strict=True)])
    repeated_forget = forget[torch.arange(max(data.fitted // 3, len(forget))) % len(forget)]
    trainer.run(
        data.training.relabel(logits.softmax(1)).select(
            torch.cat([torch.arange(data.fitted), repeated_forget])
        ),
        compute_loss,
        lambda progress: _RELATIVE_LR * min(5 * progress, 1 - progress),
    )

    scored_views = (data.training.select(slice(data.fitted, None)), data.validation)
    scores = torch.cat([model.over(rows, compute_log_probabilities) for rows in scored_views]).cpu()
    recalls = []
    for target, count in zip(data.targets, counts, strict=True):
        positives, negatives = (
            scores[indices - data.fitted, target.label]
            for indices in (target.positives[count:], target.negatives)
        )
        recall = float(compute_recall(positives, negatives))
        recalls.append(build_recall_score(recall, len(positives), len(negatives)))
    return recalls


def restore_early_layers(model: Classifier, original: Classifier) -> Classifier | None:
    """Returns a copy of `model` with the early layers of `original`, or None if they do not fit."""
    model, original_modules = model.clone(), dict(original.named_modules())
    early_parameters = set(_select_early_parameters(model))
    for name, module in model.named_modules():
        if early_parameters.intersection(module.parameters(recurse=False)):
            source = original_modules.get(name, nn.Identity()).state_dict()
            for key, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ):
                if key in source and source[key].shape != tensor.shape:
                    return None
                tensor.detach().copy_(source.get(key, tensor.detach()))
    return model if early_parameters else None


def _select_early_parameters(model: Classifier) -> list[nn.Parameter]:
    """Returns the trainable parameters before the middle weight matrix of all that precedes the head."""
    head = set(model.head.parameters())
    parameters = [
        parameter
        for parameter in (*model.backbone.parameters(), *model.neck.parameters())
        if parameter.requires_grad and parameter not in head
    ]
    matrix_indices = [index for index, parameter in enumerate(parameters) if parameter.ndim > 1]
    return parameters[: matrix_indices[len(matrix_indices) // 2]] if len(matrix_indices) > 1 else []


def _fit_probe(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the weight [d, C] and bias [C] of a ridge regression, on the device of `features`.

    Columns are not standardised, since training may activate a unit that is now almost constant.
    """
    x, y = features.nan_to_num(0, 0, 0).cpu().double(), targets.cpu().double()
    centred = x - x.mean(0)
    gram = centred.T @ centred
    penalty = (_RIDGE_PENALTY * gram.diagonal().mean()).clamp(min=1e-12)
    weight = torch.linalg.solve(gram + penalty * torch.eye(len(gram)), centred.T @ y)
    return weight.float().to(features.device), (y.mean(0) - x.mean(0) @ weight).float().to(features.device)
