import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from orchestration.cli import main
from tests.support.vectors import generate_six_clusters
from unlearn_core.methods.common import fast_training

from .deleted_content import (
    CLASSES,
    NETWORKS,
    SIDE,
    TEST_COUNT,
    TRAIN_COUNT,
    draw_photo,
    fit,
)
from .tables import write_list


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `unlearn` in this process, in `tmp_path`. An uncaught exception fails the test."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["unlearn", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        result = CommandResult(exit_info.value.code, *capsys.readouterr())
        assert result.code == code, result.out + result.err
        return result

    return run


@pytest.fixture(scope="session")
def clusters():
    """Each of 150 users owns twelve training rows."""
    arrays = generate_six_clusters(seed=1, width=24, spread=0.7, train_per_class=300, test_per_class=200)
    return {**arrays, "train_groups": np.array([f"user-{row // 12}" for row in range(1800)])}


@pytest.fixture(scope="session")
def layer(clusters):
    torch.manual_seed(0)
    linear, x, y = nn.Linear(24, 6), *(torch.from_numpy(clusters[name]) for name in ("train_x", "train_y"))
    optimizer = torch.optim.Adam(linear.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(linear(x), y).backward()
        optimizer.step()
    return linear


@pytest.fixture
def imported(command, clusters, layer, tmp_path):
    """The model directory `model`, with `all.npz` and a file of each class's training rows."""
    torch.save(layer.state_dict(prefix="fc."), "layer.pt")
    np.savez("all.npz", **clusters)
    for label, name in enumerate(clusters["classes"]):
        np.savez(f"{name}.npz", x=clusters["train_x"][clusters["train_y"] == label])
    command("import", "layer.pt", "--backbone=linear", "--classes=ant,bee,cat,dog,eel,fox", "--out=model")
    return tmp_path / "model"


@pytest.fixture
def trained_rows(monkeypatch):
    """The stored bytes of each row that reaches the trainer."""
    rows_seen, train = set(), fast_training.train_with_fast_recipe

    def record_rows(model, rows, *arguments):
        rows_seen.update(row.numpy().tobytes() for row in rows.source.index_select(0, rows.index))
        train(model, rows, *arguments)

    monkeypatch.setattr(fast_training, "train_with_fast_recipe", record_rows)
    return rows_seen


@pytest.fixture
def photos(command):
    """The directory `images` and the model `v0` that was trained on it. Returns the listed ids."""
    random, inputs = np.random.default_rng(0), []
    for part, count in (("train", TRAIN_COUNT), ("test", TEST_COUNT)):
        for label, name in enumerate(CLASSES):
            Path("images", part, name).mkdir(parents=True)
            for index in range(count):
                Image.fromarray(photo := draw_photo(random, label)).save(f"images/{part}/{name}/{index}.png")
                inputs += [photo] if part == "train" else []
    Path("photo_networks.py").write_text(NETWORKS)
    exec(NETWORKS, namespace := {})
    torch.manual_seed(0)
    x = torch.tensor(np.array(inputs)).permute(0, 3, 1, 2) / 127.5 - 1
    network = fit(namespace["build_for_images"](), x, torch.arange(3).repeat_interleave(TRAIN_COUNT))
    torch.save(network.state_dict(), "model.pt")
    command(
        *(
            "import",
            "model.pt",
            "--backbone=photo_networks:build_for_images",
            f"--classes={','.join(CLASSES)}",
        ),
        *(f"--image-size={SIDE}", "--crop=1", "--mean=0.5", "--std=0.5", "--task=single-label", "--out=v0"),
    )
    ids = [f"red/{index}.png" for index in range(4)]
    write_list("ids.csv", "id", *ids)
    return ids
