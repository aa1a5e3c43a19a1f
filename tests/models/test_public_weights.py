"""Stated public weights give a guarantee only if nothing shows that they may be the model's own."""

import copy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.deletion.folders import publish_sweep
from tests.deletion.test_retained import ALL_DATA_OPTIONS, CLASS_NAMES, NETWORKS_SOURCE, build_arrays
from tests.support.images import write_colour_images
from tests.support.patterns import small_network, train_plain_module
from unlearn_core.data.dataset_view import DatasetView
from unlearn_core.models.lineage import is_trained_layer
from unlearn_core.models.wrapping import wrap_module
from unlearn_core.pipeline.public_start import find_contradictions, measure_features

X, Y = (torch.from_numpy(build_arrays()[name]) for name in ("train_x", "train_y"))
REQUEST = (
    "forget",
    "v0",
    *ALL_DATA_OPTIONS,
    "--classes=cat",
    "--method=fresh",
    "--set=lr_scale=1",
    "--out=v1",
)


def build_public_network():
    return nn.Sequential(nn.Linear(192, 24), nn.ReLU(), nn.Linear(24, 9))


@cache
def train_public_network():
    """Returns a network that was trained on nine other patterns."""
    generator, y = torch.Generator().manual_seed(5), torch.arange(1800) % 9
    x = 0.3 * torch.randn(9, 192, generator=generator)[y] + torch.randn(1800, 192, generator=generator)
    return train_plain_module(build_public_network, x, y, 7)


def fine_tune(start, is_frozen=False):
    def build():
        return nn.Sequential(
            copy.deepcopy(start[0]).requires_grad_(not is_frozen), nn.ReLU(), nn.Linear(24, 6)
        )

    return train_plain_module(build, X, Y, 3)


def import_model(command, model):
    Path("nets.py").write_text(NETWORKS_SOURCE)
    np.savez("all.npz", **build_arrays())
    torch.save(model.state_dict(), "own.pt")
    command(
        "import",
        "own.pt",
        "--backbone=nets:small",
        "--width=192",
        f"--classes={','.join(CLASS_NAMES)}",
        "--task=single-label",
        "--out=v0",
    )


def resize_last_layer(state, weight=None):
    layer = nn.Linear(24, 7).state_dict(prefix="2.")
    return {**state, **layer, **({} if weight is None else {"2.weight": weight})}


@pytest.mark.parametrize(
    "form", ["resized", "zeroed", "gaussian", "padded", "half", "renamed", "noisy", "earlier", "later"]
)
def test_version_of_the_model_is_refused(command, form):
    earlier = train_plain_module(small_network, X, Y, 0)
    model = fine_tune(earlier)
    import_model(command, model)
    torch.manual_seed(0)
    state = resize_last_layer(model.state_dict())
    states = {
        "resized": state,
        "zeroed": resize_last_layer(state, torch.zeros(7, 24)),
        "gaussian": resize_last_layer(state, torch.randn(7, 24)),
        "padded": resize_last_layer(state, torch.cat([model[2].weight.detach(), torch.zeros(1, 24)])),
        "half": {name: values.half() for name, values in state.items()},
        "renamed": {f"module.{name}": values for name, values in state.items()},
        "noisy": {name: values + 0.01 * torch.randn_like(values) for name, values in state.items()},
        "earlier": resize_last_layer(earlier.state_dict()),
        "later": resize_last_layer(fine_tune(model).state_dict()),
    }
    torch.save(states[form], "start.pt")
    assert "may be the model itself" in command(*REQUEST, "--began-from=start.pt", code=2).err


@pytest.mark.parametrize("is_frozen", [False, True])
def test_public_backbone_gives_a_guarantee_that_names_it(command, is_frozen):
    import_model(command, fine_tune(train_public_network(), is_frozen))
    torch.save(train_public_network().state_dict(), "start.pt")
    receipt = command(*REQUEST, "--began-from=start.pt").json
    assert receipt["exact"] and "start.pt never saw the data" in receipt["audit"]["verdict_reason"]


def test_membership_measurement_finds_a_backbone_that_saw_the_training_rows():
    train = DatasetView.from_array(X, Y)
    unseen = DatasetView.from_array(
        *(torch.from_numpy(build_arrays()[name]) for name in ("test_x", "test_y"))
    )

    def list_contradictions(network):
        return list(find_contradictions(measure_features(wrap_module(network, X[:2]), train, unseen, None)))

    assert not list_contradictions(train_public_network())
    assert "better than unseen rows" in str(list_contradictions(train_plain_module(small_network, X, Y, 0)))


def test_independent_training_on_the_data_is_contradicted(command):
    import_model(command, train_plain_module(small_network, X, Y, 0))
    torch.save(resize_last_layer(train_plain_module(small_network, X, Y, 1).state_dict()), "start.pt")
    assert "another training on the same data" in str(command(*REQUEST, "--began-from=start.pt", code=1).json)


def test_trained_layer_is_told_from_random_draws():
    generator = torch.Generator().manual_seed(0)
    network = train_public_network()
    body = network[0].state_dict()
    assert is_trained_layer(network[2].weight.detach(), body)
    assert not any(is_trained_layer(torch.randn(9, 24, generator=generator), body) for _ in range(200))


@pytest.mark.parametrize("form", ["random", "own", "resized"])
def test_model_public_weights_must_not_be_the_model(command, tmp_path, form):
    source = (
        "from torch import nn\ndef build():\n    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), "
    )
    Path("pooled.py").write_text(f"{source}nn.Linear(3, 3), nn.Linear(3, 3))")
    torch.manual_seed(0)
    state = {
        **nn.Linear(3, 3).state_dict(prefix="2."),
        "3.weight": torch.zeros(3, 3),
        "3.bias": torch.zeros(3),
    }
    if form != "random":
        state |= {"2.weight": 2 * torch.eye(3).flip(0), "2.bias": torch.zeros(3)}
    if form == "own":
        state["3.weight"] = 3 * torch.eye(3) - 1
    torch.save(state, "start.pt")
    model = {"backbone": "pooled:build", "weights": str(tmp_path / "start.pt"), "image_size": 8}
    sweep = {
        "name": "public",
        "data": {"folder": str(write_colour_images(tmp_path / "images"))},
        "model": {**model, "frozen": True, "head": "ridge", "public_weights": True},
        "forget": [{"classes": ["red"]}],
        "methods": ["exact"],
    }
    result = publish_sweep(sweep, "store")
    reason = {"random": "taken on trust", "own": "already classify", "resized": "no trained last layer"}[form]
    for method in ("retrain", "exact"):
        assert (result.row(method)["verdict"] == "exact") == (form == "random")
        assert reason in result.row(method)["verdict_reason"]
    receipt = command("export", "public", "--store=store", "--method=exact", "--out=v1", "--json").json
    sys.modules.pop("pooled", None)
    assert receipt["exact"] == (form == "random")
