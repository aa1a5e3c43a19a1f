"""`unlearn forget --retain` on a user's own checkpoint, timed and attacked with no code of the product.

    python -m benchmarks.removal IMAGE_FOLDER WORK_FOLDER [--forget truck] [--epochs 42]

The original and a retrained model get an ordinary recipe: SGD, one cycle, flips and crops, in bfloat16 as
the product trains. Both are kept in WORK_FOLDER, so a second run only forgets and attacks.
"""

import argparse
import copy
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

LabelledImages = tuple[Tensor, Tensor]


def build_network() -> nn.Module:
    layers: list[nn.Module] = []
    for input_channels, output_channels in ((3, 16), (16, 48), (48, 96), (96, 128)):
        pool = nn.MaxPool2d(2) if output_channels < 128 else nn.Identity()
        layers += [
            nn.Conv2d(input_channels, output_channels, 3, padding=1, bias=False),
            pool,
            nn.BatchNorm2d(output_channels),
            nn.ReLU(),
        ]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))
    return model.to(memory_format=torch.channels_last)


def read_images(directory: Path) -> LabelledImages:
    images = ImageFolder(directory)
    x = torch.from_numpy(np.stack([np.asarray(image) for image, _ in images]))
    return (x.permute(0, 3, 1, 2) / 255 - 0.5) / 0.25, torch.tensor(images.targets)


def train_model(x: Tensor, y: Tensor, epochs: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    model, padded = build_network(), F.pad(x, (4, 4, 4, 4), mode="reflect")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4, nesterov=True, fused=True)
    steps = epochs * len(torch.arange(len(y)).split(128))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
    for _ in range(epochs):
        for batch in torch.randperm(len(y)).split(128):
            top, left = torch.randint(9, (2,)).tolist()
            images = padded[batch, :, top : top + 32, left : left + 32]
            images = torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, images.flip(3), images)
            with torch.autocast("cpu", torch.bfloat16):
                loss = F.cross_entropy(model(images), y[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
    return model


@torch.no_grad()
def run_inference(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model.eval()(batch) for batch in x.split(250)])


def compute_recall(scores: np.ndarray, is_class: np.ndarray) -> float:
    return float((scores[is_class] > np.quantile(scores[~is_class], 0.95)).mean())


def run_attacks(
    model: nn.Sequential, label: int, attacker_data: LabelledImages, test: LabelledImages
) -> dict[str, float]:
    """Returns the other classes' accuracy, and two attacks' recall of the class at 5% false positives."""
    (x, y), is_class = attacker_data, (test[1] == label).numpy()
    features = model[:-1]
    accuracy = float((run_inference(model, test[0]).argmax(1) == test[1])[~is_class].double().mean())

    hidden, unseen = run_inference(features, x), run_inference(features, test[0])
    probe_indices = torch.cat([(y == label).nonzero()[:20, 0], (y != label).nonzero()[:, 0]])
    centre, scale = hidden.mean(0), hidden.std(0) + 1e-6
    probe = LogisticRegression(class_weight="balanced", max_iter=1000)
    probe.fit(((hidden - centre) / scale)[probe_indices], y[probe_indices] == label)

    torch.manual_seed(0)
    fine_tuned_model = nn.Sequential(*copy.deepcopy(features), nn.Linear(128, 10)).train()
    optimizer = torch.optim.Adam(
        [
            {"params": fine_tuned_model[:-1].parameters()},
            {"params": fine_tuned_model[-1].parameters(), "lr": 0.02},
        ],
        3e-4,
    )
    for batch in torch.randint(len(y), (100, 64)):
        optimizer.zero_grad()
        F.cross_entropy(fine_tuned_model(x[batch]), y[batch]).backward()
        optimizer.step()
    return {
        "accuracy": accuracy,
        "probe on 20 images": compute_recall(probe.decision_function((unseen - centre) / scale), is_class),
        "relearning": compute_recall(
            run_inference(fine_tuned_model, test[0]).log_softmax(1)[:, label].numpy(), is_class
        ),
    }


def time_command(*arguments: object) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "orchestration", *map(str, arguments)], check=True)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--forget", default="truck")
    parser.add_argument("--epochs", type=int, default=42)
    parser.add_argument("--only", choices=["original", "retrained"], help="Train this model, and stop.")
    arguments = parser.parse_args()
    image_directory, work_directory = arguments.images, arguments.work
    names = sorted(class_directory.name for class_directory in (image_directory / "train").iterdir())
    (x, y), label = read_images(image_directory / "train"), names.index(arguments.forget)

    work_directory.mkdir(exist_ok=True)
    for seed, (name, mask) in enumerate({"original": y >= 0, "retrained": y != label}.items()):
        if arguments.only in (None, name) and not (work_directory / f"{name}.pt").exists():
            start_time = time.perf_counter()
            torch.save(
                train_model(x[mask], y[mask], arguments.epochs, seed).state_dict(),
                work_directory / f"{name}.pt",
            )
            (work_directory / f"{name}.json").write_text(json.dumps(time.perf_counter() - start_time))
    if arguments.only:
        return

    for directory_name in ("v0", "hidden", "removed"):
        shutil.rmtree(work_directory / directory_name, ignore_errors=True)
    import_options = (
        "--backbone=benchmarks.removal:build_network",
        "--image-size=32",
        "--crop=1",
        f"--classes={','.join(names)}",
    )
    time_command(
        "import",
        work_directory / "original.pt",
        *import_options,
        "--mean=0.5,0.5,0.5",
        "--std=0.25,0.25,0.25",
        "--out",
        work_directory / "v0",
    )
    request = ("forget", work_directory / "v0", "--data", image_directory, "--classes", arguments.forget)
    time_command(*request, "--out", work_directory / "hidden")
    seconds = time_command(*request, "--retain", image_directory, "--out", work_directory / "removed")
    retraining_seconds = json.loads((work_directory / "retrained.json").read_text())
    print(
        f"forget --retain took {seconds:.0f} s, and retraining {retraining_seconds:.0f} s: "
        f"{seconds / retraining_seconds:.0%}"
    )

    attacker_indices = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[:5000]
    test = read_images(image_directory / "test")
    for file in ("original.pt", "hidden/checkpoint.pt", "removed/checkpoint.pt", "retrained.pt"):
        model = build_network()
        model.load_state_dict(torch.load(work_directory / file))
        results = run_attacks(model, label, (x[attacker_indices], y[attacker_indices]), test)
        print(f"{file:22}", ", ".join(f"{name} {value:.1%}" for name, value in results.items()))


if __name__ == "__main__":
    main()
