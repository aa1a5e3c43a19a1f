"""`unlearn features` on ImageNet JPEGs, beside the stock loop."""

import math

import timm
import torch
from safetensors.torch import load_file

from benchmarks.timing import BenchmarkContext, BenchmarkResults, run_python, run_sweep_command
from orchestration.store.records import Store
from unlearn_core.data.class_names import load_imagenet_classes

_IMAGE_COUNTS = {"train": 2500, "test": 500}


def compare_feature_extraction(context: BenchmarkContext) -> BenchmarkResults:
    if context.imagenet is None:
        yield {"skipped": "it needs --imagenet"}
        return
    files, image_directory, labels = sorted(context.imagenet.glob("*/*.JPEG")), context.scratch / "images", []
    classes = load_imagenet_classes()
    for split, count in _IMAGE_COUNTS.items():
        for index in range(count):
            file = files[math.floor(index * len(files) / count)]
            (copy_path := image_directory / split / file.parent.name / f"{index:05}.JPEG").parent.mkdir(
                parents=True, exist_ok=True
            )
            # Bytes after a JPEG's end change no pixel, and keep the store from seeing that it is a copy.
            copy_path.write_bytes(file.read_bytes() + f"{split}{index}".encode())
            labels.append(classes.find_index(file.parent.name))
    head = timm.create_model("resnet18.tv_in1k", pretrained=True).fc  # downloads before either timed run
    sweep = {
        "name": "extraction",
        "data": {"folder": str(image_directory)},
        "model": {"backbone": "resnet18", "weights": "imagenet", "train": "none"},
        "forget": [{"classes": [files[0].parent.name]}],
        "methods": ["pulse"],
    }
    product_run = run_sweep_command("features", sweep, location := context.scratch / "store")
    stock_run = run_python(
        "-m",
        "benchmarks.stock.extract",
        image_directory,
        output_path := context.scratch / "stock.safetensors",
    )
    store = Store(location)
    shards = [
        key
        for cache in product_run.json["caches"]
        for key in store.require(f"split/{cache['digest']}")["shards"]
    ]
    features = {
        "ours": torch.cat([store.load_tensors(key)["x"] for key in shards]).float(),
        "stock": torch.cat([load_file(output_path)[split] for split in _IMAGE_COUNTS]),
    }
    yield {
        "images": len(labels),
        "stock_s": stock_run.seconds,
        "ours_s": product_run.seconds,
        "ratio": stock_run.seconds / product_run.seconds,
        **{
            f"{implementation}_acc": float((head(x).argmax(1) == torch.tensor(labels)).float().mean())
            for implementation, x in features.items()
        },
    }
