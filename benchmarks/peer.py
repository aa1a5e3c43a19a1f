"""One epoch on ResNet-18 through `unlearn_core.unlearn`, beside torchunlearn where that can be imported."""

import copy
import math
import sys
from contextlib import redirect_stdout
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.cifar import build_classifier, is_small, load_cifar10, to_plain_module
from benchmarks.stock.loops import compute_accuracy
from benchmarks.timing import BenchmarkContext, BenchmarkResults, time_call
from unlearn_core import unlearn
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.hardware import select_device, select_precision
from unlearn_core.training.recipes import Recipe, train_model

_FORGOTTEN_CLASS, _BATCH_SIZE = 8, 128
_LEARNING_RATES = {"ftr": 1e-2, "ga": 1e-4, "salun": 1e-2}


def _to_dataset(rows: DatasetView) -> TensorDataset:
    """Returns `rows` preprocessed, in host memory."""
    x, y, _ = rows.get_batch(torch.arange(len(rows), device=rows.device))
    return TensorDataset(x.contiguous().cpu(), y.cpu())


def _run_torchunlearn(
    model: nn.Module, method: str, forget: TensorDataset, retain: TensorDataset
) -> nn.Module:
    import torchunlearn
    from torchunlearn.utils.data import MergedLoaders

    batch_sizes = {"ftr": {"Retain": _BATCH_SIZE}, "ga": {"Forget": _BATCH_SIZE}}.get(method)
    if batch_sizes is None:  # it repeats the shorter loader, so batches in proportion keep the work equal
        forget_batch_size = math.ceil(_BATCH_SIZE * len(forget) / (len(forget) + len(retain)))
        batch_sizes = {"Forget": forget_batch_size, "Retain": _BATCH_SIZE - forget_batch_size}
    data = {"Forget": forget, "Retain": retain}
    loaders = {name: DataLoader(data[name], size, shuffle=True) for name, size in batch_sizes.items()}
    trainers, wrapped = import_module("torchunlearn.unlearn"), torchunlearn.RobModel(copy.deepcopy(model), 10)
    if method == "salun":
        weight = batch_sizes["Forget"] / _BATCH_SIZE
        trainer = trainers.SalUn(wrapped, retain_lambda=1 - weight, forget_lambda=weight)
        trainer.compute_saliency_mask(DataLoader(forget, _BATCH_SIZE))
    else:
        trainer = (trainers.Finetune if method == "ftr" else trainers.NegGrad)(wrapped)
    trainer.setup(optimizer=f"SGD(lr={_LEARNING_RATES[method]}, momentum=0.9)", n_epochs=1)
    with redirect_stdout(sys.stderr):
        trainer.fit(train_loaders=MergedLoaders(loaders), n_epochs=1)
    return wrapped


def _run_unlearn_core(
    model: nn.Module, method: str, forget: TensorDataset, retain: TensorDataset
) -> nn.Module:
    data = {"ftr": {"retain": retain}, "ga": {"forget": forget}}.get(
        method, {"forget": forget, "retain": retain}
    )
    options = {"retain": 1.0} if "retain" in data else {}
    return unlearn(model, method, **data, options=options, lr=_LEARNING_RATES[method], epochs=1, bn="train")


def compare_epoch_with_peer(context: BenchmarkContext) -> BenchmarkResults:
    """A GPU takes all of CIFAR-10, and a CPU a sample. Both sides get the same `Dataset` and plain module."""
    device = select_device()
    rows, test = load_cifar10(
        context, *((3, 1) if is_small(context) else () if device.type == "cuda" else (160, 60))
    )
    classifier = build_classifier("resnet18")
    recipe = Recipe(
        epochs=2, optimizer="adam", schedule="one-cycle", batch_size=32 if len(rows) < 5000 else 256
    )
    train_model(classifier, rows, recipe, seed=0)
    model = to_plain_module(classifier)
    forget, retain, test_forget, test_retain = (
        _to_dataset(subset.select(mask))
        for subset in (rows, test)
        for mask in (subset.y == _FORGOTTEN_CLASS, subset.y != _FORGOTTEN_CLASS)
    )
    implementations = {
        "ours": _run_unlearn_core,
        **({"peer": _run_torchunlearn} if find_spec("torchunlearn") else {}),
    }
    warm_up_datasets = [
        _to_dataset(subset.select(slice(_BATCH_SIZE)))
        for subset in (rows.select(rows.y == _FORGOTTEN_CLASS), rows.select(rows.y == 0))
    ]
    for implementation in implementations.values():  # a warm-up: imports and kernel selection
        implementation(model, "salun", *warm_up_datasets)
    for method in _LEARNING_RATES:
        metrics = {"method": method, "precision": select_precision(device), "images": len(rows)}
        for name, implementation in implementations.items():
            torch.manual_seed(0)
            result, metrics[f"{name}_s"] = time_call(implementation, model, method, forget, retain)
            metrics[f"{name}_test_forget_acc"] = compute_accuracy(result, test_forget)
            metrics[f"{name}_test_retain_acc"] = compute_accuracy(result, test_retain)
        yield {
            **metrics,
            "ratio": metrics["peer_s"] / metrics["ours_s"] if "peer" in implementations else None,
        }
