"""Compares `forget --retain` and `forget --train` with running the user's own training script again.

    python -m benchmarks.forget_time CIFAR10_DIRECTORY WORK_DIRECTORY original
    python -m benchmarks.forget_time CIFAR10_DIRECTORY WORK_DIRECTORY script
    python -m benchmarks.forget_time CIFAR10_DIRECTORY WORK_DIRECTORY forget [OPTION ...]

`original` trains and imports the model, `script` retrains it without `bird`, and `forget` runs the command
with any further options, such as `--train benchmarks.user_script:train`. Each prints its seconds, and the
accuracy of its checkpoint in plain PyTorch.
"""

import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks import user_script

_FORGOTTEN_CLASS = "bird"


def open_images(directory: Path, with_forgotten_class: bool) -> Subset:
    images = ImageFolder(
        directory, transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    )
    is_kept = [with_forgotten_class or name != _FORGOTTEN_CLASS for name in images.classes]
    return Subset(images, [row for row, label in enumerate(images.targets) if is_kept[label]])


def get_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def run_command(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "orchestration", *map(str, arguments)], check=True)


@torch.no_grad()
def measure_accuracy(checkpoint: Path, directory: Path) -> float:
    model, rows = user_script.build_network().eval(), open_images(directory, with_forgotten_class=False)
    model.load_state_dict(torch.load(checkpoint, "cpu"))
    return sum(int((model(x).argmax(1) == y).sum()) for x, y in DataLoader(rows, 500)) / len(rows)


def main(data: Path, work_directory: Path, step: str, options: list[str]) -> None:
    start_time, start_cpu_seconds = time.perf_counter(), get_cpu_seconds()
    if step == "forget":
        shutil.rmtree(output_directory := work_directory / "v1", ignore_errors=True)
        request = (f"--data={data}", f"--retain={data}", f"--classes={_FORGOTTEN_CLASS}", *options)
        run_command("forget", work_directory / "v0", *request, f"--out={output_directory}")
        checkpoint = output_directory / "checkpoint.pt"
    else:
        torch.manual_seed(0)
        model = user_script.build_network().to("cuda" if torch.cuda.is_available() else "cpu")
        user_script.train(model, open_images(data / "train", step == "original"), seed=0)
        torch.save(model.state_dict(), checkpoint := work_directory / f"{step}.pt")
    seconds = f"{time.perf_counter() - start_time:.0f} s, {get_cpu_seconds() - start_cpu_seconds:.0f} CPU s"
    print(
        f"{step}: {seconds}, accuracy {measure_accuracy(checkpoint, data / 'test'):.2%} on the other classes"
    )
    if step == "original":
        run_command(
            "import",
            checkpoint,
            "--backbone=benchmarks.user_script:build_network",
            f"--classes={','.join(sorted(path.name for path in (data / 'train').iterdir()))}",
            *("--image-size=32", "--crop=1", "--mean=0.5,0.5,0.5", "--std=0.25,0.25,0.25"),
            f"--out={work_directory / 'v0'}",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3], sys.argv[4:])
