"""One setting of one method in plain float32 PyTorch.

Images come from a `DataLoader`. Features are indexed directly, and pass through the frozen neck only once.
"""

import copy
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from unlearn_core.data.images.preprocessing import ImagePreprocessing
from unlearn_core.models.backbones import build_network

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class ImageDataset(Dataset):
    """Decoded images in memory, served as torchvision's CIFAR10 serves them."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        from torchvision import transforms

        pixels = ImagePreprocessing(size=images.shape[1])
        self.images, self.labels = images.numpy(), labels.tolist()
        self.transform = transforms.Compose(
            [transforms.ToTensor(), transforms.Normalize(pixels.mean, pixels.std)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(np.asarray(self.images[index]))), self.labels[index]


def create_loader(data: tuple[Tensor, Tensor] | Dataset, batch_size: int, shuffle: bool = False) -> Iterable:
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size, shuffle)
    x, y = data
    if x.ndim == 4:
        return DataLoader(ImageDataset(x, y), batch_size, shuffle)
    if not shuffle:
        return [(x, y)]
    return ((x[indices], y[indices]) for indices in torch.randperm(len(y)).split(batch_size))


def build_model(weights: dict[str, Tensor]) -> nn.Sequential:
    """A projection and a head, which take the neck's outputs; or `small-cnn` and a head."""
    class_count, width = weights["head.weight"].shape
    model = nn.Sequential()
    if "projection" in weights:
        model.projection = nn.Linear(width, width, bias=False)
    else:
        model.backbone = build_network("small-cnn", 32)
    model.head = nn.Linear(width, class_count)
    renamed = {
        "projection.weight" if name == "projection" else name: tensor for name, tensor in weights.items()
    }
    model.load_state_dict({name: renamed[name] for name in model.state_dict()})
    return model.to(DEVICE)


def apply_neck(weights: dict[str, Tensor], x: Tensor) -> Tensor:
    return F.linear(x.float(), weights["neck.0.weight"], weights["neck.0.bias"]).relu()


def train_head_layers(weights: dict[str, Tensor], data: tuple[Tensor, Tensor], recipe: dict) -> None:
    """Does the work of training a neck, projection and head of these shapes."""
    width, features = weights["neck.0.weight"].shape
    model = nn.Sequential(nn.Linear(features, width), nn.ReLU(), build_model(weights)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), recipe["lr"])
    for _ in range(recipe["epochs"]):
        _train_epoch(model, optimizer, data, batch_size=recipe["batch_size"])


@torch.no_grad()
def compute_accuracy(model: nn.Module, data: tuple[Tensor, Tensor] | Dataset) -> float:
    model.eval()
    is_correct = [model(x.to(DEVICE)).argmax(1).cpu() == y for x, y in create_loader(data, 256)]
    return torch.cat(is_correct).double().mean().item()


def _train_epoch(model, optimizer, data, loss=F.cross_entropy, batch_size=128, masks=()) -> None:
    for x, y in create_loader(data, batch_size, shuffle=True):
        optimizer.zero_grad()
        loss(model(x.to(DEVICE)), y.to(DEVICE)).backward()
        for parameter, mask in masks:
            parameter.grad.mul_(mask)
        optimizer.step()


def _compute_entropy(scores: Tensor, _: Tensor) -> Tensor:
    return -(scores.softmax(1) * scores.log_softmax(1)).sum(1).mean()


def run_pulse(model: nn.Sequential, forget: tuple, retain: tuple, config: dict) -> None:
    forget_model = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam([forget_model.projection.weight.requires_grad_()], lr=config["lr"])
    for _ in range(config["epochs"]):
        _train_epoch(forget_model, optimizer, forget, _compute_entropy, batch_size=256)
    alpha = config["alpha"]
    model.projection.weight.data.mul_(alpha).sub_((1 - alpha) * forget_model.projection.weight.data)


def run_gradient_ascent(model: nn.Sequential, forget: tuple, retain: tuple, config: dict) -> None:
    optimizer = torch.optim.SGD(model.eval().parameters(), lr=config["lr"], momentum=0.9)
    for _ in range(config["epochs"]):
        _train_epoch(model, optimizer, forget, lambda scores, y: -F.cross_entropy(scores, y))


def run_fine_tuning(model: nn.Sequential, forget: tuple, retain: tuple, config: dict) -> None:
    decay = config.get("weight_decay", 0.0)
    optimizer = torch.optim.SGD(model.train().parameters(), config["lr"], momentum=0.9, weight_decay=decay)
    for _ in range(config["epochs"]):
        _train_epoch(model, optimizer, retain)


def run_salun(model: nn.Sequential, forget: tuple, retain: tuple, config: dict) -> None:
    for x, y in create_loader(forget, 256):
        F.cross_entropy(model.eval()(x.to(DEVICE)), y.to(DEVICE), reduction="sum").backward()
    median = torch.cat([parameter.grad.abs().flatten() for parameter in model.parameters()]).median()
    masks = [(parameter, parameter.grad.abs() > median) for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.train().parameters(), lr=config["lr"], momentum=0.9)
    retained_classes, images = retain[1].unique(), torch.cat([forget[0], retain[0]])
    for _ in range(config["epochs"]):
        wrong_labels = retained_classes[torch.randint(len(retained_classes), (len(forget[1]),))]
        _train_epoch(model, optimizer, (images, torch.cat([wrong_labels, retain[1]])), masks=masks)


METHODS = {"pulse": run_pulse, "ga": run_gradient_ascent, "ftr": run_fine_tuning, "salun": run_salun}
