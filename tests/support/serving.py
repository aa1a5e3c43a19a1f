"""Tinted 4:3 digits, and networks that are trained and served on them with plain Pillow and torch."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps
from sklearn.datasets import load_digits
from torch import nn

SIDE, TRAIN_ROWS, TOTAL_ROWS = 12, 400, 640
IMPORT_OPTIONS = (f"--backbone={__name__}:build_network", f"--image-size={SIDE}", "--mean=0.5", "--std=0.5")


def build_network():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, 2, 1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * (SIDE // 2) ** 2, 48),
        nn.ReLU(),
        nn.Linear(48, 10),
    )


def write_photos(root):
    """Every second file has an orientation tag, although its stored pixels are upright."""
    digits, generator = load_digits(), np.random.default_rng(0)
    hues = generator.uniform(0.3, 1, (10, 3))
    for row, index in enumerate(generator.permutation(len(digits.target))[:TOTAL_ROWS]):
        label, tags = digits.target[index], Image.Exif()
        tint = (hues[label] + generator.normal(0, 0.1, 3)).clip(0.1, 1)
        image = Image.fromarray((digits.images[index][..., None] * tint * 255 / 16).astype(np.uint8))
        tags[ExifTags.Base.Orientation] = 6 if row % 2 else 1
        directory = root / ("train" if row < TRAIN_ROWS else "test") / str(label)
        directory.mkdir(parents=True, exist_ok=True)
        image.resize((24, 18), Image.Resampling.BILINEAR).save(directory / f"{row}.png", exif=tags)
    return root


@dataclass(frozen=True)
class ServingPipeline:
    """A user's own loader. The defaults match `IMPORT_OPTIONS` with `--crop=1`."""

    squash: bool = False
    bgr: bool = False
    ignore_exif: bool = False
    normalise: bool = True
    invert: bool = False
    mirror: bool = False

    def load_image(self, path):
        with Image.open(path) as file:
            image = file.copy() if self.ignore_exif else ImageOps.exif_transpose(file)
        resize = Image.Image.resize if self.squash else ImageOps.fit
        x = torch.tensor(np.asarray(resize(image, (SIDE, SIDE), Image.Resampling.BILINEAR))) / 255
        x = x.flip(2) if self.bgr else x
        x = 1 - x if self.invert else x
        x = x.flip(1) if self.mirror else x
        return (2 * x - 1 if self.normalise else 255 * x).permute(2, 0, 1)

    def load_split(self, directory):
        paths = sorted(directory.glob("*/*.png"))
        labels = torch.tensor([int(path.parent.name) for path in paths])
        return torch.stack([self.load_image(path) for path in paths]), labels

    def train_checkpoint(self, photos, path, step_count=150, seed=0):
        x, y = self.load_split(photos / "train")
        torch.manual_seed(seed)
        network = build_network()
        optimizer = torch.optim.Adam(network.parameters(), 3e-3)
        for batch in torch.randint(len(y), (step_count, 32)):
            optimizer.zero_grad()
            F.cross_entropy(network(x[batch]), y[batch]).backward()
            optimizer.step()
        torch.save(network.state_dict(), path)

    @torch.no_grad()
    def measure_accuracy(self, photos, checkpoint, deleted_class):
        x, y = self.load_split(photos / "test")
        network = build_network().eval()
        network.load_state_dict(torch.load(checkpoint))
        return float((network(x).argmax(1) == y)[y != deleted_class].float().mean())
