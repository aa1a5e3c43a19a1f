"""Stands in for your own project: a network, its training images and its checkpoint, in plain PyTorch.

Running it writes `images/`, `names.txt` and `model.pt` into the working directory. It downloads nothing.
"""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
TRAINING_IMAGES = 1200


def network() -> nn.Module:
    """Returns the untrained network. `unlearn import` calls this to build it."""
    layers: list[nn.Module] = []
    for before, after, stride in ((3, 16, 1), (16, 32, 2), (32, 32, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, len(NAMES)))


def main() -> None:
    from PIL import Image
    from sklearn.datasets import load_digits

    torch.manual_seed(0)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    pixels, labels = (
        (torch.tensor(digits.images) * 255 / 16).byte()[order],
        torch.tensor(digits.target)[order],
    )
    for number, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        folder = Path("images", "train" if number < TRAINING_IMAGES else "test", NAMES[label])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.numpy()).save(folder / f"{number:04}.png")
    Path("names.txt").write_text("".join(f"{name}\n" for name in NAMES))

    inputs = (pixels[:, None].expand(-1, 3, -1, -1) / 255 - 0.5) / 0.5
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for batch in torch.randint(TRAINING_IMAGES, (300, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()
