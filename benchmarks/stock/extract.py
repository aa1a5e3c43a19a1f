"""ResNet-18 features of an image folder's `train` and `test`, with timm's transform and a `DataLoader`."""

import os
import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder


@torch.no_grad()
def main(image_directory: Path, output_path: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval().to(device)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    features = {}
    for split in ("train", "test"):
        loader = DataLoader(
            ImageFolder(image_directory / split, transform), batch_size=64, num_workers=os.cpu_count()
        )
        features[split] = torch.cat([model(x.to(device)).cpu() for x, _ in loader])
    save_file(features, output_path)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
