"""The CIFAR-10 models that sweeps are timed on. Each is trained once, outside any timed section."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.subset import copy_subset
from benchmarks.timing import BenchmarkContext, run_sweep_command
from orchestration.config.loader import load_sweep
from orchestration.planning.plan import build_plan
from orchestration.planning.resources.machine import Machine
from orchestration.stages.workspace import Workspace
from orchestration.store.records import Store
from unlearn_core.data.splits import Split
from unlearn_core.models.classifier import Classifier

MODELS = {
    "black-box": {
        "backbone": "resnet18",
        "weights": "imagenet",
        "frozen": True,
        "image_size": 96,
        "neck": 256,
        "train": {"epochs": 10, "optimizer": "adam", "lr": 1e-3, "batch_size": 256},
    },
    "small-cnn": {"backbone": "small-cnn", "projection": "none", "train": {"epochs": 6}},
    "small-data": {"backbone": "small-cnn", "projection": "none", "image_size": 16, "train": {"epochs": 20}},
}
_SMALL_DATA_IMAGE_COUNTS = 1500, 500
"""The training and test images of `small-data`."""


def load_original(sweep: dict[str, Any], store_directory: Path) -> tuple[Classifier, Split, Split]:
    """Returns a sweep's stored original, with its training and validation data."""
    store = Store(store_directory)
    model_ref, _ = (
        build_plan(load_sweep(sweep), store, Machine.detect_local()).models[0].plan_original(0, False)
    )
    workspace = Workspace(store, torch.device("cpu"))
    return workspace.get_model(model_ref.architecture, model_ref.weights), *workspace.get_splits(
        model_ref.data
    )


@dataclass(frozen=True)
class BenchmarkModel:
    name: str
    bench: BenchmarkContext

    def build_sweep(self, **overrides: Any) -> dict[str, Any]:
        data = {"folder": str(self.bench.cifar10)} if self.bench.cifar10 else {"name": "cifar10"}
        if self.name == "small-data":
            data = {"folder": str(self._subset_directory)}
        model = MODELS[self.name]
        return {"name": self.name, "data": data, "model": model, "retrain": False, "audits": [], **overrides}

    def create_store(self, directory: Path) -> Path:
        """Creates a store in `directory` with the features and the original, but no trial or MLflow data."""
        ignored = shutil.ignore_patterns("mlflow", "sweeps", "baseline")
        shutil.copytree(self.trained_store, directory, ignore=ignored, copy_function=os.link)
        return directory

    def load_original(self) -> tuple[Classifier, Split, Split]:
        return load_original(self._training_sweep, self.trained_store)

    def write_features(self, path: Path) -> Path:
        """Writes the black box's cached features, with the validation rows as the test part."""
        _, *splits = self.load_original()
        arrays = {}
        for split_name, split in zip(("train", "test"), splits, strict=True):
            arrays[f"{split_name}_x"] = split.rows.source.index_select(0, split.rows.index).numpy()
            arrays[f"{split_name}_y"] = split.rows.y.numpy()
        np.savez(path, **arrays)
        return path

    @property
    def _subset_directory(self) -> Path:
        if self.bench.cifar10 is None:
            raise SystemExit("this benchmark needs --cifar10")
        if not (directory := self.bench.kept / "small-data").exists():
            copy_subset(self.bench.cifar10, directory, *_SMALL_DATA_IMAGE_COUNTS)
        return directory

    @property
    def _training_sweep(self) -> dict[str, Any]:
        """Its one method does not serve its request, so it only trains the original."""
        return self.build_sweep(forget=[{"random": 10}], methods=["mask-logits"])

    @cached_property
    def trained_store(self) -> Path:
        """The store that holds the original."""
        (store := self.bench.kept / "trained" / self.name).parent.mkdir(exist_ok=True)
        assert run_sweep_command("run", self._training_sweep, store).json["complete"]
        return store
