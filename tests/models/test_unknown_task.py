"""A model with an unspecified task is not damaged, and a deleted label is never predicted."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.deletion.folders import publish_sweep
from tests.models.test_networks import X, Y, train_and_save
from unlearn_core.models.outputs import find_multi_label_evidence

IMPORT = ("import", "own.pt", "--backbone=linear")


def save_multi_label_model(bias):
    """Saves a layer with four independent labels, and rows that each have one of their positive labels."""
    torch.manual_seed(0)
    x = torch.randn(1500, 12)
    tags = (x @ (torch.randn(12, 4) + 0.5) > 0).float()
    x, tags = x[tags.any(1)], tags[tags.any(1)]
    train_and_save(nn.Linear(12, 4, bias), x, tags, F.binary_cross_entropy_with_logits)
    y = torch.multinomial(tags, 1)[:, 0]
    np.savez("all.npz", train_x=x[:900], train_y=y[:900], test_x=x[900:], test_y=y[900:])


@pytest.mark.parametrize("flag", ["--retain=all.npz", "--method=pulse"])
def test_multi_label_evidence_blocks_damaging_methods(command, flag):
    save_multi_label_model(bias=True)
    command(*IMPORT, "--out=model")
    request = ("forget", "model", "--data=all.npz", "--classes=1", "--min-recognised=0.1", "--out=new")
    assert "--task multi-label" in command(*request, flag, code=2).err
    command(*request)


@pytest.mark.parametrize("classes", [3, 10])
def test_adam_trained_softmax_is_not_multi_label(command, classes):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, classes))
    scores = train_and_save(network, X[:300], Y[:300] % classes)(X).detach()
    assert find_multi_label_evidence(scores, Y % classes) is None


def test_deleted_label_without_bias_is_not_exported(command, tmp_path):
    save_multi_label_model(bias=False)
    request = ("--data=all.npz", "--classes=1", "--min-recognised=0.1", "--out=new")
    command(*IMPORT, "--out=unsaid")
    assert "would still say yes" in command("forget", "unsaid", *request, code=2).err
    sweep = {"name": "tags", "data": {"features": str(tmp_path / "all.npz")}, "forget": [{"classes": [1]}]}
    publish_sweep({**sweep, "model": {"from": str(tmp_path / "unsaid")}, "methods": ["drop-output"]}, "store")
    export = ("export", "tags", "--method=drop-output", "--store=store", "--out=exported")
    assert "would still say yes" in command(*export, code=2).err
    command(*IMPORT, "--task=multi-label", "--out=said")
    assert "there is no checkpoint.pt" in command("forget", "said", *request).out
    assert not Path("new/checkpoint.pt").exists()


def test_softmax_without_bias_needs_no_task_option(command):
    torch.manual_seed(0)
    train_and_save(nn.Linear(64, 10, bias=False), X, Y)
    np.savez("all.npz", x=X, y=Y)
    command(*IMPORT, "--out=model")
    for label in (0, 3, 8):
        command("forget", "model", "--data=all.npz", f"--classes={label}", f"--out=new{label}")
        assert ((X @ torch.load(f"new{label}/checkpoint.pt")["weight"].T).argmax(1) != label).all()
