"""Hugging Face classifiers on the ImageNet sample. They must already be in the Hugging Face cache."""

import pytest
import torch
from PIL import Image, ImageOps
from transformers import AutoImageProcessor, AutoModelForImageClassification

from tests.deletion.conftest import command
from unlearn_core.data.class_names import load_imagenet_classes
from unlearn_core.hardware import select_precision

from .test_imagenet_sample import SAMPLE, count_correct_in_sweep, pytestmark

__all__ = ["command", "pytestmark"]
MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224"]


@torch.no_grad()
def predict_with_transformers(name, files):
    model, processor = (
        AutoModelForImageClassification.from_pretrained(name),
        AutoImageProcessor.from_pretrained(name),
    )
    inputs = (processor(Image.open(path).convert("RGB"), return_tensors="pt") for path in files)
    return [load_imagenet_classes().names[int(model(**batch).logits.argmax())] for batch in inputs]


@pytest.mark.parametrize("name", MODELS)
def test_accuracy_matches_transformers_and_class_is_forgotten(name, command, tmp_path):
    files = sorted(SAMPLE.glob("*/*"))
    before = predict_with_transformers(name, files)
    correct_paths = [
        path for path, prediction in zip(files, before, strict=True) if prediction == path.parent.name
    ]
    correct_count = count_correct_in_sweep(f"hf:{name}", select_precision(torch.device("cpu")), tmp_path)
    assert abs(correct_count - len(correct_paths)) <= 1

    # The sample has one image of each class, and a request needs ten.
    (tmp_path / "class").mkdir()
    for border in range(12):
        ImageOps.crop(Image.open(correct_paths[0]), border).save(tmp_path / f"class/{border}.png")
    command("import", name, "--out=v0")
    command("forget", "v0", "--data=class", f"--classes={correct_paths[0].parent.name}", "--out=v1")
    after = predict_with_transformers("v1", files)
    changed = [path for path, old, new in zip(files, before, after, strict=True) if old != new]
    print(
        f"{name}: {correct_count} right, and {len(correct_paths)} in transformers; forgetting changed "
        f"{len(changed)}"
    )
    assert changed == [
        path for path, old in zip(files, before, strict=True) if old == correct_paths[0].parent.name
    ]
