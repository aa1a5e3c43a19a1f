"""Plans every shipped sweep file in full, with only its data replaced by a small synthetic data set."""

import io
import re
import shlex
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo

import orchestration
from orchestration.config.loader import load_sweep
from tests.support.image_tables import ImageRecord, encode_array, write_parquet_parts, write_tar_shards
from unlearn_core.data.sources.named import CIFAR_SUPER20

SWEEPS = Path(__file__).parents[1] / "sweeps"
FILES = sorted(path.relative_to(SWEEPS).as_posix() for path in SWEEPS.rglob("*.yaml"))
CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
CIFAR100 = [name for members in CIFAR_SUPER20.values() for name in members]

Cells = list[dict[str, Any]]
Planner = Callable[..., Cells]


def _write_image_directory(root: Path, classes: Sequence[str], train: int, held_out: str = "test") -> Path:
    image = io.BytesIO()
    Image.new("RGB", (32, 32)).save(image, "PNG")
    for split, count in (("train", train), (held_out, 3)):
        for name in classes:
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                (root / split / name / f"{index}.png").write_bytes(image.getvalue())
    return root


@pytest.fixture(scope="module")
def cells_of(tmp_path_factory: pytest.TempPathFactory) -> Planner:
    root = tmp_path_factory.mktemp("stand-ins")
    # CIFAR-10 holds enough rows for 1,200 swapped labels, and ImageNet for a request of 500 random samples.
    cifar10 = _write_image_directory(root / "cifar10", CIFAR10, 670)
    cifar100 = _write_image_directory(root / "cifar100", CIFAR100, 3)
    imagenet = _write_image_directory(root / "imagenet", ["n01440764", "n01443537", "n01484850"], 170, "val")
    x, y = np.eye(60, dtype=np.float32), np.arange(60) % 3
    np.savez(root / "features.npz", train_x=x, train_y=y, test_x=x, test_y=y)
    named_overrides = {
        "digits": [],
        "cifar10": [f"data.folder={cifar10}"],
        "cifar100": [f"data.folder={cifar100}"],
        "cifar-super20": [f"data.folder={cifar100}", "data.superclasses=cifar-super20"],
    }

    def get_data_overrides(data: dict[str, Any]) -> list[str]:
        if "name" in data:
            return named_overrides[data["name"]]
        if "features" in data:
            return [f"data.features={root / 'features.npz'}"]
        return [f"data.folder={imagenet if 'imagenet' in data['folder'] else cifar10}"]

    @cache
    def plan_cells(file: str, *overrides: str) -> Cells:
        data = get_data_overrides(load_sweep(SWEEPS / file).root.to_plain()["data"])
        return orchestration.plan(SWEEPS / file, [*data, *overrides], store=root / "store")["cells"]

    return plan_cells


def _find_cell(cells: Cells, head: str, method: str, budget: str) -> dict[str, Any]:
    (match,) = (
        cell
        for cell in cells
        if (cell["axes"]["model.head"], cell["method"], cell["budget"]) == (head, method, budget)
    )
    return match


@pytest.mark.parametrize("file", FILES)
def test_every_method_has_pending_cells(cells_of: Planner, file: str) -> None:
    runnable: dict[str, bool] = {}
    for cell in cells_of(file):
        runnable[cell["method"]] = runnable.get(cell["method"], False) or cell["status"] == "pending"
    assert all(runnable.values()), runnable


@pytest.mark.parametrize("key", ["webdataset", "table"])
@pytest.mark.parametrize("file", [file for file in FILES if "imagenet" in file])
def test_imagenet_sweep_accepts_shards_and_fits_node_disk(file: str, key: str, tmp_path: Path) -> None:
    photograph = encode_array(np.zeros((30, 40, 3), np.uint8))
    splits = ["train"] * 600 + ["validation"] * 60
    rows = [ImageRecord(str(index), photograph, index % 3, split) for index, split in enumerate(splits)]
    if key == "table":  # with names as Hugging Face's copy has them, and not WordNet ids
        write_parquet_parts(tmp_path / "data", rows, 300, ImageNetInfo().label_descriptions(), 300)
    else:
        write_tar_shards(tmp_path / "data", rows, 300)
    plan = orchestration.plan(SWEEPS / file, [f"data.{key}={tmp_path / 'data'}"], store=tmp_path / "store")
    assert {cell["status"] for cell in plan["cells"]} == {"pending"}

    required_gb = plan["disk_bytes"] / len(rows) * (1_281_167 + 50_000) / 1e9
    assert 200 < required_gb < 210  # one decoded copy, and each backbone's features
    for name in ("aws/cluster.yaml", "kubernetes/raycluster.yaml", "kubernetes/rayjob.yaml"):
        text = (SWEEPS.parent / "clusters" / name).read_text()
        worker_cache_gb = int(re.findall(r"UNLEARN_CACHE_GB\D+(\d+)", text)[-1])
        disk_gb = int(re.findall(r"(?:VolumeSize|ephemeral-storage): (\d+)", text)[-1])
        assert required_gb < worker_cache_gb < disk_gb


def test_sweep_names_are_unique() -> None:
    names = [load_sweep(SWEEPS / file).root.to_plain()["name"] for file in FILES]
    assert len(set(names)) == len(names) > 0


@pytest.mark.parametrize("file", ["papers/art-published.yaml", "papers/art-tuned.yaml"])
def test_art_sweep_has_100_runs_per_cell(cells_of: Planner, file: str) -> None:
    cells = [cell for cell in cells_of(file) if cell["budget"]]
    assert len(cells) == 7 * 8 * 2
    assert {(cell["status"], cell["runs"]) for cell in cells} == {("pending", 100)}
    assert {cell["fixed"]["bn"] for cell in cells if cell["method"] != "iu"} == {"train"}


@pytest.mark.parametrize(
    ("head", "method", "budget", "published"),
    [
        # Table 3 of The Art of Forgetting
        ("cos-mse", "ga", "quick", {"epochs": 1, "lr": 5e-4}),
        ("orc-ce", "ga", "quick", {"epochs": 3, "lr": 1e-4}),
        ("sfx-ce", "lspr", "quick", {"epochs": 3, "lr": 0.001, "gamma": 0.01}),
        ("cos-ce", "lspn", "quick", {"epochs": 1, "lr": 1e-5, "gamma": 5e-6}),
        ("orc-mse", "salun-zg", "quick", {"epochs": 3, "lr": 0.1, "sparsity": 0.9}),
        ("sfx-ce", "iu", "quick", {"alpha": 0.2}),
        # Table 4
        ("msl-mse", "ga", "optimum", {"epochs": 18, "lr": 5e-5}),
        ("sfx-mse", "ftr", "optimum", {"epochs": 12, "lr": 0.05}),
        ("cos-mse", "ftn", "optimum", {"epochs": 4, "lr": 1e-5}),
        ("cos-ce", "salun-zg", "optimum", {"epochs": 20, "lr": 0.01, "sparsity": 0.4}),
        ("orc-mse", "unsir", "optimum", {"impair_epochs": 3, "epochs": 13, "impair_lr": 5e-4, "lr": 0.01}),
    ],
)
def test_published_settings_are_fixed_in_cells(
    cells_of: Planner, head: str, method: str, budget: str, published: dict[str, float]
) -> None:
    fixed = _find_cell(cells_of("papers/art-published.yaml"), head, method, budget)["fixed"]
    assert {name: value for name, value in fixed.items() if name != "bn"} == published


def test_published_cells_have_no_trials_or_defaults(cells_of: Planner) -> None:
    for cell in cells_of("papers/art-published.yaml"):
        if cell["budget"]:
            assert cell["trials"] == 0
            assert ("alpha" if cell["method"] == "iu" else "lr") in cell["fixed"], cell


@pytest.mark.parametrize("file", [file for file in FILES if file.startswith("papers/")])
def test_documented_overrides_shrink_paper_sweeps(cells_of: Planner, file: str) -> None:
    page = (SWEEPS.parent / "docs" / "papers.md").read_text(encoding="utf-8").replace("\\\n", " ")
    family = "art" if file.startswith("papers/art-") else "pulse"
    (command,) = re.findall(rf"^unlearn run sweeps/papers/{family}-\S+ (.*seeds=0.*)$", page, re.MULTILINE)
    cells = cells_of(file, *shlex.split(command))
    assert {(cell["status"], cell["runs"]) for cell in cells} == {("pending", 1)}
    assert {cell["model"].split("/")[0] for cell in cells} == {"small-cnn" if family == "art" else "resnet18"}
