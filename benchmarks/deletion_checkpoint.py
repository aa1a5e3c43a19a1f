"""From a ResNet-50 checkpoint and 200 images to a checkpoint without their class, with the real commands.

    python benchmarks/deletion_checkpoint.py IMAGE_FOLDER [--forget truck]

The checkpoint is timm's `resnet50.a1_in1k` at 96 pixels, with a last layer trained on 150 images a class.
The result is measured on 50 test images of each class, by torchvision's own ResNet-50 and preprocessing.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import timm
import torch
from torch import Tensor, nn
from torchvision import datasets, models, transforms

IMAGE_SIZE = 96


def load_images(directory: Path, images_per_class: int) -> tuple[Tensor, Tensor]:
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    dataset = datasets.ImageFolder(
        directory, transforms.Compose([transforms.Resize(IMAGE_SIZE), transforms.ToTensor(), normalise])
    )
    y = torch.tensor(dataset.targets)
    indices = torch.cat([(y == label).nonzero()[:images_per_class, 0] for label in y.unique()])
    return torch.stack([dataset[index][0] for index in indices.tolist()]), y[indices]


@torch.no_grad()
def run_inference(network: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([network.eval()(batch) for batch in x.split(25)])


def train_last_layer(directory: Path, class_count: int) -> nn.Module:
    network, (x, y) = (
        timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0),
        load_images(directory, 150),
    )
    features, layer = run_inference(network, x), nn.Linear(2048, class_count)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(layer(features), y).backward()
        optimizer.step()
    network.fc = layer
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--forget", default="truck")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    train_directory, name = arguments.folder / "train", arguments.forget
    names = sorted(entry.name for entry in train_directory.iterdir())
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        torch.save(
            {"state_dict": train_last_layer(train_directory, len(names)).state_dict()}, root / "resnet50.pt"
        )
        (root / "images").mkdir()
        for file in sorted((train_directory / name).iterdir())[:200]:
            shutil.copy(file, root / "images")
        import_options = [
            "--backbone",
            "torchvision:resnet50",
            "--image-size",
            str(IMAGE_SIZE),
            "--classes",
            ",".join(names),
        ]
        for command in (
            ["import", "resnet50.pt", *import_options, "--out", "before"],
            [
                "forget",
                "before",
                "--data",
                "images",
                "--classes",
                name,
                "--method",
                "pulse",
                "--out",
                "after",
            ],
        ):
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-m", "orchestration", *command], cwd=root, check=True)
            print(f"\n{command[0]} took {time.perf_counter() - start_time:.1f} s\n", flush=True)
        x, y = load_images(arguments.folder / "test", 50)
        for directory in ("before", "after"):
            model = models.resnet50(num_classes=len(names))
            model.load_state_dict(torch.load(root / directory / "checkpoint.pt"), strict=True)
            is_correct, is_forgotten = (
                (run_inference(model, x).argmax(1) == y).double(),
                y == names.index(name),
            )
            print(
                f"{directory}: {name} {is_correct[is_forgotten].mean():.1%}, the others "
                f"{is_correct[~is_forgotten].mean():.1%}"
            )


if __name__ == "__main__":
    main()
