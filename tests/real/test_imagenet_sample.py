"""Published classifiers on 100 real ImageNet images, one for each of 100 classes.

IMAGENET_SAMPLE names a folder of WNID/IMAGE, and timm's weights must already be in the Hugging Face cache.
"""

import os
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image

from tests.support.sweeps import get_metric_mean, run_sweep_in_process
from unlearn_core.data.class_names import load_imagenet_classes
from unlearn_core.hardware import select_precision
from unlearn_core.models.sources.timm_models import SHORT_NAMES

SAMPLE = Path(os.environ.get("IMAGENET_SAMPLE", "."))
pytestmark = pytest.mark.skipif("IMAGENET_SAMPLE" not in os.environ, reason="IMAGENET_SAMPLE is not set")


def count_correct_in_sweep(backbone, precision, directory):
    for split in ("train", "val"):
        (directory / split).symlink_to(SAMPLE.absolute())
    sweep = {
        "name": "sample",
        "data": {"folder": str(directory)},
        "model": {"backbone": backbone, "weights": "imagenet", "train": "none"},
        "forget": [{"classes": [min(path.name for path in SAMPLE.iterdir())]}],
        "methods": ["mask-logits"],
        "budgets": {"quick": 1},
        "audits": [],
        "precision": precision,
    }
    original = run_sweep_in_process(sweep, directory / "store").row("original")
    return round(get_metric_mean(original, "forget_acc") + 99 * get_metric_mean(original, "retain_acc"))


@torch.no_grad()
def count_correct_in_timm(name):
    model = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    classes = load_imagenet_classes()
    return sum(
        int(model(transform(Image.open(path).convert("RGB"))[None]).argmax())
        == classes.find_index(path.parent.name)
        for path in SAMPLE.glob("*/*")
    )


@pytest.mark.parametrize("backbone", SHORT_NAMES)
def test_default_preprocessing_accuracy_matches_timm(backbone, tmp_path):
    actual, expected = (
        count_correct_in_sweep(backbone, select_precision(torch.device("cpu")), tmp_path),
        count_correct_in_timm(SHORT_NAMES[backbone]),
    )
    print(f"{backbone}: {actual} right, and {expected} in timm")
    assert abs(actual - expected) <= 1
    assert backbone != "resnet18" or abs(actual - 81) <= 1
