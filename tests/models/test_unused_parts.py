"""Submodules that do not affect the output retain no deleted data."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import models

from unlearn_core.model_directory import passthrough
from unlearn_core.model_directory.directory import ModelDirectory
from unlearn_core.models.unused_tensors import find_unused_tensors
from unlearn_core.models.wrapping import FeatureExtractor


class WithLeftovers(nn.Module):
    def __init__(self):
        super().__init__()
        self.side = nn.Linear(24, 5)
        self.model = nn.Sequential(nn.BatchNorm1d(24), nn.Linear(24, 6))
        self.ema = copy.deepcopy(self.model)
        self.register_buffer("queue", torch.zeros(64, 24))
        self.register_buffer("scale", torch.ones(24))
        self.register_buffer("steps", torch.tensor(7))

    def forward(self, x):
        side = self.side(x)
        scores = self.model(x * torch.tensor(self.scale.tolist()))
        return (scores, side) if self.training else scores


def test_deletion_updates_copies_auxiliary_heads_and_queues(command, clusters, layer):
    network, x = WithLeftovers().eval(), torch.from_numpy(clusters["train_x"])
    for module in (network.model, network.ema):
        module[1].load_state_dict(layer.state_dict())
    network.queue.copy_(x[:64])
    torch.save(old := copy.deepcopy(network.state_dict()), "own.pt")
    np.savez("all.npz", x=x, y=clusters["train_y"])
    output = command(
        "import", "own.pt", f"--backbone={__name__}:WithLeftovers", "--width=24", "--out=model"
    ).out
    assert all(name in output for name in ("'ema.1'", "'queue'", "'side'"))
    torch.testing.assert_close(torch.load("model/checkpoint.pt"), old)
    before = network(x)
    command("forget", "model", "--data=all.npz", "--classes=1", "--set=centre=false", "--out=new")
    network.load_state_dict(torch.load("new/checkpoint.pt"))
    assert network.ema(x).equal(network(x)) and (network(x).argmax(1) != 1).all()
    assert network(x)[:, 2:].equal(before[:, 2:]) and network.steps == 7
    assert not network.queue.any() and (network.side.weight != old["side.weight"]).all()


class BranchingNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.low, self.high, self.fc = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.high(x) if x.sum() > 1 else self.low(x))


def test_input_dependent_layer_is_reported_and_kept():
    unused = find_unused_tensors(FeatureExtractor(BranchingNetwork(), "fc"), torch.zeros(2, 4))
    assert not (unused.blank or unused.copies) and set(unused.doubtful) == {"high.weight", "high.bias"}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_only_googlenet_auxiliary_heads_are_unused(command, tmp_path):
    state = models.googlenet(num_classes=4, init_weights=False).state_dict()
    torch.save(state, "own.pt")
    output = command("import", "own.pt", "--backbone=torchvision:googlenet", "--image-size=32", "--out=m").out
    model_directory = ModelDirectory.from_path(tmp_path / "m")
    unused = passthrough.find_unused_weights(model_directory.metadata, model_directory.model)
    assert {*unused.blank, *unused.copies} == {key for key in state if key.startswith("aux")}
    assert "transform_input" in output
